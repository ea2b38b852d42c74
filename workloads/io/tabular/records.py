"""Splitting a sample of CSV lines into records, and telling values from words in their fields."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from workloads.io.name_matching import normalize_name
from workloads.io.tabular.raw_table import DEFAULT_MISSING_VALUES, SPREADSHEET_ERROR_PATTERN

# These match normalized fields, which are in lowercase.
_NUMBER_PATTERN = re.compile(r"[+−-]?(\d[\d.,'’ ]*|[.,]\d+|inf|infinity)(e[+-]?\d+)?")
_QUANTITY_PATTERN = re.compile(
    r"(\d[\d.,]* ?([nuμm]?s|secs?|mins?|[mhd%]|[kmgt]?i?(b|bits?|bytes?)(/s|/sec|ps)?) ?)+"
    r"|(\d+-|\d+ days?,? )?\d+:\d\d(:\d\d)?([.,]\d+)?"  # 1-04:00:25
    r"|(\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4})([ t]\d.*)?"  # a date
)


class CsvRecord(NamedTuple):
    """One record, which spans several lines if a quoted field does. Lines count from 1."""

    fields: list[str]
    first_line: int
    last_line: int


def split_records(lines: Iterable[str], delimiter: str) -> list[CsvRecord]:
    """Return the non-empty records in `lines`, except Excel's `sep=` declaration."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records = []
    line = 1
    for fields in reader:
        if any(map(str.strip, fields)) and not (line == 1 and fields[0].startswith("sep=")):
            records.append(CsvRecord(fields, line, reader.line_num))
        line = reader.line_num + 1
    if delimiter == " ":  # trailing spaces are padding, unless other records have a field there
        widths = {len(record.fields) for record in records if record.fields[-1]}
        for record in records:
            if len(record.fields) not in widths:
                record.fields.pop()
    return records


def get_modal_width(records: Sequence[CsvRecord]) -> int:
    """Return the most common field count. A tie goes to later records, since titles come first."""
    if not records:
        return 1
    return Counter(len(record.fields) for record in reversed(records)).most_common(1)[0][0]


def is_number(field: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(normalize_name(field)))


def is_value(field: str) -> bool:
    """Return whether `field` is a number, a duration, a data size or rate, or a date."""
    text = normalize_name(field)
    return bool(_NUMBER_PATTERN.fullmatch(text) or _QUANTITY_PATTERN.fullmatch(text))


def is_placeholder(field: str) -> bool:
    """Return whether `field` is a default missing value or a spreadsheet error."""
    is_error = SPREADSHEET_ERROR_PATTERN.fullmatch(field.strip()) is not None
    return is_error or normalize_name(field) in DEFAULT_MISSING_VALUES


def is_word(field: str) -> bool:
    """Return whether `field` has letters, and is neither a value nor a placeholder."""
    return any(map(str.isalpha, field)) and not is_value(field) and not is_placeholder(field)


def has_mostly_values(fields: Sequence[str]) -> bool:
    """Return whether more of `fields` are values than words."""
    return sum(map(is_value, fields)) > sum(map(is_word, fields))
