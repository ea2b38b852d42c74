"""Reading a cluster's job log: mapping its columns to standard names, and parsing their values."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from des.results.layout import MANIFEST_FILE
from des.results.reader import Results
from des.scenario.traces.column_units import resolve_time_unit, split_words
from des.scenario.traces.dates import has_dates, is_serial_day_range, parse_dates
from des.scenario.traces.quantities import has_duration_text, parse_seconds
from des.scenario.traces.trace_table import filter_rows
from workloads.common.errors import InputError, MissingColumnError, format_suggestion
from workloads.common.type_aliases import Array
from workloads.common.units import TIME_UNITS, normalize_unit
from workloads.io.name_matching import (
    find_column_indices,
    format_name_list,
    normalize_name,
    quote_value,
)
from workloads.io.tabular.reader import read_table
from workloads.io.tabular.type_inference import format_row_location, get_name_with_unit

REQUIRED_COLUMNS = ("worker", "sent_at", "arrived_at")
TIMESTAMP_COLUMNS = (
    "sent_at",
    "arrived_at",
    "handled_at",
    "compute_started_at",
    "compute_ended_at",
)
TIME_COLUMNS = (*TIMESTAMP_COLUMNS, "compute_time")
LOG_COLUMNS = ("worker", *TIME_COLUMNS, "staleness", "outcome", "timeline")
# Unix time reaches this in the year 5138 in seconds, and passed it in 1973 in milliseconds.
_MAX_TIMESTAMP = 1e11
# Timestamps may be a spreadsheet's days if the median job is shorter than this (72 minutes).
_MAX_JOB_DURATION_IN_DAYS = 0.05


class LogFile:
    """A job log whose columns have the standard names in `LOG_COLUMNS`.

    Args:
        path: A table, a result directory, or its `events` directory.
        column_overrides: Maps a standard name to the log's, or to None to ignore the column.
        where: Maps a column of the log to the values of the rows to keep.
        unit: The unit of numeric times in columns whose names give none, or None for seconds.
        reader_options: Keyword arguments for `read_table`.

    Attributes:
        table: The unparsed values, without the optional columns that are entirely null.
        source_column_names: The log's name for each standard column that it has.
    """

    def __init__(
        self,
        path: Path,
        column_overrides: Mapping[str, str | None],
        where: dict[str, list[str]],
        unit: str | None,
        reader_options: dict[str, Any],
    ) -> None:
        self.path = path
        self._unit = normalize_unit(unit) if unit else None
        self._decimal = reader_options.get("decimal")
        _validate_options(column_overrides, self._unit)
        overrides = {
            name: source_name
            for name, source_name in column_overrides.items()
            if source_name or name not in REQUIRED_COLUMNS
        }
        try:
            source_table = _read_log(
                path, overrides.get("worker") or "worker", where, reader_options
            )
            self.source_column_names = _map_column_names(path, list(source_table), overrides)
        except MissingColumnError as error:
            for name in REQUIRED_COLUMNS:
                if overrides.get(name, name) == error.column:
                    message = f"{error} (set the log's name for it with --column {name}=NAME)"
                    raise MissingColumnError(message, column=error.column) from None
            raise
        self.table = pd.DataFrame(
            {
                name: source_table[source_name]
                for name, source_name in self.source_column_names.items()
                if name in REQUIRED_COLUMNS or source_table[source_name].notna().any()
            }
        )
        self._names_with_units = {
            name: get_name_with_unit(source_table[source_name])
            for name, source_name in self.source_column_names.items()
        }
        self._reject_multiple_timelines()

    def _reject_multiple_timelines(self) -> None:
        if "timeline" not in self.table:
            return
        timeline_ids = self.table["timeline"].dropna().unique()
        if len(timeline_ids) > 1:
            example = f"--where {self.source_column_names['timeline']}={timeline_ids[0]}"
            raise InputError(
                f"{self.path} has {len(timeline_ids)} timelines "
                f"({format_name_list(timeline_ids)}); select one, as in {example}",
                code="multiple_timelines",
            )

    def build_row_error(
        self, row_index: int, column_name: str, message: str, *, code: str
    ) -> InputError:
        """Return an error with the line and the value of `column_name` in the row `row_index`."""
        value = self.table[column_name].iloc[row_index]
        value_text = "blank" if pd.isna(value) else quote_value(value)
        location = format_row_location(self.path, self.table.index, row_index)
        source_name = self.source_column_names[column_name]
        return InputError(f"{location}: {source_name} is {value_text}; {message}", code=code)

    def reject_invalid_rows(
        self, is_invalid: Array | pd.Series, column_name: str, message: str, *, code: str
    ) -> None:
        """Raise `InputError` for the first row where `is_invalid` is true, if any."""
        invalid_indices = np.flatnonzero(is_invalid)
        if invalid_indices.size:
            raise self.build_row_error(int(invalid_indices[0]), column_name, message, code=code)

    def parse_columns(self) -> pd.DataFrame:
        """Return a table of all `LOG_COLUMNS`, with nulls in those that the log lacks.

        Times are in seconds, and timestamps count from the earliest `sent_at`.
        """
        units = self._resolve_units()
        columns = self._parse_timestamps(units)
        columns["worker"] = self._parse_workers()
        if "compute_time" in self.table:
            columns["compute_time"] = self._parse_seconds("compute_time", units)
        if "staleness" in self.table:
            columns["staleness"] = self._parse_numbers("staleness", "expected a number")
        if "outcome" in self.table:
            outcomes = self.table["outcome"].dropna().astype(str)
            columns["outcome"] = outcomes.map(
                {name: normalize_name(name).removesuffix(".") for name in outcomes.unique()}
            )
        dtypes = dict.fromkeys([*TIME_COLUMNS, "staleness"], float)
        return pd.DataFrame(columns, self.table.index, list(LOG_COLUMNS)).astype(dtypes)

    def _parse_workers(self) -> pd.Categorical:
        workers = self.table["worker"]
        message = "every job requires a worker; if that is a name such as NA, add --not-missing NA"
        self.reject_invalid_rows(workers.isna(), "worker", message, code="missing_value")
        return pd.Categorical(workers.astype(str))

    def _resolve_units(self) -> dict[str, str | None]:
        """Return the unit of each time column of plain numbers, or None if nothing gives one.

        The option `unit` serves the columns whose names give no unit. If all do, it must agree.
        """
        names = [
            name
            for name in TIME_COLUMNS
            if name in self.table and self.table[name].dtype.kind in "iuf"
        ]
        named_units: dict[str, str | None] = dict.fromkeys(names)
        for name in names:
            with suppress(InputError):  # `parse_seconds` raises it unless `unit` is set
                named_units[name] = resolve_time_unit(self._names_with_units[name], None)
        unnamed_columns = [name for name in names if not named_units[name]]
        if not unnamed_columns:
            return dict.fromkeys(names, self._unit)
        for name in TIMESTAMP_COLUMNS:
            if not self._unit and named_units.get(name) not in (None, "s"):
                raise InputError(
                    f"{self.path}: {self.source_column_names[name]} is in {named_units[name]}, "
                    f"but {self.source_column_names[unnamed_columns[0]]} has no unit; set that "
                    f"column's unit, as in --unit {named_units[name]}",
                    code="ambiguous_unit",
                    key="unit",
                )
        return {name: unit or self._unit for name, unit in named_units.items()}

    def _parse_timestamps(self, units: dict[str, str | None]) -> dict[str, pd.Series]:
        """Return each timestamp column of the log, in seconds from the earliest `sent_at`."""
        names = [name for name in TIMESTAMP_COLUMNS if name in self.table]
        if not has_duration_text(self.table["sent_at"]) and has_dates(self.table["sent_at"]):
            dates = {name: self._parse_dates(name) for name in names}
            start_date = dates["sent_at"].min()
            return {name: (dates[name] - start_date).dt.total_seconds() for name in names}
        seconds = {name: self._parse_seconds(name, units) for name in names}
        is_unit_known = bool(units.get("sent_at", "s"))
        self._validate_time_unit(seconds["sent_at"], seconds["arrived_at"], is_unit_known)
        start_time = seconds["sent_at"].min()
        return {name: seconds[name] - start_time for name in names}

    def _validate_time_unit(
        self, sent_at: pd.Series, arrived_at: pd.Series, is_unit_known: bool
    ) -> None:
        """Raise if the timestamps look like milliseconds or a spreadsheet's days, not seconds."""
        message = "that is too large for a Unix timestamp; set the log's unit, as in --unit ms"
        self.reject_invalid_rows(
            sent_at > _MAX_TIMESTAMP, "sent_at", message, code="ambiguous_unit"
        )
        has_short_jobs = (arrived_at - sent_at).median() < _MAX_JOB_DURATION_IN_DAYS
        if not is_unit_known and has_short_jobs and is_serial_day_range(sent_at):
            message = "that may be a spreadsheet's day; set the log's unit: --unit d, or --unit s"
            raise self.build_row_error(0, "sent_at", message, code="ambiguous_unit")

    def _parse_dates(self, column_name: str) -> pd.Series:
        reject_rows = partial(self.reject_invalid_rows, column_name=column_name)
        return parse_dates(self.table[column_name], reject_rows)

    def _parse_seconds(self, column_name: str, units: dict[str, str | None]) -> pd.Series:
        column = self.table[column_name]
        if column.dtype.kind != "m" and not has_duration_text(column):
            message = (
                "expected a number or a duration such as 250ms, unless all timestamps are dates "
                "like 2024-01-31 09:00:00.250"
            )
            column = self._parse_numbers(column_name, message)
        seconds, _ = parse_seconds(
            column.rename(self._names_with_units[column_name]),
            units.get(column_name, self._unit),
            partial(self.reject_invalid_rows, column_name=column_name),
            decimal=self._decimal,
        )
        return seconds

    def _parse_numbers(self, column_name: str, error_message: str) -> pd.Series:
        """Return the column as floats. Each of its values must be null or finite."""
        column = self.table[column_name]
        values = column if column.dtype.kind in "iuf" else column.astype(str)
        numbers = pd.to_numeric(values, errors="coerce").astype(float)
        is_invalid = column.notna() & ~np.isfinite(numbers)
        self.reject_invalid_rows(is_invalid, column_name, error_message, code="invalid_number")
        return numbers


