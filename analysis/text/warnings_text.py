"""The warnings of the answer: everything that may make its conclusions misleading."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from analysis.common import formatting
from analysis.common.metrics import get_metric_info
from analysis.stats import aggregates
from analysis.study.multi_results import MergedResults
from analysis.study.study_view import StudyView
from analysis.text import comparability_text
from analysis.text.scope import MAX_NAMES_PER_SENTENCE, describe_scope
from des.study.tuning.ranking import ABNORMAL_STOP_REASONS
from workloads.common.errors import Diagnostic
lazy from des.algorithms import BUILT_IN_ALGORITHMS

# A group is almost unused if its fraction of the used jobs is below this times that of the workers.
_UNDERUSE_RATIO = 0.05


def build_warnings(study_view: StudyView) -> list[Diagnostic]:
    """Return all warnings about the selected settings, in display order."""
    return [
        *_describe_results(study_view),
        *comparability_text.iter_warnings(study_view),
        *_describe_abnormal_stops(study_view),
        *_describe_runs_without_updates(study_view),
        *_describe_unused_groups(study_view),
        *_describe_local_training(study_view),
        *_describe_run_diagnostics(study_view),
        *_describe_unreached_target(study_view),
        *_describe_missed_seeds(study_view),
        *_describe_faster_candidates(study_view),
        *_describe_timing_only(study_view),
    ]


def _describe_results(study_view: StudyView) -> Iterator[Diagnostic]:
    """Warn about an unfinished study, and about directories that are not comparable."""
    if not study_view.is_complete:
        yield Diagnostic("unfinished_study", "The study is unfinished: some runs are missing.")
    results = study_view.results
    if isinstance(results, MergedResults) and results.config_differences:
        difference = results.config_differences[0]
        yield Diagnostic(
            "incomparable_sources",
            f"Folders that differ in more than their rivals are kept apart: {difference.message}.",
            difference.key,
        )


def _describe_abnormal_stops(study_view: StudyView) -> Iterator[Diagnostic]:
    """Count the runs that diverged, stalled or failed, and quote one `stop_detail` of each."""
    runs = study_view.selected_runs
    for reason in ABNORMAL_STOP_REASONS:
        stopped = runs[runs["stop_reason"] == reason]
        if stopped.empty:
            continue
        message = f"{len(stopped):,} of {formatting.format_count(len(runs), 'run')} {reason}"
        best_run_count = stopped["run"].isin(study_view.best_runs["run"]).sum()
        if study_view.has_multiple_candidates:
            message += f", {best_run_count or 'none'} of them at a best step size"
        details = stopped["stop_detail"].dropna()
        is_expected = reason == "diverged" and not best_run_count  # Large step sizes diverge.
        if not details.empty and not is_expected:
            if len(stopped) > 1:
                message += ". One of them"
            message += f": {details.iloc[0].rstrip('.')}"
        yield Diagnostic(f"runs_{reason}", f"{message}.")


def _describe_runs_without_updates(study_view: StudyView) -> Iterator[Diagnostic]:
    runs = study_view.selected_best_runs
    runs = runs[runs["updates"] == 0]
    if runs.empty:
        return
    setting_ids = runs["setting"].unique()
    prefix = "At the best step size, " if study_view.has_multiple_candidates else ""
    run_count = formatting.format_count(len(runs), "run")
    scope = describe_scope(study_view, setting_ids)
    yield Diagnostic("no_updates", f"{prefix}{run_count} made no update{scope}.")
    hints = [
        _get_no_update_hint(study_view, study_view.get_algorithm(setting_id))
        for setting_id in setting_ids
    ]
    for hint in dict.fromkeys(hints):
        if hint:
            yield Diagnostic("no_updates_hint", hint)


def _get_no_update_hint(study_view: StudyView, label: str) -> str | None:
    """Return the hint of the built-in algorithm with `label`. Plug-ins are never imported.

    The options come from the scenario entry with that `label`, or else from the generated label,
    which has the form `KIND(NAME=VALUE, ...)`.
    """
    kind, _, arguments = label.removesuffix(")").partition("(")
    assignments = [argument.partition("=") for argument in arguments.split(", ")]
    options: Mapping[str, Any] = {name: value for name, _, value in assignments}
    scenario = study_view.results.settings
    for entry in (scenario.get("vary") or {}).get("algorithm") or [scenario.get("algorithm")]:
        if isinstance(entry, Mapping) and entry.get("label") == label:
            kind = str(entry.get("kind"))
            options = entry
    if kind not in BUILT_IN_ALGORITHMS:
        return None
    return BUILT_IN_ALGORITHMS[kind].get_no_update_hint(options)


def _compute_group_fractions(study_view: StudyView) -> pd.DataFrame:
    """Return each `group`'s fraction of the `used_jobs` and the `workers`, by selected setting."""
    chunks = study_view.results.pieces("workers", ["timeline", "group", "used_jobs"])
    counts = pd.concat(
        chunk.groupby(["timeline", "group"])["used_jobs"].agg(used_jobs="sum", workers="size")
        for chunk in chunks
    )
    runs = study_view.selected_best_runs[["setting", "timeline"]]
    rows = runs.merge(counts.reset_index(), on="timeline")
    totals = rows.groupby(["setting", "group"])[["used_jobs", "workers"]].sum().astype(float)
    return (totals / totals.groupby("setting").transform("sum")).reset_index("group")


