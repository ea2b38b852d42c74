"""Selects the figures and tables of the report, and their order."""

import numpy as np
import pandas as pd

from analysis.common import formatting
from analysis.common.metrics import get_metric_info
from analysis.figures import learning, sweeps, workers
from analysis.output.html import ReportFigure, ReportPage, ReportSection, ReportTable, render_figure
from analysis.stats import cluster_tables, comparisons
from analysis.stats.comparisons import Baseline
from analysis.study import event_log
from analysis.study.study_view import StudyView
from analysis.text import display_tables
from analysis.text.scenario_text import describe_assumptions
from analysis.text.summary_text import build_answer
from analysis.threshold.criterion import ThresholdCriterion
from analysis.threshold.result import ThresholdEstimate

# Limits on the number of figures.
_MAX_CASES = 4  # With convergence and step-size figures.
_MAX_DETAILED_CASES = 2  # With further curves, timing figures and label figures.
_MAX_CURVE_METRICS = 6
_MAX_SWEEPS = 3
_MAX_TIMELINES = 4

_ERROR_BAR_NOTE = "Bars are 95% intervals over seeds."
_WHISKER_NOTE = "Whiskers are 95% intervals over seeds."
_BAND_NOTE = "Lines are means at the best step size; bands run from the lowest seed to the highest."
_ACTIVITY_NOTE = "Barrier is waiting for other workers, and standby is not being chosen."
_WASTED_NOTE = "Wasted is the share of compute whose result was discarded, lost or cancelled."
_NO_EVENTS_NOTE = "The run kept no events, so percentiles and timelines are missing."


def build_report_page(study_view: StudyView, baseline: Baseline) -> ReportPage:
    """Build the report for the selected settings. If all runs failed, it has no figures."""
    sections = [_build_summary_section(study_view, baseline)]
    main_figure = None
    if (study_view.selected_best_runs["stop_reason"] != "failed").any():
        main_figure = _build_main_figure(study_view)
        sections += [
            _build_sweep_section(study_view, baseline),
            _build_convergence_section(study_view),
            _build_step_size_section(study_view),
            _build_timing_section(study_view),
            _build_worker_section(study_view),
        ]
    for section in sections:
        section.figures = [figure for figure in section.figures if figure != main_figure]

    answer = build_answer(study_view)
    results = study_view.results
    environment = {key: results.manifest.get(key) for key in ("backend", "device")}
    return ReportPage(
        name=results.path.resolve().name,
        study_size=_format_study_size(study_view),
        conclusions=[sentence.message for sentence in answer.conclusions],
        explanations=[sentence.message for sentence in answer.explanations],
        warnings=[sentence.message for sentence in answer.warnings],
        main_figure=main_figure,
        assumptions=describe_assumptions(study_view),
        sections=sections,
        scenario_text=results.scenario_text,
        environment={**environment, **(results.manifest.get("versions") or {})},
    )


def _build_main_figure(study_view: StudyView) -> ReportFigure:
    """Return the figure that best shows the answer, given the shape of the study."""
    if criterion := ThresholdCriterion.from_study_view(study_view):
        estimate = ThresholdEstimate(criterion, study_view)
        caption = f"{_format_title(estimate.metric)} against {criterion.key}"
        return render_figure(caption, sweeps.draw_threshold, estimate).with_note(_ERROR_BAR_NOTE)

    keys = _get_swept_keys(study_view)
    if len(keys) > 1 and study_view.has_multiple_algorithms:
        caption = f"Winner by {get_metric_info(study_view.main_metric).title}"
        return render_figure(caption, sweeps.draw_winners, study_view, keys[0], keys[1])
    if keys:
        figure = _build_sweep_figure(study_view, *keys[:2])
        note = _ERROR_BAR_NOTE
    elif not study_view.is_timing_only:
        figure = _build_curve_figure(study_view, study_view.curve_metric, "time")
        note = _BAND_NOTE
    elif study_view.has_multiple_algorithms:
        figure = render_figure("Gradients used per second", workers.draw_throughput, study_view)
        note = _WHISKER_NOTE
    else:
        return _build_time_split_figure(study_view)
    has_intervals = study_view.best_runs["seed"].nunique() > 1
    return figure.with_note(note) if has_intervals else figure


