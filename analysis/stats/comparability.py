"""Detects what makes a comparison of algorithms invalid: poor tuning and unequal time budgets."""

from enum import Enum, auto

import pandas as pd

from analysis.study.study_view import StudyView

# The budgets in a case are unequal if the longest mean duration exceeds this times the shortest.
_MAX_DURATION_RATIO = 1.01
# With fewer values, every value of a tuned option is at an edge.
_MIN_OPTION_VALUE_COUNT = 3


class TuningDefect(Enum):
    """A reason why a setting counts as untuned."""

    SINGLE_STEP_SIZE = auto()
    BEST_IS_SMALLEST = auto()
    BEST_IS_LARGEST = auto()
    UNTUNED_SERVER_RATE = auto()


def find_tuning_defects(study_view: StudyView) -> dict[TuningDefect, pd.Series]:
    """Return, for each defect, a mask by setting id of the settings that have it."""
    best = study_view.best_candidates
    has_trained = best["step_size"].notna() & (best["failed"] < best["seeds"])
    return {
        TuningDefect.SINGLE_STEP_SIZE: has_trained & (best["grid_size"] == 1),
        TuningDefect.BEST_IS_SMALLEST: has_trained & (best["grid_edge"] == "smallest"),
        TuningDefect.BEST_IS_LARGEST: has_trained & (best["grid_edge"] == "largest"),
        TuningDefect.UNTUNED_SERVER_RATE: has_trained & best["untuned_rate"],
    }


def get_untuned_mask(study_view: StudyView, metric: str) -> pd.Series:
    """Return whether each setting has a tuning defect that can affect `metric`."""
    has_defect = pd.DataFrame(find_tuning_defects(study_view)).any(axis=1)
    return has_defect & study_view.is_step_size_dependent(metric)


def find_option_edge(candidates: pd.DataFrame, column: str) -> str | None:
    """Return `smallest` or `largest` if the best value of a tuned option is at that edge.

    `candidates` are those of one setting, and `column` is the option's. An edge counts only if it
    scores significantly better than the adjacent value.
    """
    scores = [min(value_scores) for _, value_scores in candidates.groupby(column)["score"]]
    if len(scores) < _MIN_OPTION_VALUE_COUNT:
        return None
    edges = [("smallest", scores[0], scores[1]), ("largest", scores[-1], scores[-2])]
    for edge, edge_score, adjacent_score in edges:
        is_best = edge_score == min(scores) and edge_score < adjacent_score
        if is_best and not edge_score.has_marginal_gain(adjacent_score):
            return edge
    return None


def compute_budget_durations(study_view: StudyView) -> pd.Series:
    """Return the mean duration of each selected setting's runs that used their full budget.

    Only cases in which `stop.updates` ended a run are included: otherwise budgets are equal.
    """
    runs = study_view.selected_best_runs
    runs = runs[runs["stop_reason"].isin(["time", "updates"])]
    has_update_budget = (runs["stop_reason"] == "updates").groupby(runs["case"]).transform("any")
    return runs[has_update_budget].groupby("setting")["ended_at"].mean()


def get_unequal_budget_mask(study_view: StudyView, metric: str) -> pd.Series:
    """Return whether each setting's case compares final values of `metric` at unequal times."""
    durations = compute_budget_durations(study_view)
    by_case = durations.groupby(study_view.case_by_setting).agg(["min", "max"])
    case_ids = by_case.index[by_case["max"] > _MAX_DURATION_RATIO * by_case["min"]]
    return study_view.case_by_setting.isin(case_ids) & (metric in study_view.model_metrics)


def is_comparable(study_view: StudyView, metric: str) -> bool:
    """Return whether all selected settings are tuned and have equal budgets, for `metric`."""
    is_invalid = get_untuned_mask(study_view, metric) | get_unequal_budget_mask(study_view, metric)
    return not is_invalid[study_view.selected_settings].any()
