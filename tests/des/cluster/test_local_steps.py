"""Step counts from `local_epochs`."""

import numpy as np

from des.cluster.local_steps import compute_local_steps
from tests.helpers import build_config, make_constant_workers, raises_error


def build_epoch_config(local_epochs):
    return build_config(
        {
            "workers": make_constant_workers(1, 1),
            "workload": {"kind": "softmax", "data": "digits", "batch_size": 10},
            "algorithm": {"kind": "sync", "local_epochs": local_epochs},
            "stop": {"updates": 1},
        }
    )


def test_local_epochs_round_up_to_at_least_one_step():
    assert compute_local_steps(build_epoch_config(1.5), np.array([0, 21])).tolist() == [1, 4]


def test_local_epochs_above_the_step_limit_are_rejected():
    with raises_error("limit_exceeded", key="algorithm.local_epochs", mentions="200,000"):
        compute_local_steps(build_epoch_config(2000), np.array([10, 1000]))
