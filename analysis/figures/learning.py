"""Figures about training: learning curves, and sensitivity to the step size."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from analysis.common import formatting
from analysis.common.confidence_intervals import estimate_mean
from analysis.common.metrics import get_metric_info
from analysis.errors import AnalysisError
from analysis.figures import canvas
from analysis.figures.canvas import LegendEntries
from analysis.figures.styles import GREY, Style, build_algorithm_styles, to_hollow_style
from analysis.stats import aggregates
from analysis.stats.comparisons import should_use_log_scale
from analysis.stats.curves import compute_mean_curve
from analysis.study.study_view import StudyView
from des.study.tuning.ranking import ABNORMAL_STOP_REASONS
from workloads.common.text import select_time_unit

# For each value of the argument `x`, the column of the `metrics` table and the axis label.
_X_AXES = {
    "time": ("evaluated_at", "simulated time"),
    "updates": ("version", "updates"),
    "gradients": ("gradients", "gradients used"),
}
_MARKER_SPACING = 0.15  # As a fraction of the diagonal of the axes.
_LOG_SCALE_RATIO = 3  # The y axis is logarithmic if the values span this factor.
_Y_PADDING = 0.04
_BEST_MARKER_STYLE: Style = {"markersize": 11, "markerfacecolor": "none", "markeredgewidth": 0.8}


def draw_convergence(ax: Axes, study_view: StudyView, metric: str | None, x: str) -> None:
    """Draw the figure of `analysis.plot_convergence`."""
    metric = metric or study_view.curve_metric
    _validate_curve(study_view, metric, x)
    study_view = canvas.select_first_case(ax, study_view)
    x_column, x_label = _X_AXES[x]
    curves = {
        setting_id: compute_mean_curve(study_view, setting_id, x_column, metric)
        for setting_id in study_view.selected_settings
    }
    points = pd.concat(curves.values())
    x_scale: float = 1
    if x == "time" and len(points):
        x_scale, unit = select_time_unit(points.index.max())
        x_label += f" ({unit})"

    entries = _draw_curves(ax, study_view, curves, x_scale)
    target_value = np.inf
    if study_view.target and study_view.target.metric == metric:
        target_value = study_view.target.value
        entries.append((canvas.draw_reference_line(ax, target_value), "target"))
    if len(points) and get_metric_info(metric).higher_is_better is False:
        _set_descent_limits(ax, points, target_value)
    ax.set_xlim(left=0)
    ax.set_xlabel(x_label)
    ax.locator_params(axis="x", nbins=6)
    canvas.configure_metric_axis(ax, study_view, metric, is_final_value=False)
    canvas.add_legend(ax, entries)


def _validate_curve(study_view: StudyView, metric: str, x: str) -> None:
    """Raise `AnalysisError` unless the runs have a curve of `metric` against `x`."""
    if study_view.is_timing_only:
        raise AnalysisError("A timing-only run has no learning curve.", code="timing_only")
    if x not in _X_AXES:
        choices = formatting.format_list(_X_AXES, conjunction="or")
        raise AnalysisError(f"`x` must be {choices}, got {x!r}.", code="invalid_value", key="x")
    evaluations = study_view.results.metrics
    available = [name for name in study_view.model_metrics if evaluations[name].notna().any()]
    if metric not in available:
        raise AnalysisError(
            f"The runs have no curve of {metric!r}. Choose from: {', '.join(available)}.",
            code="unmeasured_metric",
            key="metric",
        )


def _draw_curves(
    ax: Axes, study_view: StudyView, curves: dict[int, pd.DataFrame], x_scale: float
) -> LegendEntries:
    """Draw the mean and the band of each setting's curve, with x divided by `x_scale`."""
    styles = build_algorithm_styles(study_view)
    best_candidates = study_view.best_candidates
    entries: LegendEntries = []
    for index, (setting_id, curve) in enumerate(curves.items()):
        algorithm = study_view.get_algorithm(setting_id)
        style = styles[algorithm]
        x = curve.index / x_scale
        # The markers are staggered, so that overlapping curves stay distinguishable.
        marker_offset = _MARKER_SPACING * index / len(curves)
        markevery = (marker_offset, _MARKER_SPACING) if len(curve) > 1 else None
        [line] = ax.plot(x, curve["mean"], markevery=markevery, **style)
        ax.fill_between(x, curve["low"], curve["high"], color=style["color"], alpha=0.14, lw=0)
        entries.append((line, algorithm + _format_abnormal_stops(best_candidates.loc[setting_id])))
    return entries


