"""Telling the comments of a CSV file from the rows whose first field starts with "#".

Such a line is a comment only if it cannot be a row of the table. One that could be either is an
error. A quoted field is never a comment.
"""

import csv
import re
from collections.abc import Container, Iterable, Iterator
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from workloads.io.tabular.records import (
    CsvRecord,
    get_modal_width,
    has_mostly_values,
    is_placeholder,
    is_value,
    is_word,
    split_records,
)

_SPACED_PATTERN = re.compile(r"#+\s+\S")  # "# text", unlike "#ff0000" or "#"
_HASH_LINE_PATTERN = re.compile(rb"[\r\n](?:\xef\xbb\xbf)? *#")  # after any byte order mark
_MAX_INDENT = 256


class LineKind(Enum):
    """What a line that starts with "#" is."""

    COMMENT = auto()
    ROW = auto()
    AMBIGUOUS = auto()


class HashLine(NamedTuple):
    """A line that starts with "#" outside a quoted field."""

    record: CsvRecord
    kind: LineKind


def starts_with_hash(line: str) -> bool:
    return line.lstrip(" ").startswith("#")


def strip_hash(field: str) -> str:
    return field.lstrip("#").strip()


def blank_lines(lines: Iterable[str], line_numbers: Container[int]) -> Iterator[str]:
    """Yield `lines` with those at the 1-based `line_numbers` empty, which keeps the numbering."""
    return ("\n" if number in line_numbers else line for number, line in enumerate(lines, 1))


class HashLineCounter:
    """Counts the lines that start with "#" in consecutive chunks of a file, quoted ones too."""

    def __init__(self) -> None:
        self.count = 0
        self._tail = b"\n"  # the end of the previous chunk, where a match may have begun

    def add_chunk(self, chunk: bytes) -> None:
        if b"#" in chunk:
            self.count += len(_HASH_LINE_PATTERN.findall(self._tail + chunk))
        self._tail = chunk[-_MAX_INDENT:].rpartition(b"#")[2]


class CommentDetector:
    """Classifies the lines that start with "#" by comparing them with the other lines of a sample.

    Args:
        sample_lines: The first lines of the file.
        delimiter: The field delimiter.
    """

    def __init__(self, sample_lines: list[str], delimiter: str) -> None:
        self._delimiter = delimiter
        self._hash_records = list(self._iter_hash_records(sample_lines))
        hash_line_numbers = {record.first_line for record in self._hash_records}
        records = split_records(blank_lines(sample_lines, hash_line_numbers), delimiter)
        self._has_plain_rows = len(records) > 1 or any(
            is_value(field) for record in records for field in record.fields
        )
        self._width = get_modal_width(records if self._has_plain_rows else self._hash_records)
        if records and not self._has_plain_rows:  # a header, or else a title
            self._width = max(self._width, len(records[0].fields))
        self._rows = [record.fields for record in records if len(record.fields) == self._width]
        self._first_plain_line = records[0].first_line if records else 0

    def iter_hash_lines(self, lines: Iterable[str]) -> Iterator[HashLine]:
        """Yield each of `lines` that starts with "#", with its kind."""
        for record in self._iter_hash_records(lines):
            yield HashLine(record, self._classify_record(record))

    def _iter_hash_records(self, lines: Iterable[str]) -> Iterator[CsvRecord]:
        is_quoted = False  # whether the previous line ended inside a quoted field
        for number, line in enumerate(lines, 1):
            has_hash = "#" in line and not is_quoted and starts_with_hash(line)
            if not (has_hash or '"' in line):
                continue
            text = f'"{line}' if is_quoted else line
            fields = next(csv.reader([text], delimiter=self._delimiter, skipinitialspace=True))
            is_quoted = fields[-1].endswith("\n")
            if has_hash and not is_quoted:
                has_trailing_spaces = self._delimiter == " " and not fields[-1]
                yield CsvRecord(fields[:-1] if has_trailing_spaces else fields, number, number)

    @cached_property
    def _value_indices(self) -> list[int]:
        """The indices of the columns of numbers, durations or dates."""
        columns = zip(*(self._rows[1:] or self._rows), strict=True)  # the first may be a header
        return [index for index, fields in enumerate(columns) if has_mostly_values(fields)]

    @cached_property
    def _first_fields(self) -> set[str]:
        return {fields[0].strip() for fields in self._rows}

    @cached_property
    def _has_hash_values(self) -> bool:
        """Whether the first column evidently has values that start with "#", such as colours."""
        return not self._has_plain_rows or any(
            record.first_line > self._first_plain_line
            and self._is_full_width(record.fields)
            and not self._is_spaced(record.fields)
            and not is_placeholder(record.fields[0])
            and strip_hash(record.fields[0]) not in self._first_fields
            for record in self._hash_records
        )

    def _is_full_width(self, fields: list[str]) -> bool:
        return len(fields) >= self._width and not "".join(fields[self._width :]).strip()

    def _is_spaced(self, fields: list[str]) -> bool:
        """Return whether whitespace and text follow the "#" in the first field."""
        text = " ".join(fields[:2]) if self._delimiter == " " else fields[0]
        return _SPACED_PATTERN.match(text) is not None

    def _classify_record(self, record: CsvRecord) -> LineKind:
        fields = record.fields
        if is_placeholder(fields[0]):
            return LineKind.ROW
        if not self._is_full_width(fields):
            is_leading = record.first_line < self._first_plain_line
            return LineKind.COMMENT if is_leading else self._classify_ragged_line(fields)
        if 0 in self._value_indices:
            return self._classify_among_values(fields)
        return self._classify_among_words(fields)

    def _classify_ragged_line(self, fields: list[str]) -> LineKind:
        """Classify a line with another field count. As a row, it is reported as malformed."""
        if self._is_spaced(fields) or not any(map(str.isalnum, "".join(fields))):
            return LineKind.COMMENT
        if 0 in self._value_indices:
            is_comment = self._delimiter == " " or not any(map(is_value, fields[1:]))
        else:
            is_comment = len(fields) == 1 and not self._has_hash_values
        return LineKind.COMMENT if is_comment else LineKind.ROW

    def _classify_among_values(self, fields: list[str]) -> LineKind:
        """Classify a full-width line, if the first column holds numbers, durations or dates."""
        if self._is_spaced(fields):
            return LineKind.COMMENT
        is_alone = not "".join(fields[1:]).strip()
        if not is_value(strip_hash(fields[0])) and (is_alone or self._has_only_words(fields)):
            return LineKind.COMMENT
        return LineKind.AMBIGUOUS

    def _classify_among_words(self, fields: list[str]) -> LineKind:
        """Classify a full-width line, if the first column holds text."""
        if self._is_spaced(fields):
            is_padded = self._width > 1 and not "".join(fields[1:]).strip()
            if is_padded or self._has_only_words(fields):
                return LineKind.COMMENT
            return LineKind.AMBIGUOUS if self._has_plain_rows else LineKind.ROW
        # "#node1" beside "node1" may be a row that was commented out.
        is_ambiguous = strip_hash(fields[0]) in self._first_fields and not self._has_hash_values
        return LineKind.AMBIGUOUS if is_ambiguous else LineKind.ROW

    def _has_only_words(self, fields: list[str]) -> bool:
        """Return whether `fields`, after the first, have words wherever rows have values."""
        values = [fields[index] for index in self._value_indices if index > 0]
        return bool(values) and all(map(is_word, values))
