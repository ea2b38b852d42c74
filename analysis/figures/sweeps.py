"""Figures across the cases of a study: sweeps over varied keys, and the map of winners."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.markers import TICKDOWN, TICKUP
from matplotlib.patches import Patch, Rectangle

from analysis.common.metrics import get_metric_info
from analysis.errors import AnalysisError
from analysis.figures import canvas
from analysis.figures.canvas import LegendEntries
from analysis.figures.styles import (
    ORANGE,
    Style,
    build_algorithm_styles,
    build_sequential_styles,
    to_hollow_style,
)
from analysis.stats import aggregates, comparisons, verdicts
from analysis.stats.comparisons import Baseline, should_use_log_scale
from analysis.study.study_view import StudyView
from analysis.threshold.result import ThresholdEstimate

_NO_WINNER_COLOR = "0.94"
# The cells of the winner map have text labels only if those fit within these limits.
_MAP_WIDTH_CHARACTERS = 44
_MAX_LABELED_ROW_COUNT = 7


class _LineGrouping(NamedTuple):
    """Assigns settings to the lines of a sweep."""

    name_by_setting: pd.Series
    style_by_name: dict[str, Style]


def draw_sweep(
    ax: Axes,
    study_view: StudyView,
    key: str | None,
    baseline: Baseline = None,
    metric: str | None = None,
) -> None:
    """Draw the figure of `analysis.plot_sweep`."""
    [key] = _resolve_keys(study_view, key)
    metric = study_view.resolve_metric(metric)
    study_view = _select_along_keys(ax, study_view, key)
    x = _get_x_positions(study_view, key)
    if baseline is None:
        entries = _draw_absolute(ax, study_view, x, metric, _group_by_algorithm(study_view))
    else:
        entries = _draw_relative(ax, study_view, x, metric, baseline)
    _configure_key_axis(ax, study_view, key, x)
    if study_view.is_numeric_key(key) and baseline is not None:
        entries += _mark_crossovers(ax, study_view, key, metric, baseline)
    canvas.add_legend(ax, entries)


def draw_threshold(ax: Axes, estimate: ThresholdEstimate) -> None:
    """Draw the sweep of a threshold search, with its level and the interval of its crossing."""
    study_view = estimate.study_view
    key = estimate.criterion.key
    x = _get_x_positions(study_view, key)
    entries = _draw_absolute(ax, study_view, x, estimate.metric, _group_by_algorithm(study_view))
    if estimate.criterion.level is not None:
        entries.append((canvas.draw_reference_line(ax, estimate.criterion.level), "to be reached"))
    if crossing := estimate.crossing:
        ax.axvspan(crossing.low, crossing.high, color=ORANGE, alpha=0.3, linewidth=0, zorder=1)
        line = ax.axvline(crossing.value, color=ORANGE, linewidth=1, zorder=1)
        value = study_view.format_key_value(key, float(crossing.value), digits=3)
        entries.append((line, f"{value}, with its interval"))
    _configure_key_axis(ax, study_view, key, x)
    canvas.add_legend(ax, entries)


def draw_sweep_family(ax: Axes, study_view: StudyView, key: str, line_key: str) -> None:
    """Draw one algorithm's main metric against `key`, with a line for each `line_key` value."""
    study_view = _select_along_keys(ax, study_view, key, line_key)
    names = study_view.get_selected_values(line_key).map(
        lambda value: f"{line_key} = {study_view.format_key_value(line_key, value)}"
    )
    grouping = _LineGrouping(names, build_sequential_styles(names.unique()))
    x = _get_x_positions(study_view, key)
    entries = _draw_absolute(ax, study_view, x, study_view.main_metric, grouping)
    _configure_key_axis(ax, study_view, key, x)
    canvas.add_legend(ax, entries)


def _resolve_keys(study_view: StudyView, *requested_keys: str | None) -> list[str]:
    """Return `requested_keys`, with an unused varied key for each None.

    Keys that have several selected values are preferred.
    """
    unused_keys = [key for key in study_view.varied_keys if key not in requested_keys]
    unused_keys.sort(key=lambda key: study_view.get_selected_values(key).nunique() == 1)
    defaults = iter(unused_keys)
    keys = [key or next(defaults, "") for key in requested_keys]
    if len(set(keys) & set(study_view.varied_keys)) < len(requested_keys):
        requirement = "1 varied key" if len(keys) == 1 else f"{len(keys)} different varied keys"
        raise AnalysisError(
            f"This figure needs {requirement} other than the algorithm. "
            f"The study varies: {', '.join(study_view.varied_keys) or 'nothing else'}.",
            code="missing_varied_key",
        )
    return keys


