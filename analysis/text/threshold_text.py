"""The sentences that report the result of a threshold search."""

import math

import numpy as np

from analysis.common import formatting
from analysis.common.metrics import get_metric_info
from analysis.stats import aggregates, comparability
from analysis.threshold.bisection import Bracket
from analysis.threshold.result import Crossing, ThresholdEstimate
from workloads.common.errors import Diagnostic


def describe_estimate(estimate: ThresholdEstimate) -> list[Diagnostic]:
    """Return the crossing and its caveats, or else the reason for none, what was seen and a hint.

    Without a crossing, the first code is that of the `NoAnswer` error.
    """
    if estimate.crossing is None:
        return [
            _describe_no_crossing(estimate),
            _describe_bounds(estimate),
            _describe_next_step(estimate),
        ]
    sentences = [_describe_crossing(estimate, estimate.crossing)]
    if not comparability.is_comparable(estimate.study_view, estimate.metric):
        message = "The race is not fair, so this holds only for the runs as they were set."
        sentences.append(Diagnostic("not_comparable", message))
    if len(estimate.brackets) > 1:
        values = formatting.format_list(
            _format_key_value(estimate, bracket.value) for bracket in estimate.brackets[1:]
        )
        message = f"That is not the only crossing: it changes near {values}."
        sentences.append(Diagnostic("multiple_crossings", message))
    if not estimate.crossing.is_precise:
        tolerance = estimate.criterion.search_range.tolerance
        cause = _describe_imprecision(estimate.brackets[0])
        message = f"The interval is not within {100 * tolerance:g}%: {cause}."
        sentences.append(Diagnostic("imprecise_crossing", message))
    return sentences


def _format_key_value(estimate: ThresholdEstimate, value: float) -> str:
    search_range = estimate.criterion.search_range
    digits = 10 if search_range.is_integer else search_range.significant_digits - 1
    return estimate.study_view.format_key_value(estimate.criterion.key, float(value), digits)


def _format_level(estimate: ThresholdEstimate) -> str:
    return get_metric_info(estimate.metric).format_value(estimate.criterion.level, 4)


def _describe_crossing(estimate: ThresholdEstimate, crossing: Crossing) -> Diagnostic:
    key = estimate.criterion.key
    title = estimate.study_view.get_metric_title(estimate.metric)
    value, low, high = (
        _format_key_value(estimate, x) for x in (crossing.value, crossing.low, crossing.high)
    )
    location = f"{value} (95% interval: {low} to {high})"
    is_rising = estimate.brackets[0].right.sign > 0
    if estimate.criterion.algorithms:
        first, second = estimate.criterion.algorithms
        leader, follower = (first, second) if is_rising else (second, first)
        message = f"By {title}, {leader} overtakes {follower} as {key} rises past {location}."
    else:
        [algorithm] = estimate.study_view.selected_algorithms
        side = "at least" if is_rising else "at most"
        message = (
            f"For the {title} to reach {_format_level(estimate)}, "
            f"{algorithm} needs {key} of {side} {location}."
        )
    return Diagnostic("crossing", message, key)


def _describe_imprecision(bracket: Bracket) -> str:
    """Return why `bracket` is wider than the tolerance."""
    points = bracket.inner_points
    if not all(math.isfinite(point.mean) for point in points):
        return "inside it some runs miss the target or diverge, so `stop` later"
    if points and not any(point.is_noisy for point in points):
        return "inside it they are level"
    return "raise --max-runs to go on"


def _describe_no_crossing(estimate: ThresholdEstimate) -> Diagnostic:
    criterion = estimate.criterion
    study_view = estimate.study_view
    runs = study_view.best_runs
    signs = {point.sign for point in estimate.sample_points}
    low = _format_key_value(estimate, criterion.search_range.low)
    high = _format_key_value(estimate, criterion.search_range.high)
    suffix = f", with {criterion.key} from {low} to {high}."

    if (runs["stop_reason"] == "diverged").all():
        return Diagnostic("all_diverged", f"No answer: every step size diverged{suffix}")
    if estimate.metric.endswith("_to_target") and np.isinf(runs["time_to_target"]).all():
        message = f"No answer: {study_view.target} is never reached{suffix}"
        return Diagnostic("target_not_reached", message)
    if len(signs) > 1 or signs == {0}:
        message = f"No answer: no sure crossing was found{suffix}"
        return Diagnostic("no_significant_crossing", message)
    if criterion.algorithms:
        first, second = criterion.algorithms
        observation = f"{second if signs == {-1} else first} leads"
    else:
        title = study_view.get_metric_title(estimate.metric)
        verb = "meets" if signs == {1} else "misses"
        observation = f"the {title} {verb} {_format_level(estimate)}"
    return Diagnostic("no_crossing", f"No crossing: {observation} throughout{suffix}")


def _describe_bounds(estimate: ThresholdEstimate) -> Diagnostic:
    """Report each algorithm's mean at the two bounds of the search range."""
    study_view = estimate.study_view
    search_range = estimate.criterion.search_range
    format_value = get_metric_info(estimate.metric).format_value
    means = aggregates.estimate_metric(study_view, estimate.metric)["mean"]
    key_values = study_view.settings[estimate.criterion.key][means.index]
    parts = []
    for bound in (search_range.low, search_range.high):
        entries = [
            f"{study_view.get_algorithm(setting_id)} {format_value(mean)}"
            for setting_id, mean in means[np.isclose(key_values, bound, atol=0)].items()
        ]
        if entries:
            location = _format_key_value(estimate, bound)
            parts.append(f"at {location}, {formatting.format_list(entries)}")
    title = study_view.get_metric_title(estimate.metric)
    return Diagnostic("values_at_bounds", f"The {title}: {'; '.join(parts)}.")


def _describe_next_step(estimate: ThresholdEstimate) -> Diagnostic:
    """Suggest a change that may let the search find a crossing."""
    means = aggregates.estimate_metric(estimate.study_view, estimate.metric)["mean"]
    points = estimate.sample_points
    is_crossover = bool(estimate.criterion.algorithms)
    alternative = "check that the key matters" if is_crossover else "ask for another value"
    if not np.isfinite(means).any():
        message = "Loosen the `target`, `stop` later, or tune the step size."
    elif any(point.is_noisy for point in points):
        message = "Raise --max-runs, or widen --between."
    elif abs(points[0].mean - points[-1].mean) > 0:  # False for NaN, unlike `!=`.
        side = "below" if abs(points[0].mean) < abs(points[-1].mean) else "above"
        message = f"Try --between {side} this range, or {alternative}."
    else:
        message = f"Widen --between, or {alternative}."
    return Diagnostic("search_hint", message)
