"""The options that make evaluations cheaper: `evaluate.rows` and `evaluate.grad_norm`."""

import numpy as np
import pandas as pd
import pytest

import des
from des.simulation.problem_factory import build_problem
from des.simulation.simulation import Simulation
from tests.helpers import (
    TWO_QUADRATICS,
    build_config,
    build_task,
    load_data,
    make_constant_workers,
    raises_error,
    simulate,
)
from workloads.models.array_backend import ArrayBackend
from workloads.models.problem import EvaluationOptions

NON_IID_SOFTMAX = {
    "kind": "softmax",
    "data": "digits",
    "dtype": "float64",
    "gap": False,
    "partition": {"kind": "dirichlet", "alpha": 0.1},
}
SCENARIO = {
    "workers": make_constant_workers(1, 2, 3),
    "workload": NON_IID_SOFTMAX,
    "step_size": [0.1, 1e9],
    "stop": {"time": 40},
}
METRIC_NAMES = ["loss", "grad_norm_sq", "test_loss", "test_accuracy"]


def simulate_event_by_event(scenario, mode):
    """Return the metrics of `scenario`, with the simulation paused after every event."""
    task = build_task(scenario, mode)
    simulation = Simulation(task, load_data(task.config), lambda: None)
    assert simulation._max_segment_event_count > 1
    simulation._max_segment_event_count = 1
    rows = []
    while True:
        update = simulation.advance(0)
        rows += update.metrics
        if update.result:
            return pd.DataFrame(rows)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "compiled"])
@pytest.mark.parametrize("schedule", [{"points": 4}, {"every": 10}, {"every_updates": 20}])
def test_only_final_evaluation_uses_all_rows(mode, schedule):
    full = simulate(mode, **SCENARIO, evaluate=schedule).metrics.query("run == 'run0'")
    sampled_scenario = SCENARIO | {"evaluate": schedule | {"rows": 200}}
    sampled = simulate_event_by_event(sampled_scenario, mode).query("run == 'run0'")
    assert sampled["version"].tolist() == full["version"].tolist()
    np.testing.assert_allclose(
        sampled[METRIC_NAMES].iloc[-1], full[METRIC_NAMES].iloc[-1], rtol=1e-12
    )
    relative_errors = np.abs(sampled["loss"].to_numpy() / full["loss"].to_numpy() - 1)[1:-1]
    assert relative_errors.min() > 1e-6
    assert relative_errors.max() < 0.1


@pytest.mark.parametrize("weights", ["equal", "samples"])
def test_sample_is_stratified_by_worker_weight(weights):
    config = build_config(SCENARIO | {"workload": NON_IID_SOFTMAX | {"weights": weights}})
    problem = build_problem(config, 1, load_data(config), ArrayBackend())
    shards = problem.shards
    rows = shards.sample_train_rows(300)
    fractions = shards.sizes / shards.sizes.sum() if weights == "samples" else np.full(3, 1 / 3)
    np.testing.assert_allclose(np.bincount(shards.row_shard_indices[rows]), 300 * fractions, atol=1)

    w = np.random.default_rng(0).normal(size=650)
    logits = problem.data.train.x[rows] / 16 @ w[:640].reshape(10, 64).T + w[640:]
    target_logits = logits[np.arange(300), problem.data.train.y[rows]]
    expected = np.mean(np.log(np.exp(logits).sum(axis=1)) - target_logits)
    for needs_grad_norm in (True, False):
        metrics = problem.evaluate(w[None], EvaluationOptions(300, needs_grad_norm))
        assert metrics["loss"] == pytest.approx(expected)


def test_gap_is_unavailable_on_sample(working_directory):
    scenario = SCENARIO | {
        "workload": {"kind": "linear", "data": "digits", "l2": 1},
        "step_size": 0.01,
        "evaluate": {"points": 2, "rows": 99},
    }
    assert des.run(scenario, "out").metrics["gap"].notna().tolist() == [False, False, True]
    with raises_error("gap_on_sample", key="target.gap"):
        des.run(scenario | {"target": {"gap": 1}}, "other")


@pytest.mark.parametrize("workload", [NON_IID_SOFTMAX, TWO_QUADRATICS])
def test_disabling_grad_norm_changes_no_other_metric(workload):
    scenario = SCENARIO | {
        "workers": make_constant_workers(1, 2),
        "workload": workload,
        "step_size": 0.1,
    }
    all_metrics = simulate(**scenario, evaluate={"grad_norm": True}).metrics
    actual = simulate(**scenario, evaluate={"grad_norm": False}).metrics
    pd.testing.assert_frame_equal(all_metrics.drop(columns="grad_norm_sq"), actual, check_like=True)
