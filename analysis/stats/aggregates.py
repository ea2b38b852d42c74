"""Per-setting statistics over seeds. Unless stated otherwise, tables are indexed by setting id."""

import numpy as np
import pandas as pd

from analysis.common.confidence_intervals import (
    compute_means,
    estimate_mean,
    rename_interval_columns,
)
from analysis.errors import AnalysisError
from analysis.study import utilization
from analysis.study.step_selection import rank_candidates
from analysis.study.study_view import StudyView
from des.study.tuning.ranking import ABNORMAL_STOP_REASONS, TuningObjective

ACTIVITY_SHARE_COLUMNS = [f"{activity}_share" for activity in utilization.ACTIVITIES]
_COUNT_COLUMNS = ("seeds", *ABNORMAL_STOP_REASONS)
# A candidate is clearly faster than the best if it needs less than this fraction of the time.
_FASTER_TIME_RATIO = 0.8


def estimate_metric(study_view: StudyView, metric: str) -> pd.DataFrame:
    """Return the `mean`, `low` and `high` of `metric` over each setting's best runs."""
    return estimate_mean(study_view.best_runs[metric], study_view.best_runs["setting"])


def build_interval_columns(study_view: StudyView, metric: str) -> pd.DataFrame:
    """Return `estimate_metric` as the public columns `METRIC`, `METRIC_low` and `METRIC_high`."""
    return rename_interval_columns(estimate_metric(study_view, metric), metric)


def compute_metric_means(study_view: StudyView, metrics: list[str]) -> pd.DataFrame:
    """Return the mean of each of `metrics` over each setting's best runs."""
    return compute_means(study_view.best_runs[metrics], study_view.best_runs["setting"])


def require_step_sizes(study_view: StudyView) -> None:
    """Raise `AnalysisError` if the runs are timing-only."""
    if study_view.is_timing_only:
        raise AnalysisError("A timing-only run has no step size.", code="timing_only")


def get_step_size_metrics(study_view: StudyView) -> list[str]:
    """Return the metrics that the step-size table shows."""
    metrics = ["loss", study_view.resolve_loss_metric(study_view.tuning_metric)]
    if study_view.target:
        metrics.append("time_to_target")
    return list(dict.fromkeys(metrics))


def build_step_size_table(study_view: StudyView) -> pd.DataFrame:
    """Build the table of `analysis.step_sizes`, which has a row for each candidate."""
    require_step_sizes(study_view)
    candidates = study_view.candidates
    runs = study_view.runs
    columns = ["setting", "step_size", "theory_step", *study_view.tuned_columns, *_COUNT_COLUMNS]
    if study_view.target:
        columns.append("reached")
    intervals = [
        rename_interval_columns(estimate_mean(runs[metric], runs["candidate"]), metric)
        for metric in get_step_size_metrics(study_view)
    ]
    parts = [candidates[columns], *intervals, candidates[["best", "grid_edge"]]]
    return pd.concat(parts, axis=1).set_index("setting")


def build_target_table(study_view: StudyView) -> pd.DataFrame:
    """Build the table of `analysis.time_to_target`."""
    study_view.require_target()
    columns = ["step_size", "grid_edge", *study_view.tuned_columns, *_COUNT_COLUMNS, "reached"]
    times = build_interval_columns(study_view, "time_to_target")
    resolution = study_view.best_runs.groupby("setting")["resolution"].max()
    return study_view.best_candidates[columns].join(times).join(resolution)


def find_faster_candidates(study_view: StudyView) -> pd.DataFrame:
    """Return the settings in which another candidate reaches the target clearly sooner.

    `fastest_time` is that candidate's mean time, and `time_to_target` the best candidate's. The
    setting with the largest relative gain is first.
    """
    ranked = rank_candidates(
        study_view.runs, study_view.tuned_columns, TuningObjective("time_to_target")
    )
    table = compute_metric_means(study_view, ["time_to_target", "resolution"])
    table["fastest_time"] = ranked[ranked["best"]].set_index("setting")["time_to_target"]
    earliest_time = table["time_to_target"] - table["resolution"].fillna(0.0)
    table["time_ratio"] = table["fastest_time"] / earliest_time
    return table[table["time_ratio"] < _FASTER_TIME_RATIO].sort_values("time_ratio", kind="stable")


def compute_region_utilization(study_view: StudyView) -> pd.DataFrame:
    """Return the utilization totals summed over seeds, indexed by setting and region."""
    timelines = study_view.best_runs[["setting", "timeline"]]
    totals = timelines.merge(study_view.utilization_totals.reset_index(), on="timeline")
    return totals.drop(columns="timeline").groupby(["setting", "region"]).sum()


def find_bottlenecks(study_view: StudyView) -> dict[int, utilization.Bottleneck]:
    """Return the bottleneck of each setting that has one, by setting id."""
    bottlenecks = {}
    for setting_id, totals in compute_region_utilization(study_view).groupby("setting"):
        if bottleneck := utilization.find_bottleneck(totals.droplevel("setting")):
            bottlenecks[setting_id] = bottleneck
    return bottlenecks


def build_bottleneck_column(study_view: StudyView) -> pd.Series:
    """Return the public `bottleneck` column, which is null where no simulated time passed."""
    bottlenecks = find_bottlenecks(study_view)
    setting_ids = study_view.settings.index
    labels = [
        bottlenecks[setting_id].label if setting_id in bottlenecks else np.nan
        for setting_id in setting_ids
    ]
    return pd.Series(labels, setting_ids, name="bottleneck")


def build_cost_columns(study_view: StudyView) -> list[pd.DataFrame]:
    """Return the `bytes` column, and the monetary columns if the scenario has prices."""
    intervals = [
        build_interval_columns(study_view, metric)
        for metric in ("cost", "cost_to_target")
        if study_view.has_metric(metric)
    ]
    return [compute_metric_means(study_view, ["bytes"]), *intervals]


def build_summary_table(study_view: StudyView) -> pd.DataFrame:
    """Build the table of `analysis.summary`."""
    step_columns = [] if study_view.is_timing_only else ["step_size", "theory_step", "grid_edge"]
    columns = [*step_columns, *study_view.tuned_columns, *_COUNT_COLUMNS]
    parts = [study_view.best_candidates[columns]]
    parts += [build_interval_columns(study_view, metric) for metric in study_view.final_metrics]
    if study_view.target:
        parts.append(build_target_table(study_view).loc[:, "reached":])
    mean_metrics = ["ended_at", "updates", "update_rate", "mean_staleness", "wasted_share"]
    parts += [
        build_interval_columns(study_view, "throughput"),
        compute_metric_means(study_view, mean_metrics),
        study_view.best_runs.groupby("setting")["tau_max"].max(),
        build_bottleneck_column(study_view),
        *build_cost_columns(study_view),
    ]
    return pd.concat(parts, axis=1).rename_axis("setting")
