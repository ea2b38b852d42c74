"""Writing task updates and results as Parquet parts.

A long task streams its rows to parts that it owns. The rows of short tasks are combined into batch
parts, because a table with thousands of small files is slow to open.
"""

import io
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from des.results import layout, schemas
from des.results.schemas import EventChunk, Row
from des.results.store import ResultStore
from des.simulation.task import Task, TaskResult, TaskUpdate
from workloads.common.type_aliases import Array

EVENTS_PER_PART = 2**16
METRICS_PER_PART = 2**14
_REFRESH_SECONDS = 2.0  # the interval at which a running task rewrites its incomplete parts

# A batch is committed once it exceeds this size, in units of one event row's memory.
_MAX_BATCH_SIZE = 2**17
_METRIC_ROW_SIZE = 10
_PARAMETERS_PER_UNIT = 100
_FILE_BYTES_PER_UNIT = 400

# The commit interval grows with the study's age, so that a long study writes few files.
_MIN_COMMIT_SECONDS = 1
_MAX_COMMIT_SECONDS = 20
_AGE_PER_COMMIT_INTERVAL = 20


class TaskLog:
    """Buffers the events and metrics of one attempt at a task, and streams them to its parts.

    Attributes:
        events: The job records that follow those in full parts.
        metrics: The rows of `metrics` that follow those in full parts.
        has_parts: Whether it has started streaming. If not, `Recorder` adds its rows to a batch.
    """

    def __init__(self, store: ResultStore, task: Task) -> None:
        self.task = task
        self.events: list[Array] = []
        self.metrics: list[dict[str, Any]] = []
        self.has_parts = False
        self._store = store
        self._event_part_index = 0
        self._metric_part_index = 0
        self._refreshed_at = time.monotonic()

    @property
    def event_count(self) -> int:
        """The number of buffered job records."""
        return sum(map(len, self.events))

    def add_update(self, update: TaskUpdate) -> None:
        """Buffer the rows of `update`, and write any parts that are due."""
        self.events += update.events
        self.metrics += update.metrics

        has_full_part = self.event_count >= EVENTS_PER_PART
        if update.result:
            should_flush = self.has_parts or has_full_part
        else:
            should_flush = time.monotonic() - self._refreshed_at > _REFRESH_SECONDS
        if should_flush or has_full_part:
            self.has_parts = True
            self._write_full_event_parts()
        if should_flush:
            self._write_incomplete_parts()

    def discard(self) -> None:
        """Delete the parts of this attempt."""
        if self.has_parts:
            self._store.delete_parts(self.task.name)

    def _write_full_event_parts(self) -> None:
        """Write all full parts of `events`, and buffer the remaining records as one array."""
        if not self.events:
            return
        # NumPy concatenates bytes much faster than structured arrays.
        raw_bytes = np.concatenate([chunk.view(np.uint8) for chunk in self.events])
        records = raw_bytes.view(self.events[0].dtype)
        while len(records) >= EVENTS_PER_PART:
            self._write_event_part(records[:EVENTS_PER_PART])
            self._event_part_index += 1
            records = records[EVENTS_PER_PART:]
        self.events = [records] if len(records) else []

    def _write_incomplete_parts(self) -> None:
        """Write the buffered rows to the current parts, which a later call overwrites."""
        self._refreshed_at = time.monotonic()
        if self.events:
            self._write_event_part(self.events[0])
        if self.metrics:
            table = _build_metrics_table(self._store, self.metrics)
            self._store.write_part("metrics", self.task.name, self._metric_part_index, table)
        if len(self.metrics) >= METRICS_PER_PART:
            self.metrics = []
            self._metric_part_index += 1

    def _write_event_part(self, records: Array) -> None:
        first_sequence = self._event_part_index * EVENTS_PER_PART
        table = schemas.build_events_table([(self.task.timeline_id, first_sequence, records)])
        self._store.write_part("events", self.task.name, self._event_part_index, table)


class _FinishedTask(NamedTuple):
    log: TaskLog
    result: TaskResult

    def estimate_size(self) -> int:
        """Estimate the memory that it holds, in the units of `_MAX_BATCH_SIZE`."""
        parameter_count = sum(model.size for model in self.result.models.values())
        file_bytes = sum(map(len, self.result.files.values()))
        worker_row_count = self.log.task.config.worker_count * len(self.result.runs)
        return (
            self.log.event_count
            + _METRIC_ROW_SIZE * len(self.log.metrics)
            + parameter_count // _PARAMETERS_PER_UNIT
            + file_bytes // _FILE_BYTES_PER_UNIT
            + worker_row_count
        )


