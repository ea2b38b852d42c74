"""Argument validation of the public tables."""

import pytest

import analysis
from tests.analysis.helpers import raises_analysis_error
from tests.analysis.result_builders import NAN, make_results, make_run


@pytest.mark.parametrize(
    ("function", "options", "code", "key", "mentions"),
    [
        (analysis.time_to_target, {}, "no_target", "target", []),
        (analysis.summary, {"tune": "time_to_target"}, "no_target", "target", []),
        (analysis.summary, {"tune": "luck"}, "invalid_value", "tune", ["'luck'"]),
        (analysis.summary, {"los": 1}, "unknown_option", "los", []),
        (analysis.summary, {"loss": 1, "gap": 1}, "invalid_target_metric", "target", []),
        (analysis.summary, {"loss": NAN}, "invalid_value", "loss", ["nan"]),
        (analysis.summary, {"gap": 1}, "unmeasured_metric", "target", ["gap"]),
        (analysis.summary, {"test_accuracy": 90}, "out_of_range", "test_accuracy", ["90"]),
        (analysis.summary, {"where": {"n": 1}}, "key_not_varied", "n", []),
        (
            analysis.speedup,
            {"loss": 1, "baseline": "snyc"},
            "unknown_value",
            "algorithm",
            ["snyc", "dude, sync"],
        ),
        (analysis.winners, {"metric": "gap"}, "unmeasured_metric", "metric", ["'gap'", "loss"]),
        (analysis.crossovers, {"key": "algorithm"}, "key_not_numeric", "algorithm", []),
    ],
)
def test_invalid_argument_is_rejected(function, options, code, key, mentions):
    results = make_results([make_run("dude"), make_run("sync")])
    with raises_analysis_error(code, key=key, mentions=mentions):
        function(results, **options)
