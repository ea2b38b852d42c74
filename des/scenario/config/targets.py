"""The configs of the target that defines time-to-target, and of the tuning objective."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from workloads.common.config_base import (
    OR_PERCENTAGE,
    BaseConfig,
    FiniteFloat,
    make_unknown_key_error,
)
from workloads.common.errors import InputError
from workloads.common.metrics import (
    CUSTOM_METRIC_PREFIX,
    IS_HIGHER_BETTER,
    TARGET_METRICS,
    MetricTarget,
    get_bound_key,
)


class MetricBound(BaseConfig):
    """The target for a custom metric, as in `test_f1: {at_least: 0.9}`."""

    at_least: FiniteFloat | None = None
    """The threshold, if higher is better."""
    at_most: FiniteFloat | None = None
    """The threshold, if lower is better."""

    @model_validator(mode="before")
    @classmethod
    def _require_one_direction(cls, value: object) -> object:
        if not isinstance(value, Mapping) or len(_drop_null_values(value)) != 1:
            message = "requires exactly one direction: write {at_least: x} or {at_most: x}"
            raise InputError(message, code="invalid_direction")
        return value


class TargetConfig(BaseConfig):
    """The threshold that defines time-to-target: one of these keys, or a custom `test_NAME`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, MetricBound]

    loss: FiniteFloat | None = None
    """The training loss is at most this."""
    gap: FiniteFloat | None = None
    """The optimality gap, the loss minus its minimum, is at most this."""
    test_loss: FiniteFloat | None = None
    """The test loss is at most this."""
    test_accuracy: Annotated[FiniteFloat, Field(ge=0, le=1), OR_PERCENTAGE] | None = None
    """The test accuracy, from 0 to 1, is at least this."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_bounds(cls, value: object) -> object:
        if not isinstance(value, Mapping):
            return value
        return {
            metric: _normalize_bound(metric, bound)
            for metric, bound in _drop_null_values(value).items()
        }

    @model_validator(mode="after")
    def _require_one_metric(self) -> Self:
        metrics = _drop_null_values(dict(self))
        if len(metrics) != 1:
            raise InputError(
                "requires exactly one of `loss`, `gap`, `test_loss`, `test_accuracy` "
                "or a custom metric",
                code="conflicting_keys" if metrics else "missing_key",
            )
        return self

    @property
    def metric(self) -> str:
        """The name of the metric that the target is set on."""
        return next(name for name, value in self if value is not None)

    def build_target(self) -> MetricTarget:
        bound = getattr(self, self.metric)
        if not isinstance(bound, MetricBound):
            return MetricTarget(self.metric, bound, IS_HIGHER_BETTER[self.metric])
        is_lower_bound = bound.at_least is not None
        value = getattr(bound, get_bound_key(is_lower_bound))
        return MetricTarget(self.metric, value, is_lower_bound)


def _drop_null_values(mapping: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in mapping.items() if value is not None}


def _normalize_bound(metric: str, bound: object) -> object:
    """Validate the name `metric`, and reduce the `bound` of a built-in one to its threshold."""
    if metric not in TARGET_METRICS:
        if metric.startswith(CUSTOM_METRIC_PREFIX):
            return bound
        if isinstance(bound, Mapping):
            message = f"unknown key; write a custom metric as {CUSTOM_METRIC_PREFIX}{metric}"
            raise InputError(message, code="unknown_key", key=metric)
        raise make_unknown_key_error(metric, TARGET_METRICS)
    if not isinstance(bound, Mapping):
        return bound
    bound_key = get_bound_key(IS_HIGHER_BETTER[metric])
    if list(bound) != [bound_key]:
        message = f"expected a number or {{{bound_key}: x}}"
        raise InputError(message, code="invalid_direction", key=metric)
    return bound[bound_key]


class MetricDirection(BaseConfig):
    """Tunes on the final value of a metric, as in `tune: {highest: test_f1}`."""

    highest: str | None = None
    """The metric to maximize."""
    lowest: str | None = None
    """The metric to minimize."""

    @model_validator(mode="after")
    def _require_one_direction(self) -> Self:
        if (self.highest is None) == (self.lowest is None):
            message = "requires exactly one of `highest` and `lowest`"
            raise InputError(message, code="invalid_direction")
        return self

    @property
    def metric(self) -> str:
        """The name of the metric to tune on."""
        return self.highest or self.lowest or ""


def _validate_tuning_objective(value: object) -> object:
    if isinstance(value, Mapping | MetricDirection):
        return MetricDirection.model_validate(value)
    if value not in ("loss", "time_to_target"):
        message = "expected loss, time_to_target, {highest: METRIC} or {lowest: METRIC}"
        raise InputError(message, code="invalid_value")
    return value


TuningField = Annotated[
    Literal["loss", "time_to_target"] | MetricDirection, BeforeValidator(_validate_tuning_objective)
]
