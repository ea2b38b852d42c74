"""Parsing of columns of times and bandwidths: numbers, or text such as 266.75ms and 04:00:25."""

import math
import re
from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
import pandas as pd

from des.scenario.traces.column_units import resolve_time_unit
from des.scenario.traces.dates import RejectRows
from workloads.common.errors import InputError
from workloads.common.type_aliases import Seconds
from workloads.common.units import (
    BANDWIDTH_UNITS,
    TIME_UNITS,
    get_unit_family,
    parse_bandwidth,
    parse_duration,
)
from workloads.io.tabular.type_inference import get_name_with_unit

_MAX_TEXT_LENGTH = 99
_DETECTION_ROW_COUNT = 100
_NUMBER_PATTERN = re.compile(r"\d+(?:[.,]\d+)*")
_BARE_NUMBER_PATTERN = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_GROUPED_NUMBER_PATTERNS = {  # by decimal mark
    ".": re.compile(r"[1-9]\d?\d?(,\d\d\d)+(\.\d+)?"),
    ",": re.compile(r"[1-9]\d?\d?(\.\d\d\d)+(,\d+)?"),
}
# Python prints a timedelta as "1 day, 4:00:25", which is 1-4:00:25 for `parse_duration`.
_DAYS_PATTERN = re.compile(r"\s*days?,?\s*(?=\d+:)")
_SHORT_CLOCK_PATTERN = re.compile(r"(\d+):([0-5]\d(\.\d+)?)")


def has_duration_text(column: pd.Series) -> bool:
    """Return whether one of the first values of `column` is text such as 200ms or 04:00:25."""
    if column.dtype.kind in "iufmM":
        return False
    for value in column.dropna().head(_DETECTION_ROW_COUNT).astype(str):
        text = _DAYS_PATTERN.sub("-", value[:_MAX_TEXT_LENGTH]).replace(",", ".")
        unit_family = get_unit_family(text)
        if _SHORT_CLOCK_PATTERN.fullmatch(text) or (unit_family and unit_family.kind == "times"):
            return True
    return False


def parse_seconds(
    column: pd.Series,
    unit: str | None,
    reject_rows: RejectRows,
    *,
    decimal: str | None = None,
    all_column_names: Iterable[object] = (),
) -> tuple[pd.Series, bool]:
    """Return `column` in seconds, and whether its unit is known. If not, seconds are assumed.

    Args:
        column: Numbers, timedeltas, or durations as text. Its name may give the unit of numbers.
            Null values become NaN.
        unit: The unit of numbers that the user set, or None. Text has its own.
        reject_rows: Receives the rows whose text is invalid or ambiguous.
        decimal: The decimal mark that the user set, or None.
        all_column_names: The table's columns, as for `resolve_time_unit`.
    """
    if column.dtype.kind == "m":
        return column.dt.total_seconds().astype(float), True
    if column.dtype.kind in "iuf":
        unit = resolve_time_unit(get_name_with_unit(column), unit, all_column_names)
        return column.astype(float) * TIME_UNITS[unit or "s"], unit is not None
    text = column.astype(str)
    get_unit = partial(resolve_time_unit, get_name_with_unit(column), unit, list(all_column_names))
    parse_text = partial(
        _parse_duration,
        get_unit=cache(get_unit),
        decimal=decimal,
        has_long_clock=bool(text.str.contains(r":\d\d:").any()),
    )
    return _parse_distinct_values(text, parse_text, reject_rows), True


def parse_bandwidths(
    column: pd.Series, unit: str | None, reject_rows: RejectRows, *, decimal: str | None = None
) -> pd.Series:
    """Return `column` in bytes per second. `unit` is that of the numbers that have none."""
    if column.dtype.kind in "iuf":
        return column.astype(float) * _get_bandwidth_factor(unit)
    parse_text = partial(_parse_bandwidth, unit=unit, decimal=decimal)
    return _parse_distinct_values(column.astype(str), parse_text, reject_rows)


def _parse_distinct_values(
    text: pd.Series, parse_text: Callable[[str], float], reject_rows: RejectRows
) -> pd.Series:
    """Apply `parse_text` to each distinct value, and pass its first error to `reject_rows`."""
    codes, distinct_values = text.factorize()
    numbers = np.full(len(distinct_values) + 1, math.nan)  # a null has the code -1
    values = distinct_values.tolist()
    # Bare numbers go last: among them, a stray word is the error, and not their lack of a unit.
    for index in np.argsort(list(map(_is_bare_number, values)), kind="stable"):
        value = values[index]
        try:
            numbers[index] = parse_text(value if len(value) <= _MAX_TEXT_LENGTH else "...")
        except InputError as error:
            message = str(error)
            if error.code in ("invalid_duration", "invalid_bandwidth"):
                message += "; correct it, or list it under `missing` if it marks a missing value"
            reject_rows(text == value, message=message, code=error.code)
    return pd.Series(numbers[codes], text.index, name=text.name)


def _is_bare_number(text: str) -> bool:
    return bool(_BARE_NUMBER_PATTERN.fullmatch(text[:_MAX_TEXT_LENGTH].replace(",", ".")))


def _parse_duration(
    text: str, get_unit: Callable[[], str | None], decimal: str | None, has_long_clock: bool
) -> Seconds:
    """Return `text` in seconds.

    `get_unit` returns the column's unit, and `has_long_clock` is whether another value is H:MM:SS.
    """
    text = _normalize_numbers(_DAYS_PATTERN.sub("-", text), decimal)
    if match := _SHORT_CLOCK_PATTERN.fullmatch(text):
        unit = "min" if match[3] or has_long_clock else get_unit()
        if unit not in ("min", "h"):
            message = "set `unit` to min if that is minutes:seconds, or to h for hours:minutes"
            raise InputError(message, code="ambiguous_unit")
        return int(match[1]) * TIME_UNITS[unit] + float(match[2]) * (TIME_UNITS[unit] / 60)
    if not _is_bare_number(text):
        return parse_duration(text)
    unit = get_unit() if float(text) else "s"
    if unit is None:
        raise InputError("it has no unit, unlike other values; set `unit`", code="ambiguous_unit")
    return float(text) * TIME_UNITS[unit]


def _parse_bandwidth(text: str, unit: str | None, decimal: str | None) -> float:
    text = _normalize_numbers(text, decimal)
    if _is_bare_number(text):
        return float(text) * _get_bandwidth_factor(unit)
    return parse_bandwidth(text)


def _get_bandwidth_factor(unit: str | None) -> float:
    if unit is None:
        message = "a bandwidth requires a unit; write, for example, unit: Mbit/s"
        raise InputError(message, code="missing_key", key="unit")
    return BANDWIDTH_UNITS[unit]


def _normalize_numbers(text: str, decimal: str | None) -> str:
    """Return `text` with decimal points for decimal commas, and without thousands separators."""

    def normalize_number(match: re.Match[str]) -> str:
        number = match[0]
        is_clock_field = text[: match.start()].endswith(":")
        if _GROUPED_NUMBER_PATTERNS[decimal or "."].fullmatch(number) and not is_clock_field:
            if decimal is None and "." not in number:
                message = 'its comma is ambiguous; set `decimal` to the decimal mark, "." or ","'
                raise InputError(message, code="ambiguous_decimal")
            number = number.replace("." if decimal == "," else ",", "")
        return number.replace(",", ".")

    return _NUMBER_PATTERN.sub(normalize_number, text)
