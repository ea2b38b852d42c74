"""The answer of a study as text: its conclusions, their explanations, and warnings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pandas as pd

from analysis.common import formatting
from analysis.common.metrics import get_metric_info
from analysis.stats import aggregates, comparability, comparisons
from analysis.stats.verdicts import Verdict, build_verdict_table
from analysis.study.multi_results import ResultsSource
from analysis.study.objective import AnalysisOptions
from analysis.study.study_view import StudyView
from analysis.text.diagnostics_text import describe_diagnostics
from analysis.text.display_tables import format_with_margin
from analysis.text.scope import MAX_NAMES_PER_SENTENCE
from analysis.text.threshold_text import describe_estimate
from analysis.text.warnings_text import build_warnings
from analysis.threshold.criterion import ThresholdCriterion
from analysis.threshold.result import ThresholdEstimate
from workloads.common.errors import Diagnostic

_MAX_DESCRIBED_CASES = 3  # More cases are summarized by counts, instead of a sentence for each.
_MAX_NAMED_CASES = 2  # In a list of cases that have several varied keys.
_RESOLUTION_HINT = "raise `evaluate.points`"
_NO_WINNER_REASONS = {
    Verdict.UNFINISHED_STUDY: "the study is unfinished",
    Verdict.MISSING_VALUES: "some runs failed or have no value",
    Verdict.UNTUNED: "the race is untuned",
    Verdict.UNEQUAL_BUDGETS: "the rivals had unequal budgets",
    Verdict.TIE: "the two are level",
    Verdict.TOO_FEW_SEEDS: f"that takes at least {comparisons.MIN_SEED_COUNT} seeds",
    Verdict.WITHIN_INTERVAL: "its lead is inside the 95% interval",
    Verdict.WITHIN_RESOLUTION: (
        f"the difference is within the resolution of the evaluations ({_RESOLUTION_HINT})"
    ),
}


@dataclass(frozen=True)
class Answer:
    """The sentences of an answer. Each has a code, by which code and tests identify it.

    Attributes:
        conclusions: What the study found.
        explanations: How the runs went, such as their bottlenecks.
        warnings: What may make the conclusions misleading.
    """

    conclusions: list[Diagnostic]
    explanations: list[Diagnostic]
    warnings: list[Diagnostic]

    @property
    def sentences(self) -> list[Diagnostic]:
        return self.conclusions + self.explanations + self.warnings


def answer(results: ResultsSource, **options: Unpack[AnalysisOptions]) -> str:
    """Describe the results in a few sentences: which algorithm leads, how certainly, and why.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        Plain text with a line for each conclusion, explanation and warning, in that order.

    Raises:
        AnalysisError: There is no finished run, or an option does not fit the results.
    """
    sentences = build_answer(StudyView(results, **options)).sentences
    return "\n".join(sentence.message for sentence in sentences)


def build_answer(study_view: StudyView) -> Answer:
    """Build the answer for the selected settings."""
    summary = study_view.filter_selected(aggregates.build_summary_table(study_view))
    summary = summary.astype(object)  # So that the counts in a row stay integers.
    if (summary["failed"] == summary["seeds"]).all():
        conclusions = [Diagnostic("all_runs_failed", "Every run failed.")]
        explanations = []
    else:
        conclusions = _build_conclusions(study_view, summary)
        explanations = describe_diagnostics(study_view)
    return Answer(conclusions, explanations, build_warnings(study_view))


def _build_conclusions(study_view: StudyView, summary: pd.DataFrame) -> list[Diagnostic]:
    """Return the conclusions that suit the shape of the study."""
    if criterion := ThresholdCriterion.from_study_view(study_view):
        return describe_estimate(ThresholdEstimate(criterion, study_view))
    if len(summary) == 1:
        return [Diagnostic("single_setting", _describe_single_setting(study_view, summary.iloc[0]))]
    if not study_view.has_multiple_algorithms:
        return [Diagnostic("case_range", _describe_case_range(study_view, summary))]
    return [*_describe_verdicts(study_view, summary), *_describe_crossovers(study_view)]


def _format_main_metric(study_view: StudyView, row: pd.Series) -> str:
    return format_with_margin(row, study_view.main_metric)


def _describe_single_setting(study_view: StudyView, row: pd.Series) -> str:
    """Describe the only selected setting, given its `row` of the summary table."""
    name = study_view.format_setting_name(row.name)
    if row["failed"] or row["diverged"]:
        reason = "failed" if row["failed"] else "diverged"
        seed_count = formatting.format_count(row["seeds"], "seed")
        return f"{name} {reason} with {row[reason]} of {seed_count}."

    text = f"{name} made {formatting.format_count(row['updates'], 'update')}"
    if study_view.is_timing_only:
        return f"{text} and used {_format_main_metric(study_view, row)} gradients per second."
    text += f" and ended at loss {format_with_margin(row, 'loss')}"
    test_values = [
        f"{get_metric_info(metric).title} {format_with_margin(row, metric)}"
        for metric in study_view.final_metrics
        if metric.startswith("test_")
    ]
    if test_values:
        text += f", with {formatting.format_list(test_values)}"

    target = study_view.target
    if target is None:
        return f"{text}."
    missed_count = row["seeds"] - row["reached"]
    if missed_count == 0:
        return f"{text}. It reached {target} after {_format_main_metric(study_view, row)}."
    seeds = f" with {missed_count} of {row['seeds']} seeds" if row["seeds"] > 1 else ""
    return f"{text}. It did not reach {target}{seeds}."


def _describe_case_range(study_view: StudyView, summary: pd.DataFrame) -> str:
    """Describe the range of the main metric over the cases of a single algorithm."""
    metric = study_view.main_metric
    subject = f"With {study_view.selected_algorithms[0]}, the {study_view.get_metric_title(metric)}"
    means = summary[metric].astype(float)
    sorted_ids = means[np.isfinite(means)].sort_values().index
    if sorted_ids.empty:
        return f"{subject} has no finite mean in any case."

    def format_setting(setting_id: int) -> str:
        case_name = study_view.format_case_name(study_view.case_by_setting[setting_id])
        return f"{_format_main_metric(study_view, summary.loc[setting_id])} ({case_name})"

    lowest = format_setting(sorted_ids[0])
    if len(sorted_ids) == 1:
        text = f"{subject} is {lowest}."
    else:
        text = f"{subject} ranges from {lowest} to {format_setting(sorted_ids[-1])}."
    if missing_count := len(means) - len(sorted_ids):
        text += f" It has no finite mean in {missing_count} of {len(means)} cases."
    return text


def _describe_objective(study_view: StudyView) -> str:
    """Return the predicate that describes a leader, such as `reaches loss ≤ 0.3 first`."""
    if study_view.is_timing_only:
        return "uses the most gradients per second"
    if study_view.target:
        return f"reaches {study_view.target} first"
    extreme = "highest" if study_view.is_higher_better(study_view.tuning_metric) else "lowest"
    return f"ends at the {extreme} {get_metric_info(study_view.main_metric).title}"


def _describe_verdicts(study_view: StudyView, summary: pd.DataFrame) -> Iterator[Diagnostic]:
    verdicts = build_verdict_table(study_view, study_view.main_metric)
    if len(verdicts) <= _MAX_DESCRIBED_CASES:
        for case_id, row in verdicts.iterrows():
            yield _describe_case_verdict(study_view, summary, case_id, row)
        return

    cases_by_winner = {winner: rows.index for winner, rows in verdicts.groupby("winner")}
    for winner, case_ids in sorted(cases_by_winner.items(), key=lambda item: -len(item[1])):
        yield Diagnostic(
            "winner",
            f"{winner} {_describe_objective(study_view)} in {len(case_ids)} of {len(verdicts)} "
            f"cases{_format_case_list(study_view, case_ids)}.",
        )
    undecided = verdicts[verdicts["winner"].isna()]
    if not undecided.empty:
        yield _describe_undecided_cases(undecided, len(verdicts))


def _describe_undecided_cases(undecided: pd.DataFrame, case_count: int) -> Diagnostic:
    """Summarize the rows of the verdict table that have no winner, out of `case_count`."""
    verdict_counts = undecided["verdict"].value_counts()
    reasons = "; ".join(f"{verdict}: {count}" for verdict, count in verdict_counts.items())
    message = f"No winner is named in {len(undecided)} of {case_count} cases ({reasons})."
    lead_counts = undecided.loc[~undecided["is_tied"], "leader"].value_counts()
    if not lead_counts.empty:
        leaders = formatting.format_list(
            (f"{leader} in {count}" for leader, count in lead_counts.items()),
            MAX_NAMES_PER_SENTENCE,
        )
        message += f" Of those, the best mean belongs to {leaders}."
    if (undecided["verdict"] == Verdict.WITHIN_RESOLUTION).any():
        message += f" For a finer resolution, {_RESOLUTION_HINT}."
    return Diagnostic("no_winner", message)


def _format_case_list(study_view: StudyView, case_ids: pd.Index) -> str:
    """Return ` (CASES)`, or an empty string if that would be too long."""
    if len(study_view.varied_keys) == 1:
        [key] = study_view.varied_keys
        values = study_view.case_values.loc[case_ids, key]
        names = [study_view.format_key_value(key, value) for value in values]
        return f" ({key} = {formatting.format_list(names)})"
    if len(case_ids) > _MAX_NAMED_CASES:
        return ""
    return f" ({'; '.join(map(study_view.format_case_name, case_ids))})"


def _describe_case_verdict(
    study_view: StudyView, summary: pd.DataFrame, case_id: int, row: pd.Series
) -> Diagnostic:
    """Describe one case, given its `row` of the verdict table."""
    text = f"With {study_view.format_case_name(case_id)}: " if study_view.varied_keys else ""
    if pd.isna(row["leader"]):
        outcome = f"reached {study_view.target}" if study_view.target else "finished"
        return Diagnostic("no_leader", f"{text}No algorithm {outcome} with every seed.")

    verdict = Verdict(row["verdict"])
    means = {
        study_view.get_algorithm(setting_id): _format_main_metric(
            study_view, summary.loc[setting_id]
        )
        for setting_id in study_view.select_cases(case_id).selected_settings
    }
    text += f"{row['leader']} {_describe_objective(study_view)}"
    if verdict is not Verdict.CLEAR and row["seeds"] > 1:
        text += " on average"
    if pd.isna(row["runner_up"]):
        text += f" ({means[row['leader']]})"
    else:
        text += f" ({means[row['leader']]}; next is {row['runner_up']}, {means[row['runner_up']]})"

    if verdict is Verdict.CLEAR:
        return Diagnostic("winner", f"{text}, a clear lead over {row['seeds']} paired seeds.")
    if verdict in _NO_WINNER_REASONS:
        text += f", but no winner is named: {_NO_WINNER_REASONS[verdict]}"
    return Diagnostic("no_winner", f"{text}.")


def _describe_crossovers(study_view: StudyView) -> Iterator[Diagnostic]:
    """Report the clear crossovers with the default baseline, if one numeric key is varied."""
    if len(study_view.varied_keys) != 1:
        return
    [key] = study_view.varied_keys
    metric = study_view.main_metric
    if not study_view.is_numeric_key(key) or not comparability.is_comparable(study_view, metric):
        return
    baseline = comparisons.resolve_baseline(study_view, None)
    table = comparisons.build_crossover_table(study_view, key, metric, baseline)
    table = table[table["clear"].astype(bool)].join(study_view.settings["algorithm"])
    groups = table.groupby(["before", "after", "overtakes"])["algorithm"].unique()
    for (before, after, overtakes), labels in groups.items():
        verb = "moves" if len(labels) == 1 else "move"
        direction = "ahead of" if overtakes else "behind"
        low = study_view.format_key_value(key, before)
        high = study_view.format_key_value(key, after)
        yield Diagnostic(
            "crossover",
            f"{formatting.format_list(labels)} {verb} {direction} {baseline['algorithm']} "
            f"between {key} = {low} and {high}.",
            key,
        )
