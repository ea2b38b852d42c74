"""Prints tables and the answer to a terminal."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from analysis.common import formatting
from analysis.stats.comparisons import Baseline
from analysis.study.study_view import StudyView
from analysis.text import display_tables
from analysis.text.summary_text import build_answer
from workloads.common.text import escape_control_characters

_COLUMN_SPACING = 2
_MIN_ALGORITHM_WIDTH = 12
# The columns that identify a row, which every part of a split table repeats.
_LABEL_HEADINGS = ("algorithm", "group", "site", display_tables.get_heading("step_size"))


def print_summary(
    console: Console,
    study_view: StudyView,
    baseline: Baseline = None,
    max_cases: int | None = None,
) -> None:
    """Print the summary table of the first `max_cases` cases, and the answer for all cases.

    If the console is too narrow, the least important columns are omitted.
    """
    case_ids = study_view.selected_cases[:max_cases]
    table = display_tables.format_summary_table(study_view.select_cases(*case_ids), baseline)
    table = _add_algorithm_column(study_view, table)
    has_cost = display_tables.get_heading("cost") in table
    for column in _get_optional_columns(study_view, has_cost):
        if _measure_table_width(table) > console.width:
            table = table.drop(columns=display_tables.get_heading(column), errors="ignore")
    _print_cases(console, study_view, table)
    if omitted_count := len(study_view.selected_cases) - len(case_ids):
        omitted_cases = formatting.format_count(omitted_count, "more case")
        console.print(_make_text(f"… and {omitted_cases}: `des summary` prints them all."))
    console.print(
        _make_text(display_tables.format_legend(study_view, baseline), style="dim"), end="\n\n"
    )

    answer = build_answer(study_view)
    for sentence in answer.conclusions + answer.explanations:
        console.print(_make_text(sentence.message))
    for warning in answer.warnings:
        console.print(_make_text(warning.message, style="yellow"))
    if hint := display_tables.format_site_hint(study_view):
        console.print(_make_text(hint))


def _make_text(text: str, style: str = "") -> Text:
    """Wrap `text` so that neither Rich's markup nor a control character in it is interpreted."""
    return Text(escape_control_characters(text), style=style)


def _get_optional_columns(study_view: StudyView, has_cost: bool) -> list[str]:
    """Return the summary columns that a narrow console may omit, least important first."""
    secondary_loss = "loss" if study_view.main_metric == "gap" else "gap"
    columns = [
        "bottleneck",
        "mean_staleness",
        "updates",
        "resolution",
        "seeds",
        secondary_loss,
        "test_accuracy",
    ]
    # With prices, the cost columns need room, and the bytes help to explain them.
    return [*columns, "speedup", "loss", "bytes"] if has_cost else ["bytes", *columns]


def print_table(console: Console, study_view: StudyView, table: pd.DataFrame) -> None:
    """Print all columns of a display `table`, split into several tables if it is too wide."""
    if table.index.name == "case":
        console.print(_build_rich_table(display_tables.add_formatted_keys(study_view, table)))
        return
    table = _add_algorithm_column(study_view, table)
    labels = [heading for heading in _LABEL_HEADINGS if heading in table]
    parts: list[list[str]] = [[]]
    for heading in table.columns.drop(labels):
        width = _measure_table_width(table[[*labels, *parts[-1], heading]])
        if parts[-1] and width > console.width:
            parts.append([])
        parts[-1].append(heading)
    for headings in parts:
        _print_cases(console, study_view, table[labels + headings])


def _add_algorithm_column(study_view: StudyView, table: pd.DataFrame) -> pd.DataFrame:
    """Return `table`, which is indexed by setting id, with `algorithm` as its first column."""
    labeled = table.assign(algorithm=table.index.map(study_view.get_algorithm))
    return labeled[["algorithm", *table.columns]]


def _measure_column_widths(table: pd.DataFrame) -> list[int]:
    """Return the width of each column's widest cell. A heading may wrap between words."""
    columns = ([*heading.split(), *map(str, table[heading])] for heading in table)
    return [max(_make_text(cell).cell_len for cell in column) for column in columns]


def _measure_table_width(table: pd.DataFrame) -> int:
    return sum(_measure_column_widths(table)) + _COLUMN_SPACING * (len(table.columns) - 1)


def _print_cases(console: Console, study_view: StudyView, table: pd.DataFrame) -> None:
    """Print the rows of each case below its name, with the same column widths for all cases."""
    widths = _measure_column_widths(table)
    # Only the first column, the algorithm label, stays readable when it is wrapped.
    overflow = max(0, _measure_table_width(table) - console.width)
    widths[0] = max(min(widths[0], _MIN_ALGORITHM_WIDTH), widths[0] - overflow)
    for case_id, rows in table.groupby(table.index.map(study_view.case_by_setting)):
        if study_view.varied_keys:
            console.print(_make_text(study_view.format_case_name(case_id), style="bold"))
        console.print(_build_rich_table(rows, widths), "")


def _build_rich_table(table: pd.DataFrame, widths: list[int] | None = None) -> Table:
    padding = (0, _COLUMN_SPACING - 1, 0, 0)  # The box adds one more space.
    rich_table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=padding, pad_edge=False)
    for index, heading in enumerate(table):
        width = widths[index] if widths else None
        rich_table.add_column(_make_text(heading), overflow="fold", width=width)
    for row in table.itertuples(index=False):
        rich_table.add_row(*(_make_text(str(cell)) for cell in row))
    return rich_table