def _get_swept_keys(study_view: StudyView) -> list[str]:
    """Return the varied keys that have more than one selected value."""
    return [
        key for key in study_view.varied_keys if study_view.get_selected_values(key).nunique() > 1
    ]


def _format_title(metric: str) -> str:
    return get_metric_info(metric).title.capitalize()


def _format_study_size(study_view: StudyView) -> str:
    runs = study_view.selected_runs
    counts = {
        "run": len(runs),
        "algorithm": len(study_view.selected_algorithms),
        "case": len(study_view.selected_cases),
        "seed": runs["seed"].nunique(),
    }
    return " · ".join(formatting.format_count(count, noun) for noun, count in counts.items())


def _build_curve_figure(study_view: StudyView, metric: str, x: str) -> ReportFigure:
    caption = f"{_format_title(metric)} against {x}"
    return render_figure(caption, learning.draw_convergence, study_view, metric, x)


def _build_sweep_figure(
    study_view: StudyView, key: str, line_key: str | None = None
) -> ReportFigure:
    """Plot the main metric against `key`, with a line for each algorithm or `line_key` value."""
    caption = f"{_format_title(study_view.main_metric)} against {key}"
    if line_key is None:
        return render_figure(caption, sweeps.draw_sweep, study_view, key)
    return render_figure(
        f"{caption} and {line_key}", sweeps.draw_sweep_family, study_view, key, line_key
    )


def _build_time_split_figure(study_view: StudyView) -> ReportFigure:
    return render_figure("Use of the workers' time", workers.draw_time_split, study_view)


def _build_report_table(
    caption: str, study_view: StudyView, display_table: pd.DataFrame, note: str = ""
) -> ReportTable:
    return ReportTable(caption, display_tables.add_formatted_keys(study_view, display_table), note)


def _sample_cases(study_view: StudyView, max_count: int) -> list[StudyView]:
    """Return a view for each of up to `max_count` evenly spaced cases, including the last."""
    case_ids = study_view.selected_cases
    indices = np.unique(np.linspace(len(case_ids) - 1, 0, max_count).round().astype(int))
    return [study_view.select_cases(case_ids[index]) for index in indices]


def _add_sampling_note(note: str, study_view: StudyView) -> str:
    """Extend `note` if a section cannot show all cases."""
    case_count = len(study_view.selected_cases)
    if case_count <= _MAX_CASES:
        return note
    return f"{note} Figures show {_MAX_CASES} of {case_count} cases; des plot --where draws any."


def _build_summary_section(study_view: StudyView, baseline: Baseline) -> ReportSection:
    section = ReportSection("Summary")
    if study_view.has_multiple_algorithms and len(study_view.selected_cases) > 1:
        winners = display_tables.format_winner_table(study_view)
        section.tables.append(_build_report_table("The winner of each case", study_view, winners))
    summary = display_tables.format_summary_table(study_view, baseline)
    legend = display_tables.format_legend(study_view, baseline)
    section.tables.append(_build_report_table("Each setting", study_view, summary, legend))
    return section


def _build_sweep_section(study_view: StudyView, baseline: Baseline) -> ReportSection:
    section = ReportSection("What if", _ERROR_BAR_NOTE)
    for key in _get_swept_keys(study_view)[:_MAX_SWEEPS]:
        # The main figure of a threshold search already shows this sweep.
        if not ThresholdCriterion.from_study_view(study_view):
            section.figures.append(_build_sweep_figure(study_view, key))
        if baseline is not None or study_view.has_multiple_algorithms:
            baseline_values = comparisons.resolve_baseline(study_view, baseline)
            baseline_name = comparisons.format_baseline_name(study_view, baseline_values)
            caption = f"{_format_title(study_view.main_metric)}, compared with {baseline_name}"
            section.figures.append(
                render_figure(caption, sweeps.draw_sweep, study_view, key, baseline_values)
            )
    return section


