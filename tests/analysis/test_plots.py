"""Argument validation of the public figures."""

import pytest

import analysis
from tests.analysis.helpers import draw_plot, raises_analysis_error
from tests.analysis.result_builders import make_results, make_run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options", "code", "key", "mentions"),
    [
        (analysis.plot_sweep, {}, "missing_varied_key", None, ["1"]),
        (analysis.plot_winners, {}, "missing_varied_key", None, ["2"]),
        (analysis.plot_convergence, {"x": "epochs"}, "invalid_value", "x", ["gradients"]),
        (analysis.plot_convergence, {"metric": "gap"}, "unmeasured_metric", "metric", ["loss"]),
        (analysis.plot_staleness, {}, "no_events", None, ["events: true"]),
        (analysis.plot_timeline, {}, "no_events", None, ["events: true"]),
        (analysis.plot_timeline, {"seed": 7}, "unknown_seed", "seed", ["7"]),
        (analysis.plot_timeline, {"start": 1e9}, "out_of_range", "start", ["10 s"]),
        (analysis.plot_labels, {}, "no_class_labels", None, []),
    ],
)
def test_unavailable_figure_is_rejected(tmp_path, function, options, code, key, mentions):
    results = make_results([make_run()], tmp_path)
    with raises_analysis_error(code, key=key, mentions=mentions):
        draw_plot(function, results, **options)
