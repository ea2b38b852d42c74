"""Resuming a result directory: growing a study, rejecting changes, and `--replace`."""

import os

import pytest

import analysis
import des
from des.results import atomic_write
from des.simulation.simulation import Simulation
from tests.analysis.helpers import get_messages
from tests.des.study.helpers import DIGITS_STUDY, read_files, run_until
from tests.helpers import RANDOM_WORKERS, assert_same_results, raises_error

STUDY = {
    "replicates": 2,
    "workers": RANDOM_WORKERS,
    "workload": {"kind": "quadratic", "noise": 0.1},
    "step_size": [0.1, 0.2],
    "stop": {"time": 10},
    "vary": {"algorithm": ["dude", {"kind": "fedbuff", "buffer": 2, "label": "buffered"}]},
}
CHANGED_STUDY = STUDY | {
    "step_size": [0.1, 0.3],
    "vary": {"algorithm": ["dude", {"kind": "fedbuff", "buffer": 3, "label": "buffered"}]},
}

PLUGIN_SOURCE = """
import des
from constants import RATE

class Custom(des.Algorithm):
    def on_arrival(self, job):
        self.server.step(job.gradient, RATE)
        self.server.send(job.worker)
"""
INPUT_FILES = {
    "table.csv": "x,y\n1,0\n2,1\n3,1\n",
    "times.csv": "1\n2\n",
    "custom.py": PLUGIN_SOURCE,
    "constants.py": "RATE = 1",
}
SCENARIO_WITH_FILES = {
    "workers": {"a": {"compute": {"kind": "trace", "path": "times.csv"}}},
    "workload": {
        "kind": "logistic",
        "gap": False,
        "data": {"kind": "table", "path": "table.csv", "label": "y"},
    },
    "algorithm": "custom.py:Custom",
    "step_size": 0.1,
    "stop": {"time": 5},
}


@pytest.fixture
def finished_files(working_directory):
    """Run `SCENARIO_WITH_FILES` into out/, and return the files there."""
    for name, text in INPUT_FILES.items():
        (working_directory / name).write_text(text)
    return read_files(des.run(SCENARIO_WITH_FILES, "out").path)


@pytest.fixture
def started_run_ids(monkeypatch):
    """Return a list that collects the ids of the runs started in this process."""
    run_ids = []
    original_init = Simulation.__init__

    def record_runs(simulation, task, *args):
        run_ids.extend(task.runs)
        original_init(simulation, task, *args)

    monkeypatch.setattr(Simulation, "__init__", record_runs)
    return run_ids


def test_grown_study_executes_only_missing_runs(working_directory):
    small_study = DIGITS_STUDY | {
        "replicates": 1,
        "step_size": 0.1,
        "vary": {},
        "algorithm": "dude",
    }
    [run_id] = des.run(small_study, "grown").runs["run"]
    model_path = f"grown/models/{run_id}.npy"
    modified_at = os.stat(model_path).st_mtime_ns
    des.run(DIGITS_STUDY | {"target": {"loss": 1}}, "grown")
    assert os.stat(model_path).st_mtime_ns == modified_at
    assert_same_results("grown", des.run(DIGITS_STUDY, "at once").path)


@pytest.mark.parametrize(
    ("change", "code", "key", "values"),
    [
        ({"stop": {"time": 6}}, "value_changed", "stop.time", ["5.0", "6.0"]),
        ({"optimizer": "adam"}, "value_changed", "optimizer.kind", ["default", "adam"]),
        ({"step_size": 0.2}, "step_size_removed", "step_size", ["0.1"]),
    ],
)
def test_changed_value_is_rejected(working_directory, finished_files, change, code, key, values):
    with raises_error(code, key=key, mentions=values):
        des.run(SCENARIO_WITH_FILES | change, "out")
    assert read_files(working_directory / "out") == finished_files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_name", "text", "code", "key"),
    [
        ("table.csv", "x,y\n1,0\n2,1\n4,1\n", "contents_changed", "workload.data"),
        ("times.csv", "1\n3\n", "contents_changed", "workers.a.compute"),
        ("custom.py", PLUGIN_SOURCE + "\nIS_EDITED = True", "code_changed", "algorithm"),
        ("constants.py", "RATE = 0.25", "code_changed", "algorithm"),
    ],
    ids=["dataset", "trace", "plug-in", "imported module"],
)
def test_changed_file_is_rejected(working_directory, finished_files, file_name, text, code, key):
    (working_directory / file_name).write_text(text)
    with raises_error(code, key=key, mentions=key):
        des.run(SCENARIO_WITH_FILES, "out")
    assert read_files(working_directory / "out") == finished_files