def _validate_options(column_overrides: Mapping[str, str | None], unit: str | None) -> None:
    if unit and unit not in TIME_UNITS:
        message = f"--unit {unit}: unknown unit; {format_suggestion(unit, TIME_UNITS)}"
        raise InputError(message, code="unknown_unit", key="unit")
    for name in column_overrides:
        if name not in LOG_COLUMNS:
            raise InputError(
                f"--column {name}=...: the name before = must be a standard column; "
                f"{format_suggestion(name, LOG_COLUMNS)}",
                code="unknown_key",
                key="columns",
            )


def _read_log(
    path: Path, worker_column: str, where: dict[str, list[str]], reader_options: dict[str, Any]
) -> pd.DataFrame:
    """Return the rows of the log that match `where`.

    `worker_column` and the columns of `where` are matched regardless of case, and returned under
    the requested names.
    """
    text_columns = [worker_column, *where]
    directory = path.absolute().parent if path.absolute().name == "events" else path
    if path.is_dir() and (directory / MANIFEST_FILE).exists():
        table = _read_events(directory, text_columns)
    else:
        table = read_table(path, columns=[worker_column], text=text_columns, **reader_options)
    return filter_rows(table, where, path)


def _read_events(directory: Path, column_names: list[str]) -> pd.DataFrame:
    """Return the `events` table of a result directory, with its rows numbered from 1."""
    table = Results(directory).events
    indices = find_column_indices(column_names, list(table.columns), directory)
    table = table.rename(columns=dict(zip(table.columns[indices], column_names, strict=True)))
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _map_column_names(
    path: Path, source_names: list[str], overrides: Mapping[str, str | None]
) -> dict[str, str]:
    """Map each standard column that the log has to its name among `source_names`."""
    mapping = {}
    for name in LOG_COLUMNS:
        requested_name = (
            overrides[name] if name in overrides else _detect_column(path, name, source_names)
        )
        if requested_name:
            (index,) = find_column_indices([requested_name], source_names, path)
            mapping[name] = source_names[index]
    return mapping


def _detect_column(path: Path, name: str, source_names: list[str]) -> str | None:
    """Return the log's spelling of the column `name`, such as `handledAt` or `handled_at (ms)`.

    If there is none, return `name` for a required column, and otherwise None.
    """
    if name in source_names:
        return name
    key = name.replace("_", "")
    matches = []
    for source_name in source_names:
        words = split_words(source_name)
        if name in TIME_COLUMNS and words and normalize_unit(words[-1]) in TIME_UNITS:
            words.pop()
        if normalize_name("".join(words)) == key:
            matches.append(source_name)
    if len(matches) > 1:
        raise InputError(
            f"{path}: {name} could be any of the columns {format_name_list(matches)}; select one "
            f"with --column {name}=NAME",
            code="ambiguous_column",
            key="columns",
        )
    if matches:
        return matches[0]
    return name if name in REQUIRED_COLUMNS else None