class Recorder:
    """Collects finished and failed tasks, and commits them in batches. It is thread-safe."""

    def __init__(self, store: ResultStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._finished_tasks: list[_FinishedTask] = []
        self._failed_runs: dict[str, dict[str, Any]] = {}
        self._batch_size = 0
        self._tracebacks: dict[str, None] = {}  # an ordered set, over all batches
        self._started_at = time.monotonic()
        self._committed_at = self._started_at

    @property
    def is_commit_due(self) -> bool:
        if not (self._finished_tasks or self._failed_runs):
            return False
        now = time.monotonic()
        interval = (now - self._started_at) / _AGE_PER_COMMIT_INTERVAL
        interval = min(max(interval, _MIN_COMMIT_SECONDS), _MAX_COMMIT_SECONDS)
        return now - self._committed_at > interval

    def record_result(self, log: TaskLog, result: TaskResult) -> None:
        """Add a finished task to the batch, and commit the batch if it is full."""
        finished_task = _FinishedTask(log, result)
        with self._lock:
            self._finished_tasks.append(finished_task)
            self._batch_size += finished_task.estimate_size()
        if self._batch_size > _MAX_BATCH_SIZE:
            schemas.release_memory()
            self.commit()
            result.tables.clear()  # The task's last update stays referenced after the study ends.
            schemas.release_memory()

    def record_failure(self, task: Task, summary: str, traceback: str) -> None:
        """Add a row with `stop_reason="failed"` to the batch for each run of `task`."""
        with self._lock:
            self._tracebacks[traceback] = None
            for run_id, step_size in task.runs.items():
                self._failed_runs[run_id] = {
                    "stop_reason": "failed",
                    "stop_detail": summary,
                    "step_size": None if callable(step_size) else step_size,
                }

    def commit(self) -> None:
        """Write and commit the batch. If that raises, the batch is lost and its runs run again."""
        with self._lock:
            finished_tasks = self._finished_tasks
            failed_runs = self._failed_runs
            self._finished_tasks = []
            self._failed_runs = {}
            self._batch_size = 0
            if failed_runs:
                self._store.write_file(layout.FAILURES_FILE, "\n".join(self._tracebacks))
            if finished_tasks or failed_runs:
                self._commit_batch(finished_tasks, failed_runs)
            self._committed_at = time.monotonic()

    def _commit_batch(
        self, finished_tasks: list[_FinishedTask], failed_runs: dict[str, dict[str, Any]]
    ) -> None:
        batch_name = self._store.get_next_batch_name()
        # An earlier commit under this name may have been interrupted by a full disk.
        self._store.delete_parts(batch_name)
        runs: dict[str, dict[str, Any]] = {}
        for _, result in finished_tasks:
            self._write_models(result)
            runs |= result.runs
        for table_name, table in self._build_batch_tables(finished_tasks).items():
            self._store.write_part(table_name, batch_name, 0, table)

        tasks = [log.task for log, _ in finished_tasks]
        logging_tasks = [task for task in tasks if task.should_log_timeline]
        self._store.commit(
            runs=runs | failed_runs,
            owners=[batch_name, *(task.name for task in tasks)],
            logged_timelines={task.timeline_id: task.final_evaluation for task in logging_tasks},
            timelines_without_events={
                task.timeline_id for task in logging_tasks if not task.config.events
            },
        )

    def _write_models(self, result: TaskResult) -> None:
        for run_id, weights in result.models.items():
            buffer = io.BytesIO()
            np.save(buffer, weights)
            self._store.write_file(layout.get_weights_path(run_id), buffer.getvalue())
        for file_name, content in result.files.items():
            self._store.write_file(Path(layout.MODELS_DIRECTORY, file_name), content)

    def _build_batch_tables(self, finished_tasks: list[_FinishedTask]) -> dict[str, pa.Table]:
        """Return, by table name, the rows of `finished_tasks` that are not in any part yet."""
        event_chunks: list[EventChunk] = []
        metric_rows: list[Row] = []
        worker_chunks = defaultdict(list)
        for log, result in finished_tasks:
            if not log.has_parts:
                first_sequence = 0
                for records in log.events:
                    event_chunks.append((log.task.timeline_id, first_sequence, records))
                    first_sequence += len(records)
                metric_rows += log.metrics
            for table_name, chunk in result.tables.items():
                worker_chunks[table_name].append(chunk)

        tables = {
            table_name: schemas.build_worker_table(table_name, chunks)
            for table_name, chunks in worker_chunks.items()
        }
        if event_chunks:
            tables["events"] = schemas.build_events_table(event_chunks)
        if metric_rows:
            tables["metrics"] = _build_metrics_table(self._store, metric_rows)
        return tables


def _build_metrics_table(store: ResultStore, rows: Sequence[Row]) -> pa.Table:
    return pa.Table.from_pylist(rows, store.get_schema("metrics"))
