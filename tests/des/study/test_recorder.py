"""Streaming parts, and committing batches."""

import errno
import os

import numpy as np
import pytest

import des
from des.results.store import ResultStore
from des.simulation.simulation import Simulation
from des.simulation.task import Task
from des.study import recorder
from des.study.executors import task_runner
from des.study.plan import Study
from des.study.recorder import Recorder, TaskLog
from des.study.resume import StudyManifest
from des.study.run_queue import RunQueue
from tests.helpers import RANDOM_WORKERS, assert_same_results, make_constant_workers


def test_long_log_is_written_in_several_parts(working_directory, monkeypatch):
    scenario = {
        "workers": RANDOM_WORKERS,
        "stop": {"updates": 5000},
        "evaluate": {"every_updates": 9},
    }
    des.run(scenario, "batched")
    monkeypatch.setattr(recorder, "EVENTS_PER_PART", 700)
    monkeypatch.setattr(recorder, "METRICS_PER_PART", 100)
    monkeypatch.setattr(recorder, "_REFRESH_SECONDS", 0)
    monkeypatch.setattr(task_runner, "REPORT_SECONDS", 0)
    events = des.run(scenario, "streamed").events
    assert len(os.listdir("streamed/events")) == 1 + 8  # the schema part and the data parts
    assert events["sequence"].tolist() == list(range(len(events)))
    assert_same_results("batched", "streamed")


def test_interrupted_commit_duplicates_no_row(working_directory, monkeypatch):
    scenario = {"workers": make_constant_workers(1), "stop": {"time": 9}}
    study = Study(des.Scenario(scenario))
    manifest = StudyManifest(
        study, RunQueue(study), working_directory / "out", should_replace=False
    )
    store = ResultStore(working_directory / "out", manifest)
    store.open(lambda: {"versions": {}})
    [(run_id, spec)] = study.runs.items()
    task = Task(spec.timeline, spec.prepared_config.config, spec.seed, {run_id: None})
    update = Simulation(task, None, lambda: None).advance(np.inf)
    log = TaskLog(store, task)
    log.add_update(update)

    original_write_part = ResultStore.write_part
    pending_errors = [OSError(errno.ENOSPC, "full")]

    def write_part_or_fail_once(self, table_name, *args):
        if table_name == "metrics" and pending_errors:
            raise pending_errors.pop()
        original_write_part(self, table_name, *args)

    monkeypatch.setattr(ResultStore, "write_part", write_part_or_fail_once)
    task_recorder = Recorder(store)
    task_recorder.record_result(log, update.result)
    with pytest.raises(OSError):
        task_recorder.commit()
    # This commit reuses the batch name of the parts that the failed one left.
    task_recorder.record_failure(task, "summary", "")
    task_recorder.commit()
    store.close()
    assert len(des.run(scenario, "out").events) == 10
