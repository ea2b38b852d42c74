"""Mean learning curves over seeds, whose evaluations are interpolated onto a common grid."""

import numpy as np
import pandas as pd

from analysis.study.study_view import StudyView

_MAX_POINT_COUNT = 300


def compute_mean_curve(
    study_view: StudyView, setting_id: int, x_column: str, metric: str
) -> pd.DataFrame:
    """Return the `mean`, `low` (minimum) and `high` (maximum) of `metric` over a setting's seeds.

    The index holds values of `x_column`, a column of the `metrics` table. To avoid survivorship
    bias, the curve ends with the shortest run, and is empty if a run has no finite value. A run
    that stalled or stopped at the target does not end the curve: it keeps its last value.
    """
    runs = study_view.best_runs[study_view.best_runs["setting"] == setting_id]
    evaluations = study_view.results.metrics
    evaluations = evaluations[evaluations["run"].isin(runs["run"])]
    is_finite = np.isfinite(evaluations[metric].astype(float)) & np.isfinite(evaluations["loss"])
    evaluations = evaluations[is_finite]
    by_run = evaluations.sort_values("evaluated_at", kind="stable").groupby("run")
    curves = [curve for _, curve in by_run]
    if len(curves) < len(runs):
        return pd.DataFrame(columns=["mean", "low", "high"], dtype=float)

    last_x = by_run[x_column].max()
    limiting_runs = runs.loc[~runs["stop_reason"].isin(["stalled", "target"]), "run"]
    max_x = last_x[limiting_runs].min() if len(limiting_runs) else last_x.max()
    grid = np.unique(evaluations[x_column].to_numpy(float))
    grid = grid[grid <= max_x]
    indices = np.linspace(0, len(grid) - 1, min(len(grid), _MAX_POINT_COUNT))
    grid = grid[indices.round().astype(int)]
    values = np.array(
        [np.interp(grid, curve[x_column].astype(float), curve[metric]) for curve in curves]
    )
    return pd.DataFrame({"mean": values.mean(0), "low": values.min(0), "high": values.max(0)}, grid)
