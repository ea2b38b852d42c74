"""The metrics of a run: how they are displayed and ranked, and the parsing of targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pandas as pd

from analysis.common import formatting
from analysis.errors import AnalysisError
from workloads.common.metrics import (
    IS_HIGHER_BETTER,
    TARGET_METRICS,
    MetricTarget,
    get_bound_key,
    is_target_metric,
)


@dataclass(frozen=True)
class MetricInfo:
    """How a metric is displayed and ranked.

    Attributes:
        title: The name in sentences, headings and axis labels.
        format_value: Formats a value, with an optional number of significant digits.
        higher_is_better: The direction. None for a custom metric, whose direction the user gives.
    """

    title: str
    format_value: Callable[..., str] = formatting.format_number
    higher_is_better: bool | None = False


# Metrics that are evaluated on the model. A diverged run ranks last in them.
_MODEL_METRIC_DISPLAYS: dict[str, tuple[str, Callable[..., str]]] = {
    "loss": ("loss", formatting.format_precise),
    "gap": ("gap to the optimum", formatting.format_number),
    "grad_norm_sq": ("squared gradient norm", formatting.format_number),
    "test_loss": ("test loss", formatting.format_precise),
    "test_accuracy": ("test accuracy", formatting.format_percent),
}
MODEL_METRICS = {
    name: MetricInfo(title, format_value, IS_HIGHER_BETTER[name])
    for name, (title, format_value) in _MODEL_METRIC_DISPLAYS.items()
}
METRICS = MODEL_METRICS | {
    "time_to_target": MetricInfo("time to target", formatting.format_duration),
    "cost_to_target": MetricInfo("cost to target"),
    "cost": MetricInfo("cost"),
    "bytes": MetricInfo("bytes on the links", formatting.format_bytes),
    "updates": MetricInfo("updates", higher_is_better=True),
    "update_rate": MetricInfo("updates per second", higher_is_better=True),
    "throughput": MetricInfo("gradients used per second", higher_is_better=True),
    "mean_staleness": MetricInfo("mean staleness"),
    "max_staleness": MetricInfo("largest staleness"),
    "tau_max": MetricInfo("τ_max"),
    "rho_max": MetricInfo("ρ_max"),
    "wasted_share": MetricInfo("wasted compute", formatting.format_percent),
    "compute_share": MetricInfo("time computing", formatting.format_percent, higher_is_better=True),
    "links_share": MetricInfo("time on the links", formatting.format_percent),
    "server_share": MetricInfo("time waiting for the server", formatting.format_percent),
    "barrier_share": MetricInfo("time waiting for other workers", formatting.format_percent),
    "standby_share": MetricInfo("time standing by", formatting.format_percent),
    "down_share": MetricInfo("time down", formatting.format_percent),
}


def get_metric_info(name: str) -> MetricInfo:
    """Return the entry of a built-in metric, or a default one for a custom `test_NAME`."""
    return METRICS.get(name) or MetricInfo(name.replace("_", " "), formatting.format_precise, None)


def parse_target(raw_target: Mapping[str, object] | None) -> MetricTarget | None:
    """Parse `{METRIC: BOUND}`, ignoring None values. Return None if no metric has a bound."""
    bounds = {name: bound for name, bound in (raw_target or {}).items() if bound is not None}
    if not bounds:
        return None
    if len(bounds) > 1 or not is_target_metric(*bounds):
        raise AnalysisError(
            f"The target must name exactly one of {', '.join(TARGET_METRICS)} or a custom "
            f"test_NAME; got {formatting.format_list(bounds)}.",
            code="invalid_target_metric",
            key="target",
        )
    [(metric, bound)] = bounds.items()
    is_lower_bound, raw_value = _parse_bound(metric, bound)
    value = float(pd.to_numeric(str(raw_value), errors="coerce"))
    if not abs(value) < float("inf"):
        raise AnalysisError(
            f"The target {metric} must be a finite number, got {raw_value!r}.",
            code="invalid_value",
            key=metric,
        )
    if metric == "test_accuracy" and not 0 <= value <= 1:
        raise AnalysisError(
            f"The target test_accuracy must be between 0 and 1, got {value:g}.",
            code="out_of_range",
            key=metric,
        )
    return MetricTarget(metric, value, is_lower_bound)


def require_not_stricter(target: MetricTarget, stop_target: MetricTarget) -> None:
    """Raise `AnalysisError` unless a run that stopped at `stop_target` has met `target`."""
    is_same_kind = (
        target.metric == stop_target.metric and target.is_lower_bound == stop_target.is_lower_bound
    )
    if stop_target.is_lower_bound:
        is_looser = target.value <= stop_target.value
    else:
        is_looser = target.value >= stop_target.value
    if not (is_same_kind and is_looser):
        raise AnalysisError(
            f"The runs stopped at {stop_target}, so the time to {target} is unknown: "
            "run again with that target, or without `stop.target`.",
            code="stricter_target",
            key=target.metric,
        )


def _parse_bound(metric: str, bound: object) -> tuple[bool, object]:
    """Return whether `bound` is a lower bound, and its unvalidated value.

    `bound` is `{"at_least": x}` or `{"at_most": x}`, or a bare x if `metric` is built in.
    """
    higher_is_better = get_metric_info(metric).higher_is_better
    default_side = get_bound_key(bool(higher_is_better))
    if not isinstance(bound, Mapping):
        bound = {} if higher_is_better is None else {default_side: bound}
    sides = [side for side, value in bound.items() if value is not None]
    if sides == ["at_least"] and higher_is_better is not False:
        return True, bound["at_least"]
    if sides == ["at_most"] and not higher_is_better:
        return False, bound["at_most"]
    if higher_is_better is not None:
        raise AnalysisError(
            f"The target {metric} must be a number or {{{default_side!r}: x}}, got {bound!r}.",
            code="invalid_direction",
            key=metric,
        )
    raise AnalysisError(
        f"The target {metric} needs a direction: use {metric}={{'at_least': x}} or "
        f"{{'at_most': x}} in Python, or --target '{metric}>=x' or '{metric}<=x'.",
        code="missing_direction",
        key=metric,
    )
