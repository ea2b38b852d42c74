"""Classifying the rows of a job log, and checking that its finished jobs are consistent."""

import pandas as pd

from des.calibration.barriers import find_barrier_evidence
from des.calibration.log_file import LogFile
from workloads.common.errors import InputError
from workloads.common.type_aliases import Seconds
from workloads.common.units import MAX_SECONDS

MIN_JOB_COUNT = 10
_HANDLED_OUTCOMES = (
    *("used", "discarded", "applied", "accepted", "stale"),
    *("ok", "done", "finished", "complete", "completed", "success", "succeeded"),
)
_EXCLUDED_OUTCOMES = (
    *("lost", "cancelled", "canceled", "unfinished"),
    *("failed", "failure", "error", "timeout", "crashed", "aborted", "killed", "preempted"),
)
# A fraction of the median job duration. Timestamps are rounded, and taken slightly early or late.
_RELATIVE_TOLERANCE = 0.02
_CLOCK_RESOLUTION: Seconds = 1e-9
# Pairs of timestamp columns whose values must be in this order in each finished job.
_ORDERED_COLUMNS = (
    ("sent_at", "arrived_at"),
    ("arrived_at", "handled_at"),
    ("compute_started_at", "compute_ended_at"),
)


def load_validated_rows(log: LogFile) -> pd.DataFrame:
    """Return the parsed and validated rows of `log`, with two additional columns.

    A finished job has an `ended_at`, and any other row has an `exclusion_reason`.
    """
    rows = log.parse_columns()
    end_column = "handled_at" if "handled_at" in log.table else "arrived_at"
    reasons = rows["outcome"].where(rows["outcome"].isin(_EXCLUDED_OUTCOMES)).astype(object)
    reasons = reasons.mask(reasons.isna() & rows["arrived_at"].isna(), "without an arrival")
    rows["exclusion_reason"] = reasons.mask(reasons.isna() & rows[end_column].isna(), "unfinished")
    rows["ended_at"] = rows[end_column].where(rows["exclusion_reason"].isna())
    _check_outcomes(log, rows)
    _check_values(log, rows)
    _check_job_count(log, rows)
    _check_timestamp_resolution(log, rows)
    tolerance = _RELATIVE_TOLERANCE * (rows["ended_at"] - rows["sent_at"]).median()
    _check_overlaps(log, rows, tolerance)
    rows["compute_time"] = _resolve_compute_times(log, rows, tolerance)
    _reject_barriers(log, rows)
    return rows


def _compute_times_to_arrival(rows: pd.DataFrame) -> pd.Series:
    """Return the time from `sent_at` to `arrived_at`, or null for an excluded row."""
    return (rows["arrived_at"] - rows["sent_at"]).where(rows["exclusion_reason"].isna())


def _check_outcomes(log: LogFile, rows: pd.DataFrame) -> None:
    """Check that an unknown outcome is not one of several, of which some may mean a failure."""
    outcomes = rows["outcome"].where(rows["exclusion_reason"].isna())
    log.reject_invalid_rows(
        outcomes.notna() & ~outcomes.isin(_HANDLED_OUTCOMES) & (outcomes.nunique() > 1),
        "outcome",
        "replace it with used if the job finished, or with lost if not; or count all jobs as "
        "finished with --column outcome=",
        code="unknown_outcome",
    )


def _reject_barriers(log: LogFile, rows: pd.DataFrame) -> None:
    if evidence := find_barrier_evidence(rows):
        raise InputError(
            f"{log.path} is a log of training in rounds: {evidence}. Calibration requires "
            "asynchronous training, and would count the waits as server or network time. Write a "
            "scenario with `algorithm: sync`, or the one that was run, and with a trace of each "
            "job's time from sending to arrival as `compute`",
            code="synchronous_log",
        )


