"""Runs one task incrementally, by alternating between its timeline and its trainer."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.npyio import NpzFile

from des.engine.backend import Backend
from des.server.termination import StopRun
from des.simulation.problem_factory import build_problem
from des.simulation.task import Columns, Row, Task, TaskResult, TaskUpdate
from des.simulation.timeline import Timeline
from des.simulation.trainer import RUN_INDEX_KEY, Trainer, read_checkpoint_header
from des.simulation.versions import format_run_versions
from workloads.common.errors import CodedError
from workloads.data import Dataset
from workloads.models.problem import Problem

# A segment is the part of the timeline that is simulated between two executions of the tape. Its
# size changes no result, so it adapts to the machine's speed.
_TARGET_SEGMENT_SECONDS = 0.2
_MIN_SEGMENT_EVENTS = 2
_MAX_SEGMENT_EVENTS = 2**13
_INITIAL_SEGMENT_STEPS = 64  # local steps, as if each event were a job
_MAX_SEGMENT_STEPS = 2**15
_MIN_SEGMENT_STEPS_PER_EXTRA_JOB = 4  # for each parallel job but the first, so no thread idles
_MAX_FILL_EVENTS_PER_JOB = 8
_MIN_SEGMENT_GROWTH = 0.5
_MAX_SEGMENT_GROWTH = 4
# Above this, flushing the job log for every update costs too much, and its windows fill quickly.
_MAX_WORKERS_FOR_FLUSH = 1000


class ReplayMismatchError(CodedError, RuntimeError):
    """Replaying a timeline did not reach the state that its checkpoint records."""


class Simulation:
    """The running state of `task`. `heartbeat` is called regularly, and may raise to cancel it."""

    def __init__(
        self, task: Task, dataset: Dataset | None, heartbeat: Callable[[], object]
    ) -> None:
        self.task = task
        self._heartbeat = heartbeat
        self._problem: Problem | None = None
        self._trainer: Trainer | None = None
        self._step_sizes: list[float] = []  # by run index; empty if there is no trainer
        config = task.config
        if config.workload:
            backend = Backend(task.mode, task.thread_count, heartbeat)
            self._problem = build_problem(config, task.seed, dataset, backend.array_backend)
        self._timeline = Timeline(
            config, task.seed, self._problem, should_record_tape=bool(task.runs)
        )
        if self._problem and task.runs:
            self._step_sizes = _resolve_step_sizes(task, self._problem)
            self._trainer = Trainer(
                backend,
                config,
                task.seed,
                self._problem,
                self._step_sizes,
                self._timeline.tape,
                task.estimated_slot_count,
                list(task.runs),
            )

        steps_per_job = self._timeline.max_local_steps if self._trainer else 1
        extra_job_count = self._trainer.parallel_job_count - 1 if self._trainer else 0
        self._min_segment_event_count = max(
            _MIN_SEGMENT_STEPS_PER_EXTRA_JOB * extra_job_count // steps_per_job, _MIN_SEGMENT_EVENTS
        )
        self._max_segment_event_count = min(
            max(_MAX_SEGMENT_STEPS // steps_per_job, 1), _MAX_SEGMENT_EVENTS
        )
        self._segment_event_count = max(
            _INITIAL_SEGMENT_STEPS // steps_per_job, _MIN_SEGMENT_EVENTS
        )
        self._previous_segment_event_count = self._segment_event_count
        self._reported_row_count = 0  # of the `metrics` table
        self._pending_checkpoint: NpzFile | None = None  # until the replay reaches it
        self._checkpoint_header: dict[str, Any] = {}

    def load_checkpoint(self, checkpoint: Path | IO[bytes]) -> None:
        """Make `advance` resume from `checkpoint`.

        SimPy's processes cannot be serialized, so `advance` first replays the timeline up to the
        checkpoint, without executing the tape.
        """
        archive = np.load(checkpoint, allow_pickle=False)
        self._pending_checkpoint = archive
        self._checkpoint_header = read_checkpoint_header(archive)

    @property
    def can_save_checkpoint(self) -> bool:
        has_active_runs = self._trainer is not None and bool(self._trainer.active_run_indices)
        is_replaying = self._pending_checkpoint is not None
        return has_active_runs and not is_replaying and not self._timeline.stop_signal

    def save_checkpoint(self, file: IO[bytes]) -> None:
        """Write a checkpoint to `file`. This requires `can_save_checkpoint`."""
        assert self._trainer
        header = {
            "events": self._timeline.event_count,
            "position": self._timeline.version_and_time_ns,
            "runs": list(self.task.runs),
        }
        self._trainer.save_checkpoint(file, header)

    def advance(self, wall_seconds: float) -> TaskUpdate:
        """Run for about `wall_seconds`, and at least one segment, and return the new output."""
        timeline = self._timeline
        deadline = time.monotonic() + wall_seconds
        while not timeline.stop_signal:
            self._heartbeat()
            if self._pending_checkpoint is None:
                self._run_segment()
            else:
                self._replay_segment(self._pending_checkpoint)
            if time.monotonic() >= deadline:
                break
        config = self.task.config
        job_records = timeline.drain_job_records(config.worker_count <= _MAX_WORKERS_FOR_FLUSH)
        events = job_records if self.task.should_log_timeline and config.events else []
        result = self._build_result() if timeline.stop_signal else None
        return TaskUpdate(timeline.progress, events, self._take_new_metrics(), result)

    def measure_throughput(self, wall_seconds: float) -> float:
        """Return the gradients per second over `wall_seconds`, after a warm-up of half that.

        This disables evaluation, so the simulation cannot be used afterwards.
        """
        assert self._trainer
        timeline = self._timeline
        self._trainer.is_evaluation_enabled = False
        self._segment_event_count = _MIN_SEGMENT_EVENTS
        for duration in (wall_seconds / 2, wall_seconds):
            start_time = time.monotonic()
            initial_count = timeline.gradient_count
            while not timeline.stop_signal and (
                time.monotonic() < start_time + duration or timeline.gradient_count == initial_count
            ):
                self._run_segment()
            self._trainer.get_models()  # waits for the asynchronous execution
            throughput = (timeline.gradient_count - initial_count) / (time.monotonic() - start_time)
            if timeline.stop_signal:
                break
        return throughput

    def _replay_segment(self, checkpoint: NpzFile) -> None:
        """Advance the timeline towards `checkpoint`, and restore the trainer on reaching it."""
        timeline = self._timeline
        saved_event_count = self._checkpoint_header["events"]
        saved_position = tuple(self._checkpoint_header["position"])
        remaining_event_count = saved_event_count - timeline.event_count
        timeline.advance(min(self._max_segment_event_count, remaining_event_count))
        timeline.tape.take_segment()  # discarded: the checkpoint holds its results
        is_complete = timeline.event_count == saved_event_count
        if timeline.stop_signal or (is_complete and timeline.version_and_time_ns != saved_position):
            raise ReplayMismatchError(
                f"the replay differs from the checkpoint: (version, time in ns) is "
                f"{timeline.version_and_time_ns}, expected {saved_position}; "
                "use server.rng for randomness",
                code="replay_mismatch",
            )
        if is_complete and self._trainer:
            with checkpoint:
                self._trainer.restore_checkpoint(checkpoint)
            self._pending_checkpoint = None

    def _run_segment(self) -> None:
        """Simulate one segment, and execute its part of the tape."""
        timeline = self._timeline
        start_time = time.monotonic()
        initial_point_count = len(timeline.evaluation_points)
        try:
            timeline.tape.execute_call = self._trainer.execute_call if self._trainer else None
            timeline.advance(min(self._segment_event_count, self._max_segment_event_count))
            if self._trainer:
                self._fill_gradient_batch(self._trainer.parallel_job_count, initial_point_count)
        finally:
            # The timeline has reference cycles, which must not keep the arena alive.
            timeline.tape.execute_call = None
        if self._trainer:
            self._trainer.execute_tape()
            if timeline.stop_signal:
                self._trainer.finalize_metrics(timeline.evaluation_points[-1])
        if timeline.is_paused(initial_point_count):
            self._stop_if_runs_ended()
        else:  # only a full segment has a representative duration
            self._adapt_segment_size(time.monotonic() - start_time)

    def _fill_gradient_batch(self, batch_size: int, initial_point_count: int) -> None:
        """Extend the segment until it has a multiple of `batch_size` local step sequences.

        Otherwise a segment with a few long jobs would leave threads idle.
        """
        timeline = self._timeline
        for _ in range(_MAX_FILL_EVENTS_PER_JOB * min(batch_size, self._max_segment_event_count)):
            if timeline.stop_signal or timeline.is_paused(initial_point_count):
                return
            if len(timeline.tape.step_sequences) % batch_size == 0:
                return
            timeline.advance(1)

    def _adapt_segment_size(self, elapsed_seconds: float) -> None:
        """Choose the next segment's size, given that the latest took `elapsed_seconds`."""
        ideal_growth = _TARGET_SEGMENT_SECONDS / max(elapsed_seconds, 1e-6)
        growth = min(max(ideal_growth, _MIN_SEGMENT_GROWTH), _MAX_SEGMENT_GROWTH)
        # The tape is executed asynchronously, so the time may be that of the previous segment.
        measured_count = min(self._segment_event_count, self._previous_segment_event_count)
        self._previous_segment_event_count = self._segment_event_count
        self._segment_event_count = int(
            min(max(measured_count * growth, self._min_segment_event_count), _MAX_SEGMENT_EVENTS)
        )

    def _stop_if_runs_ended(self) -> None:
        """Stop the timeline if no run is active, or if it has reached `task.final_evaluation`."""
        timeline = self._timeline
        if self._trainer:
            has_ended = not self._trainer.active_run_indices
        else:
            has_ended = timeline.evaluation_points[-1].key == self.task.final_evaluation
        if has_ended and not timeline.stop_signal:
            timeline.stop(StopRun("target"))

    def _get_metric_rows(self, start_index: int) -> list[Row]:
        """Return the final metric rows from `start_index` on, each with its run index."""
        if self._trainer:
            return self._trainer.final_metric_rows[start_index:]
        points = self._timeline.evaluation_points[start_index:] if self.task.runs else []
        return [{RUN_INDEX_KEY: 0, **point._asdict()} for point in points]

    def _take_new_metrics(self) -> list[Row]:
        """Return the rows of the `metrics` table that have not been reported."""
        run_ids = list(self.task.runs)
        rows = self._get_metric_rows(self._reported_row_count)
        self._reported_row_count += len(rows)
        return [{"run": run_ids[row[RUN_INDEX_KEY]], **_drop_run_index(row)} for row in rows]

    def _build_result(self) -> TaskResult:
        last_rows = {row[RUN_INDEX_KEY]: row for row in self._get_metric_rows(0)}
        run_rows = {
            run_id: self._build_run_row(run_index, _drop_run_index(last_rows[run_index]))
            for run_index, run_id in enumerate(self.task.runs)
        }
        result = TaskResult(run_rows)
        worker_data = self._problem.describe_workers() if self._problem else {}
        if self.task.should_log_timeline:
            result.tables |= self._build_timeline_tables(worker_data)
        if self._trainer:
            result.files = self._trainer.export_model_files()
            result.models = dict(zip(self.task.runs, self._trainer.get_models(), strict=True))
            result.tables["worker_metrics"] = self._build_worker_metrics_table(
                self._trainer, worker_data.get("site")
            )
        return result

    def _build_run_row(self, run_index: int, last_metrics: Row) -> Row:
        """Return a run's row of the `runs` table."""
        trainer = self._trainer
        stop_signal = self._get_stop_signal(run_index)
        backend_reason = self._problem.array_backend.fallback_reason if self._problem else None
        return last_metrics | {
            "local_training": self._timeline.local_training_summary,
            "remarks": "\n".join(self._timeline.diagnostic_messages) or None,
            "computed_by": ", ".join(trainer.execution_modes) if trainer else None,
            "versions": self._format_versions(),
            "fallback_reason": self.task.fallback_reason or backend_reason,
            "step_size": self._step_sizes[run_index] if trainer else None,
            "stop_reason": stop_signal.reason,
            "stop_detail": stop_signal.detail,
            "updates": last_metrics["version"],
            "ended_at": last_metrics["evaluated_at"],
        }

    def _get_stop_signal(self, run_index: int) -> StopRun:
        """Return why a run ended: by divergence, at the target, or together with the timeline."""
        if self._trainer and run_index not in self._trainer.active_run_indices:
            divergence_reason = self._trainer.divergence_reasons.get(run_index)
            if divergence_reason:
                return StopRun("diverged", divergence_reason)
            return StopRun("target")
        assert self._timeline.stop_signal
        return self._timeline.stop_signal

    def _format_versions(self) -> str:
        workload = self.task.config.workload
        optional_libraries = []
        if self._trainer and workload and workload.kind == "torch":
            optional_libraries.append("torch")
        if self._trainer and self.task.mode == "cupy":
            optional_libraries.append("cupy")
        return format_run_versions(*optional_libraries)

    def _build_timeline_tables(self, worker_data: dict[str, Any]) -> dict[str, Columns]:
        """Return the `workers` table and, for labelled data, the `shards` table.

        `worker_data` is the result of `Problem.describe_workers`.
        """
        timeline_id = self.task.timeline_id
        tables = {
            "workers": {
                "timeline": timeline_id,
                **self._timeline.workers_table,
                "samples": worker_data.get("samples"),
            }
        }
        if "labels" in worker_data:
            worker_ids, labels, sample_counts = worker_data["labels"]
            tables["shards"] = {
                "timeline": timeline_id,
                "worker": worker_ids,
                "label": labels,
                "samples": sample_counts,
            }
        return tables

    def _build_worker_metrics_table(self, trainer: Trainer, sites: list[str] | None) -> Columns:
        worker_count = self.task.config.worker_count
        run_ids = list(self.task.runs)
        metrics = trainer.compute_worker_metrics(worker_count)
        return {
            "run": np.repeat(np.array(run_ids, object), worker_count),
            "worker": np.tile(np.arange(worker_count), len(run_ids)),
            "site": np.array(sites * len(run_ids), object) if sites else None,
            **{name: values.ravel() for name, values in metrics.items()},
        }


def _resolve_step_sizes(task: Task, problem: Problem) -> list[float]:
    """Return the step size of each run of `task`, with rules evaluated for `problem`."""
    step_sizes = []
    for value in task.runs.values():
        assert value is not None  # only a timing-only run has no step size
        step_sizes.append(value(task.config, task.seed, problem) if callable(value) else value)
    return step_sizes


def _drop_run_index(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != RUN_INDEX_KEY}
