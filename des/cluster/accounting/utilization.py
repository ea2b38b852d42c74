"""Each worker's job counts, and the split of its time into compute, network, idle and down time."""

from array import array

import numpy as np

from des.cluster.accounting.job_record import JobOutcome
from workloads.common.type_aliases import Array, Nanoseconds


class UtilizationTracker:
    """Accumulates totals from the job log one window at a time, so that no rows are retained.

    Time counts once: as down time, else as compute time, else as network time.

    Attributes:
        is_down: Whether each worker is down at present.
        has_overlapping_jobs: Whether any worker has had several jobs in flight at once. Only then
            are the unions of intervals computed, which needs a sort.
    """

    def __init__(self, worker_count: int) -> None:
        self._job_counts = np.zeros(worker_count, np.int64)
        self._used_job_counts = np.zeros(worker_count, np.int64)
        self._staleness_sums = np.zeros(worker_count, np.int64)
        self._max_staleness = np.zeros(worker_count, np.int64)
        self._compute_ns = np.zeros(worker_count, np.int64)
        self._busy_ns = np.zeros(worker_count, np.int64)  # compute or network
        self._wasted_ns = np.zeros(worker_count, np.int64)
        self._server_ns = np.zeros(worker_count, np.int64)
        self._window_start_ns = 0
        self.has_overlapping_jobs = False
        # `set_down` writes single items, which is faster in built-in arrays than in NumPy's.
        self._down_offsets_ns = array("q", [0]) * worker_count  # recovery times minus crash times
        self._down_flags = bytearray(worker_count)
        self.is_down = np.frombuffer(self._down_flags, bool)

    def set_down(self, worker_id: int, is_down: bool, now: Nanoseconds) -> None:
        """Record that a worker has crashed or recovered at `now`."""
        self._down_flags[worker_id] = is_down
        self._down_offsets_ns[worker_id] += -now if is_down else now

    def compute_down_times_ns(self, now: Nanoseconds) -> Array:
        """Return each worker's total down time until `now`."""
        down_times_ns: Array = np.asarray(self._down_offsets_ns) + np.where(self.is_down, now, 0)
        return down_times_ns

    def count_time(self, ended_rows: Array, in_flight_rows: Array, now: Nanoseconds) -> None:
        """Add the compute and network time that these jobs have spent since the previous call."""
        if self.has_overlapping_jobs:
            self._count_window_time(np.concatenate([ended_rows, in_flight_rows]))
        else:
            self._count_window_time(ended_rows)
            self._count_window_time(in_flight_rows)
        self._window_start_ns = now

    def _count_window_time(self, rows: Array) -> None:
        worker_ids = np.ascontiguousarray(rows["worker"])
        ended = np.ascontiguousarray(rows["ended"])
        sent, delivered, started, computed, arrived = (
            rows[field].clip(self._window_start_ns, ended)
            for field in ("sent", "delivered", "started", "computed", "arrived")
        )
        np.add.at(self._compute_ns, worker_ids, computed - started)
        if self.has_overlapping_jobs:
            starts = np.concatenate([sent, started])
            ends = np.concatenate([delivered, arrived])
            np.add.at(self._busy_ns, *_compute_union_lengths(np.tile(worker_ids, 2), starts, ends))
        else:
            np.add.at(self._busy_ns, worker_ids, delivered - sent + arrived - started)

    def count_jobs(self, rows: Array) -> None:
        """Add the totals that depend on the outcomes of `rows`, which must be final."""
        worker_ids = np.ascontiguousarray(rows["worker"])
        is_used = rows["outcome"] == JobOutcome.USED
        used_counts = is_used.astype(np.int64)
        staleness = np.where(is_used, rows["staleness"], 0)
        np.add.at(self._job_counts, worker_ids, np.ones_like(used_counts))
        np.add.at(self._used_job_counts, worker_ids, used_counts)
        np.add.at(self._staleness_sums, worker_ids, staleness)
        np.maximum.at(self._max_staleness, worker_ids, staleness)
        # Nested in the call of a ufunc, this difference takes mypy minutes to resolve.
        server_ns: Array = rows["ended"] - rows["arrived"]
        np.add.at(self._server_ns, worker_ids, server_ns.clip(min=0))

        wasted_rows = rows[~is_used & (rows["outcome"] != JobOutcome.UNFINISHED)]
        compute_ends = np.minimum(wasted_rows["computed"], wasted_rows["ended"])
        wasted_ns = np.maximum(compute_ends - wasted_rows["started"], 0)
        np.add.at(self._wasted_ns, wasted_rows["worker"], wasted_ns)

    def build_columns(self, now: Nanoseconds, all_reduce_ns: Array) -> dict[str, Array]:
        """Return these columns of the `workers` table, with `all_reduce_ns` as network time."""
        down_ns = self.compute_down_times_ns(now)
        busy_ns = self._busy_ns + all_reduce_ns
        has_used_jobs = self._used_job_counts > 0
        used_counts_or_nan = np.where(has_used_jobs, self._used_job_counts, np.nan)
        return {
            "jobs": self._job_counts,
            "used_jobs": self._used_job_counts,
            "compute_time": self._compute_ns / 1e9,
            "network_time": (busy_ns - self._compute_ns) / 1e9,
            "idle_time": (now - busy_ns - down_ns) / 1e9,
            "down_time": down_ns / 1e9,
            "wasted_time": self._wasted_ns / 1e9,
            "server_time": self._server_ns / 1e9,
            "mean_staleness": self._staleness_sums / used_counts_or_nan,
            "max_staleness": np.where(has_used_jobs, self._max_staleness, np.nan),
        }


def _compute_union_lengths(worker_ids: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
    """Return worker ids and lengths that sum, for each worker, to the union of its intervals."""
    # Pairing a worker's k-th start with its k-th end preserves the union, and nests no interval.
    start_order = np.lexsort((starts, worker_ids))
    sorted_ids = worker_ids[start_order]
    sorted_starts = starts[start_order]
    sorted_ends = ends[np.lexsort((ends, worker_ids))]
    # Clip each interval to begin at the end of its predecessor.
    has_predecessor = sorted_ids[1:] == sorted_ids[:-1]
    clipped_starts = np.maximum(sorted_starts[1:], sorted_ends[:-1])
    sorted_starts[1:][has_predecessor] = clipped_starts[has_predecessor]
    return sorted_ids, sorted_ends - sorted_starts
