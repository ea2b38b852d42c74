"""Comparisons between settings, paired by seed: ratios, speed-ups and crossovers."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis.common.confidence_intervals import estimate_mean, rename_interval_columns
from analysis.errors import AnalysisError
from analysis.study.study_view import StudyView
from des.study.tuning.ranking import RELATIVE_TOLERANCE

# An algorithm label, `KEY=VALUE`, a mapping from varied keys to values, or None for the default.
Baseline = str | Mapping[str, Any] | None

MIN_SEED_COUNT = 3  # Below this, no difference counts as significant.
NO_REFERENCE = -1  # The reference id of a setting that has none.


def resolve_baseline(study_view: StudyView, baseline: Baseline) -> dict[str, object]:
    """Return the key values that turn a setting into its baseline setting.

    The default is the algorithm `sync`, or else the first algorithm.
    """
    labels = list(study_view.settings["algorithm"].unique())
    if baseline is None:
        if len(labels) == 1:
            raise AnalysisError(
                "The study has only one algorithm: pass `baseline` as KEY=VALUE of a varied key.",
                code="missing_baseline",
                key="baseline",
            )
        return {"algorithm": "sync" if "sync" in labels else labels[0]}
    if isinstance(baseline, str):
        key, _, value = baseline.partition("=")
        is_assignment = baseline not in labels and key in study_view.settings
        baseline = {key: value} if is_assignment else {"algorithm": baseline}
    return {key: study_view.resolve_key_value(key, value) for key, value in baseline.items()}


def format_baseline_name(study_view: StudyView, baseline: Baseline) -> str:
    return ", ".join(
        str(value) if key == "algorithm" else f"{key} = {study_view.format_key_value(key, value)}"
        for key, value in resolve_baseline(study_view, baseline).items()
    )


def _find_baseline_settings(study_view: StudyView, baseline: Mapping[str, object]) -> pd.Series:
    """Return the id of each setting's baseline setting, or `NO_REFERENCE` if that has no runs."""
    baseline_settings = study_view.settings.copy()
    for key, value in baseline.items():
        baseline_settings[key] = value
    settings_index = pd.MultiIndex.from_frame(study_view.settings)
    return pd.Series(settings_index.get_indexer(pd.MultiIndex.from_frame(baseline_settings)))


def pair_by_seed(study_view: StudyView, values: pd.Series, references: pd.Series) -> pd.DataFrame:
    """Join each best run with the run of its reference setting that has the same seed.

    Args:
        study_view: The study.
        values: A value for each row of `best_runs`.
        references: The id of the reference setting, by setting id.

    Returns:
        The columns `setting`, `value`, `censoring_time` and `resolution`, and the last three of
        the reference run with the prefix `reference_`.
    """
    columns = ["setting", "seed", "censoring_time", "resolution"]
    runs = study_view.best_runs[columns].assign(value=values)
    reference_runs = runs.add_prefix("reference_").rename(columns={"reference_seed": "seed"})
    runs["reference_setting"] = runs["setting"].map(references)
    return runs.merge(reference_runs, on=["reference_setting", "seed"])


def _estimate_geometric_ratio(
    numerators: pd.Series, denominators: pd.Series, groups: pd.Series
) -> pd.DataFrame:
    """Return the geometric mean of the ratios in each of `groups`, with its interval. 0/0 is 1."""
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratios = np.log(numerators / denominators)
    log_ratios = log_ratios.mask((numerators == 0) & (denominators == 0), 0.0)
    with np.errstate(over="ignore"):
        return np.exp(estimate_mean(log_ratios.where(np.isfinite(log_ratios)), groups))


