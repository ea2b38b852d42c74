"""Type inference: converts string columns to numbers, booleans and missing values."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from workloads.common.errors import InputError
from workloads.io.name_matching import normalize_spellings, quote_value
from workloads.io.tabular.raw_table import RawColumn, RawTable, ReadOptions

# A key of `DataFrame.attrs`: whether release 0.2.0 may have read other values from the same file.
REVISED_ATTRIBUTE = "is_revised"
_UNITS_ATTRIBUTE = "units"
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # by decimal mark
_UNAMBIGUOUS_SEPARATORS = "'’ \u00a0\u202f"  # thousands separators that cannot be decimal marks
# The typographic minus sign, and the full-width forms that East Asian keyboards type.
_ASCII_FORMS = str.maketrans("−０１２３４５６７８９＋－．，", "-0123456789+-.,")
_NUMBER_PATTERNS = {
    mark: (
        rf"(?i)^[+-]?(((\d+|[1-9]\d?\d?([{separator}{_UNAMBIGUOUS_SEPARATORS}]\d\d\d)+)"
        rf"([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"
    )
    for mark, separator in _THOUSANDS_SEPARATORS.items()
}


def format_row_location(path: Path | str, index: pd.Index, position: int) -> str:
    """Return the location of the row at `position` for a message, such as "data.csv, line 7"."""
    return f"{path}, {index.name} {index[position]}"


def get_name_with_unit(column: pd.Series) -> str:
    """Return the name of `column`, with any unit that a row of units gave it: "time (us)"."""
    unit = column.attrs.get(_UNITS_ATTRIBUTE, {}).get(column.name)
    return f"{column.name} ({unit})" if unit else str(column.name)


class _StringColumn:
    """A dictionary-encoded string column, so that each distinct value is examined only once.

    Attributes:
        name: The column's name.
        values: The distinct non-missing values, trimmed and in Unicode form NFC.
        codes: Each row's index into `values`, or null if its value is missing.
        counts: The number of rows with each of `values`.
        is_number: For each decimal mark, the mask of the `values` that are numbers with it.
    """

    def __init__(
        self, table: RawTable, name: str, column: pa.ChunkedArray, missing_values: list[str]
    ) -> None:
        self._table = table
        self.name = name
        encoded = column.combine_chunks().dictionary_encode()
        normalized = pc.utf8_normalize(pc.utf8_trim_whitespace(encoded.dictionary), "NFC")
        distinct = normalized.unique()
        is_missing = pc.is_in(pc.utf8_lower(distinct), pa.array(missing_values, pa.large_string()))
        self.values = distinct.filter(pc.invert(is_missing))
        self.codes = pc.index_in(normalized, self.values).take(encoded.indices)
        self.counts = np.bincount(self.codes.drop_null(), minlength=len(self.values))
        self._ascii_values = self.values
        if not pc.all(pc.string_is_ascii(self.values), min_count=0).as_py():
            strings = [value.translate(_ASCII_FORMS) for value in self.values.to_pylist()]
            self._ascii_values = pa.array(strings, pa.large_string())
        self.is_number = {
            mark: self.match_values(pattern) for mark, pattern in _NUMBER_PATTERNS.items()
        }

    def has_non_ascii_numerals(self) -> bool:
        return not self._ascii_values.equals(self.values)

    def match_values(self, pattern: str) -> np.ndarray:
        """Return the mask of the `values` that contain a match of `pattern`."""
        matches = pc.match_substring_regex(self._ascii_values, pattern)
        mask: np.ndarray = matches.to_numpy(zero_copy_only=False)
        return mask

    def is_numeric(self) -> bool:
        """Return whether numbers are at least half of the distinct values, or most of the rows."""
        is_number = self.is_number["."] | self.is_number[","]
        return bool(
            2 * is_number.sum() >= len(is_number) or 2 * self.counts @ is_number > self.counts.sum()
        )

    def is_boolean(self) -> bool:
        return bool(self.match_values("(?i)^(true|false)$").all())

    def count_decimal_comma_votes(self) -> int:
        """Return how many more rows parse with a decimal comma than with a decimal point."""
        return int(self.counts @ self.is_number[","] - self.counts @ self.is_number["."])

    def reject_values(self, is_invalid: np.ndarray, problem: str, code: str) -> None:
        """Raise an `InputError` for the first row whose value is in the mask `is_invalid`."""
        if not is_invalid.any():
            return
        value_index = int(is_invalid.argmax())
        position = self.codes.index(value_index).as_py()
        location = format_row_location(self._table.path, self._table.index, position)
        value = quote_value(self.values[value_index].as_py())
        raise InputError(f"{location}: in {self.name!r}, {value} {problem}", code=code)

    def to_numbers(self, decimal_mark: str) -> pa.Array:
        separators = _THOUSANDS_SEPARATORS[decimal_mark] + _UNAMBIGUOUS_SEPARATORS
        strings = pc.replace_substring_regex(self._ascii_values, f"[{separators}]", "")
        strings = pc.utf8_ltrim(pc.replace_substring(strings, decimal_mark, "."), "+")
        return strings.cast(pa.float64()).take(self.codes)

    def to_booleans(self) -> pa.Array:
        return pa.array(self.match_values("(?i)^t")).take(self.codes)

    def to_strings(self, is_exact: bool) -> pa.Array:
        """Return the strings, with variant spellings merged unless `is_exact`."""
        if is_exact:
            return self.values.take(self.codes)
        location = f"{self._table.path}: in {self.name!r}"
        spellings = normalize_spellings(self.values.to_pylist(), self.counts, location)
        return pa.array(spellings, pa.large_string()).take(self.codes)


def infer_column_types(table: RawTable, options: ReadOptions) -> pd.DataFrame:
    """Return `table` as a DataFrame, with its strings converted and missing values masked."""
    columns = dict(zip(table.names, table.columns, strict=True))
    string_columns = [
        _build_string_column(table, name, column, options)
        for name, column in columns.items()
        if not isinstance(column, np.ndarray) and column.type == pa.large_string()
    ]
    comma_votes = sum(
        column.count_decimal_comma_votes() for column in string_columns if column.is_numeric()
    )
    # Semicolon-delimited files often, but not always, use decimal commas, so they have no default.
    file_decimal_mark = _choose_decimal_mark(comma_votes, None if table.delimiter == ";" else ".")
    for column in string_columns:
        columns[column.name] = _convert_column(column, file_decimal_mark, options)

    missing_numbers = pd.to_numeric(pd.Series(options.missing_values), errors="coerce")
    sentinels = missing_numbers.dropna().tolist()
    series = {
        name: _to_series(column, sentinels).set_axis(table.index)
        for name, column in columns.items()
    }
    frame = pd.DataFrame(series, copy=False)
    frame.attrs[_UNITS_ATTRIBUTE] = {table.names[i]: unit for i, unit in table.units.items()}
    frame.attrs[REVISED_ATTRIBUTE] = table.skips_row_like_lines or any(
        column.has_non_ascii_numerals() and series[column.name].dtype.kind == "f"
        for column in string_columns
    )
    return frame


def _build_string_column(
    table: RawTable, name: str, values: pa.ChunkedArray, options: ReadOptions
) -> _StringColumn:
    """Encode `values`. Those in `not_missing` are missing only among numbers or booleans."""
    column = _StringColumn(table, name, values, options.missing_values)
    if not options.not_missing:
        return column
    has_other_type = len(column.values) and (column.is_numeric() or column.is_boolean())
    if has_other_type and name not in options.text:
        return column
    return _StringColumn(table, name, values, options.text_missing_values)


def _choose_decimal_mark(comma_votes: int, default: str | None) -> str | None:
    if comma_votes == 0:
        return default
    return "," if comma_votes > 0 else "."


def _convert_column(
    column: _StringColumn, file_decimal_mark: str | None, options: ReadOptions
) -> pa.Array:
    """Return `column` as numbers or booleans if all of its values are, and else as strings."""
    is_checked = options.check_all or not options.columns or column.name in options.required_columns
    has_durations = (
        column.name in options.durations
        and not (column.is_number["."] | column.is_number[","]).all()
    )
    is_strict = is_checked and not has_durations and column.name not in options.ignored
    if column.name not in options.text_columns:
        if column.is_numeric():
            numbers = _parse_numbers(column, options.decimal, file_decimal_mark, is_strict)
            if numbers is not None:
                return numbers
        elif column.is_boolean():
            return column.to_booleans()
    return column.to_strings(is_exact=options.exact_text or not is_strict)


def _parse_numbers(
    column: _StringColumn, requested_mark: str | None, file_mark: str | None, is_strict: bool
) -> pa.Array | None:
    """Return `column` as numbers. For an invalid value, raise if `is_strict`, else return None."""
    mark = requested_mark or _choose_decimal_mark(column.count_decimal_comma_votes(), file_mark)
    is_invalid = ~column.is_number[mark or "."]
    if requested_mark:
        is_ambiguous = np.zeros(len(column.values), bool)
    else:
        # 1,234 is read with a thousands separator only if the user has set `decimal`.
        separators = _THOUSANDS_SEPARATORS[mark] if mark else ".,"
        is_valid_either_way = column.is_number["."] & column.is_number[","]
        is_ambiguous = column.match_values(f"[{separators}]") & is_valid_either_way
    if is_strict:
        column.reject_values(
            is_invalid,
            "is not a number like the other values; correct it, or list it under `missing` if it "
            "marks a missing value",
            "non_numeric_value",
        )
        column.reject_values(
            is_ambiguous,
            "could have a decimal mark or a thousands separator; set `decimal` to the decimal "
            'mark of this file, "." or ","',
            "ambiguous_decimal",
        )
    if is_invalid.any() or is_ambiguous.any():
        return None
    return column.to_numbers(mark or ".")


def _to_series(column: RawColumn | pa.Array, sentinels: list[float]) -> pd.Series:
    """Convert `column` to a Series. The numbers in `sentinels` become missing values."""
    if isinstance(column, np.ndarray):
        return _mask_sentinels(pd.Series(column, copy=False), sentinels)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return _mask_sentinels(column.to_pandas(), sentinels)
    if not (pa.types.is_large_string(column.type) or pa.types.is_boolean(column.type)):
        return pd.Series(pd.arrays.ArrowExtensionArray(column))
    series: pd.Series = column.to_pandas()
    is_nullable_boolean = pa.types.is_boolean(column.type) and column.null_count > 0
    return series.astype("boolean") if is_nullable_boolean else series


def _mask_sentinels(series: pd.Series, sentinels: list[float]) -> pd.Series:
    return series.mask(series.isin(sentinels)) if sentinels else series
