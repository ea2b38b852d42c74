"""The isolation of runs from each other, and the gradients that the engine skips."""

import numpy as np
import pytest

import des
from tests.helpers import TWO_QUADRATICS, make_constant_workers, simulate


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "compiled"])
@pytest.mark.parametrize(("point_count", "is_loss_finite"), [(50, True), (1, False)])
def test_diverged_run_does_not_affect_other_runs(mode, point_count, is_loss_finite):
    result = simulate(
        mode,
        workers=make_constant_workers(1, 2),
        workload=TWO_QUADRATICS,
        step_size=[5, 0.01],
        stop={"time": 3000},
        evaluate={"points": point_count},
    )
    diverged_run, converged_run = result.runs
    assert diverged_run["stop_reason"] == "diverged"
    assert diverged_run["loss"] == np.inf
    # The detail gives the divergence limit only if the loss exceeded it before overflowing.
    loss_limit = 1e6 * result.metrics["loss"][0]
    assert (f"{loss_limit:.3g}" in diverged_run["stop_detail"]) == is_loss_finite
    assert not result.metrics["loss"].isna().any()
    assert converged_run["stop_reason"] == "time"
    assert converged_run["ended_at"] == 3000
    assert result.models[1][0] == pytest.approx(-2 / 3)


class RecordingWorkload(des.Workload):
    """Records the worker of each gradient that is computed."""

    gradient_workers = []

    def start(self, workers, rng):
        return np.zeros(1)

    def gradient(self, w, worker, rng):
        self.gradient_workers.append(worker)
        return w

    def loss(self, w, worker):
        return 0.0


def test_unused_gradients_are_not_computed():
    # Every gradient of worker 1 is staler than the threshold, and is discarded.
    simulate(
        workers=make_constant_workers(1, 3),
        workload=RecordingWorkload,
        algorithm={"kind": "ringmaster", "threshold": 2},
        step_size=1,
        stop={"time": 30},
    )
    assert RecordingWorkload.gradient_workers == [0] * 30
