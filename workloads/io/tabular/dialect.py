"""Detection of a CSV file's delimiter, comments, titles and header from its first lines.

An ambiguous sample is an error that names the option to set.
"""

import math
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from workloads.common.errors import InputError
from workloads.io.name_matching import normalize_name, quote_value
from workloads.io.tabular.comments import (
    CommentDetector,
    LineKind,
    blank_lines,
    strip_hash,
)
from workloads.io.tabular.delimiter import detect_delimiter
from workloads.io.tabular.raw_table import ReadOptions, make_empty_table_error
from workloads.io.tabular.records import (
    CsvRecord,
    get_modal_width,
    has_mostly_values,
    is_number,
    is_value,
    is_word,
    split_records,
)
from workloads.io.tabular.unit_row import is_unit_row, parse_units

_MEASUREMENT_PATTERN = re.compile(r"(?<![\w.])\d+[.,]\d")  # as in "about 1.5"


class CsvDialect(NamedTuple):
    """The layout of a CSV file.

    Attributes:
        delimiter: The field delimiter.
        first_record: The header, or the first data row if there is no header.
        has_header: Whether `first_record` holds the column names.
        has_decimal_points: Whether the decimal mark is known to be ".". Otherwise
            `type_inference` determines it from the entire file.
        max_field_count: The field count of the widest sampled record.
        skipped_line_count: The number of lines before the first data row.
        units: The units that a line above the data gives, by column index.
        comment_detector: Classifies the lines that start with "#".
        skips_row_like_line: Whether a line above the data is skipped that is as wide as a row, and
            is neither the header nor above it.
        comment_line_numbers: The comments among the data rows, once the whole file was scanned.
    """

    delimiter: str
    first_record: CsvRecord
    has_header: bool
    has_decimal_points: bool
    max_field_count: int
    skipped_line_count: int
    units: dict[int, str]
    comment_detector: CommentDetector
    skips_row_like_line: bool
    comment_line_numbers: frozenset[int] = frozenset()


def detect_dialect(lines: list[str], path: Path, options: ReadOptions) -> CsvDialect:
    """Detect from the sample `lines` whatever `options` leave unspecified."""
    delimiter = options.delimiter or detect_delimiter(lines, path, options)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(
            f"{path}: {delimiter!r} cannot be the `delimiter`; use one character, such as ';'",
            code="invalid_value",
        )
    comment_detector = CommentDetector(lines, delimiter)
    hash_lines = list(comment_detector.iter_hash_lines(lines))
    comment_line_numbers = {
        line.record.first_line for line in hash_lines if line.kind is LineKind.COMMENT
    }
    sample = split_records(blank_lines(lines, comment_line_numbers), delimiter)
    if not sample:
        raise make_empty_table_error(path)

    hash_records = [line.record for line in hash_lines]
    header, rows = _split_header(sample, hash_records, delimiter, path, options)
    records = [header, *rows] if header else rows
    unit_rows = []
    if header and rows and is_unit_row(rows[0], rows[1:], options.missing_values):
        unit_rows = [rows[0]]
        rows = rows[1:]
    header_end = header.last_line if header else 0
    data_start = rows[0].first_line if rows else header_end + 1
    # The comments and the row of units between the header, or the start of the file, and the data.
    preamble = [r for r in hash_records if header_end < r.first_line < data_start] + unit_rows
    units: dict[int, str] = {}
    for record in preamble:
        units |= parse_units(record, lines, rows[0], delimiter)

    if options.decimal:
        has_decimal_points = options.decimal == "."
    else:
        has_decimal_points = delimiter != ";" and not _has_number_with_comma(records)
    width = len(records[0].fields)
    return CsvDialect(
        delimiter=delimiter,
        first_record=records[0],
        has_header=header is not None,
        has_decimal_points=has_decimal_points,
        max_field_count=max(len(record.fields) for record in records),
        skipped_line_count=data_start - 1,
        units=units,
        comment_detector=comment_detector,
        skips_row_like_line=any(
            len(record.fields) >= width and (header or record.fields[-1].strip())
            for record in preamble
        ),
    )


def _split_header(
    sample: list[CsvRecord],
    hash_records: list[CsvRecord],
    delimiter: str,
    path: Path,
    options: ReadOptions,
) -> tuple[CsvRecord | None, list[CsvRecord]]:
    """Return the header, or None if there is none, and the records below it and the titles."""
    if header := _find_hash_header(hash_records, sample, delimiter, options):
        return header, [record for record in sample if record.first_line > header.last_line]
    header_names = _get_expected_header_names(options)
    start = _find_header_by_names(sample, header_names)
    if start is None:
        start = _count_title_records(sample, options.header)
    records = sample[start:]
    has_header = bool(header_names) or options.header
    if has_header is None:
        has_header = _detect_header(records, path)
    return (records[0], records[1:]) if has_header else (None, records)


def _has_number_with_comma(records: list[CsvRecord]) -> bool:
    return any("," in field and is_number(field) for record in records for field in record.fields)


def _get_expected_header_names(options: ReadOptions) -> set[str]:
    """Return the normalized required column names that imply a header, as an index does not."""
    if options.header is False:
        return set()
    return {normalize_name(name) for name in options.required_columns if not name.isdigit()}


