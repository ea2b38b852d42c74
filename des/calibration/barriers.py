"""Detecting that the workers in a job log wait for each other, which `asgd` cannot reproduce.

A barrier compresses time: workers that finished far apart are released together. A queue at the
server, however long, releases them one by one.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from workloads.common.type_aliases import Array, Seconds

# A barrier's workers finish over a span that is more than this many times that of their releases.
_MIN_COMPRESSION = 4
# Releases belong to one batch if they are less than this fraction of the mean wait apart.
_BATCH_GAP_FRACTION = 0.25
_MIN_BARRIER_COUNT = 2
_MIN_LOCAL_STEP_BARRIER_COUNT = 4
# Chance and a server's stalls also make batches, but not this regularly.
_MIN_REGULAR_FRACTION = 0.75
# Fewer barriers count if they explain this fraction of all waiting, and of the jobs' time.
_MIN_WAIT_FRACTION = 0.5
_MIN_JOB_TIME_FRACTION = 0.05
# A batch that waits for longer than this many of the longest job follows a pause.
_MAX_ROUND_FACTOR = 3
_MAX_CANCELLED_FRACTION = 1 / 3
_ROUNDING_ERROR_TICKS = 1.5  # rounding moves a difference by one tick, but not by two
_TIMESTAMP_NOISE: Seconds = 1e-6  # a float64 Unix timestamp is no more precise


class _Batches(NamedTuple):
    """Groups of nearly simultaneous releases, as parallel arrays.

    Attributes:
        is_barrier: Whether the jobs that finished since the previous batch did so far apart.
        drains_queue: Whether it releases most of those jobs, and was not already queued before.
        wait_times: The total time for which those jobs waited.
    """

    is_barrier: Array
    drains_queue: Array
    wait_times: Array

    def are_regular_barriers(self) -> bool:
        """Return whether most batches are barriers, rather than the end of a server's stall."""
        count = int(np.count_nonzero(self.is_barrier & self.drains_queue))
        return count >= max(_MIN_BARRIER_COUNT, _MIN_REGULAR_FRACTION * len(self.is_barrier))

    def explain_waits(self, total_job_time: Seconds) -> bool:
        """Return whether barriers account for most of a significant amount of waiting."""
        # The longest wait is omitted: a simultaneous start can make one such batch.
        wait_time = np.sort(self.wait_times[self.is_barrier])[:-1].sum()
        return bool(
            np.count_nonzero(self.is_barrier) > _MIN_BARRIER_COUNT
            and wait_time >= _MIN_WAIT_FRACTION * self.wait_times.sum()
            and wait_time >= _MIN_JOB_TIME_FRACTION * total_job_time
        )


def find_barrier_evidence(rows: pd.DataFrame) -> str | None:
    """Return a description of the barriers in the validated `rows`, or None if there are none."""
    jobs = rows.dropna(subset="ended_at")
    job_times = jobs["ended_at"] - jobs["sent_at"]
    resolution = _estimate_resolution(jobs)
    # Constant times have a coarse resolution too, but are exact. Rounding would make them vary.
    durations = (jobs["arrived_at"] - jobs["sent_at"]).groupby(jobs["worker"], observed=True)
    tick = min(resolution, (durations.max() - durations.min()).max())

    handling_batches = _find_batches(jobs["arrived_at"], jobs["ended_at"], tick, job_times.max())
    if handling_batches.are_regular_barriers():
        return "jobs that arrived at different times are handled together"
    send_batches = _find_batches(jobs["ended_at"], rows["sent_at"].dropna(), tick, job_times.max())
    # Without `handled_at`, the time until the next send includes the server's stalls.
    excludes_stalls = jobs["handled_at"].notna().any()
    if send_batches.are_regular_barriers() or (
        excludes_stalls and send_batches.explain_waits(job_times.sum())
    ):
        return "workers that finished at different times are sent their next jobs together"
    if step_count := _find_barrier_interval(jobs, resolution):
        return f"all workers wait for each other after every {step_count:,} of their rows"
    # A worker's last job may have been cancelled by the end of the run.
    sorted_rows = rows.sort_values("sent_at")
    reasons = sorted_rows["exclusion_reason"][sorted_rows.duplicated("worker", keep="last")]
    cancelled_fraction = reasons.isin(["cancelled", "canceled"]).mean()
    if cancelled_fraction > _MAX_CANCELLED_FRACTION:
        return f"{cancelled_fraction:.0%} of the jobs are cancelled, as at the end of a round"
    return None


