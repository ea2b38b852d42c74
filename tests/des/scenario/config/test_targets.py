"""Whether an evaluation meets a target."""

import math

import pytest

from des.scenario.config.targets import TargetConfig


@pytest.mark.parametrize(
    ("fields", "evaluation", "expected"),
    [
        ({"loss": 0.5}, {"loss": 0.5}, True),
        ({"loss": {"at_most": 0.5}}, {"loss": 0.6}, False),
        ({"test_accuracy": 0.5}, {"loss": 1, "test_accuracy": 0.6}, True),
        ({"test_accuracy": 0.5}, {"loss": 1, "test_accuracy": 0.4}, False),
        ({"test_accuracy": 0.5}, {"loss": math.inf, "test_accuracy": 0.6}, False),
        ({"test_accuracy": 0.5}, {"loss": 1}, False),
        ({"test_f1": {"at_least": 0}}, {"loss": 1, "test_f1": 0.1}, True),
        ({"test_error": {"at_most": 0}}, {"loss": 1, "test_error": 0.1}, False),
    ],
)
def test_is_met_compares_metric_with_threshold(fields, evaluation, expected):
    target = TargetConfig(**fields).build_target()
    assert target.is_met(evaluation.get(target.metric, math.nan), evaluation["loss"]) == expected
