"""Sweep expansion: its limits, and the labels of its points."""

from unittest.mock import Mock

import pytest

import des
from des.scenario.config.scenario_config import ScenarioConfig
from tests.des.scenario.builders import BASE_YAML, make_training_scenario, parse_data
from tests.helpers import raises_error


@pytest.mark.parametrize(
    ("fields", "key", "limit"),
    [
        ({"replicates": 1e6, "vary": {"stop.time": [1, 2]}}, "replicates", "1,000,000"),
        ({"vary": {f"k{index}": [1, 2] for index in range(20)}}, "vary", "100,000"),
        ({"evaluate": {"every": "1ns"}}, "evaluate", "1,000,000"),
    ],
)
def test_oversized_study_is_rejected(fields, key, limit):
    with raises_error("limit_exceeded", key=key, mentions=limit):
        des.Scenario(parse_data(BASE_YAML) | fields)


TUNED_BUFFER = {"kind": "fedbuff", "buffer": {"tune": list(range(1, 1001))}}


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"replicates": 250_000}, "replicates"),
        ({"replicates": 100_000, "algorithm": "fedadam"}, "replicates"),
        ({"vary": {"replicates": [600_000, 500_000, 1]}, "step_size": 0.1}, "replicates"),
        ({"algorithm": TUNED_BUFFER, "vary": {"stop.time": range(1, 1001)}}, "vary"),
        ({"algorithm": TUNED_BUFFER, "vary": {"seed": range(90)}, "replicates": 2}, "replicates"),
    ],
)
def test_limits_count_searches_and_validate_few_points(fields, key, monkeypatch):
    validate = Mock(wraps=ScenarioConfig.model_validate)
    monkeypatch.setattr(ScenarioConfig, "model_validate", validate)
    with raises_error("limit_exceeded", key=key):
        des.Scenario(parse_data(BASE_YAML) | {"step_size": "auto"} | fields)
    assert 1 <= validate.call_count <= 2


def test_run_limit_is_on_the_sum_over_points():
    vary = {"replicates": [999_990, 4, 6]}
    assert len(des.Scenario(parse_data(BASE_YAML) | {"vary": vary}).sweep_points) == 3


@pytest.mark.parametrize(
    ("key", "base", "values", "setting"),
    [
        ("algorithm", {"kind": "fedbuff", "buffer": 2}, ["fedbuff", "asgd"], "buffer"),
        ("algorithm", {"kind": "asgd", "step_size": 1}, ["dude", "asgd"], "step_size"),
        ("optimizer", {"schedule": "cosine"}, ["sgd", "adam"], "schedule"),
        ("optimizer", {"kind": "adam", "beta1": 0.5}, ["sgd", "adam"], "beta1"),
        ("workers.fast.link", {"bandwidth": "1Gbit/s"}, ["1ms", "2ms"], "bandwidth"),
        ("workers.fast.link", "5ms", [{"bandwidth": "1Gb/s"}, {"bandwidth": "2Gb/s"}], "latency"),
    ],
)
def test_setting_that_vary_always_drops_is_rejected(key, base, values, setting):
    data = parse_data(BASE_YAML)
    cases = {str(index): {key: value} for index, value in enumerate(values)}
    for vary in ({key: values}, {"case": cases}):
        with raises_error("overwritten_by_vary", key=f"{key}.{setting}"):
            des.Scenario(data, {key: base}).with_vary(vary)
    for vary in ({key: [base, values[0]]}, {"case": cases | {"unchanged": None}}):
        assert des.Scenario(data, {key: base}).with_vary(vary)


def test_label_omits_varied_option():
    entries = ["sync", {"kind": "diloco", "local_optimizer": {"weight_decay": 0}}]
    vary = {"algorithm": entries, "algorithm.local_steps": [5, 500]}
    scenario = des.Scenario(make_training_scenario("sync", vary=vary))
    labels = [point.algorithm_label for point in scenario.sweep_points]
    assert labels == ["sync"] * 2 + ["diloco(local_optimizer=adamw weight_decay 0)"] * 2
