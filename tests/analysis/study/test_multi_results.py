"""Several result directories, read as one study."""

import re
import shutil

import pandas as pd
import pytest

import analysis
import des
from tests.analysis.helpers import get_messages, raises_analysis_error
from tests.helpers import RANDOM_WORKERS, ROOT

BASE_SCENARIO = {
    "replicates": 3,
    "workers": RANDOM_WORKERS,
    "workload": {"kind": "quadratic", "noise": 0.1},
    "step_size": [0.01, 0.1],
    "stop": {"time": 10},
}
SLOWDOWN = "workers.slow.slowdown"
HANDLING_TIME = "server.handling_time"
BOTH_ALGORITHMS = {"vary": {"algorithm": ["asgd", "dude"]}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "combined"),
    [
        ({"algorithm": "asgd"}, {"algorithm": "dude"}, BOTH_ALGORITHMS),
        ({"algorithm": "asgd"}, BOTH_ALGORITHMS, BOTH_ALGORITHMS),
        ({}, {"seed": 3}, {"replicates": 5}),
        ({}, {"step_size": 0.2}, {"step_size": [0.01, 0.1, 0.2]}),
        ({}, {"vary": {SLOWDOWN: [1, 2]}}, {"vary": {SLOWDOWN: [1, 2, 4]}}),
        (
            {"server": {"handling_time": 0.5}},
            {"vary": {HANDLING_TIME: [1]}},
            {"vary": {HANDLING_TIME: [0.5, 1]}},
        ),
        ({}, {"vary": {"optimizer": ["adam"]}}, {"vary": {"optimizer": ["adam", "sgd"]}}),
    ],
    ids=["algorithms", "shared runs", "seeds", "step sizes", "numbers", "short form", "strings"],
)
def test_merged_directories_equal_the_combined_study(working_directory, first, second, combined):
    parts = [des.run(BASE_SCENARIO | first, "first"), des.run(BASE_SCENARIO | second, "second")]
    expected = des.run(BASE_SCENARIO | combined, "combined")
    for build_table in (analysis.summary, analysis.winners, analysis.timing, analysis.by_worker):
        pd.testing.assert_frame_equal(build_table(parts), build_table(expected))


def test_tuned_option_at_its_default_is_not_another_algorithm(working_directory):
    for name, values in {"a": [0, 0.5], "b": [0.9]}.items():
        optimizer = {"kind": "sgd", "momentum": {"tune": values}}
        des.run(BASE_SCENARIO | {"replicates": 1, "optimizer": optimizer}, name)
    assert analysis.step_sizes(["a", "b"])["algorithm"].tolist() == ["dude"] * 6


@pytest.mark.slow
def test_incomparable_directories_become_separate_cases(working_directory, run_cli):
    des.run(BASE_SCENARIO, "a")
    des.run(BASE_SCENARIO | {"algorithm": "asgd"}, "b")
    des.run(BASE_SCENARIO | {"algorithm": "sync", "stop": {"time": 99}}, "c")
    table = analysis.winners(["a", "b", "c"])
    assert table[["folder", "verdict"]].to_numpy().tolist() == [
        ["a + b", "untuned"],
        ["c", "no rival"],
    ]
    warning = get_messages(["a", "b", "c"])["incomparable_sources"]
    assert re.search(r"stop\.time\D+10\b.*\b99\b", warning)
    assert warning in " ".join(run_cli("summary", "a", "b", "c").stdout.split())
    for arguments in (["report", "a", "c"], ["plot", "a", "b", "staleness"], ["trace", "b", "a"]):
        assert run_cli(*arguments).returncode == 0


def test_different_algorithms_with_one_label_are_not_pooled(working_directory):
    des.run(BASE_SCENARIO, "x/out")
    des.run(BASE_SCENARIO | {"optimizer": "adam"}, "y/out")
    table = analysis.summary(["x/out", "y/out"])
    assert table[["algorithm", "seeds"]].to_numpy().tolist() == [
        ["dude in x/out", 3],
        ["dude in y/out", 3],
    ]


def test_conflicting_targets_require_an_override(working_directory):
    sources = [des.run(BASE_SCENARIO | {"target": {"gap": gap}}, f"out{gap}") for gap in (0.1, 0.2)]
    with raises_analysis_error("conflicting_sources", key="target"):
        analysis.summary(sources)
    assert analysis.summary(sources, gap=1e9)["reached"].tolist() == [3]


def test_format_1_directory_merges_with_current_format(working_directory):
    shutil.copytree(ROOT / "tests/des/results/format-1", "old")
    new_results = des.run(des.Scenario.load("old/scenario.yaml", {"seed": 2}), "new")
    assert set(analysis.summary(["old", new_results])["seeds"]) == {2}
