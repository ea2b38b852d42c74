"""Matplotlib helpers that all figures share: axes, text, legends, scales and saving."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Concatenate, Literal

import numpy as np
import pandas as pd
from matplotlib import rc_context, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
lazy from matplotlib import pyplot

from analysis.common import formatting
from analysis.common.metrics import get_metric_info
from analysis.figures.styles import GREY, Style, to_hollow_style
from analysis.study.study_view import StudyView
from workloads.common.text import escape_control_characters
from workloads.common.units import UnitFamily

type LegendEntries = list[tuple[Artist, str]]

# Figure sizes in inches. The report's figures are narrow, with the legend below, so that they are
# legible on a phone.
_DEFAULT_SIZE = (6.4, 3.8)
_NARROW_SIZE = (4.6, 3.1)

_MAX_SIDE_LEGEND_LINES = 20  # The number that fit in the default height.
_MAX_BOTTOM_LEGEND_COLUMNS = 4
_BOTTOM_LEGEND_CHARACTERS = 64  # The number that fit across a narrow figure.
_LEGEND_HANDLE_CHARACTERS = 8  # The width of a line sample and its spacing.
_LEGEND_LINE_INCHES = 0.17

_TICK_CHARACTER_FRACTION = 0.022  # The width of one character, as a fraction of the x axis.
_MAX_UNROTATED_CHARACTERS = 50  # In all tick labels of the x axis together.
# The strip for missing values, as fractions of the height of the axes.
_STRIP_ROW_HEIGHT = 0.045
_MAX_STRIP_HEIGHT = 0.3


def create_detached_axes(narrow: bool = False) -> Axes:
    """Return new axes on a figure that pyplot does not manage, and that needs no display."""
    return Figure(_NARROW_SIZE if narrow else _DEFAULT_SIZE, layout="constrained").subplots()


def is_narrow(ax: Axes) -> bool:
    return isinstance(ax.figure, Figure) and ax.figure.get_figwidth() == _NARROW_SIZE[0]


def _get_root_figure(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def draw_figure[**P](
    ax: Axes | None, draw: Callable[Concatenate[Axes, P], None], *args: P.args, **kwargs: P.kwargs
) -> Axes:
    """Style `ax`, or new pyplot axes, call `draw(ax, *args, **kwargs)`, and return the axes."""
    if ax is None:
        ax = pyplot.figure(figsize=_DEFAULT_SIZE, layout="constrained").subplots()
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(which="both", labelsize="small")
    ax.set_axisbelow(True)
    draw(ax, *args, **kwargs)
    return ax


def save_figure(
    ax: Axes, destination: Path | IO[bytes], file_format: str, keep_text: bool = False
) -> None:
    """Save the figure of `ax` reproducibly: without a date, and with fixed SVG ids.

    With `keep_text`, an SVG has text elements instead of glyph outlines.
    """
    rc_params: dict[Any, object] = {
        "svg.hashsalt": "dude-des",
        "pdf.fonttype": 42,  # TrueType: publishers reject the default Type 3 fonts.
        "svg.fonttype": "none" if keep_text else "path",
    }
    metadata = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(file_format)
    with rc_context(rc_params):
        _get_root_figure(ax).savefig(
            destination, format=file_format, dpi=200, bbox_inches="tight", metadata=metadata
        )


# Text


def wrap_text(text: str, width: int = 60) -> str:
    """Wrap `text` to at most three lines, and escape `$` so that it is not parsed as mathtext."""
    printable_text = escape_control_characters(text)
    return textwrap.fill(printable_text, width, max_lines=3, placeholder="…").replace("$", r"\$")


def set_title(ax: Axes, *parts: str) -> None:
    """Set the title of `ax` to the non-empty `parts`, joined by commas."""
    title = wrap_text(", ".join(filter(None, parts)), 46 if is_narrow(ax) else 60)
    ax.set_title(title, loc="left", fontsize="medium")


def select_first_case(ax: Axes, study_view: StudyView) -> StudyView:
    """Return a view of the first selected case, and name that case in the title of `ax`."""
    case_id = study_view.selected_cases[0]
    set_title(ax, study_view.format_case_name(case_id))
    return study_view.select_cases(case_id)


# Legends


def create_legend_marker(marker: str, color: str = GREY, **style: Any) -> Line2D:
    return Line2D([], [], marker=marker, linestyle="", color=color, **style)


def create_hollow_legend_marker() -> Line2D:
    return create_legend_marker("o", markerfacecolor="white")


def add_legend(ax: Axes, entries: LegendEntries) -> None:
    """Add a legend outside `ax`: below a narrow figure, and otherwise on the right."""
    if not entries:
        return
    labels = [wrap_text(label, 50 if is_narrow(ax) else 26) for _, label in entries]
    options: Style = {
        "handles": [handle for handle, _ in entries],
        # The labels are set afterwards, because Matplotlib skips those that start with "_".
        "labels": ["?"] * len(labels),
        "frameon": False,
        "fontsize": "small",
        "handlelength": 3,
        "labelspacing": 0.3,
    }
    if is_narrow(ax):
        legend = _add_bottom_legend(ax, labels, options)
    else:
        legend = _add_side_legend(ax, labels, options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _count_lines(labels: list[str]) -> int:
    return sum(label.count("\n") + 1 for label in labels)


def _add_side_legend(ax: Axes, labels: list[str], options: Style) -> Legend:
    """Add a legend on the right. The figure grows to fit it, unless the user chose its size."""
    figure = ax.figure
    line_count = _count_lines(labels)
    if (
        line_count > _MAX_SIDE_LEGEND_LINES
        and isinstance(figure, Figure)
        and tuple(figure.get_size_inches()) == _DEFAULT_SIZE
    ):
        figure.set_figheight(figure.get_figheight() * line_count / _MAX_SIDE_LEGEND_LINES)
    return ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0, **options)


def _add_bottom_legend(ax: Axes, labels: list[str], options: Style) -> Legend:
    """Add a legend below the axes, and extend the figure by its height."""
    column_count = _count_legend_columns(labels)
    legend_height = _LEGEND_LINE_INCHES * _count_lines(labels) / column_count
    figure = _get_root_figure(ax)
    figure.set_figheight(figure.get_figheight() + legend_height)
    return figure.legend(
        loc="outside lower center", ncols=column_count, columnspacing=1.2, **options
    )


def _count_legend_columns(labels: list[str]) -> int:
    """Return the largest number of columns in which `labels` fit across a narrow figure."""
    for column_count in range(min(len(labels), _MAX_BOTTOM_LEGEND_COLUMNS), 1, -1):
        columns = np.array_split(labels, column_count)
        width = sum(max(map(len, column)) + _LEGEND_HANDLE_CHARACTERS for column in columns)
        if width <= _BOTTOM_LEGEND_CHARACTERS:
            return column_count
    return 1


# Scales and ticks


def set_log_scale(ax: Axes, axis_name: Literal["x", "y"]) -> None:
    """Make an axis logarithmic, with decimal labels, and more ticks if its range is narrow."""
    ax.set(**{f"{axis_name}scale": "log"})
    axis = ax.xaxis if axis_name == "x" else ax.yaxis
    decade_count = np.ptp(np.log10(axis.get_view_interval()))
    if decade_count <= 0.6:
        axis.set_major_locator(ticker.AutoLocator())
    elif decade_count <= 1.2:
        axis.set_major_locator(ticker.LogLocator(subs=(1.0, 1.5, 2.0, 3.0, 5.0, 7.0)))
    elif decade_count < 3:
        axis.set_major_locator(ticker.LogLocator(subs=(1.0, 2.0, 5.0)))
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter(ticker.NullFormatter())


def configure_value_axis(
    ax: Axes, values: pd.Series, is_log_scale: bool, unit: UnitFamily | None = None
) -> None:
    """Fit the x axis to `values`, with a tick at each if their labels do not overlap."""
    distinct_values = np.unique(values)
    if is_log_scale and len(distinct_values) and distinct_values[0] > 0:
        set_log_scale(ax, "x")
    labels = [
        unit.format_quantity(value, 4) if unit else formatting.format_precise(value)
        for value in distinct_values
    ]
    if len(distinct_values) < 2:
        ax.set_xticks(distinct_values, labels)
        return
    scale = ax.xaxis.get_transform()
    positions = scale.transform(distinct_values.astype(float))
    width = np.ptp(positions)
    padded_limits = positions[[0, -1]] + width * np.array([-0.05, 0.05])
    ax.set_xlim(*scale.inverted().transform(padded_limits))
    if np.diff(positions).min() / width > _TICK_CHARACTER_FRACTION * max(map(len, labels)):
        ax.set_xticks(distinct_values, labels)
        ax.set_xticks([], minor=True)
    elif unit:
        _set_unit_ticks(ax, unit)


def _set_unit_ticks(ax: Axes, unit: UnitFamily) -> None:
    """Set a few x ticks at values that are round in `unit`, such as bit/s, not in base units."""
    low, high = ax.get_xlim()
    locator: ticker.Locator = ticker.MaxNLocator(4)
    if ax.get_xscale() == "log":
        locator = ticker.LogLocator(subs=(1,) if high > 100 * low else (1, 3), numticks=7)
    factor = unit.min_unit_factor
    ticks = np.multiply(locator.tick_values(low / factor, high / factor), factor)
    ticks = ticks[(ticks >= low) & (ticks <= high)]
    ax.set_xticks(ticks, [unit.format_quantity(tick, 4) for tick in ticks])
    ax.set_xticks([], minor=True)


def configure_metric_axis(
    ax: Axes, study_view: StudyView, metric: str, is_final_value: bool = True
) -> None:
    """Label and format the y axis for `metric`. `is_final_value` is False for a learning curve."""
    info = get_metric_info(metric)
    label = study_view.get_metric_title(metric)
    if metric == "time_to_target":
        label += " (s)"
    elif is_final_value and metric in study_view.model_metrics:
        label = f"final {label}"
    ax.set_ylabel(label)
    add_horizontal_grid(ax)
    if info.format_value is formatting.format_percent:
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))


def set_category_ticks(
    axis: Axis, names: Sequence[object], max_tick_count: int, wrap_width: int = 20
) -> None:
    """Label the positions 0, 1, 2, ... with `names`, or an evenly spaced subset of them."""
    positions = range(0, len(names), math.ceil(len(names) / max_tick_count))
    labels = [
        wrap_text(formatting.format_varied_value(names[position]), wrap_width)
        for position in positions
    ]
    style: Style = {}
    if isinstance(axis, XAxis) and max(map(len, labels)) * len(labels) > _MAX_UNROTATED_CHARACTERS:
        style = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(positions, labels, **style)


# Lines and markers


def add_horizontal_grid(ax: Axes) -> None:
    ax.grid(axis="y", color="0.92")


def draw_reference_line(ax: Axes, y: float) -> Line2D:
    """Draw a thin horizontal line at `y`, behind the data."""
    return ax.axhline(y, color=GREY, linewidth=0.8, zorder=1)


def draw_means(ax: Axes, x: pd.Series, estimates: pd.DataFrame, style: Style) -> Line2D:
    """Draw a line through each finite `mean` of `estimates`, with a bar from `low` to `high`."""
    means = estimates["mean"].where(np.isfinite)
    bars = estimates[means.notna() & estimates["low"].notna()]
    # A bar extends the axis limits by at most this much: one wide bar would flatten every line.
    max_extent = bars["mean"].abs() / 3
    for column in ("low", "high"):
        clipped = bars[column].clip(bars["mean"] - max_extent, bars["mean"] + max_extent)
        ax.update_datalim(np.column_stack([x[bars.index], clipped]))
    for bar_x, low, high in zip(x[bars.index], bars["low"], bars["high"], strict=True):
        bar = Line2D([bar_x, bar_x], [low, high], color=style["color"], linewidth=0.9, zorder=1.8)
        ax.add_artist(bar).set_in_layout(False)
    [line] = ax.plot(x, means, **style)
    return line


def mark_missing(ax: Axes, missing: list[tuple[pd.Series, Style]], reason: str) -> LegendEntries:
    """Mark points without a value in a strip at the top of `ax`, and return its legend entry.

    `missing` has the x positions and the style for each line, which gets one row of the strip.
    """
    rows = [(x, style) for x, style in missing if len(x)]
    if not rows:
        return []
    row_height = min(_STRIP_ROW_HEIGHT, _MAX_STRIP_HEIGHT / len(rows))
    _add_top_strip(ax, row_height * len(rows))
    for row_index, (x, style) in enumerate(rows):
        y = np.full(len(x), 1 - row_height * (row_index + 0.5))
        ax.plot(x, y, transform=ax.get_xaxis_transform(), scaley=False, **to_hollow_style(style))
    return [(create_hollow_legend_marker(), f"on top: {reason}")]


def _add_top_strip(ax: Axes, height_fraction: float) -> None:
    """Extend the y axis by a grey strip without ticks, which takes `height_fraction` of it."""
    scale = ax.yaxis.get_transform()
    low, high = scale.transform(np.array(ax.get_ylim()))
    levels = np.array([low, high, low + (high - low) / (1 - height_fraction)])
    bottom, data_top, strip_top = scale.inverted().transform(levels)
    ax.axhspan(data_top, strip_top, color="0.95", linewidth=0, zorder=1.9)
    for is_minor in (False, True):
        ticks = ax.get_yticks(minor=is_minor)
        ax.set_yticks(ticks[(ticks >= bottom) & (ticks <= data_top)], minor=is_minor)
    ax.set_ylim(bottom, strip_top)


def describe_missing_value(metric: str) -> str:
    """Return why a mean of `metric` may not be finite."""
    if metric == "time_to_target":
        return "a seed missed the target"
    return "a seed diverged or has no value"
