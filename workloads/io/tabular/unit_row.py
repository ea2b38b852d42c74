"""Recognizing the row below a header that holds units, such as "(us)", or only dashes."""

import re

from workloads.io.tabular.records import CsvRecord, has_mostly_values

_UNIT_PATTERN = re.compile(r"[(\[]([^\d()\[\]]{1,20})[)\]]")
_RULE_PATTERN = re.compile(r"[-+:= ]{3,}")
_TOKEN_PATTERN = re.compile(r"[^\s#]+")


def is_unit_row(record: CsvRecord, rows: list[CsvRecord], missing_values: list[str]) -> bool:
    """Return whether `record`, between a header and `rows`, is a rule or gives units to numbers."""
    fields = {index: field.strip() for index, field in enumerate(record.fields) if field.strip()}
    if not rows or any(field.lower() in missing_values for field in fields.values()):
        return False
    if all(map(_RULE_PATTERN.fullmatch, fields.values())):
        return True
    return all(field == "-" or _UNIT_PATTERN.fullmatch(field) for field in fields.values()) and any(
        has_mostly_values([row.fields[index] for row in rows if index < len(row.fields)])
        for index in fields
    )


def parse_units(
    record: CsvRecord, lines: list[str], row: CsvRecord, delimiter: str
) -> dict[int, str]:
    """Return the units in `record` by column index, if it has nothing else.

    Args:
        record: A comment or a row above the data.
        lines: The lines of the file, up to `row` at least.
        row: The first data row.
        delimiter: The field delimiter.
    """
    first, *others = record.fields
    fields = [field.strip() for field in (first.lstrip("#"), *others)]
    if not all(field in ("", "-") or _UNIT_PATTERN.fullmatch(field) for field in fields):
        return {}
    indices = list(range(len(fields)))
    if delimiter == " ":
        fields = list(filter(None, fields))
        indices = list(range(len(fields)))
        if len(fields) != len(row.fields):
            indices = _align_tokens(lines[record.first_line - 1], lines[row.first_line - 1])
    return {
        index: match[1]
        for index, field in zip(indices, fields, strict=False)
        if (match := _UNIT_PATTERN.fullmatch(field))
    }


def _align_tokens(line: str, row_line: str) -> list[int]:
    """Return, for each token of `line`, the index of the nearest token of `row_line`."""
    centers = [sum(token.span()) for token in re.finditer(r"\S+", row_line)]
    indices = []
    for token in _TOKEN_PATTERN.finditer(line):
        distances = [abs(center - sum(token.span())) for center in centers]
        indices.append(distances.index(min(distances)))
    return indices
