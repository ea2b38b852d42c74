"""Figures about the cluster: staleness, throughput, utilization, job timelines and data splits."""

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from analysis.common import formatting
from analysis.errors import AnalysisError
from analysis.figures import canvas
from analysis.figures.canvas import LegendEntries
from analysis.figures.styles import (
    BLACK,
    BLUE,
    GREY,
    ORANGE,
    SKY,
    VERMILION,
    Style,
    build_algorithm_styles,
)
from analysis.stats import aggregates
from analysis.study import event_log
from analysis.study.study_view import StudyView
from workloads.common.text import select_time_unit
from workloads.common.type_aliases import Seconds

_MARKED_QUANTILES = [0.25, 0.5, 0.75, 0.99]
_MAX_LINEAR_STALENESS = 30  # Above this, the staleness axis is logarithmic.
_MIN_BAR_ROW_COUNT = 4  # Fewer bars are padded, so that they do not fill the figure.
# Adjacent colors differ in lightness as well as in hue.
_ACTIVITY_COLORS = {
    "compute": BLUE,
    "links": ORANGE,
    "server": BLACK,
    "barrier": "0.82",
    "standby": SKY,
    "down": VERMILION,
}

_MAX_TIMELINE_WORKERS = 32
_MAX_TIMELINE_JOBS = 20_000
_MAX_GROUP_NAME_LENGTH = 24
_MAX_OUTLINED_BARS = 2000
_MAX_VECTOR_BARS = 500  # More bars are rasterized, to limit the size of an SVG or PDF.
# The default time window, in jobs of the fastest or the slowest worker.
_MIN_FASTEST_JOBS = 12
_MIN_SLOWEST_JOBS = 2.5
_MAX_FASTEST_JOBS = 50
_WASTED_COMPUTE = "wasted compute"
# The color and the height of each phase's bars. Where jobs overlap, later entries are on top.
_PHASE_BARS = {
    "compute": (BLUE, 0.8),
    _WASTED_COMPUTE: ("0.72", 0.8),
    "download": (SKY, 0.45),
    "upload": (ORANGE, 0.45),
    "server": (BLACK, 0.2),
}


def draw_staleness(
    ax: Axes, study_view: StudyView, staleness_counts: pd.Series | None = None
) -> None:
    """Draw the figure of `analysis.plot_staleness`. Pass `staleness_counts` to avoid a log scan."""
    study_view = canvas.select_first_case(ax, study_view)
    styles = build_algorithm_styles(study_view)
    if staleness_counts is None:
        event_log.require_events(study_view)
        staleness_counts = event_log.count_staleness(study_view)
    is_selected = staleness_counts.index.isin(study_view.selected_settings, level="setting")
    counts = staleness_counts[is_selected]

    entries: LegendEntries = []
    for setting_id, job_counts in counts.groupby("setting"):
        algorithm = study_view.get_algorithm(setting_id)
        staleness = job_counts.index.get_level_values("staleness").to_numpy()
        cdf = job_counts.cumsum().to_numpy() / job_counts.sum()
        # The offset of 1 skips the line's first point, which is at a probability of 0.
        marker_indices = np.unique(np.searchsorted(cdf, _MARKED_QUANTILES)) + 1
        style: Style = styles[algorithm] | {"markevery": list(marker_indices), "clip_on": False}
        [line] = ax.step([staleness[0], *staleness], [0, *cdf], where="post", **style)
        entries.append((line, algorithm))

    max_staleness = max(counts.index.get_level_values("staleness"), default=0)
    if max_staleness > _MAX_LINEAR_STALENESS:
        ax.set_xscale("symlog", linthresh=1, linscale=0.4)
        ax.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}")
    else:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.set(xlim=(-0.2, 1.1 * max_staleness + 1), ylim=(0, 1.02), xlabel="staleness (updates)")
    ax.set_ylabel("used jobs at most this stale")
    ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    canvas.add_horizontal_grid(ax)
    canvas.add_legend(ax, entries)


