"""The sweep figure and the map of winners."""

import numpy as np
from pytest import approx

import analysis
from analysis.figures.canvas import describe_missing_value
from tests.analysis.helpers import draw_plot, get_legend_labels
from tests.analysis.result_builders import (
    TARGET,
    add_diverging_neighbors,
    make_results,
    make_run,
    make_seed_runs,
)


def test_sweep_marks_crossovers_bounds_and_missing_values():
    runs = [make_run("dude", k=k, drop_time=time) for k, time in [(1.0, 40), (2.0, 10), (3.0, 20)]]
    runs += [
        make_run("sync", k=k, drop_time=20, loss=loss)
        for k, loss in [(1.0, 0.5), (2.0, 0.5), (3.0, 0.9)]
    ]
    results = make_results(runs, varied=["k"], target=TARGET)

    ax = draw_plot(analysis.plot_sweep, results, "k", "sync")
    assert list(ax.lines[0].get_ydata()) == approx([0.5, 2, np.nan], nan_ok=True)
    crossovers = [line.get_xydata().tolist() for line in ax.lines if line.get_marker() == "X"]
    assert crossovers == [[[1.5, 1]]]
    # At k = 3, sync is censored at 100 s, so the speed-up is at least 5.
    assert any(np.allclose(line.get_xydata(), [3, 5]) for line in ax.lines if len(line.get_xdata()))

    last_label = get_legend_labels(draw_plot(analysis.plot_sweep, results))[-1]
    assert describe_missing_value("time_to_target") in last_label.replace("\n", " ")


def test_winner_map_parenthesizes_a_leader_that_is_no_winner():
    dude_losses = {(1.0, "p"): [0.1] * 3, (2.0, "p"): [0.9] * 3, (1.0, "q"): [0.1, 0.4, 0.9]}
    runs = []
    for (x, y), losses in dude_losses.items():
        runs += make_seed_runs("dude", loss=losses, x=x, y=y)
        runs += make_seed_runs("sync", loss=[0.5] * 3, x=x, y=y)
    results = make_results(add_diverging_neighbors(runs), varied=["x", "y"])
    ax = draw_plot(analysis.plot_winners, results)
    cell_labels = {text.xy: text.get_text() for text in ax.texts}
    assert cell_labels == {(0, 0): "dude", (1, 0): "sync", (0, 1): "(dude)"}
