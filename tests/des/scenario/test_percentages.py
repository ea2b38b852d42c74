"""Counts and fractions written as percentages, and fractions written where a count belongs."""

import numpy as np
import pandas as pd
import pytest

import des
from des.cli.options import parse_overrides
from tests.des.scenario.builders import list_identities, make_training_scenario, parse_data
from tests.helpers import build_config, make_constant_workers, raises_error, simulate

BASE = {"workers": make_constant_workers(*range(10, 30)), "stop": {"updates": 3}}
WORKER_COUNT_OPTIONS = [
    ("fedavg", "concurrency"),
    ("asgd", "concurrency"),
    ("sync", "wait_for"),
    ("dude", "wait_for"),
    ("fedbuff", "buffer"),
    ("ca2fl", "buffer"),
    ("async_diloco", "buffer"),
    ("rennala", "batch"),
]


@pytest.mark.parametrize(("kind", "option"), WORKER_COUNT_OPTIONS)
def test_percentage_runs_as_its_count(kind, option):
    def run(value):
        algorithm = {"kind": kind, option: value, "local_steps": 1}
        return simulate(**BASE, algorithm=algorithm, workload="quadratic", step_size=0.1)

    for percentage, count in (("100%", 20), ("11%", 3)):
        actual, expected = run(percentage), run(count)
        pd.testing.assert_frame_equal(actual.events, expected.events)
        np.testing.assert_array_equal(actual.w, expected.w)


@pytest.mark.parametrize(("kind", "option"), WORKER_COUNT_OPTIONS)
def test_fraction_is_rejected_however_it_is_set(kind, option):
    key = f"algorithm.{option}"
    data = BASE | {"algorithm": kind, "workload": "quadratic"}
    for overrides in (
        {key: 0.8},
        {key: np.float32(1)},
        parse_overrides([f"{key}=1.0"]),
        {key: {"tune": [1.0, 2]}},
        {"vary": {key: [2, 1.0]}},
        {"vary": {key: {"from": 1.0, "to": 0.5}}},
    ):
        with raises_error("fraction_as_count", key=key, mentions="0%"):
            des.Scenario(data, overrides)


@pytest.mark.parametrize("key", ["evaluate.rows", "workload.batch_size", "workload.shards"])
def test_row_count_of_one_must_be_an_integer(key):
    data = make_training_scenario("sync")
    assert des.Scenario(data, {key: 1})
    with raises_error("fraction_as_count", key=key):
        des.Scenario(data, {key: 1.0})


@pytest.mark.parametrize(
    ("key", "value", "equal_value"),
    [
        ("algorithm.concurrency", 1e3, 1000),
        ("algorithm.concurrency", "1e3", 1000),
        ("algorithm.local_steps", 1.0, 1),
        (
            "algorithm.compress",
            {"kind": "top_k", "fraction": "7%"},
            {"kind": "top_k", "fraction": 0.07},
        ),
        ("workers.all.link.drop_probability", "1.1%", 0.011),
        ("workload.test_fraction", "30%", 0.3),
    ],
)
def test_other_spelling_has_the_same_identity(key, value, equal_value):
    data = make_training_scenario("sync")
    actual, expected = (des.Scenario(data, {key: item}) for item in (value, equal_value))
    assert list_identities(actual) == list_identities(expected)


def test_step_size_may_be_the_text_of_a_number():
    assert build_config(make_training_scenario("sync", step_size="1e-3")).step_sizes == [0.001]


def test_percentage_follows_the_worker_count_and_keeps_its_label():
    algorithm = {"kind": "sync", "concurrency": "10%"}
    data = BASE | {"algorithm": algorithm, "vary": {"workers.all.count": [5, 200]}}
    scenario = des.Scenario(data, {"workers.all.compute": 1})
    points = des.Scenario(parse_data(scenario.to_yaml())).sweep_points
    assert [point.config.concurrency for point in points] == [1, 20]
    assert {point.algorithm_label for point in points} == {"sync(concurrency=10%)"}


def test_tuned_percentage_is_recorded_as_its_count_or_fraction():
    algorithm = {
        "kind": "sync",
        "concurrency": {"tune": ["50%"]},
        "wait_for": {"tune": ["80%"]},
        "compress": {"kind": "top_k", "fraction": {"tune": ["5%"]}},
    }
    (point,) = des.Scenario(BASE | {"algorithm": algorithm, "workload": "quadratic"}).sweep_points
    assert list(point.tuned_values.values()) == [10, 8, 0.05]
