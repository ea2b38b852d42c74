"""Detection of a CSV file's delimiter from a sample of its first lines."""

import re
from contextlib import suppress
from pathlib import Path

from workloads.common.errors import InputError
from workloads.io.name_matching import normalize_name, quote_value
from workloads.io.tabular.comments import starts_with_hash
from workloads.io.tabular.raw_table import ReadOptions
from workloads.io.tabular.records import get_modal_width, is_number, is_value, split_records

_CANDIDATE_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER_PATTERN = re.compile(r'"?sep=(.)"?[\r\n]')
_DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_SPACED_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d?\d?( \d\d\d)+([.,]\d*)?")  # such as 1 200.5


def detect_delimiter(lines: list[str], path: Path, options: ReadOptions) -> str:
    """Return the delimiter of `lines`. Those that start with "#" count only to settle a doubt."""
    if lines and (declaration := _EXCEL_DELIMITER_PATTERN.match(lines[0])):
        return declaration[1]
    plain_lines = [line for line in lines if not starts_with_hash(line)]
    with suppress(InputError):
        if delimiter := _choose_delimiter(plain_lines, path, options.decimal):
            return delimiter
    if not _score_delimiters(plain_lines):
        if _is_space_delimited(lines, path, options):
            return " "
        if any(map(is_value, plain_lines)):
            return ","  # a single column
    return _choose_delimiter(lines, path, options.decimal) or ","


def _choose_delimiter(lines: list[str], path: Path, decimal: str | None) -> str | None:
    """Return the delimiter that gives the most records one field count, or None if none splits."""
    scores = _score_delimiters(lines)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise InputError(
            f"{path}: its lines split evenly at {best[0]!r} and at {best[1]!r}; "
            "add a header, or set `delimiter`",
            code="ambiguous_delimiter",
        )
    delimiter = best[0] if best else None
    if delimiter in (",", None) and _is_decimal_comma_column(lines, path, decimal):
        return "\t"  # any delimiter that leaves the numbers intact
    return delimiter


def _score_delimiters(lines: list[str]) -> dict[str, int]:
    """Return, for each delimiter that splits `lines`, the number of records of the modal width."""
    scores = {}
    for delimiter in _CANDIDATE_DELIMITERS:
        records = split_records(lines, delimiter)
        width = get_modal_width(records)
        if width == 1:
            continue
        rows = [record.fields for record in records if len(record.fields) == width]
        scores[delimiter] = len(rows)
        data_rows = rows[1:] or rows  # the first may be a header
        comma_fields = [field for row in data_rows for field in row if "," in field]
        if delimiter != "," and all(map(is_number, comma_fields)):
            scores.pop(",", None)  # any commas are decimal marks
    return scores


def _is_decimal_comma_column(lines: list[str], path: Path, decimal: str | None) -> bool:
    """Return whether `lines` are a single column of numbers with decimal commas."""
    comma_lines = [line.strip() for line in lines if "," in line]
    if not comma_lines or not all(map(_DECIMAL_COMMA_PATTERN.fullmatch, comma_lines)):
        return False
    non_empty_lines = [line for line in lines if line.strip()]
    if not decimal and len(comma_lines) == len(non_empty_lines):
        raise InputError(
            f"{path}: {quote_value(comma_lines[0])} could be one number or two; add a header, "
            'or set `decimal` to "," for one or `delimiter` to "," for two',
            code="ambiguous_delimiter",
        )
    return decimal != "."


def _is_space_delimited(lines: list[str], path: Path, options: ReadOptions) -> bool:
    """Return whether `lines`, which no other delimiter splits, are columns separated by spaces.

    They are if only that gives the required columns, or if the rows hold nothing but numbers.
    """
    records = split_records((line for line in lines if not starts_with_hash(line)), " ")
    width = get_modal_width(records)
    names = set(map(normalize_name, options.required_columns))
    if width == 1 or any(normalize_name(line.strip().strip('#"')) in names for line in lines):
        return False
    if len(names) > 1 or any(name.isdigit() and name != "0" for name in names):
        return True
    rows = [record.fields for record in records[1:] or records]  # the first may be a header
    if all(_SPACED_NUMBER_PATTERN.fullmatch(" ".join(row)) for row in rows):
        if options.decimal or len(records[0].fields) != width:
            return False
        raise InputError(
            f"{path}: {quote_value(' '.join(rows[0]))} could be one number or several; set "
            '`decimal` to "." for one, or `delimiter` to " " for several',
            code="ambiguous_delimiter",
        )
    words = {normalize_name(word) for line in lines for word in line.lstrip(" #").split()}
    has_named_column = any(name in words and not name.isdigit() for name in names)
    return has_named_column or all(len(row) == width and all(map(is_number, row)) for row in rows)
