"""Momentum, Adam and schedules, against worked examples and PyTorch."""

import numpy as np
import pytest

from tests.helpers import make_constant_workers, simulate


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ({"momentum": 0.25}, 1),  # m = 8, w = 4; m = 2 + 4, w = 1
        ({"schedule": {"kind": "step", "every": 1, "factor": 0.5}}, 3),  # η = 1/2, then 1/4
        ({"schedule": {"warmup": 2}}, 3),  # η = 1/4, then 1/2
        ({"schedule": "inverse_sqrt"}, 4 - 2 / 2**0.5),
        ({"schedule": "linear"}, 6),  # η = 1/4 at progress 1/2, then 0 at progress 1
        ({"schedule": "cosine"}, 6),
        # The first step has the length η. Then g = 7.5: m = 5.75/0.75 and v = 44.125/0.75.
        (
            {"kind": "adam", "beta1": 0.5, "beta2": 0.5, "epsilon": 1e-30},
            7.5 - 0.5 * (5.75 / 0.75) / (44.125 / 0.75) ** 0.5,
        ),
    ],
)
def test_two_server_steps_match_worked_example(optimizer, expected):
    result = simulate(
        workers=make_constant_workers(1),
        workload={"kind": "quadratic", "centers": [0], "start": 8},  # the gradient is w
        algorithm="asgd",
        optimizer=optimizer,
        step_size=0.5,
        stop={"time": 2},
    )
    assert result.w[0] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("local_optimizer", [{"kind": "adamw"}, {"kind": "sgd", "momentum": 0.9}])
def test_local_optimizer_matches_pytorch(local_optimizer):
    torch = pytest.importorskip("torch")
    start = [3.0, -1.0]
    curvature = 2
    result = simulate(
        workers={"one": {"compute": 1}},
        workload={"kind": "quadratic", "centers": [0], "curvatures": [curvature], "start": start},
        algorithm={"kind": "sync", "local_steps": 5, "local_optimizer": local_optimizer},
        step_size=0.1,
        stop={"updates": 4},
    )

    expected = torch.tensor(start, dtype=torch.float64)
    if local_optimizer["kind"] == "adamw":
        torch_optimizer = torch.optim.AdamW([expected], lr=0.1)
    else:
        torch_optimizer = torch.optim.SGD([expected], lr=0.1, momentum=0.9)
    for _ in range(5 * 4):
        expected.grad = curvature * expected
        torch_optimizer.step()
    np.testing.assert_allclose(result.w, expected.numpy(), rtol=0, atol=1e-12)