def draw_throughput(ax: Axes, study_view: StudyView) -> None:
    """Draw a bar for each algorithm's throughput in the first selected case, highest first."""
    study_view = canvas.select_first_case(ax, study_view)
    styles = build_algorithm_styles(study_view)
    estimates = study_view.filter_selected(aggregates.estimate_metric(study_view, "throughput"))
    estimates = estimates.sort_values("mean", ascending=False, kind="stable")
    means = estimates["mean"]
    algorithms = [study_view.get_algorithm(setting_id) for setting_id in estimates.index]
    bars = ax.barh(
        range(len(algorithms)),
        means,
        height=0.6,
        xerr=(estimates["high"] - means).fillna(0),
        color=[styles[algorithm]["color"] for algorithm in algorithms],
        ecolor=GREY,
    )
    ax.bar_label(bars, list(map(formatting.format_number, means)), padding=4, fontsize="small")
    _set_bar_labels(ax, algorithms)
    ax.margins(x=0.12)
    ax.set_xlim(left=0)
    ax.set_xlabel("gradients used per second")


def _set_bar_labels(ax: Axes, labels: list[str]) -> None:
    """Label horizontal bars at the positions 0, 1, 2, ..., from top to bottom."""
    wrap_width = 22 if canvas.is_narrow(ax) else 30
    canvas.set_category_ticks(ax.yaxis, labels, max_tick_count=len(labels), wrap_width=wrap_width)
    padding = max(0, _MIN_BAR_ROW_COUNT - len(labels)) / 2
    ax.set_ylim(len(labels) - 0.5 + padding, -0.5 - padding)


def draw_time_split(ax: Axes, study_view: StudyView) -> None:
    """Draw the figure of `analysis.plot_time_split`."""
    study_view = canvas.select_first_case(ax, study_view)
    means = aggregates.compute_metric_means(study_view, aggregates.ACTIVITY_SHARE_COLUMNS)
    fractions = study_view.filter_selected(means)
    offsets = fractions.cumsum(axis=1) - fractions
    entries: LegendEntries = []
    for activity, color in _ACTIVITY_COLORS.items():
        column = f"{activity}_share"
        rows = range(len(fractions))
        ax.barh(rows, fractions[column], height=0.7, left=offsets[column], color=color)
        entries.append((Patch(color=color), activity))
    _set_bar_labels(ax, study_view.selected_algorithms)
    ax.set_xlim(0, 1)
    ax.set_xlabel("share of the workers' time")
    ax.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    canvas.add_legend(ax, entries)


def draw_timeline(
    ax: Axes,
    study_view: StudyView,
    seed: int | None = None,
    start: Seconds = 0.0,
    end: Seconds | None = None,
) -> None:
    """Draw the figure of `analysis.plot_timeline`."""
    run = event_log.select_run(study_view, seed)
    all_workers = event_log.get_workers(study_view, run["timeline"])
    workers = _sample_workers(all_workers)
    if end is None:
        end = _compute_default_end(workers, start)
    jobs = event_log.read_jobs(
        study_view, run["timeline"], start, end, _MAX_TIMELINE_JOBS, workers.index
    )
    if len(jobs) == _MAX_TIMELINE_JOBS:  # End the window where the omitted jobs begin.
        end = max(jobs["sent_at"].max(), np.nextafter(start, np.inf))

    unit_seconds, unit = select_time_unit(end)
    spans = event_log.split_job_phases(jobs)
    spans[["start", "end"]] /= unit_seconds
    spans["row"] = workers.index.get_indexer(spans["worker"])
    is_wasted = (spans["phase"] == "compute") & ~spans["outcome"].isin(["used", "unfinished"])
    spans.loc[is_wasted, "phase"] = _WASTED_COMPUTE
    entries: LegendEntries = []
    for phase in _PHASE_BARS:
        phase_spans = spans[spans["phase"] == phase]
        if not phase_spans.empty:
            entries.append((_draw_phase_bars(ax, phase_spans, phase), phase))
    canvas.add_legend(ax, entries)

    _configure_worker_axis(ax, workers, len(all_workers))
    ax.set(xlim=(start / unit_seconds, end / unit_seconds), xlabel=f"simulated time ({unit})")
    canvas.set_title(ax, study_view.format_setting_name(run["setting"]), f"seed {run['seed']}")


