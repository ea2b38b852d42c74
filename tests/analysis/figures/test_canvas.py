"""The layout that all figures share."""

import analysis
from tests.analysis.helpers import draw_plot
from tests.analysis.result_builders import make_results, make_run


def test_long_legend_stays_inside_the_figure():
    runs = [make_run(f"fedbuff(buffer={size}, staleness_exponent=0.5)") for size in range(15)]
    ax = draw_plot(analysis.plot_convergence, make_results(runs))
    ax.figure.draw_without_rendering()
    legend_box = ax.get_legend().get_window_extent()
    assert ax.figure.bbox.contains(*legend_box.p0)
    assert ax.figure.bbox.contains(*legend_box.p1)
