"""Stage durations and summary statistics of the finished jobs in a real or simulated log."""

import numpy as np
import pandas as pd

from workloads.common.type_aliases import Array, Seconds

# A gap longer than this many of the worker's typical jobs is a pause, and is not modeled.
PAUSE_FACTOR = 10
# Workers take turns if the mean number of jobs in flight is at least this fraction of its peak.
_MIN_SLOT_UTILIZATION = 0.9


def select_finished_jobs(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` that have an `ended_at`, sorted by it, with these additional columns.

    - `gap`: the time from the end of the worker's previous job to `sent_at`. It is null for a
      worker's first job, after an excluded job, after a pause, and where workers take turns.
    - `follows_pause`: whether the gap was a pause.
    - `version`: the number of jobs handled up to and including this one.
    - `previous_version`: the `version` of the worker's previous job.
    - `staleness`: the log's column, or else inferred from the timestamps.
    """
    rows = rows.sort_values(["ended_at", "arrived_at"], ignore_index=True)
    rows["version"] = rows.index + 1
    rows = rows.sort_values(["sent_at", "version"])
    previous_jobs = rows.groupby("worker", observed=True)[["ended_at", "version"]].shift()
    rows["gap"] = rows["sent_at"] - previous_jobs["ended_at"]
    rows["previous_version"] = previous_jobs["version"]
    jobs = rows.dropna(subset="ended_at").sort_index()
    if jobs["staleness"].isna().all():
        jobs["staleness"] = _infer_staleness(jobs)
    if _has_concurrency_limit(jobs):
        jobs["gap"] = jobs["gap"].mask(jobs["gap"] > 0)
    jobs["follows_pause"] = jobs["gap"] > PAUSE_FACTOR * _compute_typical_job_times(jobs)
    jobs["gap"] = jobs["gap"].mask(jobs["follows_pause"])
    return jobs


def _has_concurrency_limit(jobs: pd.DataFrame) -> bool:
    """Return whether a nearly constant number of jobs is in flight, which is below the workers'.

    A worker's gap is then the time for which others had its turn, and is no part of a job.
    """
    send_times = np.sort(jobs["sent_at"])
    end_times = jobs["ended_at"].to_numpy()
    in_flight_counts = np.arange(1, len(jobs) + 1) - end_times.searchsorted(send_times, "right")
    limit = in_flight_counts.max()
    busy_time = (end_times - send_times).sum()
    capacity = limit * (end_times[-1] - send_times[0])
    return bool(limit < jobs["worker"].nunique() and busy_time >= _MIN_SLOT_UTILIZATION * capacity)


def _compute_typical_job_times(jobs: pd.DataFrame) -> pd.Series:
    """Return, for each job, its worker's mean job duration plus the cluster's median gap.

    The gap is the cluster's, since a worker's only gap may be a pause.
    """
    durations = jobs["ended_at"] - jobs["sent_at"]
    mean_durations = durations.groupby(jobs["worker"], observed=True).transform("mean")
    return mean_durations + jobs["gap"].median()


def _infer_staleness(jobs: pd.DataFrame) -> Array:
    """Return the number of other jobs that were handled while each job was in flight."""
    sent_versions = np.searchsorted(jobs["ended_at"], jobs["sent_at"], "right")
    # An immediate reply is sent before other jobs with the same `ended_at` are handled.
    sent_versions = np.where(jobs["gap"] <= 0, jobs["previous_version"], sent_versions)
    staleness: Array = np.maximum(jobs["version"].to_numpy() - 1 - sent_versions, 0)
    return staleness


def compute_stage_times(jobs: pd.DataFrame) -> pd.DataFrame:
    """Return each job's `downlink`, `compute`, `uplink` and `handling` seconds.

    Together with the time in the server's queue, the stages add up to the round-trip time.
    """
    workers = jobs["worker"]
    time_to_arrival = jobs["arrived_at"] - jobs["sent_at"]
    # A missing compute time is imputed from the worker's mean fraction, or else is the full time.
    compute_fraction = jobs["compute_time"] / time_to_arrival
    mean_compute_fraction = compute_fraction.groupby(workers, observed=True).transform("mean")
    compute_time = jobs["compute_time"].fillna(time_to_arrival * mean_compute_fraction.fillna(1))
    network_time = time_to_arrival - compute_time
    download_time = (jobs["compute_started_at"] - jobs["sent_at"]).fillna(0).clip(0, network_time)
    worker_mean_gap = jobs["gap"].groupby(workers, observed=True).transform("mean")
    gap = jobs["gap"].fillna(worker_mean_gap).fillna(jobs["gap"].mean()).fillna(0)
    handling_started_at = np.fmax(jobs["arrived_at"], jobs["ended_at"].shift())
    stage_times = {
        "downlink": gap + download_time,
        "compute": compute_time,
        "uplink": network_time - download_time,
        "handling": jobs["ended_at"] - handling_started_at,
    }
    return pd.DataFrame(stage_times).clip(lower=0)


def compute_round_trip_times(jobs: pd.DataFrame) -> pd.Series:
    """Return each job's duration including its gap, which the scenario models as download time."""
    return jobs["ended_at"] - jobs["sent_at"] + jobs["gap"].fillna(0)


def compute_active_time(jobs: pd.DataFrame) -> Seconds:
    """Return the length of the union of the round-trip intervals of all `jobs`."""
    end_times = jobs["ended_at"].to_numpy()
    start_times = end_times - compute_round_trip_times(jobs).to_numpy()
    # The earliest start among each job and the jobs that end after it.
    earliest_starts = np.minimum.accumulate(start_times[::-1])[::-1]
    idle_time = np.maximum(earliest_starts[1:] - end_times[:-1], 0).sum()
    return float(end_times[-1] - earliest_starts[0] - idle_time)


def compute_statistics(jobs: pd.DataFrame) -> dict[str, float]:
    """Return the statistics by which a log and its simulation are compared."""
    return {
        "throughput": len(jobs) / compute_active_time(jobs),
        "mean_staleness": jobs["staleness"].mean(),
        "median_round_trip": compute_round_trip_times(jobs).median(),
    }