def _configure_worker_axis(ax: Axes, workers: pd.DataFrame, total_count: int) -> None:
    """Label the y axis with `workers`, a sample of `total_count`, from top to bottom."""
    labels = [
        f"{str(group)[:_MAX_GROUP_NAME_LENGTH]} {worker}"
        for worker, group in workers["group"].items()
    ]
    canvas.set_category_ticks(ax.yaxis, labels, _MAX_TIMELINE_WORKERS, wrap_width=32)
    ax.tick_params(axis="y", length=0, labelsize="small" if len(workers) <= 20 else "xx-small")
    ax.set_ylim(len(workers) - 0.5, -0.5)
    is_sample = len(workers) < total_count
    ax.set_ylabel(f"{len(workers)} of {total_count:,} workers" if is_sample else "worker")


def _sample_workers(workers: pd.DataFrame) -> pd.DataFrame:
    """Return up to `_MAX_TIMELINE_WORKERS` rows of `workers`.

    Up to half of them are the first worker of each group. The others are evenly spaced.
    """
    if len(workers) <= _MAX_TIMELINE_WORKERS:
        return workers
    first_ids = workers.drop_duplicates("group").index[: _MAX_TIMELINE_WORKERS // 2]
    other_ids = workers.index.difference(first_ids)
    sample_size = _MAX_TIMELINE_WORKERS - len(first_ids)
    indices = np.linspace(0, len(other_ids) - 1, sample_size + 1)[1:].astype(int)
    return workers.loc[first_ids.union(other_ids[indices])]


def _compute_default_end(workers: pd.DataFrame, start: Seconds) -> Seconds:
    """Return the end of a window with a few jobs of the slowest worker, but not too many in all."""
    time_columns = ["compute_time", "network_time", "idle_time", "down_time"]
    duration = workers[time_columns].sum(axis=1).max()
    if start >= duration:
        raise AnalysisError(
            f"`start` must be before the end of the run at {duration:g} s, got {start:g} s.",
            code="out_of_range",
            key="start",
        )
    job_counts = workers["jobs"].clip(lower=1)
    fraction = max(_MIN_FASTEST_JOBS / job_counts.max(), _MIN_SLOWEST_JOBS / job_counts.min())
    fraction = min(fraction, _MAX_FASTEST_JOBS / job_counts.max())
    return float(min(start + fraction * duration, duration))


def _draw_phase_bars(ax: Axes, spans: pd.DataFrame, phase: str) -> Patch:
    """Draw a bar for each of `spans`, which all belong to `phase`. Return the legend handle."""
    color, height = _PHASE_BARS[phase]
    start, end, row = spans[["start", "end", "row"]].to_numpy(float).T
    low = row - height / 2
    high = row + height / 2
    corners = np.array([[start, low], [start, high], [end, high], [end, low]]).transpose(2, 0, 1)
    bars = PolyCollection(list(corners), facecolors=color, edgecolors="white")
    # An outline separates back-to-back compute phases.
    has_outline = phase in ("compute", _WASTED_COMPUTE) and len(spans) < _MAX_OUTLINED_BARS
    bars.set(linewidth=0.4 if has_outline else 0, rasterized=len(spans) > _MAX_VECTOR_BARS)
    ax.add_collection(bars)
    return Patch(color=color)


def draw_labels(ax: Axes, study_view: StudyView, seed: int | None = None) -> None:
    """Draw the figure of `analysis.plot_labels`."""
    run = event_log.select_run(study_view, seed)
    shards = study_view.results.shards
    shards = shards[shards["timeline"] == run["timeline"]]
    if shards.empty:
        raise AnalysisError("The data of this run has no class labels.", code="no_class_labels")
    counts = shards.pivot_table("samples", "label", "worker", "sum", fill_value=0)
    # Labels are stored as text. Numeric ones are sorted by value.
    numeric_labels = pd.to_numeric(counts.index.to_series(), errors="coerce")
    counts = counts.loc[numeric_labels.sort_values(kind="stable").index].astype(float)
    image = ax.imshow(
        counts / counts.sum(), cmap="Blues", vmin=0, aspect="auto", interpolation="nearest"
    )
    colorbar = ax.figure.colorbar(image, ax=ax, format=ticker.PercentFormatter(1))
    colorbar.set_label("share of the worker's samples")
    colorbar.ax.tick_params(labelsize="small")
    canvas.set_category_ticks(ax.xaxis, list(counts.columns), max_tick_count=10)
    canvas.set_category_ticks(ax.yaxis, list(counts.index), max_tick_count=20)
    ax.set(xlabel="worker", ylabel="label")
    canvas.set_title(ax, study_view.format_case_name(run["case"]), f"seed {run['seed']}")
