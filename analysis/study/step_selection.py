"""Selects the best step size of each setting.

A *candidate* is one step size of one setting, with one value of each tuned option. It has a run
for each seed. The argument `runs` is `StudyView.runs`.
"""

from collections import defaultdict

import numpy as np
import pandas as pd

from analysis.common.confidence_intervals import compute_means
from des.study.tuning.ranking import (
    ABNORMAL_STOP_REASONS,
    TrialScore,
    TuningObjective,
    find_grid_edge,
)

# Columns that are equal in all runs of a candidate, except for the value of a theory step size.
_SHARED_COLUMNS = (
    "setting",
    "step_size",
    "theory_step",
    "searched",
    "search_limit",
    "untuned_rate",
)


def assign_candidate_ids(runs: pd.DataFrame, tuned_columns: list[str]) -> pd.Series:
    """Return each run's candidate id. `step_size: theory` is one candidate, whatever its values."""
    step_sizes = runs["step_size"].mask(runs["theory_step"])
    keys = [runs[column] for column in ("setting", *tuned_columns, "theory_step")]
    return runs.groupby([*keys, step_sizes], dropna=False).ngroup().rename("candidate")


def rank_candidates(
    runs: pd.DataFrame, tuned_columns: list[str], objective: TuningObjective
) -> pd.DataFrame:
    """Return a row for each candidate, ranked within its setting by `objective`.

    The columns are those of `_aggregate_over_seeds`, and:

    - `score`: its `TrialScore`; the lowest is the best, and ties go to the smaller step size.
    - `is_eligible`: whether it has as many seeds as any candidate of its setting. Others cannot
      be the best, since they may score well by chance.
    - `best`: whether it is the best of its setting.
    - `has_best_options`: whether its tuned options equal those of the best.
    - `grid_size`: the number of eligible step sizes with the best options in its setting.
    - `grid_edge`: `smallest` or `largest` if it is the best and at that end of those step sizes.
    """
    candidates = _aggregate_over_seeds(runs, tuned_columns)
    scores = _compute_scores(runs, objective)
    candidates["score"] = pd.Series(scores, dtype=object)
    max_seed_counts = candidates.groupby("setting")["seeds"].transform("max")
    candidates["is_eligible"] = candidates["seeds"] == max_seed_counts

    step_sizes = candidates["step_size"].fillna(np.inf).to_dict()
    ranking = sorted(
        candidates.index[candidates["is_eligible"]],
        key=lambda candidate_id: (scores[candidate_id], step_sizes[candidate_id]),
    )
    best_ids = candidates["setting"][ranking].drop_duplicates().index
    candidates["best"] = candidates.index.isin(best_ids)
    option_ids = candidates.groupby(["setting", *tuned_columns], dropna=False).ngroup()
    candidates["has_best_options"] = option_ids.isin(option_ids[best_ids])

    grids: dict[int, dict[float, TrialScore]] = defaultdict(dict)
    is_in_grid = candidates["is_eligible"] & candidates["has_best_options"]
    for candidate_id, setting_id in candidates.loc[is_in_grid, "setting"].items():
        grids[setting_id][step_sizes[candidate_id]] = scores[candidate_id]
    grid_sizes = {setting_id: len(grid) for setting_id, grid in grids.items()}
    candidates["grid_size"] = candidates["setting"].map(grid_sizes)
    edges = {
        candidate_id: find_grid_edge(grids[setting_id], step_sizes[candidate_id])
        for candidate_id, setting_id in candidates["setting"][best_ids].items()
    }
    return candidates.assign(grid_edge=pd.Series(edges, dtype="str"))


def _aggregate_over_seeds(runs: pd.DataFrame, tuned_columns: list[str]) -> pd.DataFrame:
    """Return each candidate's shared columns, its run counts by outcome, and its mean time."""
    by_candidate = runs.groupby("candidate")
    candidates = by_candidate[[*_SHARED_COLUMNS, *tuned_columns]].first()
    candidates["step_size"] = candidates["step_size"].mask(
        candidates["theory_step"], by_candidate["step_size"].mean()
    )
    stop_flags = {reason: runs["stop_reason"] == reason for reason in ABNORMAL_STOP_REASONS}
    flags = {"seeds": True, **stop_flags, "reached": np.isfinite(runs["time_to_target"])}
    counts = pd.DataFrame(flags).groupby(runs["candidate"]).sum()
    mean_times = compute_means(runs[["time_to_target"]], runs["candidate"])
    return candidates.join([counts, mean_times])


def _compute_scores(runs: pd.DataFrame, objective: TuningObjective) -> dict[int, TrialScore]:
    """Return the score of each candidate, by id, exactly as the step-size search computes it."""
    columns = list({"candidate", "stop_reason", "loss", "gap", objective.metric})
    runs_by_candidate = defaultdict(list)
    for run in runs.sort_values("seed")[columns].to_dict("records"):
        runs_by_candidate[run["candidate"]].append(run)
    return {
        candidate_id: TrialScore.from_runs(candidate_runs, objective)
        for candidate_id, candidate_runs in runs_by_candidate.items()
    }
