"""Line styles are distinct within a study, and stable across studies."""

import pytest
from matplotlib.colors import to_hex

import analysis
from analysis.figures.styles import build_algorithm_styles
from analysis.study.study_view import StudyView
from des.algorithms import BUILT_IN_ALGORITHMS
from tests.analysis.helpers import draw_plot
from tests.analysis.result_builders import make_results, make_run


def build_styles(*labels):
    return build_algorithm_styles(StudyView(make_results([make_run(label) for label in labels])))


def test_algorithms_are_distinguishable_without_color():
    labels = [*BUILT_IN_ALGORITHMS, "fedbuff(buffer=2)", "dude(wait_for=3)", "custom"]
    pairs = {(style["linestyle"], style["marker"]) for style in build_styles(*labels).values()}
    assert len(pairs) == len(labels)


@pytest.mark.slow
def test_built_in_algorithm_has_same_dashes_and_marker_in_every_study():
    expected_styles = build_styles(*BUILT_IN_ALGORITHMS)
    for kind in BUILT_IN_ALGORITHMS:
        label = f"{kind}(x=1)"
        actual = build_styles("a", label)[label]
        assert actual | {"color": None} == expected_styles[kind] | {"color": None}


@pytest.mark.parametrize(
    "labels", [("asgd", "sync", "first", "second"), (*BUILT_IN_ALGORITHMS, *map(str, range(40)))]
)
def test_colors_are_unique(labels):
    styles = build_styles(*labels)
    assert len({to_hex(style["color"]) for style in styles.values()}) == len(labels)
    assert styles["sync"]["color"] == build_styles("sync")["sync"]["color"]


def test_styles_do_not_depend_on_the_selection():
    results = make_results([make_run("a"), make_run("b")])
    ax = draw_plot(analysis.plot_convergence, results, where={"algorithm": "b"})
    assert to_hex(ax.lines[0].get_color()) == to_hex(build_styles("a", "b")["b"]["color"])
