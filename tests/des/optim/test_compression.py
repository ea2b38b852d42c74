"""The effect of top-k and quantization on messages and on upload times."""

import numpy as np
import pytest

from tests.helpers import make_constant_workers, simulate

STEP_SIZE = 0.5


def compute_final_model(compress, start, update_count):
    """Run one worker whose gradient is w, from the model `start`."""
    return simulate(
        workers=make_constant_workers(1),
        workload={"kind": "quadratic", "centers": [0], "start": start},
        algorithm={"kind": "asgd", "compress": compress},
        step_size=STEP_SIZE,
        stop={"time": update_count},
    ).w


def test_top_k_adds_residual_to_next_message():
    # g = (8, 3) sends (8, 0): w = (4, 3). Then (4, 3) + (0, 3) sends (0, 6): w = (4, 0).
    model = compute_final_model({"kind": "top_k", "fraction": 0.5}, [8, 3], update_count=2)
    assert model.tolist() == [4, 0]


def test_quantization_rounds_to_adjacent_levels_without_bias():
    start = np.array([0.0, 3.0] + [1.25] * 4000)  # two bits give the levels 0, 1, 2 and 3
    model = compute_final_model({"kind": "quantize", "bits": 2}, start, update_count=1)
    message = (start - model) / STEP_SIZE
    assert message[:2].tolist() == [0, 3]
    assert set(message[2:]) == {1, 2}
    assert message[2:].mean() == pytest.approx(1.25, abs=0.03)


@pytest.mark.parametrize(
    ("compress", "upload_time"),
    [({"kind": "top_k", "fraction": 0.1}, 0.1), ({"kind": "quantize", "bits": 8}, 0.25)],
)
def test_compression_shortens_upload_but_not_download(compress, upload_time):
    job = simulate(
        workers=make_constant_workers(1, link={"bandwidth": "1MB/s"}),
        server={"message_size": "1MB"},
        algorithm={"kind": "asgd", "compress": compress},
        stop={"updates": 1},
    ).events.iloc[0]
    assert (job.delivered_at, job.arrived_at) == (1, 2 + upload_time)