def _format_abnormal_stops(candidate: pd.Series) -> str:
    """Return a suffix for a legend label, such as `, 1/3 diverged`."""
    return "".join(
        f", {candidate[reason]}/{candidate['seeds']} {reason}"
        for reason in ABNORMAL_STOP_REASONS
        if candidate[reason]
    )


def _set_descent_limits(ax: Axes, points: pd.DataFrame, target_value: float) -> None:
    """Fit the y axis to the descent and `target_value`, even if a curve diverges or reaches 0."""
    initial_value = points["high"][points.index == points.index.min()].max()
    lowest = min(points["low"].min(), target_value)
    highest = points["high"].max()
    if initial_value > 0:
        highest = min(highest, 2 * initial_value)
    positive_values = points["low"][points["low"] > 0]
    if len(positive_values) and highest > _LOG_SCALE_RATIO * positive_values.min():
        bottom = lowest if lowest > 0 else positive_values.min()
        padding_factor = (highest / bottom) ** _Y_PADDING
        ax.set_ylim(bottom / padding_factor, highest * padding_factor)
        canvas.set_log_scale(ax, "y")
    elif highest > lowest:
        padding = _Y_PADDING * (highest - lowest)
        ax.set_ylim(lowest - padding, highest + padding)


def draw_step_sizes(ax: Axes, study_view: StudyView, metric: str | None = None) -> None:
    """Draw the figure of `analysis.plot_step_sizes`."""
    aggregates.require_step_sizes(study_view)
    default_metric = study_view.resolve_loss_metric(study_view.tuning_metric)
    metric = study_view.resolve_metric(metric or default_metric)
    study_view = canvas.select_first_case(ax, study_view)
    styles = build_algorithm_styles(study_view)
    points = _compute_step_size_points(study_view, metric)

    entries: LegendEntries = []
    missing = []
    for setting_id, rows in points.groupby("setting"):
        algorithm = study_view.get_algorithm(setting_id)
        style = styles[algorithm]
        eligible = rows[rows["is_eligible"]]
        entries.append((canvas.draw_means(ax, eligible["step_size"], eligible, style), algorithm))
        ineligible = rows[~rows["is_eligible"]]
        if len(ineligible):
            means = ineligible["mean"].where(np.isfinite)
            ax.plot(ineligible["step_size"], means, **to_hollow_style(style))
        missing.append((rows.loc[~np.isfinite(rows["mean"]), "step_size"], style))

    finite_points = points[np.isfinite(points["mean"])]
    best = finite_points[finite_points["best"]]
    [best_marker] = ax.plot(best["step_size"], best["mean"], "o", color=GREY, **_BEST_MARKER_STYLE)
    if should_use_log_scale(finite_points["mean"], _LOG_SCALE_RATIO):
        canvas.set_log_scale(ax, "y")
    if not finite_points["is_eligible"].all():
        entries.append((canvas.create_hollow_legend_marker(), "fewer seeds"))
    entries.append((best_marker, "best"))
    entries += canvas.mark_missing(ax, missing, canvas.describe_missing_value(metric))
    canvas.configure_value_axis(ax, points["step_size"].dropna(), is_log_scale=True)
    ax.set_xlabel("step size")
    canvas.configure_metric_axis(ax, study_view, metric)
    canvas.add_legend(ax, entries)


def _compute_step_size_points(study_view: StudyView, metric: str) -> pd.DataFrame:
    """Return the selected candidates that have the best options, with an estimate of `metric`."""
    candidates = study_view.candidates
    is_selected = candidates["setting"].isin(study_view.selected_settings)
    columns = ["setting", "step_size", "is_eligible", "best"]
    points = candidates.loc[is_selected & candidates["has_best_options"], columns]
    estimates = estimate_mean(study_view.runs[metric], study_view.runs["candidate"])
    return points.join(estimates).sort_values(["setting", "step_size"])
