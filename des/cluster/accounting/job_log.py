"""The job log: one record for each job, in the order in which the jobs ended."""

from collections.abc import Iterable
from heapq import heappop, heappush

import numpy as np

from des.cluster.accounting.job_record import JOB_RECORD_DTYPE, MISSING, JobOutcome, pack_job_record
from des.cluster.accounting.utilization import UtilizationTracker
from des.cluster.environment import NEVER
from des.cluster.timed_job import TimedJob
from des.server.job import UNREAD
from workloads.common.type_aliases import Array, Nanoseconds

_MIN_WINDOW_ROWS = 2**14
_WINDOW_ROWS_PER_PROCESS = 8  # amortizes closing a window, which visits every worker process
# Plain integers, which save an attribute lookup for each job.
_USED = JobOutcome.USED.value
_DISCARDED = JobOutcome.DISCARDED.value


class JobLog:
    """Buffers packed rows in a window, which is added to `utilization` when it is closed.

    `drain_rows` removes closed windows, so that memory does not grow with the length of the run.
    Row indices count from the start of the run.
    """

    def __init__(self, worker_count: int) -> None:
        self.utilization = UtilizationTracker(worker_count)
        self._window = bytearray()
        self._window_start_index = 0
        self._pending_rows = bytearray()  # they must follow the row of the job being handled
        self._closed_windows: list[Array] = []
        self._drained_row_count = 0
        self._deferred_row_indices: set[int] = set()  # rows whose outcome may still become LOST
        # A heap. `drain_rows` marks these rows, since a job can be lost before it has its row.
        self._lost_row_indices: list[int] = []

    @property
    def is_window_empty(self) -> bool:
        return not self._window

    def is_window_full(self, process_count: int) -> bool:
        """Return whether the window should be closed, given `process_count` worker processes."""
        max_row_count = max(_MIN_WINDOW_ROWS, _WINDOW_ROWS_PER_PROCESS * process_count)
        return len(self._window) >= max_row_count * JOB_RECORD_DTYPE.itemsize

    def add_handled(self, job: TimedJob, now: Nanoseconds, new_version: int) -> None:
        """Log `job`, after whose handling the model has `new_version`."""
        self._window += pack_job_record(
            job.worker,
            job.sent_ns,
            job.delivered_ns,
            job.started_ns,
            job.computed_ns,
            job.arrived_ns,
            now,
            job.model_version,
            job.staleness,
            _DISCARDED if job.result_state is UNREAD else _USED,
            new_version,
        )
        if self._pending_rows:
            self._window += self._pending_rows
            self._pending_rows.clear()

    def add_unhandled(
        self,
        job: TimedJob,
        now: Nanoseconds,
        outcome: JobOutcome,
        is_during_handling: bool = False,
    ) -> None:
        """Log a lost, cancelled or unfinished `job`.

        If `is_during_handling` is true, its row follows that of the job that is being handled.
        """
        rows = self._pending_rows if is_during_handling else self._window
        rows += _pack_unhandled_job(job, now, outcome)

    def close_window(self, jobs_in_flight: Iterable[TimedJob], now: Nanoseconds) -> None:
        """Close the window, and count the time of its jobs and of `jobs_in_flight` until `now`."""
        packed_in_flight = b"".join(
            _pack_unhandled_job(job, now, JobOutcome.UNFINISHED) for job in jobs_in_flight
        )
        rows = np.frombuffer(self._window, JOB_RECORD_DTYPE)
        self._window = bytearray()
        # Jobs that made no update are detected here in bulk, which keeps `add_handled` cheap.
        new_versions = rows["new_version"]
        new_versions[new_versions == rows["model_version"] + rows["staleness"]] = MISSING
        self.utilization.count_time(rows, np.frombuffer(packed_in_flight, JOB_RECORD_DTYPE), now)
        self._closed_windows.append(rows)
        self._window_start_index += len(rows)

    def defer_next_row(self) -> int:
        """Return the next row's index, and drain nothing from there on until it is resolved."""
        row_index = self._window_start_index + len(self._window) // JOB_RECORD_DTYPE.itemsize
        self._deferred_row_indices.add(row_index)
        return row_index

    def resolve_deferred_row(self, row_index: int, is_lost: bool) -> None:
        """Allow a deferred row to be drained, with its outcome changed to LOST if `is_lost`."""
        self._deferred_row_indices.remove(row_index)
        if is_lost:
            heappush(self._lost_row_indices, row_index)

    def close(self, now: Nanoseconds) -> None:
        """Close the last window. Rows that are still deferred keep their outcome."""
        self.close_window((), now)
        self._deferred_row_indices.clear()

    def drain_rows(self) -> list[Array]:
        """Remove and return the closed windows that precede all deferred rows."""
        first_deferred_index = min(self._deferred_row_indices, default=NEVER)
        drained_windows = []
        while self._closed_windows:
            if self._drained_row_count + len(self._closed_windows[0]) > first_deferred_index:
                break
            rows = self._closed_windows.pop(0)
            end_index = self._drained_row_count + len(rows)
            while self._lost_row_indices and self._lost_row_indices[0] < end_index:
                offset = heappop(self._lost_row_indices) - self._drained_row_count
                rows["outcome"][offset] = JobOutcome.LOST
                rows["staleness"][offset] = rows["new_version"][offset] = MISSING
            self._drained_row_count = end_index
            self.utilization.count_jobs(rows)
            drained_windows.append(rows)
        return drained_windows


def _pack_unhandled_job(job: TimedJob, now: Nanoseconds, outcome: JobOutcome) -> bytes:
    """Return the record of `job`, with NEVER for the stages that it has not reached by `now`."""
    # Unless it was lost, a job that ends at the time when it was sent has reached no stage.
    if job.sent_ns < now or outcome is JobOutcome.LOST:
        timestamps = (job.delivered_ns, job.started_ns, job.computed_ns, job.arrived_ns)
        stage_times = [time_ns if time_ns <= now else NEVER for time_ns in timestamps]
    else:
        stage_times = [NEVER, NEVER, NEVER, NEVER]
    return pack_job_record(
        job.worker, job.sent_ns, *stage_times, now, job.model_version, MISSING, outcome, MISSING
    )
