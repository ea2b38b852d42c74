"""Diagnostics on a calibration: the data that it excludes, and what its scenario cannot model."""

from collections.abc import Iterator

import pandas as pd

from des.calibration.job_times import PAUSE_FACTOR, compute_active_time, compute_round_trip_times
from workloads.common.errors import Diagnostic
from workloads.io.name_matching import format_name_list

_MIN_JOBS_PER_WORKER = 30
_MAX_OVERTAKEN_FRACTION = 0.05
_MIN_PRESENCE_FRACTION = 0.9
_MAX_GAP_FRACTION = 0.05


def collect_diagnostics(
    rows: pd.DataFrame, jobs: pd.DataFrame, slots: pd.Series
) -> list[Diagnostic]:
    """Return all diagnostics on the log's `rows`, its finished `jobs` and their `slots`."""
    return [
        *_describe_excluded_rows(rows, jobs),
        *_describe_slots(jobs, slots),
        *_describe_model_mismatches(jobs),
    ]


def _describe_excluded_rows(rows: pd.DataFrame, jobs: pd.DataFrame) -> Iterator[Diagnostic]:
    """Yield diagnostics on how the finished `jobs` were selected from the log's `rows`."""
    counts_by_reason = rows["exclusion_reason"].value_counts()
    if len(counts_by_reason):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts_by_reason.items())
        yield Diagnostic("rows_excluded", f"Rows left out: {reasons}. The scenario loses no job.")
    idle_workers = sorted(set(rows["worker"].unique()) - set(jobs["worker"].unique()))
    if idle_workers:
        message = f"Workers left out, as they finished no job: {format_name_list(idle_workers)}."
        yield Diagnostic("workers_excluded", message)
    pause_count = jobs["follows_pause"].sum()
    if pause_count:
        yield Diagnostic(
            "pauses_excluded",
            f"Pauses left out: {pause_count:,}, each as long as {PAUSE_FACTOR} of that worker's "
            "jobs or more.",
        )


def _describe_slots(jobs: pd.DataFrame, slots: pd.Series) -> Iterator[Diagnostic]:
    """Yield diagnostics on how the workers of `jobs` became those of the scenario."""
    workers = jobs["worker"].astype(str)
    is_omitted = slots.isna()
    is_pooled = ~is_omitted & (slots != workers)
    if is_omitted.any():
        names = format_name_list(sorted(workers[is_omitted].unique()))
        message = f"Workers left out of both columns, as they were mostly absent: {names}."
        yield Diagnostic("absent_workers_excluded", message)
    if is_pooled.any():
        yield Diagnostic(
            "workers_pooled",
            f"{workers[is_pooled].nunique():,} workers were present for only part of the time. The "
            f"scenario has {slots[is_pooled].nunique():,} in their place, as many as were present "
            "on average.",
        )
    busy_time = compute_round_trip_times(jobs)[~is_omitted].sum()
    presence_fraction = busy_time / (compute_active_time(jobs) * slots.nunique())
    if presence_fraction < _MIN_PRESENCE_FRACTION:
        yield Diagnostic(
            "workers_absent",
            f"Workers were present for {presence_fraction:.0%} of the time; "
            "in the scenario they always are.",
        )
    min_job_count = slots.value_counts().min()
    if min_job_count < _MIN_JOBS_PER_WORKER:
        message = f"A worker has only {min_job_count} of the jobs, so expect sampling error."
        yield Diagnostic("few_jobs_per_worker", message)


def _describe_model_mismatches(jobs: pd.DataFrame) -> Iterator[Diagnostic]:
    """Yield diagnostics on behavior in `jobs` that the calibrated scenario does not reproduce."""
    # `jobs` is sorted by completion, so a job that arrived before a preceding one was overtaken.
    overtaken_fraction = (jobs["arrived_at"] < jobs["arrived_at"].cummax()).mean()
    if jobs["handled_at"].isna().all():
        yield Diagnostic(
            "no_handling_times",
            "The log has no handled_at, so the server's limit cannot be predicted: the scenario's "
            "server takes no time, and its throughput grows with the workers without bound.",
        )
    elif overtaken_fraction > _MAX_OVERTAKEN_FRACTION:
        yield Diagnostic(
            "concurrent_handling",
            f"{overtaken_fraction:.0%} of the jobs were overtaken at the server. If it handles "
            "several at once, its limit is higher than the scenario's, which handles one at a "
            "time.",
        )
    gap_fraction = jobs["gap"].sum() / compute_round_trip_times(jobs).sum()
    if gap_fraction > _MAX_GAP_FRACTION:
        yield Diagnostic(
            "gaps_between_jobs",
            f"Workers spent {gap_fraction:.0%} of their time between jobs. The scenario counts "
            "that as download, which raises staleness.",
        )
