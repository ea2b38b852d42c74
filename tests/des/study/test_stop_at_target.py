"""`stop.target`, checked against a closed-form solution and against runs that do not stop."""

import numpy as np
import pandas as pd
import pytest

import analysis
import des
from tests.helpers import RANDOM_WORKERS, assert_same_results, make_constant_workers, raises_error

# The gap is ½ (1 − step_size)^(2 × updates): at most 0.01 after 3 updates of 0.5, or 7 of 0.25.
GEOMETRIC_DECAY = {
    "workers": make_constant_workers(1, price_per_hour=3600, link={"bandwidth": "1TB/s"}),
    "server": {"message_size": 10},
    "workload": {"kind": "quadratic", "centers": [0], "start": 1},
    "algorithm": "asgd",
    "step_size": [0.5, 0.25],
    "target": {"gap": 0.01},
    "stop": {"time": 20, "target": True},
    "evaluate": {"every_updates": 1},
}


def test_each_run_reports_time_cost_and_bytes_at_its_target(working_directory):
    results = des.run(GEOMETRIC_DECAY, "out")
    runs = results.runs
    assert runs["stop_reason"].tolist() == ["target", "target"]
    assert runs["updates"].tolist() == [3, 7]
    np.testing.assert_allclose(runs[["ended_at", "cost", "bytes"]], [[3, 3, 60], [7, 7, 140]])
    weights = [np.load(f"out/models/{run_id}.npy")[0] for run_id in runs["run"]]
    assert weights == [0.5**3, 0.75**7]
    assert (results.events["outcome"] == "used").sum() == 7
    row = analysis.summary(results).iloc[0]
    assert [row.bytes, row.cost, row.throughput] == pytest.approx([60, 3, 1])


def test_adding_a_slower_step_size_extends_the_event_log(working_directory):
    des.run(GEOMETRIC_DECAY | {"step_size": 0.5}, "grown")
    scenario = GEOMETRIC_DECAY | {"step_size": [0.5, 0.25, 0.001]}
    des.run(scenario, "grown")
    results = des.run(scenario, "fresh")
    assert results.runs["stop_reason"].tolist() == ["target", "target", "time"]
    assert results.events["ended_at"].max() == 20
    assert_same_results("grown", "fresh")


@pytest.mark.slow
@pytest.mark.parametrize(
    "threshold", [0, np.inf], ids=["evaluate active runs", "evaluate all runs"]
)
@pytest.mark.parametrize("evaluate", [{"points": 20}, {"points": 20, "rows": 200}])
def test_stopped_run_is_a_prefix_of_the_full_run(
    working_directory, evaluate, threshold, monkeypatch
):
    scenario = {
        "workers": RANDOM_WORKERS,
        "workload": {"kind": "softmax", "data": "digits", "gap": False, "l2": 0.001},
        "step_size": [0.01, 0.1, 1e9, 0.3],
        "target": {"loss": 1.0},
        "evaluate": evaluate,
    }
    full = des.run(scenario | {"stop": {"time": 60}, "evaluate": {"points": 20}}, "full")
    monkeypatch.setattr("des.simulation.trainer._EXPENSIVE_EVALUATION_THRESHOLD", threshold)
    stopped = des.run(scenario | {"stop": {"time": 60, "target": True}}, "stopped")
    assert stopped.runs["stop_reason"].tolist() == ["time", "target", "diverged", "target"]

    curves = full.metrics.merge(full.runs[["run", "step_size"]])
    final_rows = stopped.runs.merge(
        curves,
        left_on=["step_size", "ended_at"],
        right_on=["step_size", "evaluated_at"],
        suffixes=("", "_expected"),
    )
    assert len(final_rows) == 4
    for metric in ("loss", "grad_norm_sq", "test_loss"):
        np.testing.assert_allclose(final_rows[metric], final_rows[f"{metric}_expected"], rtol=1e-4)
    assert (final_rows.query("stop_reason == 'target'")["loss"] <= 1).all()
    mean_worker_losses = stopped.worker_metrics.groupby("run")["loss"].mean()[stopped.runs["run"]]
    np.testing.assert_allclose(mean_worker_losses, stopped.runs["loss"], rtol=1e-5)

    if "rows" not in evaluate:
        expected = curves.query("loss <= 1").groupby("step_size")["evaluated_at"].min()
        actual = stopped.runs.query("stop_reason == 'target'").set_index("step_size")["ended_at"]
        pd.testing.assert_series_equal(actual, expected, check_names=False)


def test_target_is_part_of_the_run_id(working_directory):
    des.run(GEOMETRIC_DECAY, "out")
    with raises_error("value_changed", key="target.gap", mentions=["0.01", "0.1"]):
        des.run(GEOMETRIC_DECAY | {"target": {"gap": 0.1}}, "out")


def test_analysis_accepts_only_times_to_an_equal_or_looser_target(working_directory):
    results = des.run(GEOMETRIC_DECAY | {"vary": {"algorithm": ["asgd", "sync"]}}, "out")
    assert analysis.time_to_target(results, gap=0.2)["time_to_target"][0] == pytest.approx(1)
    for options in ({"gap": 0.001}, {"loss": 5}):
        with raises_error(
            "stricter_target", mentions="gap ≤ 0.01", error_type=analysis.AnalysisError
        ):
            analysis.summary(results, **options)
    for options in ({"tune": "loss"}, {"metric": "gap"}):
        with raises_error("stopped_at_target", error_type=analysis.AnalysisError):
            analysis.winners(results, **options)