def _estimate_resolution(jobs: pd.DataFrame) -> Seconds:
    """Return the shortest interval between two different timestamps of `jobs`."""
    timestamps = np.unique(jobs[["sent_at", "arrived_at", "ended_at"]])
    intervals = np.diff(timestamps)
    return float(intervals[intervals > _TIMESTAMP_NOISE].min(initial=np.inf))


def _find_batches(
    finish_times: pd.Series, release_times: pd.Series, tick: Seconds, max_job_time: Seconds
) -> _Batches:
    """Group `release_times` into batches, and omit those that follow none of `finish_times`.

    The two are matched by time alone, since a round may send to other workers than the last did.
    `tick` is the resolution of both.
    """
    releases = np.sort(release_times)
    finishes = np.sort(finish_times[finish_times <= releases[-1]])
    waits = releases[np.searchsorted(releases, finishes)] - finishes
    waits[waits > _MAX_ROUND_FACTOR * max_job_time] = 0
    max_gap = _BATCH_GAP_FRACTION * waits.sum() / max(len(waits), 1)

    # For each batch: the index range of its releases, and of the finishes since the previous one.
    is_last_release = np.diff(releases, append=np.inf) > max_gap
    release_ends = np.flatnonzero(is_last_release) + 1
    finish_ends = np.searchsorted(finishes, releases[is_last_release], "right")
    release_counts = np.diff(release_ends, prepend=0)
    finish_counts = np.diff(finish_ends, prepend=0)
    release_ends, finish_ends, release_counts, finish_counts = (
        values[finish_counts > 0]
        for values in (release_ends, finish_ends, release_counts, finish_counts)
    )
    finish_starts = finish_ends - finish_counts

    release_spans = releases[release_ends - 1] - releases[release_ends - release_counts]
    finish_spans = finishes[finish_ends - 1] - finishes[finish_starts]
    releases_most = release_counts >= _MIN_REGULAR_FRACTION * finish_counts
    cumulative_waits = np.append(0, waits.cumsum())
    return _Batches(
        is_barrier=(release_counts > 1) & _is_compressed(finish_spans, release_spans, tick),
        drains_queue=releases_most & (finish_starts < release_ends),
        wait_times=cumulative_waits[finish_ends] - cumulative_waits[finish_starts],
    )


def _find_barrier_interval(jobs: pd.DataFrame, tick: Seconds) -> int | None:
    """Return H if the workers meet at a barrier after every H rows of each, as with local steps."""
    jobs = jobs.sort_values("sent_at")
    jobs_by_step = jobs.groupby(jobs.groupby("worker", observed=True).cumcount())
    is_common_step = jobs_by_step.size() == jobs["worker"].nunique()
    earliest = jobs_by_step[["sent_at", "arrived_at"]].min()[is_common_step]
    latest = jobs_by_step[["sent_at", "arrived_at"]].max()[is_common_step]
    spans = latest - earliest
    follows_barrier = (earliest["sent_at"] >= latest["arrived_at"].shift()) & _is_compressed(
        spans["arrived_at"].shift(), spans["sent_at"], tick
    )
    intervals = np.diff(np.flatnonzero(follows_barrier))
    if len(intervals) + 1 < _MIN_LOCAL_STEP_BARRIER_COUNT:
        return None
    interval = int(np.median(intervals))
    regular_step_count = interval * (np.count_nonzero(intervals == interval) + 2)
    return interval if regular_step_count >= _MIN_REGULAR_FRACTION * len(spans) else None


def _is_compressed(
    finish_spans: Array | pd.Series, release_spans: Array | pd.Series, tick: Seconds
) -> Array:
    rounding_error = _ROUNDING_ERROR_TICKS * tick + _TIMESTAMP_NOISE
    return np.asarray(finish_spans > _MIN_COMPRESSION * release_spans + rounding_error)
