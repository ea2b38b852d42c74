"""The reader of CSV files.

pandas parses the file. It pads short rows silently and reports no line numbers, so if its result
may hide a malformed or empty row, a slower pass with the `csv` module validates each record.
"""

import csv
import io
import unicodedata
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, cast, override

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from workloads.common.errors import InputError
from workloads.common.text import pluralize
from workloads.io import files, limits
from workloads.io.name_matching import normalize_name, quote_value
from workloads.io.tabular.comments import HashLineCounter, LineKind, blank_lines, starts_with_hash
from workloads.io.tabular.dialect import CsvDialect, detect_dialect
from workloads.io.tabular.other_formats import reject_other_formats
from workloads.io.tabular.raw_table import RawColumn, RawTable, ReadOptions
from workloads.io.tabular.records import CsvRecord

_SAMPLE_LINE_COUNT = 200  # lines from which the dialect is detected
_MAX_SAMPLE_LINE_COUNT = 10_000  # including those that start with "#"
_LINES_PER_READ = 1024
# pandas matches missing values case-sensitively. With another spelling a column is read as
# strings, which is slower but gives the same result.
_COMMON_MISSING_SPELLINGS = ["NA", "N/A", "NaN", "NULL"]
# A chunk costs time per column and memory per cell. It has at least `_MIN_CHUNK_CELLS` cells, and
# at least `_MIN_CHUNK_ROWS` rows unless that exceeds `_MAX_CHUNK_CELLS`.
_MIN_CHUNK_CELLS = 2**17
_MAX_CHUNK_CELLS = 2**23
_MIN_CHUNK_ROWS = 4096
_EMPTY_ROW = 0  # in place of a line number


def read_csv(path: Path, options: ReadOptions) -> RawTable:
    """Read the CSV file `path`, skipping comments, titles, empty rows and empty unnamed columns."""
    hash_line_counter = HashLineCounter()
    line_count = files.count_lines(path, hash_line_counter.add_chunk)
    dialect = _read_dialect(path, options, hash_line_counter.count)
    names = [field.strip() if dialect.has_header else "" for field in dialect.first_record.fields]
    data_line_count = line_count - dialect.skipped_line_count
    limits.check_table_size(path, data_line_count, len(names))

    float_indices = _find_float_candidates(names, dialect, options)
    try:
        columns = _parse_columns(path, dialect, options, float_indices, data_line_count)
    except pd.errors.ParserError as error:
        _validate_records(path, dialect)  # raises an error with a line number, if it finds one
        raise _make_syntax_error(path, error) from None

    is_regular = _has_one_full_row_per_line(columns, len(names), data_line_count)
    del columns[len(names) :]
    index: pd.Index
    if is_regular:
        index = pd.RangeIndex(data_line_count, name="line") + dialect.skipped_line_count + 1
    else:
        line_numbers = _validate_records(path, dialect)
        has_data = line_numbers != _EMPTY_ROW
        index = pd.Index(line_numbers[has_data], name="line")
        columns = [_filter_rows(column, has_data) for column in columns]

    indices = _select_data_columns(names, columns, dialect.has_header)
    column_names = [unicodedata.normalize("NFC", names[i]) or str(i) for i in indices]
    return RawTable(
        path,
        column_names,
        [columns[i] for i in indices],
        index,
        dialect.delimiter,
        units={
            position: dialect.units[i] for position, i in enumerate(indices) if i in dialect.units
        },
        skips_row_like_lines=dialect.skips_row_like_line or bool(dialect.comment_line_numbers),
    )


def _read_dialect(path: Path, options: ReadOptions, hash_line_count: int) -> CsvDialect:
    """Detect the dialect, and find the comments among the `hash_line_count` candidates."""
    lines = _read_sample(path)
    reject_other_formats(lines, path)
    try:
        dialect = detect_dialect(lines, path, options)
        if hash_line_count <= sum(map(starts_with_hash, lines[: dialect.skipped_line_count])):
            return dialect
        return dialect._replace(comment_line_numbers=_find_comment_lines(path, dialect))
    except csv.Error as error:
        raise _make_syntax_error(path, error) from None


