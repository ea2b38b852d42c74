"""The stored form of a threshold criterion."""

import json

import pytest

from analysis.study.study_view import StudyView
from analysis.threshold.bisection import SearchRange
from analysis.threshold.criterion import ThresholdCriterion
from tests.analysis.helpers import raises_analysis_error
from tests.analysis.result_builders import make_results, make_run


def make_study_view(path):
    runs = [make_run(label, k=k) for label in ("dude", "sync") for k in (1.0, 2.0)]
    return StudyView(make_results(runs, path, varied=["k"]))


def test_criterion_is_saved_and_loaded_in_the_released_format(tmp_path):
    search_range = SearchRange(1, 2, is_integer=False, tolerance=0.05, unit_factor=8)
    criterion = ThresholdCriterion("k", search_range, "loss", algorithms=("dude", "sync"))
    criterion.save(tmp_path)
    assert json.loads((tmp_path / "find.json").read_text()) == {
        "key": "k",
        "span": {"low": 1, "high": 2, "is_whole": False, "within": 0.05, "per_unit": 8},
        "metric": "loss",
        "level": None,
        "rivals": ["dude", "sync"],
    }
    assert ThresholdCriterion.from_study_view(make_study_view(tmp_path)) == criterion


@pytest.mark.parametrize("text", ["{", "[]", '{"key": "k"}'])
def test_corrupt_file_is_rejected(tmp_path, text):
    (tmp_path / "find.json").write_text(text)
    with raises_analysis_error("corrupt_file", mentions="find.json"):
        ThresholdCriterion.from_study_view(make_study_view(tmp_path))
