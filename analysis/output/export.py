"""Exports a table as CSV, Markdown or LaTeX, with its text escaped."""

import re
from collections.abc import Callable
from typing import Literal

import pandas as pd

from analysis.common import formatting
from analysis.errors import AnalysisError
from analysis.output import latex

_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*_\[\]<>|$~&]")
# A spreadsheet evaluates a cell that starts with one of these (CSV injection).
_EXPRESSION_PREFIXES = ("=", "+", "-", "@")


def export(
    table: pd.DataFrame,
    format: Literal["csv", "markdown", "latex"],  # noqa: A002 (a released name)
) -> str:
    """Convert a DataFrame to text, without its index.

    Args:
        table: Any DataFrame.
        format: `"csv"` keeps every digit, and prefixes `'` to text that a spreadsheet would
            evaluate. `"markdown"` and `"latex"` round numbers and escape text. The LaTeX output
            needs only the `booktabs` package.

    Returns:
        The table as text, with a final newline.

    Raises:
        AnalysisError: `format` is unknown.
    """
    formatters = {"csv": _format_csv, "markdown": _format_markdown, "latex": _format_latex}
    if format not in formatters:
        choices = formatting.format_list(formatters, conjunction="or")
        raise AnalysisError(
            f"`format` must be {choices}, got {format!r}.", code="unknown_format", key="format"
        )
    return formatters[format](table)


def _escape_csv_cell(cell: object) -> object:
    is_expression = isinstance(cell, str) and cell.lstrip().startswith(_EXPRESSION_PREFIXES)
    return f"'{cell}" if is_expression else cell


def _escape_csv_column(column: pd.Series) -> pd.Series:
    return column if pd.api.types.is_numeric_dtype(column) else column.map(_escape_csv_cell)


def _format_csv(table: pd.DataFrame) -> str:
    escaped = table.apply(_escape_csv_column).rename(columns=_escape_csv_cell)
    return str(escaped.to_csv(index=False, lineterminator="\n"))


def _format_cell(cell: object) -> str:
    """Format `cell` on one line."""
    if pd.isna(cell):
        return formatting.MISSING_TEXT
    if isinstance(cell, float):
        return formatting.format_precise(cell)
    return " ".join(str(cell).splitlines())


def _format_cells(table: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    """Return the header and the rows of `table` as escaped text."""
    rows = [table.columns, *table.itertuples(index=False)]
    return [[escape(_format_cell(cell)) for cell in row] for row in rows]


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", text)


def _format_markdown(table: pd.DataFrame) -> str:
    header, *rows = _format_cells(table, _escape_markdown)
    separator = ["---"] * len(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, separator, *rows])


def _format_latex(table: pd.DataFrame) -> str:
    header, *rows = [" & ".join(row) + r" \\" for row in _format_cells(table, latex.escape_text)]
    begin = r"\begin{tabular}{" + "l" * len(table.columns) + "}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