def _read_sample(path: Path) -> list[str]:
    lines = []
    plain_line_count = 0
    with files.open_text(path) as file:
        for line in islice(file, _MAX_SAMPLE_LINE_COUNT):
            lines.append(line)
            plain_line_count += not starts_with_hash(line)
            if plain_line_count == _SAMPLE_LINE_COUNT:
                break
    return lines


def _find_comment_lines(path: Path, dialect: CsvDialect) -> frozenset[int]:
    """Return the line numbers of the comments among the data rows."""
    line_numbers = []
    with files.open_text(path) as file:
        for record, kind in dialect.comment_detector.iter_hash_lines(file):
            if record.first_line <= dialect.skipped_line_count:
                continue
            if kind is LineKind.AMBIGUOUS:
                raise InputError(
                    f"{path}, line {record.first_line}: {quote_value(record.fields[0])} could "
                    "start a comment or a row; remove the line if it is a comment, or else put "
                    "that field in double quotes",
                    code="ambiguous_comment",
                )
            if kind is LineKind.COMMENT:
                line_numbers.append(record.first_line)
    return frozenset(line_numbers)


class _LineStream(io.TextIOBase):
    """A text stream over an iterator of lines, because pandas reads only from streams."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines

    @override
    def read(self, size: int | None = -1, /) -> str:
        """Return the next lines. The parser of pandas accepts any length, whatever `size` is."""
        return "".join(islice(self._lines, _LINES_PER_READ))

    @override
    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return next(self._lines, "")


@contextmanager
def _open_data_lines(path: Path, dialect: CsvDialect) -> Iterator[IO[str]]:
    """Open `path` at its first data line, with an empty line in place of each comment."""
    with files.open_text(path) as file:
        stream = file
        if dialect.comment_line_numbers:
            stream = cast(IO[str], _LineStream(blank_lines(file, dialect.comment_line_numbers)))
        list(islice(stream, dialect.skipped_line_count))
        yield stream


def _find_float_candidates(
    names: list[str], dialect: CsvDialect, options: ReadOptions
) -> list[int]:
    """Return the indices of the columns that pandas may parse as floats."""
    if not dialect.has_decimal_points:
        return []
    text_names = set(map(normalize_name, options.text_columns))
    return [i for i, name in enumerate(names) if normalize_name(name or str(i)) not in text_names]


def _parse_columns(
    path: Path, dialect: CsvDialect, options: ReadOptions, float_indices: list[int], max_rows: int
) -> list[RawColumn]:
    """Parse the columns at `float_indices` as floats, and all others as strings.

    If one of those is not numeric, parsing restarts with it as a string column. The result has
    one column more than the widest sampled record, to catch surplus fields.
    """
    width = dialect.max_field_count
    column_indices = range(width + 1)
    string_indices = sorted(set(column_indices) - set(float_indices))
    floats: dict[int, np.ndarray] = {}
    string_chunks: dict[int, list[pa.Array]] = {i: [] for i in string_indices}
    missing_values = options.text_missing_values
    missing_values += [text for text in _COMMON_MISSING_SPELLINGS if text.lower() in missing_values]
    row_count = 0
    with _open_data_lines(path, dialect) as file:
        chunks = pd.read_csv(
            file,
            sep=dialect.delimiter,
            header=None,
            names=column_indices,
            dtype=dict.fromkeys(string_indices, str),
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=dict.fromkeys(float_indices, missing_values),
            low_memory=False,
            chunksize=max(
                _MIN_CHUNK_CELLS // width, min(_MAX_CHUNK_CELLS // width, _MIN_CHUNK_ROWS)
            ),
        )
        for chunk in chunks:
            if not isinstance(chunk.index, pd.RangeIndex):  # pandas made surplus fields an index
                raise pd.errors.ParserError("too many fields")
            dtype_kinds = [dtype.kind for dtype in chunk.dtypes]
            numeric_indices = [i for i in float_indices if dtype_kinds[i] in "iuf"]
            if numeric_indices != float_indices:
                del floats, string_chunks  # frees the partial result before the restart
                return _parse_columns(path, dialect, options, numeric_indices, max_rows)
            if not floats:  # allocated late, because the first chunk often causes a restart
                floats = {i: np.empty(max_rows) for i in float_indices}
            chunk_floats = chunk[float_indices].to_numpy(float).T
            for i, values in zip(float_indices, chunk_floats, strict=True):
                floats[i][row_count : row_count + len(chunk)] = values
            for i, arrays in string_chunks.items():
                arrays.append(pa.array(chunk[i], pa.large_string()))
            row_count += len(chunk)
    return [
        floats[i][:row_count]
        if i in floats
        else pa.chunked_array(string_chunks[i], pa.large_string())
        for i in column_indices
    ]


def _has_one_full_row_per_line(columns: list[RawColumn], width: int, line_count: int) -> bool:
    """Return whether each line gave one row, whose last non-missing field is number `width`."""
    is_last_missing, *is_surplus_missing = map(_is_missing, columns[width - 1 :])
    return (
        len(is_last_missing) == line_count
        and not is_last_missing.any()
        and bool(np.all(is_surplus_missing))
    )


def _is_missing(column: RawColumn) -> np.ndarray:
    """Return the mask of the NaN, null and whitespace-only values in `column`."""
    if isinstance(column, np.ndarray):
        is_nan: np.ndarray = np.isnan(column)
        return is_nan
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True))


def _filter_rows(column: RawColumn, mask: np.ndarray) -> RawColumn:
    return column[mask] if isinstance(column, np.ndarray) else column.filter(mask)


def _select_data_columns(names: list[str], columns: list[RawColumn], has_header: bool) -> list[int]:
    """Return the indices of the columns to keep: not empty and unnamed, and not row labels."""
    indices = [i for i, name in enumerate(names) if name or not _is_missing(columns[i]).all()]
    has_row_labels = has_header and not names[0] and len(indices) > 1  # as R and pandas write
    return [i for i in indices if i > 0] if has_row_labels else indices


def _validate_records(path: Path, dialect: CsvDialect) -> np.ndarray:
    """Validate each record, and return its first line's number, or `_EMPTY_ROW` if it is empty."""
    first_record = dialect.first_record
    width = len(first_record.fields)
    line_numbers = array("q")
    line = dialect.skipped_line_count + 1
    with _open_data_lines(path, dialect) as file:
        reader = csv.reader(
            file,
            delimiter=dialect.delimiter,
            skipinitialspace=True,
            strict=True,
        )
        try:
            for fields in reader:
                has_data = any(map(str.strip, fields))
                line_numbers.append(line if has_data else _EMPTY_ROW)
                if has_data and len(fields) != width:
                    # The field counts may differ by trailing delimiters only.
                    unmatched_fields = fields[width:] + first_record.fields[len(fields) :]
                    if "".join(unmatched_fields).strip():
                        raise _make_field_count_error(f"{path}, line {line}", fields, first_record)
                line = dialect.skipped_line_count + reader.line_num + 1
        except csv.Error as error:
            raise _make_syntax_error(f"{path}, line {line}", error) from None
    return np.array(line_numbers)


def _make_field_count_error(location: str, fields: list[str], reference: CsvRecord) -> InputError:
    if len(fields) > len(reference.fields):
        code = "too_many_fields"
        advice = "quote values that contain the delimiter, or name every column"
    else:
        code = "too_few_fields"
        advice = "complete or remove the line, and check that the file is not truncated"
    return InputError(
        f"{location}: {len(fields)} {pluralize('field', len(fields))} starting with "
        f"{quote_value(fields[0])}, but line {reference.first_line} has {len(reference.fields)}; "
        f"{advice}",
        code=code,
    )


def _make_syntax_error(location: object, cause: Exception) -> InputError:
    return InputError(
        f"{location}: cannot be split into fields ({str(cause).strip()[:100]}); "
        "check its quotation marks, and that the file is not truncated",
        code="invalid_csv",
    )
