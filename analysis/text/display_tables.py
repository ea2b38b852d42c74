"""Display tables: the numeric tables with text cells, units and intervals.

A display table keeps the setting or case ids as its index, so that `add_formatted_keys` or a
heading can name the case of each row.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from analysis.common import formatting
from analysis.common.formatting import format_duration, format_number, format_percent
from analysis.common.metrics import get_metric_info
from analysis.stats import aggregates, comparisons, verdicts
from analysis.stats.comparisons import Baseline
from analysis.study.study_view import StudyView
from analysis.study.utilization import ACTIVITIES
from des.study.tuning.ranking import ABNORMAL_STOP_REASONS
from workloads.common.text import select_time_unit

GRID_EDGE_MARK = "*"
MAX_SITE_ROWS = 32  # With more sites, the worker table has a row for each group instead.

# The headings of numeric columns, where they differ from the title of the metric.
_HEADINGS = {
    "loss": "final loss",
    "gap": "final gap",
    "throughput": "gradients/s",
    "speedup": "speed-up",
    "ended_at": "time",
    "bytes": "bytes",
}
_TIMING_NUMBER_HEADINGS = {
    "update_rate": "updates/s",
    "staleness_p50": "staleness p50",
    "staleness_p90": "p90",
    "staleness_p99": "p99",
    "max_staleness": "max",
    "tau_max": "τ_max",
}
_TIMING_SHARE_HEADINGS = {f"{name}_share": name for name in ("wasted", *ACTIVITIES)}


def get_heading(column: str) -> str:
    """Return the display heading for a `column` of the numeric summary or step-size table."""
    return _HEADINGS.get(column) or get_metric_info(column).title


def should_show_speedup(study_view: StudyView, baseline: Baseline) -> bool:
    """Return whether the summary has speed-ups: on request, or if algorithms compete on time."""
    if baseline is not None:
        return True
    is_timed = study_view.main_metric not in study_view.model_metrics
    return is_timed and study_view.settings["algorithm"].nunique() > 1


def add_formatted_keys(study_view: StudyView, display_table: pd.DataFrame) -> pd.DataFrame:
    """Return `display_table` with leading key columns, formatted with their units."""
    table = study_view.add_key_columns(display_table)
    for key, column in zip(study_view.varied_keys, table, strict=False):
        table[column] = [study_view.format_key_value(key, value) for value in table[column]]
    return table.map(formatting.format_varied_value)


# Cells


def format_with_margin(row: pd.Series, metric: str) -> str:
    """Format the mean of `metric` in `row` with its interval's half-width, as `12.3 ± 0.4 s`."""
    format_value = get_metric_info(metric).format_value
    mean = row[metric]
    margin = row[f"{metric}_high"] - mean
    if not np.isfinite(margin):
        return format_value(mean)
    if format_value is format_duration:  # Both numbers share one unit.
        unit_seconds, unit = select_time_unit(mean)
        scaled_mean = format_number(mean / unit_seconds)
        return f"{scaled_mean} ± {format_number(margin / unit_seconds, 2)} {unit}"
    return f"{format_value(mean).removesuffix('%')} ± {format_value(margin, 2)}"


def _format_metric_cell(row: pd.Series, metric: str) -> str:
    """Format the mean of `metric`, or else the run count that makes it unknown or infinite."""
    if row["failed"]:
        return f"{row['failed']}/{row['seeds']} failed"
    if metric.endswith("_to_target") and row["reached"] < row["seeds"]:
        return f"{row['reached']}/{row['seeds']} reached"
    if metric in ("loss", "gap") and row["diverged"]:
        return f"{row['diverged']}/{row['seeds']} diverged"
    return format_with_margin(row, metric)


def _format_step_size(row: pd.Series) -> str:
    mark = GRID_EDGE_MARK if pd.notna(row["grid_edge"]) else ""
    if row["theory_step"]:
        return f"{format_number(row['step_size'])} (theory){mark}"
    return formatting.format_precise(row["step_size"]) + mark


def _format_seed_count(row: pd.Series) -> str:
    abnormal_stops = ", ".join(
        f"{row[reason]} {reason}" for reason in ABNORMAL_STOP_REASONS if row[reason]
    )
    return f"{row['seeds']} ({abnormal_stops})" if abnormal_stops else str(row["seeds"])


