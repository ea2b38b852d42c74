"""The figure of learning curves."""

import pytest

import analysis
from tests.analysis.helpers import draw_plot, get_legend_labels
from tests.analysis.result_builders import INF, make_results, make_run, make_seed_runs


@pytest.mark.parametrize(("x", "last_x"), [("time", 10), ("updates", 10), ("gradients", 20)])
def test_convergence_shows_mean_and_band_despite_a_diverged_run(x, last_x):
    runs = make_seed_runs("dude", curve=[{0: 2.0, 10: 1.0}, {0: 2.0, 10: 0.5}])
    runs.append(make_run("asgd", curve={0: 2.0, 5: 1e5, 10: INF}))
    ax = draw_plot(analysis.plot_convergence, make_results(runs), x=x)
    assert ax.lines[1].get_xydata().tolist() == [[0, 2], [last_x, 0.75]]
    assert set(ax.collections[1].get_paths()[0].vertices[:, 1]) == {0.5, 1, 2}
    assert get_legend_labels(ax) == ["asgd, 1/1 diverged", "dude"]
    assert ax.get_ylim()[1] < 5
