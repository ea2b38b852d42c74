"""The public figures. A figure of one case shows the first that `where` selects.

Matplotlib is imported lazily, so that code that only needs tables does not load it.
"""

from typing import Literal, Unpack

lazy from matplotlib.axes import Axes

from analysis.stats.comparisons import Baseline
from analysis.study.multi_results import ResultsSource
from analysis.study.objective import AnalysisOptions
from analysis.study.study_view import StudyView
lazy from analysis.figures import canvas, learning, sweeps, workers


def plot_convergence(
    results: ResultsSource,
    metric: str | None = None,
    *,
    x: Literal["time", "updates", "gradients"] = "time",
    ax: Axes | None = None,
    **options: Unpack[AnalysisOptions],
) -> Axes:
    """Plot each algorithm's mean learning curve in the first selected case.

    The band around a curve spans the minimum and the maximum over seeds.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        metric: A metric of the model. By default the target's, or else the tuning metric.
        x: The horizontal axis: simulated time, updates, or gradients used.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        The axes.

    Raises:
        AnalysisError: The runs are timing-only or have no curve of `metric`, `x` is invalid, or
            an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return canvas.draw_figure(ax, learning.draw_convergence, study_view, metric, x)


def plot_step_sizes(
    results: ResultsSource,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
    **options: Unpack[AnalysisOptions],
) -> Axes:
    """Plot a metric against the step size in the first selected case, and circle the best.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        metric: The metric on the vertical axis. By default the tuning metric.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        The axes.

    Raises:
        AnalysisError: The runs are timing-only or cannot be ranked by `metric`, or an option
            does not fit the results.
    """
    study_view = StudyView(results, **options)
    return canvas.draw_figure(ax, learning.draw_step_sizes, study_view, metric)


def plot_sweep(
    results: ResultsSource,
    key: str | None = None,
    baseline: Baseline = None,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
    **options: Unpack[AnalysisOptions],
) -> Axes:
    """Plot a metric against a varied key, with 95% intervals and a line for each algorithm.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        key: The varied key on the horizontal axis. By default the first that has several
            selected values. Other keys are fixed at their first selected value.
        baseline: An algorithm's label, or a mapping from varied keys to values. If given, the
            figure shows the paired ratio to it, and marks the crossovers.
        metric: The metric to compare. By default `time_to_target` if there is a target,
            `throughput` for timing-only runs, and otherwise the tuning metric.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        The axes.

    Raises:
        AnalysisError: `key` is not varied, `baseline` matches no run, the runs cannot be ranked
            by `metric`, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return canvas.draw_figure(ax, sweeps.draw_sweep, study_view, key, baseline, metric)


def plot_winners(
    results: ResultsSource,
    x: str | None = None,
    y: str | None = None,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
    **options: Unpack[AnalysisOptions],
) -> Axes:
    """Plot the winning algorithm on a grid of two varied keys. A grey cell has only a leader.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        x: The varied key on the horizontal axis. By default the first unused one.
        y: The varied key on the vertical axis. By default the next unused one.
        metric: The metric to compare. By default `time_to_target` if there is a target,
            `throughput` for timing-only runs, and otherwise the tuning metric.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        The axes.

    Raises:
        AnalysisError: `x` and `y` are not two different varied keys, the runs cannot be ranked
            by `metric`, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return canvas.draw_figure(ax, sweeps.draw_winners, study_view, x, y, metric)


def plot_staleness(
    results: ResultsSource, *, ax: Axes | None = None, **options: Unpack[AnalysisOptions]
) -> Axes:
    """Plot the cumulative distribution of each algorithm's staleness in the first selected case.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        The axes.

    Raises:
        AnalysisError: The runs have no event log, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return canvas.draw_figure(ax, workers.draw_staleness, study_view)


def plot_time_split(
    results: ResultsSource, *, ax: Axes | None = None, **options: Unpack[AnalysisOptions]
) -> Axes:
    """Plot the six shares of the workers' time for each algorithm in the first selected case.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        The axes.

    Raises:
        AnalysisError: There is no finished run, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return canvas.draw_figure(ax, workers.draw_time_split, study_view)


def plot_timeline(
    results: ResultsSource,
    *,
    seed: int | None = None,
    start: float = 0.0,
    end: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[AnalysisOptions],
) -> Axes:
    """Plot the jobs of the first selected run as a Gantt chart, for up to 32 workers.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        seed: The seed of the run. By default the first.
        start: The start of the time window, in simulated seconds.
        end: The end of the time window. By default, it covers a few jobs of each worker.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        The axes.

    Raises:
        AnalysisError: No run has `seed`, the run has no event log, the window is invalid, or an
            option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return canvas.draw_figure(ax, workers.draw_timeline, study_view, seed, start, end)


def plot_labels(
    results: ResultsSource,
    *,
    seed: int | None = None,
    ax: Axes | None = None,
    **options: Unpack[AnalysisOptions],
) -> Axes:
    """Plot the distribution of class labels on each worker of the first selected run.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        seed: The seed of the run. By default the first.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        The axes.

    Raises:
        AnalysisError: No run has `seed`, the data has no class labels, or an option does not fit
            the results.
    """
    study_view = StudyView(results, **options)
    return canvas.draw_figure(ax, workers.draw_labels, study_view, seed)
