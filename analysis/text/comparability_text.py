"""Warnings about poor tuning and unequal budgets, each with the scenario change that fixes it."""

from collections.abc import Iterator

import pandas as pd

from analysis.common import formatting
from analysis.stats import comparability
from analysis.stats.comparability import TuningDefect
from analysis.study.study_view import StudyView
from analysis.text.display_tables import GRID_EDGE_MARK
from analysis.text.scope import describe_scope
from workloads.common.errors import Diagnostic

_AUTO_HINT = "write `step_size: auto`"
_EDGE_NAMES = {TuningDefect.BEST_IS_SMALLEST: "smallest", TuningDefect.BEST_IS_LARGEST: "largest"}


def iter_warnings(study_view: StudyView) -> Iterator[Diagnostic]:
    """Yield the warnings about the comparability of the selected settings."""
    yield from _describe_tuning_defects(study_view)
    yield from _describe_search_limits(study_view)
    yield from _describe_option_edges(study_view)
    yield from _describe_unequal_budgets(study_view)


def _describe_tuning_defects(study_view: StudyView) -> Iterator[Diagnostic]:
    best = study_view.selected_best_candidates
    for defect, has_defect in comparability.find_tuning_defects(study_view).items():
        affected = best[has_defect[best.index]]
        is_edge = defect in _EDGE_NAMES
        # The other defects only bias a comparison, so they do not matter for a single algorithm.
        grid_ids = affected.index[~affected["searched"]]
        if len(grid_ids) and (is_edge or study_view.has_multiple_algorithms):
            yield _describe_grid_defect(defect, describe_scope(study_view, grid_ids))
        # A complete search that ends at an edge, below its limit, had another objective.
        search_ids = affected.index[affected["searched"] & affected["search_limit"].isna()]
        if len(search_ids) and is_edge and study_view.is_complete:
            yield Diagnostic(
                "search_edge",
                f"{GRID_EDGE_MARK} The best step size is the {_EDGE_NAMES[defect]} that was "
                f"searched{describe_scope(study_view, search_ids)}: "
                "run again with this `target` and `tune`.",
                "step_size",
            )


def _describe_grid_defect(defect: TuningDefect, scope: str) -> Diagnostic:
    if defect is TuningDefect.SINGLE_STEP_SIZE:
        message = f"Only one step size was tried{scope}: {_AUTO_HINT}, or a grid."
        return Diagnostic("single_step_size", message, "step_size")
    if defect is TuningDefect.UNTUNED_SERVER_RATE:
        message = (
            f"The `server_rate` matters as much as the step size, and was not tuned{scope}: "
            f"{_AUTO_HINT}, or `server_rate: {{tune: [0.1, 0.3, 1]}}`."
        )
        return Diagnostic("untuned_server_rate", message, "server_rate")
    message = (
        f"{GRID_EDGE_MARK} The best step size is the {_EDGE_NAMES[defect]} of its grid{scope}: "
        f"a wider grid may do better, or {_AUTO_HINT}."
    )
    return Diagnostic("grid_edge", message, "step_size")


def _describe_search_limits(study_view: StudyView) -> Iterator[Diagnostic]:
    for limit, affected in study_view.selected_best_candidates.groupby("search_limit"):
        if affected["diverged"].all():
            hint = "every step diverged, so check the workload's scale and its loss"
        else:
            hint = "rescale the workload, or write a grid as `step_size`"
        scope = describe_scope(study_view, affected.index)
        message = f"The search met its limit of {limit}{scope}: {hint}."
        yield Diagnostic("search_limit", message, "step_size")


def _describe_option_edges(study_view: StudyView) -> Iterator[Diagnostic]:
    eligible = study_view.candidates[study_view.candidates["is_eligible"]].set_index("setting")
    by_setting = study_view.filter_selected(eligible).groupby("setting")
    for column in study_view.tuned_columns:
        option = column.removeprefix("tuned.")
        edges = pd.Series(
            {
                setting_id: comparability.find_option_edge(candidates, column)
                for setting_id, candidates in by_setting
            }
        )
        for edge, affected in edges.groupby(edges):
            scope = describe_scope(study_view, affected.index)
            message = f"The best {option} is the {edge} that was tried{scope}."
            yield Diagnostic("option_edge", message, option)


def _describe_unequal_budgets(study_view: StudyView) -> Iterator[Diagnostic]:
    """Name the longest and the shortest setting of the first case with unequal budgets."""
    durations = comparability.compute_budget_durations(study_view)
    is_unequal = comparability.get_unequal_budget_mask(study_view, study_view.main_metric)
    durations = durations[is_unequal[durations.index]]
    if durations.empty:
        return
    case_ids = study_view.case_by_setting[durations.index]
    durations = durations[case_ids == case_ids.iloc[0]]
    longest, shortest = (
        f"{study_view.format_setting_name(setting_id)} "
        f"{formatting.format_duration(durations[setting_id])}"
        for setting_id in (durations.idxmax(), durations.idxmin())
    )
    yield Diagnostic(
        "unequal_budgets",
        f"`stop.updates` gave {longest} and {shortest} of simulated time: "
        "write `stop: {time: ...}` instead, or a `target`.",
        "stop.updates",
    )
