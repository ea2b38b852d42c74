"""The objective by which runs are compared: the target and the tuning metric."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import pandas as pd

from analysis.common import formatting
from analysis.common.metrics import (
    MODEL_METRICS,
    get_metric_info,
    parse_target,
    require_not_stricter,
)
from analysis.errors import AnalysisError
from analysis.study.multi_results import get_sources
from des import Results
from workloads.common.metrics import MetricTarget, is_target_metric


class AnalysisOptions(TypedDict, total=False):
    """The keyword options of every function that takes `results`.

    A target on a custom metric is also accepted, as `test_f1={"at_least": 0.9}` or `"at_most"`.
    At most one target may be given. It replaces the scenario's `target`.

    Attributes:
        loss: A target for the training loss.
        gap: A target for the gap to the optimum.
        test_loss: A target for the test loss.
        test_accuracy: A target for the test accuracy, from 0 to 1.
        tune: What step sizes are selected by, instead of the scenario's `tune`: `"loss"`,
            `"time_to_target"`, `{"highest": METRIC}` or `{"lowest": METRIC}`.
        where: Selects settings. Maps varied keys or `"algorithm"` to a value, which may have a
            unit, or to a list of values.
    """

    loss: float | None
    gap: float | None
    test_loss: float | None
    test_accuracy: float | None
    tune: Literal["loss", "time_to_target"] | Mapping[str, str] | None
    where: Mapping[str, Any] | None


class ComparisonObjective:
    """Resolves the target and the tuning metric. The caller's options override the scenario's.

    Attributes:
        results: The results under analysis.
        stops_at_target: Whether `stop.target` ended any run.
        is_timing_only: Whether the runs trained no model.
        model_metrics: The built-in and custom metrics that are evaluated on the model.
        target: The target, or None.
        tuning_metric: The metric by which the best step size is selected.
    """

    def __init__(
        self,
        results: Results,
        runs: pd.DataFrame,
        target_options: Mapping[str, object],
        tune: str | Mapping[str, str] | None,
    ) -> None:
        self.results = results
        self.stops_at_target = bool((runs["stop_reason"] == "target").any())
        has_losses = runs["loss"].notna().any()  # The workload may be set only under `vary`.
        self.is_timing_only = results.settings.get("workload") is None and not has_losses
        self.model_metrics = [*MODEL_METRICS, *results.own_metrics]
        # The directions that a target or a tuning rule states.
        self._higher_is_better: dict[str, bool] = {}
        self.target = self._resolve_target(target_options)
        self.tuning_metric = self._resolve_tuning_metric(tune)

    def is_higher_better(self, metric: str) -> bool:
        """Return the direction of `metric`. Raise `AnalysisError` if a custom metric has none."""
        direction = self._higher_is_better.get(metric, get_metric_info(metric).higher_is_better)
        if direction is None:
            raise AnalysisError(
                f"The metric {metric} needs a direction: use tune={{'highest': {metric!r}}} in "
                f"Python, or --tune highest={metric}; or lowest.",
                code="missing_direction",
                key=metric,
            )
        return direction

    def require_target(self) -> MetricTarget:
        """Return the target. Raise `AnalysisError` if there is none."""
        if self.target is not None:
            return self.target
        if self.is_timing_only:
            raise AnalysisError("A timing-only run has no target.", code="timing_only")
        raise AnalysisError(
            "No target is set: pass one, such as loss=0.3 in Python or --target loss=0.3.",
            code="no_target",
            key="target",
        )

    def _resolve_target(self, target_options: Mapping[str, object]) -> MetricTarget | None:
        """Return the target in `target_options`, or else the scenario's, and record directions."""
        unknown_names = sorted(name for name in target_options if not is_target_metric(name))
        if unknown_names:
            choices = formatting.format_list(AnalysisOptions.__annotations__, conjunction="or")
            raise AnalysisError(
                f"Unknown option {formatting.format_list(unknown_names)}: use {choices}.",
                code="unknown_option",
                key=unknown_names[0],
            )
        override = parse_target(target_options)
        if override:
            self._require_measured(override.metric, key="target")
        raw_targets = self._get_scenario_values("target", must_agree=not override)
        scenario_targets = [parse_target(raw_target) for raw_target in raw_targets]
        for target in [*scenario_targets, override]:
            if target:
                self._higher_is_better[target.metric] = target.is_lower_bound
        if override:
            self._require_observable(override)
            return override
        return scenario_targets[0] if scenario_targets else None

    def _require_observable(self, target: MetricTarget) -> None:
        """Raise `AnalysisError` if `stop.target` may have ended runs before they met `target`."""
        for source in get_sources(self.results):
            stop_target = parse_target(source.settings.get("target"))
            if stop_target and (source.runs["stop_reason"] == "target").any():
                require_not_stricter(target, stop_target)

    def _resolve_tuning_metric(self, override: str | Mapping[str, str] | None) -> str:
        """Return the metric of the rule `override`, or else of the scenario's, or the default."""
        metric = "time_to_target" if self.target and not self.is_timing_only else "loss"
        # The last rule wins. An overridden one still states the direction of its metric.
        for rule in [*self._get_scenario_values("tune", must_agree=not override), override]:
            if rule:
                metric, higher_is_better = _parse_tuning_rule(rule)
                if higher_is_better is not None:
                    self._higher_is_better[metric] = higher_is_better
        if metric == "time_to_target":
            self.require_target()
        elif override and metric != "loss":
            self._require_measured(metric, key="tune")
        self._require_final_values(metric)
        return "loss" if self.is_timing_only and metric != "time_to_target" else metric

    def _get_scenario_values(self, key: str, must_agree: bool) -> list[Any]:
        """Return the value of `key`, without None fields, in each source that sets it."""
        values = []
        for source in get_sources(self.results):
            value = source.settings.get(key)
            if not value:
                continue
            if isinstance(value, Mapping):
                value = {name: field for name, field in value.items() if field is not None}
            values.append(value)
        if must_agree and any(value != values[0] for value in values):
            raise AnalysisError(
                f"The result directories differ in `{key}`: choose one with --{key}.",
                code="conflicting_sources",
                key=key,
            )
        return values

    def _require_final_values(self, metric: str) -> None:
        """Raise `AnalysisError` if `stop.target` made the final values of `metric` meaningless."""
        if self.stops_at_target and metric in self.model_metrics:
            raise AnalysisError(
                f"The runs stopped at their target, so they cannot be ranked by final {metric}: "
                "use time_to_target, or run again without `stop.target`.",
                code="stopped_at_target",
            )

    def _require_measured(self, metric: str, key: str) -> None:
        """Raise `AnalysisError` if no evaluation has `metric`, which the option `key` names."""
        if metric not in self.model_metrics or self.results.metrics[metric].isna().all():
            raise AnalysisError(
                f"The runs did not measure {metric}, so `{key}` cannot use it.",
                code="unmeasured_metric",
                key=key,
            )


def _parse_tuning_rule(rule: object) -> tuple[str, bool | None]:
    """Return the metric of a `tune` value, and whether higher is better if `rule` states that."""
    if isinstance(rule, Mapping):
        entries = [(direction, metric) for direction, metric in rule.items() if metric]
        match entries:
            case [("highest" | "lowest" as direction, metric)]:
                return metric, direction == "highest"
    elif str(rule) in ("loss", "time_to_target"):
        return str(rule), None
    raise AnalysisError(
        f"`tune` must be loss, time_to_target, highest=METRIC or lowest=METRIC; got {str(rule)!r}.",
        code="invalid_value",
        key="tune",
    )
