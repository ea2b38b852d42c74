"""The base class of traces: loading, filtering and caching a table, and errors that name a row."""

import fnmatch
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, PrivateAttr, model_validator
lazy import pandas as pd

from des.scenario.traces.column_units import resolve_time_unit
from workloads.common.config_base import ONE_OR_MORE, BaseConfig, CoercedStr, ResolvedPath
from workloads.common.errors import InputError, format_suggestion
from workloads.common.type_aliases import Array, Seconds
from workloads.common.units import MAX_SECONDS, normalize_unit
from workloads.io.name_matching import (
    encode_categories,
    find_matching_names,
    format_name,
    normalize_name,
)
lazy from des.scenario.traces.dates import has_dates, parse_dates
lazy from des.scenario.traces.quantities import has_duration_text, parse_seconds
lazy from workloads.io.tabular.raw_table import DEFAULT_MISSING_VALUES
lazy from workloads.io.tabular.reader import list_table_files, read_table
lazy from workloads.io.tabular.type_inference import get_name_with_unit

TextList = Annotated[list[CoercedStr], ONE_OR_MORE]
# Accepts other spellings of a unit, such as `seconds` or `Mbits/sec`.
UNIT_SPELLINGS = BeforeValidator(
    lambda unit: normalize_unit(unit).replace("µ", "u") if isinstance(unit, str) else unit
)

_READER_OPTIONS = {"header", "decimal", "delimiter", "missing", "not_missing", "rows", "exact_text"}
# The checksum of the arrays reflects all that these keys do, so run ids omit them.
_KEYS_COVERED_BY_CHECKSUM = ("exact_text", "not_missing", "step", "interval", "sum_over")
_MAX_SUGGESTION_CANDIDATES = 1000
_MAX_TIMEDELTA: Seconds = 9e9  # 63 bits of nanoseconds
# The fields of an event in the Trace Event Format, which profilers write. Times are in µs.
_TRACE_EVENT_COLUMNS = {"ph", "ts", "dur"}
_MIN_MIDNIGHT_DECREASE: Seconds = 12 * 3600


class TraceMetadata(NamedTuple):
    """What loading a trace revealed about its file.

    Attributes:
        missing_row_count: The number of rows that were dropped because their value is null.
        incomplete_row_count: The number of other rows that were dropped, because a null value
            belongs to their sum or their gap.
        has_unit: Whether `unit`, the column's name or its values give the unit of the times.
        has_clock_times: Whether the timestamps are text such as 09:30:00.
        start_timestamp: The Unix time from which dates count, or None without dates.
        end_time: The time of a failure trace's last row, counted from its `offset`.
        overlapping_machines: The machines for which each down event opens another fault.
        has_repeated_states: Whether a machine that starts up recovers at an up event although it
            had more down events before.
    """

    missing_row_count: int = 0
    incomplete_row_count: int = 0
    has_unit: bool = False
    has_clock_times: bool = False
    start_timestamp: Seconds | None = None
    end_time: Seconds = 0.0
    overlapping_machines: frozenset[int] = frozenset()
    has_repeated_states: bool = False