def _check_values(log: LogFile, rows: pd.DataFrame) -> None:
    """Check the order and the range of the values in each finished job."""
    is_finished = rows["exclusion_reason"].isna()

    def reject_jobs(is_invalid: pd.Series, column_name: str, message: str, code: str) -> None:
        log.reject_invalid_rows(is_finished & is_invalid, column_name, message, code=code)

    reject_jobs(rows["sent_at"].isna(), "sent_at", "a finished job requires one", "missing_value")
    for earlier, later in _ORDERED_COLUMNS:
        message = f"it must not be before the job's {log.source_column_names.get(earlier)}"
        reject_jobs(rows[later] < rows[earlier], later, message, "unsorted_timestamps")
    for name in ("arrived_at", "handled_at"):
        message = f"that is over 31 years after the job's {log.source_column_names['sent_at']}"
        reject_jobs(rows[name] - rows["sent_at"] > MAX_SECONDS, name, message, "limit_exceeded")
    for name in ("compute_time", "staleness"):
        reject_jobs(rows[name] < 0, name, "it must not be negative", "negative_value")


def _check_job_count(log: LogFile, rows: pd.DataFrame) -> None:
    """Check that there are enough finished jobs, and that some worker has several."""
    jobs = rows[rows["exclusion_reason"].isna()]
    if len(jobs) < MIN_JOB_COUNT:
        raise InputError(
            f"{log.path}: {len(jobs)} of its {len(rows):,} rows are finished jobs; "
            f"calibration requires at least {MIN_JOB_COUNT}, and is more accurate with hundreds",
            code="too_few_rows",
        )
    if jobs["worker"].is_unique:
        raise InputError(
            f"{log.path}: every job has a different {log.source_column_names['worker']}; "
            "check that this column identifies the worker, and not the job",
            code="unique_worker_ids",
        )


def _check_timestamp_resolution(log: LogFile, rows: pd.DataFrame) -> None:
    """Check that the jobs of each worker have a positive mean duration."""
    times_by_worker = _compute_times_to_arrival(rows).groupby(rows["worker"], observed=True)
    log.reject_invalid_rows(
        times_by_worker.transform("mean") < _CLOCK_RESOLUTION,
        "worker",
        "its jobs arrive at the time they are sent; log timestamps at a higher resolution",
        code="zero_job_time",
    )


def _check_overlaps(log: LogFile, rows: pd.DataFrame, tolerance: Seconds) -> None:
    """Check that no two jobs of a worker overlap by more than `tolerance`."""
    jobs = rows.reset_index(drop=True).dropna(subset="ended_at")
    jobs = jobs[["worker", "sent_at", "ended_at"]].sort_values(["sent_at", "ended_at"])
    jobs["row_index"] = jobs.index
    previous_jobs = jobs.groupby("worker", observed=True).shift()
    overlapping_indices = jobs.index[jobs["sent_at"] < previous_jobs["ended_at"] - tolerance]
    if overlapping_indices.empty:
        return
    row_index = int(overlapping_indices[0])
    previous_row_label = log.table.index[int(previous_jobs.at[row_index, "row_index"])]
    message = (
        f"this job was sent before the worker's job in {log.table.index.name} "
        f"{previous_row_label} had ended. A worker must have one job at a time: remove duplicate "
        "rows, select one run with --where, or give each process a unique name"
    )
    raise log.build_row_error(row_index, "worker", message, code="overlapping_jobs")


def _resolve_compute_times(log: LogFile, rows: pd.DataFrame, tolerance: Seconds) -> pd.Series:
    """Return `compute_time`, or else the difference of the compute timestamps.

    Only their difference is used, since a worker's clock may be offset from the server's.
    """
    times_to_arrival = _compute_times_to_arrival(rows)
    timestamp_differences = rows["compute_ended_at"] - rows["compute_started_at"]
    for column_name, compute_times in (
        ("compute_time", rows["compute_time"]),
        ("compute_ended_at", timestamp_differences),
    ):
        log.reject_invalid_rows(
            compute_times > times_to_arrival + tolerance,
            column_name,
            "the compute time exceeds the time from sending to arrival; "
            f"check --unit, or ignore the column with --column {column_name}=",
            code="compute_time_too_long",
        )
    return rows["compute_time"].fillna(timestamp_differences).clip(upper=times_to_arrival)
