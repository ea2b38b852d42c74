"""The public tables: tidy DataFrames whose first columns are the varied keys.

Times are in seconds. The 95% interval of a column, over seeds, is in `COLUMN_low` and
`COLUMN_high`. The run counts are the columns `seeds`, `diverged`, `stalled` and `failed`.
"""

from typing import Unpack

import pandas as pd

from analysis.stats import aggregates, cluster_tables, comparisons, verdicts
from analysis.stats.comparisons import Baseline
from analysis.study.multi_results import ResultsSource
from analysis.study.objective import AnalysisOptions
from analysis.study.study_view import StudyView

_INTERNAL_RUN_COLUMNS = ["case", "candidate", "censoring_time", "searched", "untuned_rate"]


def summary(results: ResultsSource, **options: Unpack[AnalysisOptions]) -> pd.DataFrame:
    """Summarize each setting at its best step size, with 95% intervals over seeds.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A row for each setting: the varied keys, `algorithm`, `step_size`, `theory_step`,
        `grid_edge`, `seeds`, `diverged`, `stalled`, `failed`, the final model metrics,
        `throughput`, `ended_at`, `updates`, `update_rate`, `mean_staleness`, `wasted_share`,
        `tau_max`, `bottleneck` and `bytes`. With a target, also `reached`, `time_to_target` and
        `resolution`; with prices, `cost` and `cost_to_target`. Intervals are in the columns
        that end in `_low` and `_high`.

    Raises:
        AnalysisError: There is no finished run, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return study_view.add_key_columns(aggregates.build_summary_table(study_view))


def step_sizes(results: ResultsSource, **options: Unpack[AnalysisOptions]) -> pd.DataFrame:
    """Tabulate every step size of each setting.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A row for each setting and step size: the varied keys, `algorithm`, `step_size`,
        `theory_step`, the run counts, and `loss` and the tuning metric with their intervals.
        `best` marks the selected step size, and `grid_edge` is `smallest` or `largest` if that
        is at an end of its grid. With a target, also `reached` and `time_to_target`.

    Raises:
        AnalysisError: The runs are timing-only, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return study_view.add_key_columns(aggregates.build_step_size_table(study_view))


def best_runs(results: ResultsSource, **options: Unpack[AnalysisOptions]) -> pd.DataFrame:
    """List the runs at the best step size of each setting.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A row for each setting and seed: the varied keys, `algorithm`, `run`, `timeline`, `seed`,
        `step_size`, `theory_step`, `stop_reason`, `stop_detail`, `ended_at`, `gradients`,
        `resolution` and every metric. It joins with the raw tables on `run` or `timeline`.

    Raises:
        AnalysisError: There is no finished run, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    runs = study_view.best_runs.drop(columns=_INTERNAL_RUN_COLUMNS)
    return study_view.add_key_columns(runs.set_index("setting"))


def time_to_target(results: ResultsSource, **options: Unpack[AnalysisOptions]) -> pd.DataFrame:
    """Compute each setting's mean time to the first evaluation that meets the target.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A row for each setting: the varied keys, `algorithm`, `step_size`, `grid_edge`, the run
        counts, `reached`, `time_to_target` in seconds with its interval, and `resolution`, by
        which the true time may be earlier. The mean is infinite if any seed missed the target.

    Raises:
        AnalysisError: There is no target, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return study_view.add_key_columns(aggregates.build_target_table(study_view))