def estimate_speedups(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the reference's time to target divided by each setting's, from `pair_by_seed`.

    The time of a run that missed the target is right-censored at its `censoring_time`. The mean
    is then NaN and the interval one-sided. With censored runs on both sides, all is NaN.
    """
    setting_ids = pairs["setting"]
    is_censored = np.isinf(pairs["value"])
    is_reference_censored = np.isinf(pairs["reference_value"])
    times = pairs["value"].mask(is_censored, pairs["censoring_time"])
    reference_times = pairs["reference_value"].mask(
        is_reference_censored, pairs["reference_censoring_time"]
    )
    ratio = _estimate_geometric_ratio(reference_times, times, setting_ids)

    is_upper_bound = is_censored.groupby(setting_ids).any()
    is_lower_bound = is_reference_censored.groupby(setting_ids).any()
    # A single seed has no interval, so its ratio is the bound.
    low = ratio["low"].mask(is_lower_bound, ratio["low"].fillna(ratio["mean"]))
    high = ratio["high"].mask(is_upper_bound, ratio["high"].fillna(ratio["mean"]))
    speedups = {
        "mean": ratio["mean"].mask(is_upper_bound | is_lower_bound),
        "low": low.mask(is_upper_bound, 0.0),
        "high": high.mask(is_lower_bound, np.inf),
    }
    is_defined = ratio["mean"].notna() & ~(is_upper_bound & is_lower_bound)
    return pd.DataFrame(speedups).where(is_defined, axis=0)


def compute_ratios(study_view: StudyView, metric: str, baseline: Baseline) -> pd.DataFrame:
    """Return each setting's `metric` divided by its baseline's; the inverse for `time_to_target`.

    The columns are `mean`, `low`, `high`, `seeds` (the number of pairs) and `is_baseline`.
    """
    references = _find_baseline_settings(study_view, resolve_baseline(study_view, baseline))
    pairs = pair_by_seed(study_view, study_view.best_runs[metric], references)
    if metric == "time_to_target":
        ratios = estimate_speedups(pairs)
    else:
        ratios = _estimate_geometric_ratio(
            pairs["value"], pairs["reference_value"], pairs["setting"]
        )
    setting_ids = study_view.settings.index.rename("setting")
    return ratios.reindex(setting_ids).assign(
        seeds=pairs.groupby("setting").size().reindex(setting_ids, fill_value=0),
        is_baseline=references == references.index,
    )


def build_speedup_table(study_view: StudyView, baseline: Baseline) -> pd.DataFrame:
    """Build the table of `analysis.speedup`."""
    if not study_view.is_timing_only:
        study_view.require_target()
    ratios = compute_ratios(study_view, study_view.main_metric, baseline)
    columns = ["is_baseline", "seeds", "mean", "low", "high"]
    return rename_interval_columns(ratios[columns], "speedup")


def compute_costs(study_view: StudyView, metric: str) -> pd.Series:
    """Return `metric` for each best run as a cost to minimize: negated if higher is better."""
    runs = study_view.best_runs
    values = runs[metric]
    if metric == "loss":  # As in `StudyView.resolve_loss_metric`, but for each run separately.
        values = values.mask(runs["gap"].notna(), runs["gap"])
    costs = -values if study_view.is_higher_better(metric) else values
    if metric in study_view.model_metrics:
        return costs.mask(runs["stop_reason"] == "diverged", np.inf)
    return costs


def compute_paired_costs(
    study_view: StudyView, metric: str, baseline: Mapping[str, object]
) -> pd.DataFrame:
    """Return `pair_by_seed` for the costs of `metric`, with `baseline` as the reference."""
    costs = compute_costs(study_view, metric)
    return pair_by_seed(study_view, costs, _find_baseline_settings(study_view, baseline))


def should_use_log_scale(values: pd.Series, min_ratio: float = 8) -> bool:
    """Return whether `values` are positive and span a factor of at least `min_ratio`."""
    return bool(values.min() > 0 and values.max() >= min_ratio * values.min())


class _Crossover(NamedTuple):
    """A row of the crossover table. `setting` is the first setting after the crossover."""

    setting: int
    before: float
    after: float
    crosses_at: float
    overtakes: bool
    clear: bool


def build_crossover_table(
    study_view: StudyView, key: str, metric: str, baseline: Baseline
) -> pd.DataFrame:
    """Build the table of `analysis.crossovers`, indexed by the setting after each crossover."""
    if not study_view.is_numeric_key(key):
        raise AnalysisError(
            f"`key` must be a varied key with numeric values, got {key!r}.",
            code="key_not_numeric",
            key=key,
        )
    ratios = study_view.filter_selected(compute_ratios(study_view, metric, baseline))
    points = ratios.assign(x=study_view.settings[key])
    is_above = points["low"] > 1
    is_below = points["high"] < 1
    points["is_significant"] = (is_above | is_below) & (points["seeds"] >= MIN_SEED_COUNT)
    # A censored ratio has no mean. Its bound is used instead, if that excludes 1.
    bound = points["low"].where(is_above, points["high"].where(is_below))
    # `advantage` is positive where the setting is better than its baseline.
    points["advantage"] = np.log(points["mean"].fillna(bound))
    if metric != "time_to_target" and not study_view.is_higher_better(metric):
        points["advantage"] *= -1
    points = points[points["advantage"].abs() > RELATIVE_TOLERANCE]

    other_keys = [column for name, column in study_view.settings.items() if name != key]
    is_log_scale = should_use_log_scale(study_view.settings[key])
    crossovers = [
        crossover
        for _, curve in points.groupby(other_keys)
        for crossover in _iter_crossovers(curve, is_log_scale)
    ]
    return pd.DataFrame(crossovers, columns=list(_Crossover._fields)).set_index("setting")


def _iter_crossovers(curve: pd.DataFrame, is_log_scale: bool) -> Iterator[_Crossover]:
    """Yield a crossover for each sign change of `advantage` along `x` in `curve`."""
    points = list(curve.sort_values("x").itertuples())
    significant_points = [point for point in points if point.is_significant]
    for left, right in pairwise(points):
        if left.advantage * right.advantage > 0:
            continue
        fraction = left.advantage / (left.advantage - right.advantage)
        if is_log_scale:
            crosses_at = left.x * (right.x / left.x) ** fraction
        else:
            crosses_at = left.x + fraction * (right.x - left.x)
        overtakes = right.advantage > 0

        # Points close to a crossover are never significant, so bracket it by the nearest that are.
        lower = next((point for point in reversed(significant_points) if point.x <= left.x), None)
        upper = next((point for point in significant_points if point.x >= right.x), None)
        if (
            lower is not None
            and upper is not None
            and lower.advantage * left.advantage > 0
            and upper.advantage * right.advantage > 0
        ):
            yield _Crossover(right.Index, lower.x, upper.x, crosses_at, overtakes, clear=True)
        else:
            yield _Crossover(right.Index, left.x, right.x, crosses_at, overtakes, clear=False)