def _find_hash_header(
    hash_records: list[CsvRecord], sample: list[CsvRecord], delimiter: str, options: ReadOptions
) -> CsvRecord | None:
    """Return the header if it is one of `hash_records`, as in "# x,y", which NumPy writes."""
    names = _get_expected_header_names(options)
    has_indices_only = bool(options.required_columns) and not names
    if options.header is False or (has_indices_only and not options.header):
        return None
    hash_line_numbers = {record.first_line for record in hash_records}
    records = [record for record in sample if record.first_line not in hash_line_numbers]
    width = get_modal_width(records or sample)
    rows = [record for record in records if len(record.fields) == width]
    data_start = next((r.first_line for r in rows if any(map(is_value, r.fields))), math.inf)
    candidates = [
        _remove_hash(record, delimiter, width, names)
        for record in hash_records
        if record.first_line < data_start
    ]
    # Split at spaces, any comment that mentions a column would have its name as a field.
    candidates = [c for c in candidates if delimiter != " " or len(c.fields) == width]
    if not candidates:
        return None
    header = max(candidates, key=lambda c: (_count_names(c, names), len(c.fields) == width))
    match_count = _count_names(header, names)
    plain_match_count = max((_count_names(record, names) for record in records), default=0)
    if match_count != plain_match_count:
        return header if match_count > plain_match_count else None
    could_be_header = match_count or (
        len(header.fields) == width
        and (width > 1 or options.header)
        and not any(map(is_value, header.fields))
    )
    is_above_data = rows and header.first_line < rows[0].first_line and _starts_with_data(rows)
    return header if could_be_header and is_above_data else None


def _remove_hash(record: CsvRecord, delimiter: str, width: int, names: set[str]) -> CsvRecord:
    """Return `record` without its leading "#", unless that is part of a column's name."""
    first, *others = record.fields
    if delimiter == " " and not strip_hash(first) and len(others) == width:
        return record._replace(fields=others)
    if normalize_name(strip_hash(first)) in names and normalize_name(first) not in names:
        return record._replace(fields=[strip_hash(first), *others])
    return record


def _count_names(record: CsvRecord, names: set[str]) -> int:
    return len(names.intersection(map(normalize_name, record.fields)))


def _find_header_by_names(records: list[CsvRecord], names: set[str]) -> int | None:
    """Return the index of the widest record with the most of `names`, or None if none has any."""
    scores = [(_count_names(record, names), len(record.fields)) for record in records]
    best_score = max(scores)
    match_count, _ = best_score
    return scores.index(best_score) if match_count else None


def _count_title_records(records: list[CsvRecord], has_header: bool | None) -> int:
    """Return the number of title records above the table.

    A title contains no number, and has fewer fields than the table. Above a header it may instead
    be padded with empty fields.
    """
    width = get_modal_width(records)
    if width == 1:
        return _count_single_column_titles(records)
    for index, record in enumerate(records):
        values = [field for field in record.fields if field.strip()]
        if any(map(is_number, values)):
            # This is data, so the table starts at the latest here, or at a full-width record above.
            return next((i for i in range(index) if len(records[i].fields) >= width), index)
        is_padded = has_header is not False and (len(values) == 1 or 2 * len(values) < width)
        if len(record.fields) >= width and not is_padded:
            return index
    return 0


def _count_single_column_titles(records: list[CsvRecord]) -> int:
    """Return the number of title records above a single column of numbers.

    A title differs from a header by an empty line below it, or a second field.
    """
    if not any(is_value(record.fields[0]) for record in records):
        return 0
    title_count = 0
    for index, (record, next_record) in enumerate(pairwise(records)):
        if not any(map(is_word, record.fields)):
            break
        has_gap_below = next_record.first_line > record.first_line + 1
        if has_gap_below or len(record.fields) > 1:
            title_count = index + 1
    return title_count


def _detect_header(records: list[CsvRecord], path: Path) -> bool:
    """Return whether the first of `records` is a header. Raise an `InputError` if ambiguous."""
    first_row = records[0].fields
    if _is_pandas_default_header(first_row):
        return True
    columns = _get_columns(records)
    is_data = _starts_with_data(records)

    # Look for evidence to the contrary: a word above numbers, or a column without a name.
    if is_data:
        ambiguous_fields = [
            top for top, *below in columns if is_word(top) and has_mostly_values(below)
        ]
    else:
        has_unnamed_column = any(not top.strip() and any(below) for top, *below in columns[1:])
        ambiguous_fields = [first_row[0]] if has_unnamed_column else []
    if ambiguous_fields:
        raise InputError(
            f"{path}, line {records[0].first_line}: {quote_value(ambiguous_fields[0])} could be a "
            "column name or a value; correct it, or set `header` to true or false",
            code="ambiguous_header",
        )
    return not is_data and any(map(is_word, first_row))


def _get_columns(records: list[CsvRecord]) -> list[tuple[str, ...]]:
    """Return the columns of those `records` that are as wide as the first."""
    rows = [record.fields for record in records if len(record.fields) == len(records[0].fields)]
    return list(zip(*rows, strict=True))


def _starts_with_data(records: list[CsvRecord]) -> bool:
    """Return whether the first of `records` has a value, or a field that recurs in its column."""
    return any(
        is_value(top) or _MEASUREMENT_PATTERN.search(top) or (top and top in below)
        for top, *below in _get_columns(records)
    )


def _is_pandas_default_header(fields: list[str]) -> bool:
    """Return whether `fields` are 0, 1, 2, ..., as pandas names columns, after an index column."""
    has_index_column = not fields[0]
    names = fields[1:] if has_index_column else fields
    return names == [str(i) for i in range(len(names))] and (len(names) > 2 or has_index_column)
