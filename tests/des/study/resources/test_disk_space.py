"""Rejecting a study whose event log exceeds the free disk space, and continuing without events."""

import re
from pathlib import Path

import pytest

import analysis
import des
from des.study.resources import disk_space
from tests.helpers import RANDOM_WORKERS, make_constant_workers, raises_error

STUDY = {"workers": RANDOM_WORKERS, "algorithm": "asgd", "stop": {"time": 2000}}
STUDY_WITHOUT_EVENTS = STUDY | {"events": False}


@pytest.fixture
def set_free_bytes(working_directory, monkeypatch):
    """Return a function that sets the free disk space that studies see."""
    return lambda size: monkeypatch.setattr(disk_space, "get_free_disk_bytes", lambda _: size)


def get_event_log_bytes(out):
    return sum(path.stat().st_size for path in Path(out, "events").iterdir())


@pytest.mark.slow
def test_petabyte_log_is_rejected_before_anything_is_written(working_directory, run_cli):
    (working_directory / "s.yaml").write_text(
        "workers: {a: {count: 100, compute: {kind: exponential, mean: 1ms}}}\n"
        "algorithm: asgd\nreplicates: 100\nstop: {time: 1e8}"
    )
    run_result = run_cli("run", "s.yaml")
    assert (run_result.returncode, run_result.error.code) == (2, "events_exceed_disk")
    assert not (working_directory / "results").exists()
    assert "`events: false`" in run_result.stderr
    [size] = re.findall(r"[\d.,]+ PB", run_result.stderr)
    warning = run_cli("check", "s.yaml").stdout.splitlines()[-1]
    assert size in warning
    assert "`events: false`" in warning


def test_only_the_logs_of_missing_timelines_count(set_free_bytes):
    des.run(STUDY, "out")
    set_free_bytes(1.5 * get_event_log_bytes("out"))
    des.run(STUDY | {"replicates": 2}, "out")
    with raises_error("events_exceed_disk", key="events"):
        des.run(STUDY | {"replicates": 4}, "out")
    assert des.Results("out").manifest["complete"]


def test_log_is_measured_when_waiting_workers_make_the_bound_too_high(set_free_bytes):
    set_free_bytes(10**6)  # The upper bound is 450 MB.
    scenario = {
        "workers": make_constant_workers(0.001, 100),
        "algorithm": "sync",
        "stop": {"time": 10**4},
    }
    assert len(des.run(scenario, "out").events) < 300


def test_uncommitted_parts_count_as_free_space(set_free_bytes):
    des.run(STUDY, "out")
    uncommitted_part = Path("out/events/0123456789ab-000000.parquet")
    uncommitted_part.write_bytes(bytes(2 * get_event_log_bytes("out")))
    set_free_bytes(0)
    assert len(des.run(STUDY | {"replicates": 2}, "out").runs) == 2


@pytest.mark.slow
def test_directory_can_be_resumed_without_events(set_free_bytes, run_cli):
    first_results = des.run(STUDY, "out")
    first_run_id = first_results.runs["run"][0]
    event_count = len(first_results.events)

    set_free_bytes(1000)
    results = des.run(STUDY_WITHOUT_EVENTS | {"replicates": 2}, "out")
    assert results.runs["run"][0] == first_run_id
    assert results.runs["has_events"].tolist() == [True, False]
    assert (len(results.events), len(results.workers)) == (event_count, 10)
    assert analysis.timing(results).filter(like="p99").isna().all(axis=None)
    assert run_cli("trace", "out", "--seed", 1).returncode == 0
    trace_error = run_cli("trace", "out", "--seed", 2).error
    assert trace_error.code == "no_events"
    assert "seed 2" in str(trace_error)
    assert "asgd" in str(trace_error)

    set_free_bytes(10**9)
    assert analysis.timing(des.run(STUDY, "out")).filter(like="p99").notna().any(axis=None)
    with raises_error("events_not_recorded", key="events", mentions=["seed 2", "--replace"]):
        des.run(STUDY | {"replicates": 2}, "out")
    results = des.run(STUDY | {"replicates": 2}, "out", replace=True)
    assert results.runs["has_events"].all()
    assert results.events["timeline"].nunique() == 2


@pytest.mark.slow
def test_analysis_counts_a_run_with_and_without_events_once(working_directory):
    des.run(STUDY, "with")
    des.run(STUDY_WITHOUT_EVENTS | {"replicates": 2}, "without")
    assert analysis.summary(["with", "without"])["seeds"].tolist() == [2]