def _select_along_keys(ax: Axes, study_view: StudyView, *keys: str) -> StudyView:
    """Return a view in which only `keys` vary, and name the fixed values in the title of `ax`."""
    subset = study_view.select_along_keys(*keys)
    canvas.set_title(ax, subset.format_case_name(subset.selected_cases[0], excluded_keys=keys))
    return subset


def _get_x_positions(study_view: StudyView, key: str) -> pd.Series:
    """Return each selected setting's value of `key`, or its category index if not numeric."""
    values = study_view.get_selected_values(key)
    if study_view.is_numeric_key(key):
        return values
    category_indices, _ = pd.factorize(values)
    return pd.Series(category_indices, values.index)


def _configure_key_axis(ax: Axes, study_view: StudyView, key: str, x: pd.Series) -> None:
    if study_view.is_numeric_key(key):
        is_log_scale = should_use_log_scale(study_view.settings[key])
        canvas.configure_value_axis(ax, x, is_log_scale, study_view.get_unit(key))
    else:
        names = list(study_view.get_selected_values(key).unique())
        canvas.set_category_ticks(ax.xaxis, names, max_tick_count=16)
        ax.set_xlim(-0.4, x.max() + 0.4)
    ax.set_xlabel(canvas.wrap_text(key))


def _group_by_algorithm(study_view: StudyView) -> _LineGrouping:
    return _LineGrouping(study_view.settings["algorithm"], build_algorithm_styles(study_view))


def _draw_lines(
    ax: Axes, x: pd.Series, estimates: pd.DataFrame, grouping: _LineGrouping
) -> tuple[LegendEntries, list[tuple[pd.DataFrame, Style]]]:
    """Draw `estimates` as lines. Return the legend, and each line's rows without a finite mean."""
    entries: LegendEntries = []
    gaps = []
    points = estimates.loc[x.index].assign(x=x)
    for name, rows in points.groupby(grouping.name_by_setting, sort=False):
        style = grouping.style_by_name[name]
        entries.append((canvas.draw_means(ax, rows["x"], rows, style), name))
        gaps.append((rows[~np.isfinite(rows["mean"])], style))
    return entries, gaps


def _draw_absolute(
    ax: Axes, study_view: StudyView, x: pd.Series, metric: str, grouping: _LineGrouping
) -> LegendEntries:
    """Draw the mean of `metric` for the settings in `x`."""
    estimates = aggregates.estimate_metric(study_view, metric)
    entries, gaps = _draw_lines(ax, x, estimates, grouping)
    if should_use_log_scale(estimates.loc[x.index, "mean"].where(np.isfinite)):
        canvas.set_log_scale(ax, "y")
    missing = [(rows["x"], style) for rows, style in gaps]
    entries += canvas.mark_missing(ax, missing, canvas.describe_missing_value(metric))
    canvas.configure_metric_axis(ax, study_view, metric)
    return entries


def _draw_relative(
    ax: Axes, study_view: StudyView, x: pd.Series, metric: str, baseline: Baseline
) -> LegendEntries:
    """Draw the paired ratio of `metric` to `baseline` for the settings in `x`."""
    ratios = comparisons.compute_ratios(study_view, metric, baseline)
    entries, gaps = _draw_lines(ax, x, ratios, _group_by_algorithm(study_view))
    canvas.draw_reference_line(ax, 1)
    missing = []
    has_bounds = False
    for rows, style in gaps:
        bounds = _draw_bounds(ax, rows, style)
        missing.append((rows.loc[bounds.isna(), "x"], style))
        has_bounds |= bool(bounds.notna().any())
    canvas.set_log_scale(ax, "y")
    if has_bounds:
        label = "a bound; the tail points to the value"
        entries.append((canvas.create_hollow_legend_marker(), label))
    entries += canvas.mark_missing(ax, missing, "no ratio")

    if metric == "time_to_target":
        relation = "speed-up over"
    else:
        relation = f"{get_metric_info(metric).title} relative to"
    baseline_name = comparisons.format_baseline_name(study_view, baseline)
    ax.set_ylabel(canvas.wrap_text(f"{relation} {baseline_name}", 40))
    canvas.add_horizontal_grid(ax)
    return entries