def _describe_unused_groups(study_view: StudyView) -> Iterator[Diagnostic]:
    """Warn about worker groups that contributed no, or almost no, jobs to the model."""
    fractions = _compute_group_fractions(study_view)
    # An algorithm with a worker table (and so a `tau_max`) reuses each gradient in every update
    # until the worker's next one, so that even rare jobs have their full weight.
    runs = study_view.best_runs
    has_worker_table = fractions.index.isin(runs.loc[runs["tau_max"].notna(), "setting"])
    is_unused = fractions["used_jobs"] == 0
    is_rare = fractions["used_jobs"] < _UNDERUSE_RATIO * fractions["workers"]
    is_underused = is_rare & ~has_worker_table & ~is_unused

    workload = study_view.results.settings.get("workload")
    has_shared_shards = isinstance(workload, dict) and workload.get("shards")
    resource = "work" if study_view.is_timing_only or has_shared_shards else "data"
    for code, qualifier, is_affected in [
        ("underused_group", "almost ", is_underused),
        ("unused_group", "", is_unused),
    ]:
        groups_by_scope = defaultdict(list)
        for group, rows in fractions[is_affected].groupby("group"):
            groups_by_scope[describe_scope(study_view, rows.index)].append(str(group))
        for scope, groups in groups_by_scope.items():
            noun, pronoun = ("group", "its") if len(groups) == 1 else ("groups", "their")
            yield Diagnostic(
                code,
                f"The {noun} {formatting.format_list(groups, MAX_NAMES_PER_SENTENCE)} contributed "
                f"{qualifier}none of the updates{scope}, "
                f"so {pronoun} {resource} went {qualifier}unused.",
            )


def _get_first_values(study_view: StudyView, column: str) -> pd.Series:
    """Return the first non-null `column` of each selected setting's best runs."""
    return study_view.selected_best_runs.groupby("setting")[column].first().dropna()


def _get_scope_by_text(study_view: StudyView, texts: pd.Series) -> dict[str, str]:
    """Return the scope phrase for each distinct value of `texts`, indexed by setting id."""
    return {
        str(text): describe_scope(study_view, rows.index)
        for text, rows in texts.groupby(texts.to_numpy(), sort=False)
    }


def _describe_local_training(study_view: StudyView) -> Iterator[Diagnostic]:
    """Warn if the algorithms of a case do different local training in a job."""
    descriptions = _get_first_values(study_view, "local_training")
    case_ids = descriptions.index.map(study_view.case_by_setting)
    if (descriptions.groupby(case_ids).nunique() > 1).any():
        scopes = _get_scope_by_text(study_view, descriptions)
        parts = "; ".join(f"{description}{scope}" for description, scope in scopes.items())
        yield Diagnostic("different_local_training", f"The rivals' jobs differ: {parts}.")


def _describe_run_diagnostics(study_view: StudyView) -> Iterator[Diagnostic]:
    """Repeat the simulator's messages, which the column `remarks` stores one per line."""
    messages = _get_first_values(study_view, "remarks").map(str.splitlines).explode()
    for message, scope in _get_scope_by_text(study_view, messages).items():
        suffix = f"; this holds{scope}" if scope else ""
        yield Diagnostic("run_diagnostic", f"{message}{suffix}.")


def _describe_unreached_target(study_view: StudyView) -> Iterator[Diagnostic]:
    """Report the best observed value of the target's metric, if no run met the target."""
    runs = study_view.selected_runs
    target = study_view.target
    if target is None or np.isfinite(runs["time_to_target"]).any():
        return
    evaluations = study_view.results.metrics
    is_valid = evaluations["run"].isin(runs["run"]) & (evaluations["loss"] < np.inf)
    values = evaluations.loc[is_valid, target.metric]
    if values.isna().all():
        return
    best_value = values.max() if target.is_lower_bound else values.min()
    nearest = get_metric_info(target.metric).format_value(best_value)
    yield Diagnostic(
        "target_never_met",
        f"No run came nearer to {target} than {nearest}: loosen the `target`, or `stop` later.",
        "target",
    )


def _describe_missed_seeds(study_view: StudyView) -> Iterator[Diagnostic]:
    """Name the settings with a seed that missed the target. A single setting's conclusion does."""
    best = study_view.selected_best_candidates
    setting_ids = best.index[best["reached"] < best["seeds"]]
    if study_view.target and len(best) > 1 and len(setting_ids):
        scope = describe_scope(study_view, setting_ids)
        yield Diagnostic("target_missed", f"At least one seed missed the target{scope}.", "target")


def _describe_faster_candidates(study_view: StudyView) -> Iterator[Diagnostic]:
    """Warn if tuning on the final loss selected a step size that is slow to reach the target."""
    is_tuned_on_loss = study_view.tuning_metric == "loss" and study_view.has_multiple_candidates
    if study_view.target is None or not is_tuned_on_loss:
        return
    table = study_view.filter_selected(aggregates.find_faster_candidates(study_view))
    if table.empty:
        return
    fastest_time = formatting.format_duration(table["fastest_time"].iloc[0])
    selected_time = formatting.format_duration(table["time_to_target"].iloc[0])
    prefix = "in one setting, " if len(table) > 1 else ""
    yield Diagnostic(
        "faster_step_size",
        "Step sizes are tuned on final loss, and another reaches the target sooner"
        f"{describe_scope(study_view, table.index)} "
        f"({prefix}{fastest_time} instead of {selected_time}): "
        "to compare times, use `tune: time_to_target` or `--tune time_to_target`.",
        "tune",
    )


def _describe_timing_only(study_view: StudyView) -> Iterator[Diagnostic]:
    if study_view.is_timing_only:
        message = "Timing only: more gradients per second need not mean faster convergence."
        yield Diagnostic("timing_only", message)
