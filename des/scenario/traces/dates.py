"""Detection and parsing of dates in the formats of logs and spreadsheets."""

from typing import Protocol

import pandas as pd

from workloads.common.type_aliases import Array

# Year first, year last, or a month name followed by a year.
_DATE_PATTERN = (
    r"\s*(?:\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d\d|.*\b[A-Za-z]{3,9}\b.*\b\d{4}\b)"
)
_YEAR_LAST_PATTERN = r"^\s*(\d\d?)[-/.](\d\d?)[-/.](\d{4})\b"
_DAY_FIRST_TO_ISO = r"\3-\2-\1"
_MONTH_FIRST_TO_ISO = r"\3-\1-\2"
_INVALID_MONTH_PATTERN = r"\s*\d{4}\D(1[3-9]|[2-9]\d)"
_DATE_DTYPE = "datetime64[ns, UTC]"
_FORMAT_HINT = "write dates as 2024-01-31 09:00:00.250"
_DETECTION_ROW_COUNT = 100
# Spreadsheets store a date as a serial number of days. These are 2000-01-01 and 2100-01-01.
_MIN_SERIAL_DAY = 36_526
_MAX_SERIAL_DAY = 73_051


class RejectRows(Protocol):
    """A callback that raises `InputError` for the first row where `is_invalid` is true, if any."""

    def __call__(self, is_invalid: pd.Series, *, message: str, code: str) -> None: ...


def has_dates(column: pd.Series) -> bool:
    """Return whether `column` has a datetime dtype, or one of its first values is date-like."""
    first_values = column.dropna().head(_DETECTION_ROW_COUNT).astype(str)
    return column.dtype.kind == "M" or bool(first_values.str.match(_DATE_PATTERN).any())


def is_serial_day_range(timestamps: Array | pd.Series) -> bool:
    """Return whether `timestamps` could be a spreadsheet's fractional days in this century."""
    is_in_range = timestamps.min() >= _MIN_SERIAL_DAY and timestamps.max() < _MAX_SERIAL_DAY
    return bool(is_in_range and (timestamps % 1).any())


def parse_dates(column: pd.Series, reject_rows: RejectRows) -> pd.Series:
    """Return `column` as UTC datetimes, and pass invalid or ambiguous rows to `reject_rows`.

    If the year is last, day and month are read in the order under which every row is a date.
    """
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).astype(_DATE_DTYPE)
    # Python's logging module writes a comma before the milliseconds.
    text = column.astype("string").str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    has_full_year = text.str.contains(r"\d{4}").fillna(True).astype(bool)
    reject_rows(column.notna() & ~has_full_year, message=_FORMAT_HINT, code="invalid_date")
    interpretations = [text]
    if text.str.match(_YEAR_LAST_PATTERN).any():
        interpretations = [
            text.str.replace(_YEAR_LAST_PATTERN, replacement, regex=True)
            for replacement in (_DAY_FIRST_TO_ISO, _MONTH_FIRST_TO_ISO)
        ]
    candidates = map(_parse_date_strings, interpretations)
    dates, *alternatives = sorted(candidates, key=lambda candidate: -candidate.count())
    reject_rows(dates.isna() & column.notna(), message=_FORMAT_HINT, code="invalid_date")
    if alternatives and alternatives[0].count() == dates.count():
        reject_rows(
            column.notna() & (alternatives[0] != dates),
            message=f"the order of day and month is ambiguous; {_FORMAT_HINT}",
            code="ambiguous_date",
        )
    return dates


def _parse_date_strings(text: pd.Series) -> pd.Series:
    """Return `text` as UTC datetimes, with NaT for each invalid value."""
    dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    # Only the remaining rows go to the "mixed" parser, which is far slower. It must not see a
    # month above 12, which it would swap with the day.
    needs_fallback = dates.isna() & text.notna() & ~text.str.match(_INVALID_MONTH_PATTERN)
    fallback_dates = pd.to_datetime(text[needs_fallback], format="mixed", utc=True, errors="coerce")
    return dates.astype(_DATE_DTYPE).mask(needs_fallback, fallback_dates.astype(_DATE_DTYPE))