def speedup(
    results: ResultsSource, baseline: Baseline = None, **options: Unpack[AnalysisOptions]
) -> pd.DataFrame:
    """Compute how many times sooner than the baseline each setting reaches the target.

    The speed-up is the geometric mean of the ratios of runs with the same seed. Timing-only runs
    are compared by throughput.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        baseline: An algorithm's label, or a mapping from varied keys to values, which compares
            each setting with the one that differs only in those keys. By default `sync`, or else
            the first algorithm.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A row for each setting: the varied keys, `algorithm`, `is_baseline`, `seeds` (the number
        of pairs), `speedup`, `speedup_low` and `speedup_high`. If runs on one side missed the
        target, `speedup` is null and the interval is one-sided.

    Raises:
        AnalysisError: There is no target, `baseline` matches no run, there is one algorithm and
            no `baseline`, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return study_view.add_key_columns(comparisons.build_speedup_table(study_view, baseline))


def winners(
    results: ResultsSource, metric: str | None = None, **options: Unpack[AnalysisOptions]
) -> pd.DataFrame:
    """Determine the best algorithm of each case.

    The `leader` has the best mean. It is the `winner` only if it is significantly better than
    every other selected algorithm, paired by seed.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        metric: The metric to compare. By default `time_to_target` if there is a target,
            `throughput` for timing-only runs, and otherwise the tuning metric.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A row for each case: the varied keys, `winner`, `leader`, `runner_up`, `seeds` and
        `verdict`. The verdict is `clear`, or else the reason why `winner` is null.

    Raises:
        AnalysisError: The runs cannot be ranked by `metric`, or an option does not fit the
            results.
    """
    study_view = StudyView(results, **options)
    table = verdicts.build_winner_table(study_view, study_view.resolve_metric(metric))
    return study_view.add_key_columns(table)


def crossovers(
    results: ResultsSource,
    key: str,
    baseline: Baseline = None,
    metric: str | None = None,
    **options: Unpack[AnalysisOptions],
) -> pd.DataFrame:
    """Find the values of a numeric key at which an algorithm and the baseline swap ranks.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        key: A varied key with numeric values.
        baseline: An algorithm's label, or a mapping from varied keys to values, which compares
            each setting with the one that differs only in those keys. By default `sync`, or else
            the first algorithm.
        metric: The metric to compare. By default `time_to_target` if there is a target,
            `throughput` for timing-only runs, and otherwise the tuning metric.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A row for each crossover: the other varied keys, `algorithm`, `before` and `after` (the
        values of `key` that bracket it), `crosses_at` (interpolated), `overtakes` (whether the
        algorithm leads after it) and `clear` (whether both sides are significant).

    Raises:
        AnalysisError: `key` is not a numeric varied key, `baseline` matches no run, the runs
            cannot be ranked by `metric`, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    metric = study_view.resolve_metric(metric)
    table = study_view.add_key_columns(
        comparisons.build_crossover_table(study_view, key, metric, baseline)
    )
    # The column is found by position, because it may have been renamed to `vary.KEY`.
    return table.drop(columns=table.columns[study_view.varied_keys.index(key)])


def timing(results: ResultsSource, **options: Unpack[AnalysisOptions]) -> pd.DataFrame:
    """Tabulate each setting's throughput, staleness and use of the workers' time.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A row for each setting: the varied keys, `algorithm`, `throughput` with its interval,
        `update_rate`, `mean_staleness`, `staleness_p50`, `staleness_p90`, `staleness_p99`,
        `max_staleness`, `tau_max`, `rho_max`, `wasted_share`, the six time shares from
        `compute_share` to `down_share`, `bottleneck` and `bytes`; with prices, also `cost` and
        `cost_to_target`. The percentiles are null without an event log.

    Raises:
        AnalysisError: There is no finished run, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return study_view.add_key_columns(cluster_tables.build_timing_table(study_view))


def by_worker(results: ResultsSource, **options: Unpack[AnalysisOptions]) -> pd.DataFrame:
    """Tabulate each worker's contribution, and the final model's metrics on its data.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A row for each setting and worker: the varied keys, `algorithm`, `worker`, `group`,
        `site`, and the means over seeds of `slowdown`, `samples`, `used_jobs`, `update_share`,
        `wasted_share`, `mean_staleness`, `loss`, `test_accuracy`, `bytes_up`, `bytes_down` and
        `cost`.

    Raises:
        AnalysisError: There is no finished run, or an option does not fit the results.
    """
    study_view = StudyView(results, **options)
    return study_view.add_key_columns(cluster_tables.build_worker_table(study_view))
