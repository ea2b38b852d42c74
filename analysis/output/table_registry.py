"""Builds the tables of `des summary` by their `--table` name."""

from collections.abc import Callable

import pandas as pd

from analysis.stats import aggregates, cluster_tables, comparisons, verdicts
from analysis.stats.comparisons import Baseline
from analysis.study.study_view import StudyView
from analysis.text import display_tables


def build_numeric_table(study_view: StudyView, name: str, baseline: Baseline) -> pd.DataFrame:
    """Build the table `name` with exact values, indexed by setting or case id."""
    builders: dict[str, Callable[[], pd.DataFrame]] = {
        "summary": lambda: _build_summary_with_speedup(study_view, baseline),
        "winners": lambda: verdicts.build_winner_table(study_view, study_view.main_metric),
        "speedup": lambda: comparisons.build_speedup_table(study_view, baseline),
        "step-sizes": lambda: aggregates.build_step_size_table(study_view),
        "timing": lambda: cluster_tables.build_timing_table(study_view),
        "workers": lambda: cluster_tables.build_worker_table(study_view),
    }
    return builders[name]()


def build_display_table(study_view: StudyView, name: str, baseline: Baseline) -> pd.DataFrame:
    """Build the table `name` with formatted cells, indexed by setting or case id."""
    builders: dict[str, Callable[[], pd.DataFrame]] = {
        "summary": lambda: display_tables.format_summary_table(study_view, baseline),
        "winners": lambda: display_tables.format_winner_table(study_view),
        "speedup": lambda: display_tables.format_speedup_table(study_view, baseline),
        "step-sizes": lambda: display_tables.format_step_size_table(study_view),
        "timing": lambda: display_tables.format_timing_table(
            study_view, cluster_tables.build_timing_table(study_view)
        ),
        "workers": lambda: display_tables.format_group_table(
            cluster_tables.build_worker_table(study_view)
        ),
    }
    return builders[name]()


def _build_summary_with_speedup(study_view: StudyView, baseline: Baseline) -> pd.DataFrame:
    table = aggregates.build_summary_table(study_view)
    if not display_tables.should_show_speedup(study_view, baseline):
        return table
    return table.join(comparisons.build_speedup_table(study_view, baseline).filter(like="speedup"))
