"""Per-run metrics, before any aggregation over seeds."""

import numpy as np
import pandas as pd

from analysis.common.metrics import MODEL_METRICS
from analysis.study import utilization
from des import Results
from workloads.common.metrics import MetricTarget
from workloads.common.type_aliases import Array

# The columns that are taken from the `runs` table: unchanged, as booleans, and as floats.
_COPIED_COLUMNS = [
    "run",
    "timeline",
    "seed",
    "stop_reason",
    "stop_detail",
    "local_training",
    "remarks",
    "search_limit",
]
_FLAG_COLUMNS = ["theory_step", "searched", "untuned_rate"]
_NUMERIC_COLUMNS = [
    "step_size",
    "updates",
    "gradients",
    "ended_at",
    "tau_max",
    "rho_max",
    *MODEL_METRICS,
    "cost",
]


def compute_run_metrics(
    results: Results,
    raw_runs: pd.DataFrame,
    case_ids: Array,
    target: MetricTarget | None,
    utilization_totals: pd.DataFrame,
) -> pd.DataFrame:
    """Return a row for each of `raw_runs`, with its `case` and a column for every metric.

    The column `censoring_time` is the time until which a run is known to have missed `target`,
    if it never met it.
    """
    flags = raw_runs[_FLAG_COLUMNS].eq(True)
    numbers = raw_runs[_NUMERIC_COLUMNS + results.own_metrics + results.tuned].astype(float)
    runs = raw_runs[_COPIED_COLUMNS].join([flags, numbers]).assign(case=case_ids)
    stop_reason = runs["stop_reason"]
    for metric, info in MODEL_METRICS.items():
        if runs[metric].notna().any():
            runs.loc[stop_reason == "diverged", metric] = (
                np.nan if info.higher_is_better else np.inf
            )

    # A diverged or stalled run would have made no more progress by the end of its case's longest.
    case_duration = runs.groupby("case")["ended_at"].transform("max")
    has_ended_early = stop_reason.isin(["diverged", "stalled"])
    runs["censoring_time"] = runs["ended_at"].mask(has_ended_early, case_duration)
    duration = runs["ended_at"].mask(stop_reason == "stalled", case_duration)
    duration = duration.where(duration > 0)
    runs["update_rate"] = runs["updates"] / duration
    runs["throughput"] = runs["gradients"] / duration

    if not runs["cost"].any():  # The scenario has no prices.
        runs["cost"] = np.nan
    runs = runs.join(utilization.compute_timeline_metrics(utilization_totals), on="timeline")
    # A run may stop before its timeline does, so its recorded count takes precedence.
    runs["bytes"] = raw_runs["bytes"].astype(float).fillna(runs["bytes"])

    if target is None:
        return runs.assign(time_to_target=np.nan, cost_to_target=np.nan, resolution=np.nan)
    runs = runs.join(_find_first_passage(results.metrics, target), on="run")
    runs["time_to_target"] = runs["time_to_target"].fillna(np.inf).mask(stop_reason == "failed")
    runs["cost_to_target"] = runs["cost_to_target"].fillna(np.inf).where(runs["cost"].notna())
    return runs


def _find_first_passage(evaluations: pd.DataFrame, target: MetricTarget) -> pd.DataFrame:
    """Return the time and cost of each run's first evaluation that meets `target`.

    The column `resolution` is the time since the run's previous evaluation.
    """
    evaluations = evaluations.sort_values("evaluated_at", kind="stable")
    passages = pd.DataFrame(
        {
            "run": evaluations["run"],
            "time_to_target": evaluations["evaluated_at"],
            "cost_to_target": evaluations["cost"],
            "resolution": evaluations.groupby("run")["evaluated_at"].diff().fillna(0.0),
        }
    )
    names = ("run", "evaluated_at", "loss", target.metric)
    indices = target.find_first_passages({name: evaluations[name].to_numpy() for name in names})
    return passages.iloc[list(indices.values())].set_index("run")