def _draw_bounds(ax: Axes, ratios: pd.DataFrame, style: Style) -> pd.Series:
    """Draw the one-sided bound of each of the censored `ratios`. Return it, or NaN if none."""
    is_lower_bound = ratios["low"] > 0
    bounds = ratios["low"].where(is_lower_bound, ratios["high"].where(np.isfinite))
    ax.plot(ratios["x"], bounds, **to_hollow_style(style))
    for x, bound, points_up in zip(ratios["x"], bounds, is_lower_bound, strict=True):
        marker = TICKUP if points_up else TICKDOWN
        ax.plot(x, bound, marker=marker, markersize=9, color=style["color"], zorder=1.9)
    return bounds


def _mark_crossovers(
    ax: Axes, study_view: StudyView, key: str, metric: str, baseline: Baseline
) -> LegendEntries:
    """Draw a cross at the ratio 1 for each crossover; a hollow one if it is not clear."""
    crossovers = comparisons.build_crossover_table(study_view, key, metric, baseline)
    styles = build_algorithm_styles(study_view)
    entries: LegendEntries = []
    for is_clear, rows in crossovers.groupby("clear"):
        marker_style: Style = {"markersize": 9}
        if not is_clear:
            marker_style["markerfacecolor"] = "white"
        for setting_id, x in rows["crosses_at"].items():
            color = styles[study_view.get_algorithm(setting_id)]["color"]
            ax.plot(x, 1, "X", color=color, **marker_style)
        label = "crossover" if is_clear else "uncertain crossover"
        entries.append((canvas.create_legend_marker("X", **marker_style), label))
    return entries


def draw_winners(
    ax: Axes, study_view: StudyView, x_key: str | None, y_key: str | None, metric: str | None = None
) -> None:
    """Draw the figure of `analysis.plot_winners`."""
    x_key, y_key = _resolve_keys(study_view, x_key, y_key)
    study_view = _select_along_keys(ax, study_view, x_key, y_key)
    styles = build_algorithm_styles(study_view)
    cells = verdicts.build_winner_table(study_view, study_view.resolve_metric(metric))
    cells["column"] = _configure_grid_axis(ax.xaxis, study_view, x_key, cells.index)
    cells["row"] = _configure_grid_axis(ax.yaxis, study_view, y_key, cells.index)
    column_count = cells["column"].max() + 1
    row_count = cells["row"].max() + 1
    has_labels = row_count <= _MAX_LABELED_ROW_COUNT
    max_label_length = _MAP_WIDTH_CHARACTERS // column_count if has_labels else 0
    for _, cell in cells.iterrows():
        _draw_cell(ax, cell, styles, max_label_length)
    ax.set(xlim=(-0.5, column_count - 0.5), ylim=(-0.5, row_count - 0.5))
    ax.set(xlabel=canvas.wrap_text(x_key), ylabel=canvas.wrap_text(y_key, 40))
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)

    entries: LegendEntries = [
        (canvas.create_legend_marker(styles[label]["marker"], styles[label]["color"]), label)
        for label in study_view.selected_algorithms
        if (cells["leader"] == label).any()
    ]
    if cells["winner"].isna().any():
        entries.append((Patch(color=_NO_WINNER_COLOR), "no clear winner; the leader is hollow"))
    canvas.add_legend(ax, entries)


def _configure_grid_axis(
    axis: Axis, study_view: StudyView, key: str, case_ids: pd.Index
) -> list[int]:
    """Label `axis` with the values of `key`, and return the position of each of `case_ids`."""
    case_values = study_view.case_values.loc[case_ids, key]
    positions, values = pd.factorize(case_values, sort=study_view.is_numeric_key(key))
    names = [study_view.format_key_value(key, value) for value in values]
    canvas.set_category_ticks(axis, names, max_tick_count=14)
    return list(positions)


def _draw_cell(ax: Axes, cell: pd.Series, styles: dict[str, Style], max_label_length: int) -> None:
    """Draw one case of the winner map. `cell` has its `column`, `row`, `leader` and `winner`."""
    x, y, leader = cell[["column", "row", "leader"]]
    has_winner = pd.notna(cell["winner"])
    fill = (styles[leader]["color"], 0.3) if has_winner else _NO_WINNER_COLOR
    ax.add_patch(
        Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor="white", linewidth=2)
    )
    if pd.isna(leader):
        return
    style = styles[leader] | {"markersize": 7}
    ax.plot(x, y, **(style if has_winner else to_hollow_style(style)))
    if len(leader) <= max_label_length:
        ax.annotate(
            canvas.wrap_text(leader if has_winner else f"({leader})"),
            (x, y),
            fontsize="small",
            xytext=(0, -6),
            textcoords="offset points",
            ha="center",
            va="top",
        )
