"""Decides whether the leader of each case, the algorithm with the best mean, is a winner."""

from enum import StrEnum

import numpy as np
import pandas as pd

from analysis.common.confidence_intervals import compute_means, estimate_mean
from analysis.stats import comparability, comparisons
from analysis.study.study_view import StudyView
from des.study.tuning.ranking import GAP_TOLERANCE, RELATIVE_TOLERANCE


class Verdict(StrEnum):
    """The values of the public `verdict` column, in order of precedence. Only `CLEAR` wins."""

    UNFINISHED_STUDY = "unfinished study"
    SINGLE_ALGORITHM = "no rival"
    MISSING_VALUES = "missing values"
    UNTUNED = "untuned"
    UNEQUAL_BUDGETS = "unequal budgets"
    NO_FINITE_MEAN = "none got there"
    TIE = "tie"
    TOO_FEW_SEEDS = "too few seeds"
    WITHIN_INTERVAL = "within the interval"
    WITHIN_RESOLUTION = "within the resolution"
    CLEAR = "clear"


def build_winner_table(study_view: StudyView, metric: str) -> pd.DataFrame:
    """Build the table of `analysis.winners`, indexed by case, from the selected algorithms."""
    return build_verdict_table(study_view, metric).drop(columns="is_tied")


def build_verdict_table(study_view: StudyView, metric: str) -> pd.DataFrame:
    """Return the winner table with a column `is_tied`: whether another mean equals the leader's."""
    costs = comparisons.compute_costs(study_view, metric)
    ranking = compute_means(costs.to_frame("cost"), study_view.best_runs["setting"])
    ranking["case"] = study_view.case_by_setting
    ranking = ranking.loc[study_view.selected_settings].sort_values("cost", kind="stable")

    leader_by_case = ranking.index.to_series().groupby(ranking["case"]).first()
    leader_ids = study_view.case_by_setting.map(leader_by_case)
    references = leader_ids.fillna(comparisons.NO_REFERENCE).astype(int)
    pairs = comparisons.pair_by_seed(study_view, costs, references)
    tests = _compare_times(pairs) if metric == "time_to_target" else _compare_costs(pairs)
    pair_counts = pairs.groupby("setting").size().rename("seeds")

    ranking = ranking.join(tests).join(pair_counts).fillna({"seeds": 0})
    ranking["algorithm"] = study_view.settings["algorithm"]
    ranking["is_untuned"] = comparability.get_untuned_mask(study_view, metric)
    ranking["has_unequal_budget"] = comparability.get_unequal_budget_mask(study_view, metric)
    rows = {
        case_id: _build_case_row(case_ranking, study_view.is_complete)
        for case_id, case_ranking in ranking.groupby("case")
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("case")


def _compare_times(pairs: pd.DataFrame) -> pd.DataFrame:
    """Test each setting's time to target against the leader's.

    Returns:
        By setting, `is_worse` (significantly), `is_resolved` (it is no faster even if it met the
        target just after its previous evaluation) and `is_exact` (its resolution is 0).
    """
    setting_ids = pairs["setting"]
    earliest_times = pairs["value"] - pairs["resolution"].fillna(0.0)
    min_delays = (earliest_times - pairs["reference_value"]).clip(upper=pairs["censoring_time"])
    return pd.DataFrame(
        {
            "is_worse": comparisons.estimate_speedups(pairs)["high"] < 1 - RELATIVE_TOLERANCE,
            "is_resolved": min_delays.groupby(setting_ids).mean() >= -RELATIVE_TOLERANCE,
            "is_exact": pairs["resolution"].groupby(setting_ids).max() == 0,
        }
    )


def _compare_costs(pairs: pd.DataFrame) -> pd.DataFrame:
    """Test each setting's cost against the leader's by a paired t-test. See `_compare_times`."""
    setting_ids = pairs["setting"]
    has_diverged = np.isinf(pairs["value"])
    finite_costs = pairs[["value", "reference_value"]].where(np.isfinite)
    leader_costs = finite_costs["reference_value"]
    # A diverged run is imputed as the worst finite cost of the two settings, which is conservative.
    worst_costs = finite_costs.max(axis=1).groupby(setting_ids).transform("max")
    costs = pairs["value"].mask(has_diverged, worst_costs)

    min_difference = estimate_mean(costs - leader_costs, setting_ids)["low"]
    tolerance = GAP_TOLERANCE + RELATIVE_TOLERANCE * leader_costs.abs().groupby(setting_ids).mean()
    is_worse = (min_difference > tolerance) | has_diverged.groupby(setting_ids).all()
    return pd.DataFrame({"is_worse": is_worse, "is_resolved": True, "is_exact": True})


def _build_case_row(ranking: pd.DataFrame, is_complete: bool) -> dict[str, object]:
    """Return the row of the verdict table for one case, whose `ranking` is sorted best first."""
    best_cost = ranking["cost"].iloc[0]
    competitors = ranking.iloc[1:]
    tied = competitors[
        np.isclose(competitors["cost"], best_cost, rtol=RELATIVE_TOLERANCE, atol=GAP_TOLERANCE)
    ]
    verdict = _select_verdict(ranking, tied, is_complete)
    labels = list(ranking["algorithm"]) if np.isfinite(best_cost) else []
    leader = labels[0] if labels else None
    return {
        "winner": leader if verdict is Verdict.CLEAR else None,
        "leader": leader,
        "runner_up": labels[1] if len(labels) > 1 else None,
        "seeds": int(ranking["seeds"].min()),
        "verdict": verdict.value,
        "is_tied": not tied.empty,
    }


def _select_verdict(ranking: pd.DataFrame, tied: pd.DataFrame, is_complete: bool) -> Verdict:
    """Return the first verdict that applies to `ranking`, whose leader ties with `tied`."""
    competitors = ranking.iloc[1:]
    conditions = {
        Verdict.UNFINISHED_STUDY: not is_complete,
        Verdict.SINGLE_ALGORITHM: competitors.empty,
        Verdict.MISSING_VALUES: ranking["cost"].isna().any(),
        Verdict.UNTUNED: ranking["is_untuned"].any(),
        Verdict.UNEQUAL_BUDGETS: ranking["has_unequal_budget"].any(),
        Verdict.NO_FINITE_MEAN: not np.isfinite(ranking["cost"].iloc[0]),
        Verdict.TIE: not tied.empty,
        Verdict.TOO_FEW_SEEDS: ranking["seeds"].min() < comparisons.MIN_SEED_COUNT,
        Verdict.WITHIN_INTERVAL: not competitors["is_worse"].all(),
        Verdict.WITHIN_RESOLUTION: not competitors["is_resolved"].all(),
        Verdict.CLEAR: True,
    }
    verdict = next(verdict for verdict in Verdict if conditions[verdict])
    if verdict is Verdict.TIE and not tied["is_exact"].all():
        return Verdict.WITHIN_RESOLUTION  # They met the target between the same two evaluations.
    return verdict
