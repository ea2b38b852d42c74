"""The rule for when a run reaches a target."""

import math

import numpy as np
import pytest

from workloads.common.metrics import MetricTarget


@pytest.mark.parametrize("is_lower_bound", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_first_passages_match_reference_loop(seed, is_lower_bound):
    rng = np.random.default_rng(seed)
    row_count = 40
    columns = {
        "run": rng.choice(list("abcdefgh"), row_count),
        "evaluated_at": rng.integers(6, size=row_count).astype(float),
        "loss": rng.choice([1, 1, math.inf, math.nan], row_count),
        "test_f1": rng.choice([0.4, 0.5, 0.6, math.nan], row_count),
    }
    accepted_values = (0.5, 0.6) if is_lower_bound else (0.4, 0.5)
    expected = {}
    for time in range(6):
        for index, run_id in enumerate(columns["run"]):
            is_met = columns["loss"][index] == 1 and columns["test_f1"][index] in accepted_values
            if is_met and columns["evaluated_at"][index] == time and run_id not in expected:
                expected[run_id] = index
    assert expected
    assert MetricTarget("test_f1", 0.5, is_lower_bound).find_first_passages(columns) == expected
