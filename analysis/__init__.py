"""Statistics, tables, figures and reports from the result directories that `des` writes.

A *case* is one value of every varied key except the algorithm. A *setting* is one algorithm in one
case, and has a run for each seed and step size. docs/analysis.md is the reference.
"""

from analysis.errors import AnalysisError
from analysis.tables import (
    best_runs,
    by_worker,
    crossovers,
    speedup,
    step_sizes,
    summary,
    time_to_target,
    timing,
    winners,
)
from analysis.text.summary_text import answer
lazy from analysis.output.export import export
lazy from analysis.output.perfetto import write_trace
lazy from analysis.plots import (
    plot_convergence,
    plot_labels,
    plot_staleness,
    plot_step_sizes,
    plot_sweep,
    plot_time_split,
    plot_timeline,
    plot_winners,
)
lazy from analysis.report import write_report
lazy from analysis.threshold_search import Finding, NoAnswer, find, find_async

__all__ = [
    "AnalysisError",
    "Finding",
    "NoAnswer",
    "answer",
    "best_runs",
    "by_worker",
    "crossovers",
    "export",
    "find",
    "find_async",
    "plot_convergence",
    "plot_labels",
    "plot_staleness",
    "plot_step_sizes",
    "plot_sweep",
    "plot_time_split",
    "plot_timeline",
    "plot_winners",
    "speedup",
    "step_sizes",
    "summary",
    "time_to_target",
    "timing",
    "winners",
    "write_report",
    "write_trace",
]
