"""A workload's custom metric as a column, a target and a tuning metric."""

import numpy as np
import pandas as pd
import pytest

import analysis
import des
from tests.analysis.helpers import get_messages, get_only_row, raises_analysis_error
from tests.helpers import make_constant_workers, raises_error


class CustomMetricWorkload(des.Workload):
    """Minimizes w²/2 from w = 1, so k steps of size η leave (1 − η)^k. The metric peaks at 0.25."""

    def __init__(self, name: str = "nearness"):
        self.name = name

    def start(self, workers, rng):
        return np.ones(1)

    def gradient(self, w, worker, rng):
        return w

    def loss(self, w, worker):
        return w[0] ** 2 / 2

    def metrics(self, w):
        return {self.name: 1 - abs(w[0] - 0.25)}


BASE_SCENARIO = {
    "workers": make_constant_workers(1),
    "workload": {"kind": CustomMetricWorkload},
    "algorithm": "asgd",
    "step_size": [0.25, 0.5, 0.75, 1e4],
    "stop": {"updates": 2},
}


def test_custom_metric_as_tuning_metric(working_directory):
    results = des.run(BASE_SCENARIO | {"tune": {"highest": "test_nearness"}}, "out")
    np.testing.assert_allclose(results.runs["test_nearness"], [0.6875, 1, 0.8125, np.nan])
    assert pd.read_parquet("out/metrics")["test_nearness"].count() == 10
    for tune, expected in [(None, 0.5), ("loss", 0.75), ({"lowest": "test_nearness"}, 0.25)]:
        assert analysis.summary(results, tune=tune)["step_size"].tolist() == [expected]
    assert "test nearness 1" in get_messages(results)["single_setting"]


@pytest.mark.slow
def test_custom_metric_as_target(working_directory, run_cli):
    objective = {"target": {"test_nearness": {"at_least": 0.99}}, "tune": "time_to_target"}
    results = des.run(BASE_SCENARIO | objective, "out")
    row = get_only_row(analysis.summary(results))
    assert (row.step_size, row.time_to_target) == (0.75, 1)
    assert analysis.summary(results, test_nearness={"at_most": 0.3})["time_to_target"][0] == 0

    output = run_cli("summary", "out", "--target", "test_nearness>=0.7").stdout
    assert "test nearness ≥ 0.7" in output
    error = run_cli("summary", "out", "--target", "test_nearness=1").error
    assert (error.code, error.key) == ("missing_direction", "test_nearness")
    assert run_cli("report", "out", "--tune", "highest=test_nearness").returncode == 0
    saved_config = des.Scenario.load("out/scenario.yaml").sweep_points[0].config
    assert saved_config.target.metric == "test_nearness"


def test_winner_by_custom_metric_requires_a_direction(working_directory):
    algorithms = [{"kind": "asgd", "step_size": size, "label": str(size)} for size in (0.5, 0.75)]
    results = des.run(BASE_SCENARIO | {"vary": {"algorithm": algorithms}}, "out")
    with raises_analysis_error("missing_direction", key="test_nearness"):
        analysis.winners(results, "test_nearness")
    for direction, expected in (("highest", "0.5"), ("lowest", "0.75")):
        assert analysis.winners(results, tune={direction: "test_nearness"})["leader"][0] == expected


def test_extended_study_adds_a_metric_column(working_directory):
    des.run(BASE_SCENARIO | {"vary": {"workload.name": ["a"]}}, "out")
    results = des.run(BASE_SCENARIO | {"vary": {"workload.name": ["a", "b"]}}, "out")
    assert pd.read_parquet("out/metrics")[["test_a", "test_b"]].count().tolist() == [10, 10]
    assert sum(chunk["test_b"].count() for chunk in results.pieces("metrics", ["test_b"])) == 10


@pytest.mark.parametrize(
    ("overrides", "code", "key", "mentions"),
    [
        ({"target": {"test_nearness": 1}}, "invalid_direction", "target.test_nearness", []),
        (
            {"target": {"nearness": {"at_least": 1}}},
            "unknown_key",
            "target.nearness",
            ["test_nearness"],
        ),
        (
            {"target": {"test_nearnes": {"at_least": 1}}},
            "unknown_metric",
            "target.test_nearnes",
            ["'test_nearness'"],
        ),
        ({"target": {"loss": {"at_least": 1}}}, "invalid_direction", "target.loss", ["at_most"]),
        ({"target": {"test_accuracy": 1}}, "metric_unavailable", "target.test_accuracy", []),
        ({"tune": "test_nearness"}, "invalid_value", "tune", ["{highest: METRIC}"]),
        ({"tune": {"highest": "test_f1"}}, "unknown_metric", "tune", ["test_f1"]),
        (
            {"workload": {"kind": CustomMetricWorkload, "name": "a.b"}},
            "invalid_metric_name",
            None,
            ["'a.b'", "60"],
        ),
    ],
)
def test_invalid_use_of_custom_metric_is_rejected(
    overrides, code, key, mentions, working_directory
):
    with raises_error(code, key=key, mentions=mentions):
        des.run(BASE_SCENARIO | overrides, "out")