def _build_convergence_section(study_view: StudyView) -> ReportSection:
    section = ReportSection("Convergence", _add_sampling_note(_BAND_NOTE, study_view))
    if study_view.is_timing_only:
        return section
    curve_metric = study_view.curve_metric
    curves = [(curve_metric, "time")]
    if len(study_view.selected_cases) <= _MAX_DETAILED_CASES:
        curves.append((curve_metric, "gradients"))
        curves += [
            (metric, "time")
            for metric in study_view.final_metrics[:_MAX_CURVE_METRICS]
            if metric not in (curve_metric, "gap")
        ]
    section.figures = [
        _build_curve_figure(case_view, metric, x)
        for case_view in _sample_cases(study_view, _MAX_CASES)
        for metric, x in curves
    ]
    return section


def _build_step_size_section(study_view: StudyView) -> ReportSection:
    note = _add_sampling_note("One step size serves all seeds.", study_view)
    section = ReportSection("Step sizes", note)
    if not study_view.has_multiple_candidates:
        return section
    table = display_tables.format_step_size_table(study_view)
    table_note = f"{display_tables.GRID_EDGE_MARK} marks a best at the grid's edge."
    section.tables = [_build_report_table("Every step size", study_view, table, table_note)]
    section.figures = [
        render_figure("Sensitivity to the step size", learning.draw_step_sizes, case_view)
        for case_view in _sample_cases(study_view, _MAX_CASES)
    ]
    return section


def _build_timing_section(study_view: StudyView) -> ReportSection:
    staleness_counts = event_log.count_staleness(study_view)  # One scan serves table and figures.
    has_events = event_log.has_events(study_view)
    table = display_tables.format_timing_table(
        study_view, cluster_tables.build_timing_table(study_view, staleness_counts)
    )
    table_note = f"{_WASTED_NOTE} {_ACTIVITY_NOTE}"
    if not has_events:
        table_note += f" {_NO_EVENTS_NOTE}"
    section = ReportSection("Where the time went", _ACTIVITY_NOTE)
    section.tables = [_build_report_table("Timing", study_view, table, table_note)]
    for case_view in _sample_cases(study_view, _MAX_DETAILED_CASES):
        section.figures.append(_build_time_split_figure(case_view))
        if has_events:
            section.figures.append(
                render_figure("Staleness", workers.draw_staleness, case_view, staleness_counts)
            )
    return section


def _build_worker_section(study_view: StudyView) -> ReportSection:
    table = display_tables.format_group_table(cluster_tables.build_worker_table(study_view))
    caption = "Each site" if "site" in table else "Each group of workers"
    section = ReportSection("Workers", tables=[_build_report_table(caption, study_view, table)])
    # A run that failed, or ended at time 0, has nothing to draw.
    runs = study_view.best_runs
    drawable_view = study_view.select_settings(runs.loc[runs["ended_at"] > 0, "setting"])
    if not drawable_view.selected_settings.empty:
        section.figures = _build_timelines(drawable_view) + _build_label_figures(drawable_view)
    return section


def _build_timelines(study_view: StudyView) -> list[ReportFigure]:
    """Return a timeline for each of the first settings of the last case."""
    if not event_log.has_events(study_view):
        return []
    [case_view] = _sample_cases(study_view, 1)
    return [
        render_figure(
            "The first jobs", workers.draw_timeline, case_view.select_settings([setting_id])
        )
        for setting_id in case_view.selected_settings[:_MAX_TIMELINES]
    ]


def _build_label_figures(study_view: StudyView) -> list[ReportFigure]:
    """Return the label distribution for a sample of the cases, if their data has class labels."""
    labeled_timelines = set(study_view.results.shards["timeline"].unique())
    return [
        render_figure("The label split", workers.draw_labels, case_view)
        for case_view in _sample_cases(study_view, _MAX_DETAILED_CASES)
        if event_log.select_run(case_view, seed=None)["timeline"] in labeled_timelines
    ]