def test_runs_of_an_older_rule_revision_are_rejected(working_directory, monkeypatch):
    scenario = {
        "workers": {"all": {"count": 2, "compute": 1, "leaves_at": [3, 9]}},
        "vary": {"algorithm": ["asgd", "sync"]},
        "stop": {"time": 5},
    }
    with monkeypatch.context() as patch:
        patch.setattr("des.scenario.run_id.get_changed_rules", lambda _: [])
        des.run(scenario, "old")
    expected = read_files(working_directory / "old")
    with raises_error("rule_changed", mentions=["workers that are down", "--out"]):
        des.run(scenario | {"replicates": 2}, "old")
    assert read_files(working_directory / "old") == expected


@pytest.mark.slow
def test_replace_executes_only_changed_runs_and_archives_the_rest(
    working_directory, started_run_ids
):
    for out, scenario in {"original": STUDY, "out": STUDY, "fresh": CHANGED_STUDY}.items():
        des.run(scenario, out)
    with raises_error("step_size_removed", mentions="--replace"):
        des.run(CHANGED_STUDY, "out")

    started_run_ids.clear()
    runs = des.run(CHANGED_STUDY, "out", replace=True).runs
    unchanged_runs = runs.query("algorithm == 'dude' and step_size == 0.1")
    assert set(runs["run"]) - set(started_run_ids) == set(unchanged_runs["run"])
    assert_same_results("out", "fresh")
    assert_same_results(des.Results("out/replaced/1").path, "original")

    des.run(CHANGED_STUDY, "out", replace=True)
    assert not (working_directory / "out/replaced/2").exists()
    des.run(STUDY, "out", replace=True)
    assert_same_results("out", "original")


@pytest.mark.slow
@pytest.mark.parametrize("successful_write_count", range(1, 22, 2))
def test_replace_can_be_resumed_after_a_failed_write(
    working_directory, monkeypatch, successful_write_count
):
    des.run(STUDY, "out")
    original_write = atomic_write.write_atomic
    remaining_writes = iter(range(successful_write_count))

    def write_or_fail(*args):
        if next(remaining_writes, None) is None:
            raise OSError("injected failure")
        original_write(*args)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="injected failure"):
        patch.setattr(atomic_write, "write_atomic", write_or_fail)
        des.run(CHANGED_STUDY, "out", replace=True)
    des.run(CHANGED_STUDY, "out", replace=True)
    des.run(CHANGED_STUDY, "fresh")
    assert_same_results("out", "fresh")
    assert len(des.Results("out/replaced/1").runs) == 8


@pytest.mark.slow
def test_interrupted_request_for_more_seeds_can_be_withdrawn(working_directory):
    expected_answer = analysis.answer(des.run(STUDY, "out"))
    run_until(lambda progress: progress.done > 20, STUDY | {"replicates": 3000}, "out", jobs=1)
    assert "unfinished_study" in get_messages(des.Results("out"))

    results = des.run(STUDY, "out")
    assert results.manifest["complete"]
    assert analysis.answer(results) == expected_answer
    assert results.runs["asked"].sum() == 8
    assert len(results.runs) > 20


def test_directory_without_finished_runs_accepts_any_scenario(working_directory):
    run_until(lambda _: True, STUDY, "out")
    assert len(des.run(CHANGED_STUDY | {"stop": {"time": 5}}, "out").runs) == 8


def test_moving_rows_from_the_test_file_to_the_training_file_is_a_change(working_directory):
    rows = [f"{index % 2} 1:{index}\n" for index in range(8)]
    data = {"kind": "libsvm", "path": "train", "test_path": "test"}
    scenario = {
        "workers": {"all": {"compute": 1}},
        "workload": {"kind": "logistic", "data": data, "gap": False},
        "step_size": 0.1,
        "stop": {"updates": 1},
    }

    def run_with_split(training_row_count):
        (working_directory / "train").write_text("".join(rows[:training_row_count]))
        (working_directory / "test").write_text("".join(rows[training_row_count:]))
        des.run(scenario, "out")

    run_with_split(4)
    run_with_split(4)
    with raises_error("contents_changed", key="workload.data"):
        run_with_split(6)
