"""Mean learning curves."""

import pytest

from analysis.stats.curves import compute_mean_curve
from analysis.study.study_view import StudyView
from tests.analysis.result_builders import INF, make_failed_run, make_results, make_run


@pytest.mark.parametrize(
    ("second_run", "expected"),
    [
        (make_run(seed=2, curve={0: 4.0, 4: 0.0}), {0: 3, 2: 1.5, 4: 0.5}),
        (make_run(seed=2, curve={0: 4.0, 2: 9.0, 4: INF}), {0: 3, 2: 5}),
        (make_run(seed=2, curve={0: 4.0, 2: 3.0}, stop_reason="stalled"), {0: 3, 2: 2, 4: 2}),
        (make_failed_run(seed=2), {}),
    ],
    ids=["interpolated", "diverged", "stalled", "failed"],
)
def test_every_point_of_a_mean_curve_includes_all_seeds(second_run, expected):
    study_view = StudyView(make_results([make_run(curve={0: 2.0, 2: 1.0, 4: 1.0}), second_run]))
    assert compute_mean_curve(study_view, 0, "evaluated_at", "loss")["mean"].to_dict() == expected
