"""Tables about the cluster: throughput, staleness, utilization and per-worker contributions."""

import pandas as pd

from analysis.common.confidence_intervals import compute_means
from analysis.stats import aggregates
from analysis.study import event_log
from analysis.study.study_view import StudyView

PERCENTILES = (50, 90, 99)
_WORKER_MEAN_COLUMNS = [
    "slowdown",
    "samples",
    "used_jobs",
    "update_share",
    "wasted_share",
    "mean_staleness",
    "loss",
    "test_accuracy",
    "bytes_up",
    "bytes_down",
    "cost",
]


def compute_staleness_percentiles(staleness_counts: pd.Series) -> pd.DataFrame:
    """Return each setting's nearest-rank `PERCENTILES`, from `event_log.count_staleness`."""
    by_setting = staleness_counts.groupby("setting")
    cumulative_counts = by_setting.cumsum()
    total_counts = by_setting.transform("sum")
    columns = {}
    for percentile in PERCENTILES:
        tail = staleness_counts[100 * cumulative_counts >= percentile * total_counts].reset_index()
        staleness = tail.groupby("setting")["staleness"].min()
        columns[f"staleness_p{percentile}"] = staleness.astype(float)
    return pd.DataFrame(columns)


def build_timing_table(
    study_view: StudyView, staleness_counts: pd.Series | None = None
) -> pd.DataFrame:
    """Build the table of `analysis.timing`. Pass `staleness_counts` to avoid an event log scan."""
    if staleness_counts is None:
        staleness_counts = event_log.count_staleness(study_view)
    share_columns = ["wasted_share", *aggregates.ACTIVITY_SHARE_COLUMNS]
    parts = [
        aggregates.build_interval_columns(study_view, "throughput"),
        aggregates.compute_metric_means(study_view, ["update_rate", "mean_staleness"]),
        compute_staleness_percentiles(staleness_counts),
        study_view.best_runs.groupby("setting")[["max_staleness", "tau_max", "rho_max"]].max(),
        aggregates.compute_metric_means(study_view, share_columns),
        aggregates.build_bottleneck_column(study_view),
        *aggregates.build_cost_columns(study_view),
    ]
    return pd.concat(parts, axis=1).rename_axis("setting")


def build_worker_table(study_view: StudyView) -> pd.DataFrame:
    """Build the table of `analysis.by_worker`: means over seeds, by selected setting and worker."""
    runs = study_view.selected_best_runs[["setting", "run", "timeline"]]
    rows = runs.merge(study_view.results.workers, on="timeline")
    rows = rows.merge(study_view.results.worker_metrics, on=["run", "worker"], how="left")
    rows["update_share"] = rows["used_jobs"] / rows.groupby("run")["used_jobs"].transform("sum")
    rows["wasted_share"] = rows["wasted_time"] / rows["compute_time"]
    group_ids = rows.groupby(["setting", "worker"]).ngroup()
    labels = rows[["setting", "worker", "group", "site"]].groupby(group_ids).first()
    return labels.join(compute_means(rows[_WORKER_MEAN_COLUMNS], group_ids)).set_index("setting")