def _format_speedup(row: pd.Series) -> str:
    """Format a speed-up with its interval, or as a one-sided bound if it is censored."""
    if row["is_baseline"]:
        return "baseline"
    mean, low, high = row[["speedup", "speedup_low", "speedup_high"]]
    if not np.isnan(mean):
        interval = "" if np.isnan(low) else f" [{format_number(low)}, {format_number(high)}]"
        return f"{format_number(mean)}×{interval}"
    if np.isinf(high):
        return f"> {format_number(low)}×"
    return f"< {format_number(high)}×" if low == 0 else formatting.MISSING_TEXT


# Columns


def _format_rows(table: pd.DataFrame, format_cell: Callable[..., str], *args: str) -> pd.Series:
    """Return `format_cell(row, *args)` for each row of `table`, in which integers stay integers."""
    cells = [format_cell(row, *args) for _, row in table.astype(object).iterrows()]
    return pd.Series(cells, index=table.index, dtype=object)


def _format_metric_columns(table: pd.DataFrame, metrics: list[str]) -> dict[str, pd.Series]:
    """Return the cells, by heading, for those of `metrics` that `table` has."""
    return {
        get_heading(metric): _format_rows(table, _format_metric_cell, metric)
        for metric in metrics
        if metric in table
    }


def _format_tuned_columns(study_view: StudyView, table: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the cells, by heading, for the tuned options that have a value in `table`."""
    return {
        column.removeprefix("tuned."): table[column].map(formatting.format_precise)
        for column in study_view.tuned_columns
        if table[column].notna().any()
    }


def _fill_missing(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), formatting.MISSING_TEXT)


# Tables


def format_summary_table(study_view: StudyView, baseline: Baseline = None) -> pd.DataFrame:
    """Format the summary of the selected settings. Its headings are those of `get_heading`."""
    table = study_view.filter_selected(aggregates.build_summary_table(study_view))
    columns = {get_heading("seeds"): _format_rows(table, _format_seed_count)}
    if not study_view.is_timing_only:
        columns[get_heading("step_size")] = _format_rows(table, _format_step_size)
        columns |= _format_tuned_columns(study_view, table)
    columns |= _format_metric_columns(table, [*study_view.final_metrics, "time_to_target"])
    if study_view.target:
        columns[get_heading("resolution")] = table["resolution"].map(format_duration)
    if study_view.is_timing_only:
        columns |= _format_metric_columns(table, ["throughput"])
    if should_show_speedup(study_view, baseline):
        heading = get_heading("speedup")
        columns[heading] = format_speedup_table(study_view, baseline)[heading]
    if (study_view.best_runs["stop_reason"] == "updates").any():
        columns[get_heading("ended_at")] = table["ended_at"].map(format_duration)
    columns[get_heading("updates")] = table["updates"].round().map(format_number)
    columns[get_heading("mean_staleness")] = table["mean_staleness"].map(format_number)
    columns[get_heading("bottleneck")] = _fill_missing(table["bottleneck"])
    if table["bytes"].any():
        columns[get_heading("bytes")] = table["bytes"].map(formatting.format_bytes)
    columns |= _format_metric_columns(table, ["cost", "cost_to_target"])
    return pd.DataFrame(columns)


def format_speedup_table(study_view: StudyView, baseline: Baseline) -> pd.DataFrame:
    table = study_view.filter_selected(comparisons.build_speedup_table(study_view, baseline))
    speedups = _format_rows(table, _format_speedup)
    return pd.DataFrame({get_heading("seeds"): table["seeds"], get_heading("speedup"): speedups})


def format_winner_table(study_view: StudyView) -> pd.DataFrame:
    table = verdicts.build_winner_table(study_view, study_view.main_metric)
    return table.apply(_fill_missing).rename(columns={"runner_up": "runner-up"})


def format_step_size_table(study_view: StudyView) -> pd.DataFrame:
    table = study_view.filter_selected(aggregates.build_step_size_table(study_view))
    columns = _format_tuned_columns(study_view, table)
    columns[get_heading("step_size")] = _format_rows(table, _format_step_size)
    columns[get_heading("seeds")] = _format_rows(table, _format_seed_count)
    columns |= _format_metric_columns(table, aggregates.get_step_size_metrics(study_view))
    return table[[]].assign(**columns, choice=np.where(table["best"], "best", ""))


def format_timing_table(study_view: StudyView, timing_table: pd.DataFrame) -> pd.DataFrame:
    """Format the selected rows of the result of `cluster_tables.build_timing_table`."""
    table = study_view.filter_selected(timing_table)
    parts = [
        _format_rows(table, format_with_margin, "throughput").rename(get_heading("throughput")),
        table[list(_TIMING_NUMBER_HEADINGS)].dropna(axis=1, how="all").map(format_number),
        table[list(_TIMING_SHARE_HEADINGS)].map(format_percent),
        _fill_missing(table["bottleneck"]),
        table["bytes"].map(formatting.format_bytes),
    ]
    if "cost" in table:
        parts.append(_format_rows(table, format_with_margin, "cost").rename("cost"))
    return pd.concat(parts, axis=1).rename(columns=_TIMING_NUMBER_HEADINGS | _TIMING_SHARE_HEADINGS)


def format_group_table(workers: pd.DataFrame) -> pd.DataFrame:
    """Format the result of `cluster_tables.build_worker_table`, aggregated by group.

    There may be thousands of workers. Up to `MAX_SITE_ROWS` sites have a row each.
    """
    max_site_count = max(workers.groupby("setting")["site"].nunique(), default=0)
    has_site_rows = 0 < max_site_count <= MAX_SITE_ROWS
    label_columns = ["group", "site"] if has_site_rows else ["group"]
    workers = workers.assign(site=_fill_missing(workers["site"]))
    groups = workers.groupby(["setting", *label_columns], sort=False)
    worker_counts = groups.size()
    worker_fractions = worker_counts / worker_counts.groupby("setting").transform("sum")
    columns = {
        "workers": worker_counts.map(format_number),
        "share of workers": worker_fractions.map(format_percent),
        "share of updates": groups["update_share"].sum(min_count=1).map(format_percent),
    }
    if workers["bytes_up"].any():
        byte_counts = groups[["bytes_up", "bytes_down"]].sum().sum(axis=1)
        columns["bytes"] = byte_counts.map(formatting.format_bytes)
    if workers["cost"].any():
        columns["cost"] = groups["cost"].sum().map(format_number)
    prefix = "" if has_site_rows and worker_counts.max() == 1 else "worst worker's "
    if workers["loss"].notna().any():
        columns[f"{prefix}loss"] = groups["loss"].max().map(formatting.format_precise)
    if workers["test_accuracy"].notna().any():
        columns[f"{prefix}accuracy"] = groups["test_accuracy"].min().map(format_percent)
    return pd.DataFrame(columns).reset_index(label_columns)


# Notes below the tables


def format_legend(study_view: StudyView, baseline: Baseline = None) -> str:
    """Return the note that explains the summary table: seeds, tuning, target and baseline."""
    runs = study_view.selected_best_runs
    seed_counts = runs.groupby("setting").size()
    if seed_counts.max() > 1:
        seed_range = formatting.format_range(str(seed_counts.min()), str(seed_counts.max()))
        sentences = [f"Means over {seed_range} seeds, with 95% intervals."]
    else:
        sentences = ["One seed, so no intervals."]
    if tuning := _describe_tuning(study_view):
        sentences.append(tuning)
    if study_view.target:
        sentences.append(f"The target is {study_view.target}.")
    resolution = runs["resolution"].max()
    if resolution > 0:
        sentences.append(f"Times may be up to {format_duration(resolution)} late.")
    if should_show_speedup(study_view, baseline):
        baseline_name = comparisons.format_baseline_name(study_view, baseline)
        sentences.append(f"Speed-ups are over {baseline_name}.")
    return " ".join(sentences)


def _describe_tuning(study_view: StudyView) -> str | None:
    """Return how the selected settings' step sizes were tuned, or None if none was."""
    best = study_view.selected_best_candidates
    is_tuned = best["searched"] | (best["grid_size"] > 1)
    if not is_tuned.any():
        return None
    title = get_metric_info(study_view.tuning_metric).title
    methods = " or ".join(
        "by a search" if is_searched else "over a grid"
        for is_searched in best["searched"][is_tuned].unique()
    )
    if is_tuned.all():
        return f"Step sizes are tuned on {title}, {methods}."
    return f"Only some settings have their step size tuned: on {title}, {methods}."


def format_site_hint(study_view: StudyView) -> str | None:
    """Return the command that shows each site's results, or None if the data has no sites."""
    site_count = study_view.results.worker_metrics["site"].nunique()
    if not site_count:
        return None
    flags = "--table workers --format csv" if site_count > MAX_SITE_ROWS else "--table workers"
    return f"For each site's results: des summary DIR {flags}"
