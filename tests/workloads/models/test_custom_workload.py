"""Training on a user's subclass of `des.Workload`."""

import numpy as np
import pytest

import des
from tests.helpers import make_constant_workers, simulate

CURVATURES = np.array([2, 4])
CENTERS = np.array([4, -3])
SCENARIO = {"workers": make_constant_workers(1, 2), "step_size": 0.01, "stop": {"time": 30}}


class ScalarQuadratic(des.Workload):
    """Defines only the required methods."""

    def __init__(self, noise: float = 0.0):
        self.noise = noise

    def start(self, workers, rng):
        return np.array([5.0])

    def gradient(self, w, worker, rng):
        return CURVATURES[worker] * (w - CENTERS[worker]) + self.noise * rng.normal()

    def loss(self, w, worker):
        return CURVATURES[worker] / 2 * (w[0] - CENTERS[worker]) ** 2


class BatchedScalarQuadratic(ScalarQuadratic):
    """Also defines the optional methods."""

    def gradients(self, w, workers, seeds):
        return CURVATURES[workers, None, None] * (w - CENTERS[workers, None, None])

    def metrics(self, w):
        return {"gap": 1.5 * (w[0] + 2 / 3) ** 2}


@pytest.mark.parametrize("mode", ["plain", "compiled"])
def test_single_and_batched_gradients_give_same_model(mode):
    single = simulate(mode, **SCENARIO, workload=ScalarQuadratic)
    batched = simulate(mode, **SCENARIO, workload=BatchedScalarQuadratic)
    assert single.w[0] == pytest.approx(0.722335, abs=1e-5)
    assert batched.w[0] == pytest.approx(0.722335, abs=1e-5)
    assert batched.run["loss"] - batched.run["gap"] == pytest.approx(49 / 3, abs=1e-4)


@pytest.mark.parametrize("mode", ["plain", "compiled"])
def test_noise_is_independent_of_other_step_sizes(mode):
    noisy_scenario = SCENARIO | {"workload": {"kind": ScalarQuadratic, "noise": 3}}
    single_run = simulate(mode, **noisy_scenario)
    grid = simulate(mode, **noisy_scenario | {"step_size": [0.02, 0.01]})
    assert single_run.w[0] == grid.models[1, 0]
    assert single_run.w[0] != simulate(mode, **SCENARIO, workload=ScalarQuadratic).w[0]