class TraceTable(BaseConfig):
    """A config that loads a table when it is validated. A subclass implements `load_arrays`."""

    path: ResolvedPath
    """A CSV, Parquet or JSON file, or a directory of Parquet parts. Without a header, the columns
    are named 0, 1, 2 and so on."""
    unit: Annotated[Literal["ns", "us", "ms", "s", "min", "h", "d"] | None, UNIT_SPELLINGS] = None
    """The unit of the file's numbers; by default the one in the column's name, or else s."""
    where: dict[str, TextList] = {}
    """Keeps only the rows in which each of these columns has a listed value; `*` is a wildcard."""
    header: bool | None = None
    """Whether a CSV file has a header row; detected by default."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator, for a CSV file in which it is ambiguous."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The field delimiter of a CSV file; detected by default."""
    missing: TextList = []
    """Strings that mean a missing value, besides blanks, NA, N/A, NaN and null."""
    not_missing: TextList = []
    """Strings such as NA that are names in a text column, and not missing values."""
    rows: CoercedStr | None = None
    """The dotted key of the rows in a JSON object, if it has several candidates."""
    exact_text: bool = False
    """Keeps names apart that differ only in case, spacing or a final period."""

    _arrays: list[Array] = PrivateAttr([])
    _checksum: str = PrivateAttr("")
    _metadata: TraceMetadata = PrivateAttr(TraceMetadata())

    @model_validator(mode="after")
    def _load_file(self) -> Self:
        try:
            stats = {path: path.stat() for path in list_table_files(self.path)}
        except OSError as error:
            message = f"cannot read {self.path}: {error.strerror}"
            raise InputError(message, code="unreadable_file") from None
        versions = tuple((path, stat.st_mtime_ns, stat.st_size) for path, stat in stats.items())
        cache_key = _TraceCacheKey(repr(self), versions, self)
        self._arrays, self._checksum, self._metadata = _load_cached(cache_key)
        return self

    @property
    def metadata(self) -> TraceMetadata:
        return self._metadata

    def get_non_default_fields(self) -> dict[str, Any]:
        """Return the non-default fields for run ids, in which `unit: s` is the default."""
        return {
            name: value
            for name, value in super().get_non_default_fields().items()
            if name not in _KEYS_COVERED_BY_CHECKSUM and (name, value) != ("unit", "s")
        }

    def get_fingerprint(self) -> dict[str, Any]:
        """Return the checksum of the loaded arrays, which identifies the file in run ids."""
        return {"contents": self._checksum}

    def load_arrays(self) -> list[Array]:
        """Read the file into arrays. Their order, shapes and dtypes are part of run ids."""
        raise NotImplementedError

    def update_metadata(self, **fields: Any) -> None:
        """Replace `fields` of `metadata`. Only `load_arrays` may call this."""
        self._metadata = self._metadata._replace(**fields)

    def load_table(
        self, number_columns: Sequence[str | None], text_columns: Sequence[str | None]
    ) -> pd.DataFrame:
        """Return the rows that match `where`, requiring each of the columns that is not None.

        The first of `number_columns` may mix numbers with durations as text.
        """
        names = [name for name in (*number_columns, *text_columns, *self.where) if name]
        columns = list(dict.fromkeys(names))
        table = read_table(
            self.path,
            columns=columns,
            durations=[name for name in number_columns[:1] if name],
            text=[name for name in columns if name not in number_columns],
            **self.model_dump(include=_READER_OPTIONS),
        )
        return filter_rows(table, self.where, self.path, exact_text=self.exact_text)

    def drop_missing_rows(self, table: pd.DataFrame, *column_names: str) -> pd.DataFrame:
        """Drop the rows with a null in `column_names`, and record their number in `metadata`."""
        complete_rows = table.dropna(subset=list(column_names))
        if complete_rows.empty:
            names = " and ".join(map(repr, column_names))
            raise InputError(f"{self.path} has no rows with a value for {names}", code="no_rows")
        self.update_metadata(missing_row_count=len(table) - len(complete_rows))
        return complete_rows

    def reject_invalid_rows(
        self, is_invalid: Array | pd.Series, column: pd.Series, message: str, *, code: str
    ) -> None:
        """Raise `InputError` for the first row where `is_invalid` is true, if any."""
        invalid_indices = np.flatnonzero(is_invalid)
        if not invalid_indices.size:
            return
        index = invalid_indices[0]
        location = f"{self.path}, {column.index.name} {column.index[index]}"
        value = "blank" if column.isna().iloc[index] else format_name(column.iloc[index])
        raise InputError(f"{location}: {column.name} is {value}; {message}", code=code)

    def to_numbers(self, column: pd.Series) -> Array:
        """Return `column` as floats, with NaN for each value that is not a number."""
        values = column if column.dtype.kind in "iuf" else column.astype(object)
        numbers: Array = pd.to_numeric(values, errors="coerce").to_numpy(float)
        return numbers

    def parse_timestamps(self, column: pd.Series) -> pd.Series:
        """Return numbers unchanged, and dates or durations as timedeltas.

        Dates count from the earliest.
        """
        if has_duration_text(column):
            seconds = self._parse_seconds(column)
            message = f"a timestamp must be at most {_MAX_TIMEDELTA:g} s"
            self.reject_invalid_rows(seconds > _MAX_TIMEDELTA, column, message, code="invalid_time")
            if column.astype(str).str.contains(":").any():
                self.update_metadata(has_clock_times=True)
                is_after_midnight = seconds.diff() < -_MIN_MIDNIGHT_DECREASE
                message = "times of day that pass midnight require their dates; else sort the rows"
                self.reject_invalid_rows(is_after_midnight, column, message, code="ambiguous_date")
            return pd.to_timedelta(seconds, unit="s")
        if not has_dates(column):
            return column
        dates = parse_dates(column, partial(self.reject_invalid_rows, column=column))
        if dates.notna().any():
            self.update_metadata(start_timestamp=dates.min().timestamp())
        return dates - dates.min()

    def to_seconds(
        self, column: pd.Series, all_column_names: Collection[str], offset: Seconds | None = None
    ) -> Array:
        """Return the times in `column` in seconds, less `offset` if the trace has that option."""
        times: Array = self._parse_seconds(column, all_column_names).to_numpy(float)
        message = "every row requires a finite time; correct or remove the row"
        self.reject_invalid_rows(~np.isfinite(times), column, message, code="invalid_time")
        relative_times = times - (offset or 0.0)
        is_valid = (times >= 0) & (relative_times <= MAX_SECONDS)
        message = f"a time must be from 0 to {MAX_SECONDS:g} s; check `unit`, and "
        if offset is None:
            message += "set `differences: true` for timestamps"
        else:
            message += "set `offset` to the time at which the run starts"
        self.reject_invalid_rows(~is_valid, column, message, code="invalid_time")
        return relative_times

    def resolve_unit(self, column: pd.Series, all_column_names: Collection[str]) -> str | None:
        """Return the unit of the numbers in `column`, or None if nothing states it."""
        names = set(all_column_names)
        is_trace_event_time = (
            column.name in _TRACE_EVENT_COLUMNS
            and names >= _TRACE_EVENT_COLUMNS
            and ".json" in self.path.suffixes
        )
        unit = self.unit or ("us" if is_trace_event_time else None)
        return resolve_time_unit(get_name_with_unit(column), unit, names)

    def _parse_seconds(
        self, column: pd.Series, all_column_names: Collection[str] = ()
    ) -> pd.Series:
        is_numeric = column.dtype.kind in "iuf"
        unit = self.resolve_unit(column, all_column_names) if is_numeric else self.unit
        reject_rows = partial(self.reject_invalid_rows, column=column)
        seconds, has_unit = parse_seconds(
            column, unit, reject_rows, decimal=self.decimal, all_column_names=all_column_names
        )
        self.update_metadata(has_unit=has_unit)
        return seconds

    def rank_values(self, column: pd.Series) -> Array:
        """Return each row's index among the distinct values of `column`, in natural sort order."""
        message = "every row requires a value; list a name such as NA under `not_missing`"
        self.reject_invalid_rows(column.isna(), column, message, code="missing_value")
        codes, distinct_values = column.factorize()
        ranks, _ = encode_categories(np.array(distinct_values.tolist()))
        row_ranks: Array = ranks[codes].astype(np.int64)
        return row_ranks


