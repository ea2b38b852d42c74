"""`des.calibrate`: parses a job log, simulates the derived scenario, and then writes it."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from des.api import run
from des.calibration.diagnostics import collect_diagnostics
from des.calibration.job_times import compute_stage_times, compute_statistics, select_finished_jobs
from des.calibration.log_file import LogFile
from des.calibration.log_validation import load_validated_rows
from des.calibration.scenario_file import get_times_path, validate_output_path, write_scenario_files
from des.calibration.worker_slots import assign_slots


@dataclass(frozen=True)
class Calibration:
    """The files that `calibrate` wrote, and how closely their scenario reproduces the log.

    Attributes:
        path: The scenario file.
        times_path: The Parquet file of measured times, which the scenario reads.
        workers: The number of workers that finished a job.
        count: The number of workers in the scenario. It is smaller than `workers` if those were
            not all present at once.
        jobs: The number of finished jobs in the log.
        mean_times: The mean seconds per job of `downlink`, `compute`, `uplink` and `handling`.
        comparison: The rows `throughput`, `mean_staleness` and `median_round_trip`, with the
            columns `measured` and `simulated`.
        notes: Messages on excluded rows, and on behavior that the scenario does not model.
    """

    path: Path
    times_path: Path
    workers: int
    count: int
    jobs: int
    mean_times: dict[str, float]
    comparison: pd.DataFrame
    notes: list[str]


def calibrate(
    log: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    columns: Mapping[str, str | None] | None = None,
    where: Mapping[str, object] | None = None,
    unit: str | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    missing: Sequence[str] = (),
    not_missing: Sequence[str] = (),
    exact_text: bool = False,
    rows: str | None = None,
    force: bool = False,
) -> Calibration:
    """Write a timing-only scenario of `asgd` that resamples the times in a cluster's job log.

    Args:
        log: A CSV, Parquet or JSON file with one row per job, a result directory, or its
            `events`. It requires the columns `worker`, `sent_at` and `arrived_at`, and at least
            ten finished jobs.
        out: The scenario file to write. The measured times go beside it, in `NAME.times.parquet`.
        columns: Maps a standard column name to its name in the log, or to None to ignore it.
        where: Maps a column of the log to a value or a list of values. Only matching rows are used.
        unit: The unit of numeric times, such as `"ms"`, in columns whose names give none;
            seconds by default.
        decimal: The decimal separator of a CSV file; detected by default.
        delimiter: The field delimiter of a CSV file; detected by default.
        missing: Additional strings that mean a missing value.
        not_missing: Strings such as `"NA"` that are names, and not missing values.
        exact_text: Whether names that differ only in case or spacing are distinct.
        rows: The dotted key of the rows in a JSON object, if it has several candidates.
        force: Whether to overwrite existing output files.

    Returns:
        The paths of the files, and a comparison of the log with a simulation of the scenario.

    Raises:
        InputError: The log is unreadable, inconsistent or of synchronous training, an argument is
            invalid, or an output file exists and `force` is false. Nothing is written.
    """
    log_path = Path(log)
    scenario_path = Path(out)
    validate_output_path(scenario_path, log_path, force)
    filters = {name: _to_string_list(values) for name, values in (where or {}).items()}
    # The scenario's traces read the same names, so they need these options too.
    name_options = {"not_missing": _to_string_list(not_missing), "exact_text": exact_text}
    reader_options = {
        "decimal": decimal,
        "delimiter": delimiter,
        "missing": _to_string_list(missing),
        "rows": rows,
        **name_options,
    }
    log_rows = load_validated_rows(LogFile(log_path, columns or {}, filters, unit, reader_options))
    jobs = select_finished_jobs(log_rows)
    slots = assign_slots(jobs)
    stage_times = compute_stage_times(jobs).assign(worker=slots)[slots.notna()]
    measured = compute_statistics(_select_modeled_jobs(log_rows, jobs, slots))
    write_files = partial(
        write_scenario_files,
        stage_times=stage_times,
        throughput=measured["throughput"],
        trace_options={name: value for name, value in name_options.items() if value},
    )
    simulated = _simulate_statistics(write_files)
    write_files(scenario_path)
    return Calibration(
        path=scenario_path,
        times_path=get_times_path(scenario_path),
        workers=jobs["worker"].nunique(),
        count=slots.nunique(),
        jobs=len(jobs),
        mean_times=stage_times.mean(numeric_only=True).to_dict(),
        comparison=pd.DataFrame({"measured": measured, "simulated": simulated}),
        notes=[diagnostic.message for diagnostic in collect_diagnostics(log_rows, jobs, slots)],
    )


def _select_modeled_jobs(rows: pd.DataFrame, jobs: pd.DataFrame, slots: pd.Series) -> pd.DataFrame:
    """Return `jobs` as if the workers that have no slot had never been in the log's `rows`."""
    omitted_workers = jobs["worker"][slots.isna()]
    if omitted_workers.empty:
        return jobs
    return select_finished_jobs(rows[~rows["worker"].isin(omitted_workers)].assign(staleness=None))


def _to_string_list(values: object) -> list[str]:
    """Return a collection of values, or a single value, as a list of strings."""
    if isinstance(values, list | tuple | set):
        return [str(value) for value in values]
    return [str(values)]


def _simulate_statistics(write_files: Callable[[Path], None]) -> dict[str, float]:
    """Write a scenario to a temporary directory with `write_files`, and return its statistics."""
    with tempfile.TemporaryDirectory() as directory:
        scenario_path = Path(directory, "measured.yaml")
        write_files(scenario_path)
        events = run(scenario_path, Path(directory, "results"), jobs=1).events
    return compute_statistics(select_finished_jobs(events.assign(ended_at=events["handled_at"])))