def require_distinct_columns(names_by_key: Mapping[str, str | None]) -> None:
    """Raise `InputError` if two keys of `names_by_key` name the same column."""
    keys_by_name: dict[str, str] = {}
    for key, name in names_by_key.items():
        if name and (other_key := keys_by_name.setdefault(normalize_name(name), key)) != key:
            message = f"`{other_key}` and `{key}` both name column {name!r}; each needs its own"
            if key == "count":
                message += " (for counts without times, replace `time` with `interval`)"
            raise InputError(message, code="duplicate_column", key=key)


def filter_rows(
    table: pd.DataFrame, where: dict[str, list[str]], path: Path, *, exact_text: bool = False
) -> pd.DataFrame:
    """Return the rows in which each column of `where` matches one of its patterns.

    With `exact_text`, patterns with `*` are case-sensitive.

    Raises:
        InputError: A pattern matches no row. The message starts with `path`.
    """
    for column_name, patterns in where.items():
        values = table[column_name].astype(str).str.strip().str.removesuffix(".0")
        distinct_values = values.dropna().unique().tolist()
        selected_values = []
        for pattern in patterns:
            matches = _match_values(pattern, distinct_values, exact_text)
            if not matches:
                suggestion = format_suggestion(
                    pattern, distinct_values[:_MAX_SUGGESTION_CANDIDATES]
                )
                message = f"{path}: no row has {column_name} = {pattern}; {suggestion}"
                if table[column_name].isna().any() and pattern.lower() in DEFAULT_MISSING_VALUES:
                    message += f" (if {pattern} is a name, list it under `not_missing`)"
                raise InputError(message, code="no_matching_rows")
            selected_values += matches
        table = table[values.isin(selected_values)]
    return table


def _match_values(pattern: str, values: list[str], exact_text: bool) -> list[str]:
    """Return the `values` that equal `pattern`, or else those that its `*` matches."""
    pattern = pattern.strip().removesuffix(".0")
    if pattern in values or "*" not in pattern:
        return find_matching_names(pattern, values)
    # Escape the other special characters of fnmatch, ? and [.
    regex = fnmatch.translate(re.sub(r"[?[]", r"[\g<0>]", pattern))
    return list(filter(re.compile(regex, 0 if exact_text else re.IGNORECASE).match, values))


def normalize_strings(column: pd.Series) -> pd.Series:
    """Return `column` as strings for comparison: stripped, in lowercase, and with 3.0 as 3."""
    return column.astype(str).str.strip().str.lower().str.removesuffix(".0")


@dataclass(frozen=True)
class _TraceCacheKey:
    """Identifies a trace's options and the versions of its files. `trace` loads it on a miss."""

    options: str
    file_versions: tuple[tuple[Path, int, int], ...]  # path, modification time and size
    trace: TraceTable = field(compare=False)


@lru_cache(maxsize=32)
def _load_cached(key: _TraceCacheKey) -> tuple[list[Array], str, TraceMetadata]:
    """Return a trace's arrays, checksum and metadata. Each sweep point validates it again."""
    arrays = key.trace.load_arrays()
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode() + array.tobytes())
    return arrays, digest.hexdigest(), key.trace.metadata
