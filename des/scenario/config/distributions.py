"""Probability distributions of compute, network and failure times, in seconds."""

import math
from collections.abc import Iterable
from functools import cached_property, partial
from statistics import NormalDist
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from des.scenario.per_worker import (
    OptionalPerWorkerDuration,
    OptionalPerWorkerShape,
    PerWorkerDuration,
    PerWorkerRange,
    PerWorkerShape,
    PerWorkerValues,
    WorkerRank,
    get_worker_value,
)
from des.scenario.traces.duration_trace import DurationTrace
from workloads.common.config_base import BaseConfig, PositiveFloat, TaggedUnion
from workloads.common.errors import InputError
from workloads.common.type_aliases import Array
from workloads.common.units import parse_quantity
from workloads.plugins.config import PluginConfig

_STANDARD_NORMAL = NormalDist()
_EPSILON = 1e-12  # a smaller parameter counts as zero
_MEAN_ESTIMATE_SAMPLE_COUNT = 4096
# The kinds whose parameters are not just numbers, and must be resolved for each worker.
_COMPOSITE_KINDS = ("trace", "mixture", "per_worker")


class SampleRequest(NamedTuple):
    """A request for `size` samples of one worker's random stream, from the index `start`."""

    rng: np.random.Generator
    worker_rank: WorkerRank
    start: int
    size: int


class Distribution(BaseConfig):
    """The base class of distributions, whose parameters may differ between workers.

    A subclass implements `_resolve_parameters`. The resulting tuple is unpacked into the arguments
    of its `_sample`, `_compute_mean` and `_compute_minimum`, none of which includes `shift`.
    """

    # Whether the first samples of a request are the same for every `size`.
    is_prefix_stable: ClassVar[bool] = True

    kind: str
    shift: PerWorkerDuration = 0.0
    """A constant added to every sample."""

    def sample(self, request: SampleRequest) -> Array:
        """Return `request.size` samples for the worker `request.worker_rank`."""
        parameters = self._shared_parameters or self._resolve_parameters(request.worker_rank)
        samples = self._sample(request, *parameters)
        if self.shift:
            samples = samples + get_worker_value(self.shift, request.worker_rank)
        return samples

    def sample_first_values(self, request: SampleRequest, reseed_steps: Iterable[None]) -> Array:
        """Return `sample(request)[0]` after each of `reseed_steps`, which reseed `request.rng`."""
        if self.is_prefix_stable:
            request = request._replace(size=1)
        sample = partial(self._sample, request, *self._resolve_parameters(request.worker_rank))
        samples = np.fromiter((sample()[0] for _ in reseed_steps), float)
        samples += get_worker_value(self.shift, request.worker_rank)
        return samples

    def get_mean(self, worker_rank: WorkerRank) -> float:
        """Return the expected value for the worker `worker_rank`."""
        parameters = self._shared_parameters or self._resolve_parameters(worker_rank)
        return self._compute_mean(*parameters) + get_worker_value(self.shift, worker_rank)

    def get_minimum(self, worker_rank: WorkerRank) -> float:
        """Return a lower bound on the samples for the worker `worker_rank`."""
        parameters = self._shared_parameters or self._resolve_parameters(worker_rank)
        return self._compute_minimum(*parameters) + get_worker_value(self.shift, worker_rank)

    def is_constant(self, worker_rank: WorkerRank) -> bool:
        """Return whether all samples for the worker `worker_rank` are equal."""
        return self.get_minimum(worker_rank) == self.get_mean(worker_rank)

    def validate_group_size(self, group_size: int) -> None:
        """Raise `InputError` unless the parameters are valid for each of `group_size` workers."""
        for rank in range(group_size if self._has_per_worker_fields() else 1):
            self._resolve_parameters(WorkerRank(rank, group_size))

    def _has_per_worker_fields(self) -> bool:
        return any(
            isinstance(value, PerWorkerValues | PerWorkerRange) for value in vars(self).values()
        )

    @cached_property
    def _shared_parameters(self) -> tuple[object, ...]:
        """The parameters if all workers have the same ones, and otherwise an empty tuple."""
        if self.kind in _COMPOSITE_KINDS or self._has_per_worker_fields():
            return ()
        return self._resolve_parameters(WorkerRank(0, 1))

    def _get_field_values(self, worker_rank: WorkerRank, *names: str) -> tuple[float, ...]:
        return tuple([get_worker_value(getattr(self, name), worker_rank) for name in names])

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[object, ...]:
        """Return the parameters for the worker `worker_rank`, or raise `InputError`."""
        raise NotImplementedError

    # With both `*args: Any` and `**kwargs: Any`, mypy lets an override name its parameters.
    def _sample(self, request: SampleRequest, *parameters: Any, **_: Any) -> Array:
        raise NotImplementedError

    def _compute_mean(self, *parameters: Any, **_: Any) -> float:
        """Return the mean, which by default is the first parameter."""
        mean: float = parameters[0]
        return mean

    def _compute_minimum(self, *parameters: Any, **_: Any) -> float:
        return 0.0


def _require_positive(value: float, name: str) -> None:
    if value < _EPSILON:
        raise InputError(f"`{name}` must be positive, got {value:g}", code="invalid_value")


class ConstantDistribution(Distribution):
    """A constant time. A bare time is short for this."""

    kind: Literal["constant"] = "constant"
    value: PerWorkerDuration
    """The time."""

    def validate_group_size(self, group_size: int) -> None:
        """Skip the loop over the workers, since every value is valid."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[float]:
        return (get_worker_value(self.value, worker_rank),)

    def _sample(self, request: SampleRequest, value: float) -> Array:
        return np.full(request.size, value)

    def _compute_minimum(self, value: float) -> float:
        return value


class ExponentialDistribution(Distribution):
    """The exponential distribution, which is memoryless."""

    kind: Literal["exponential"]
    mean: PerWorkerDuration
    """The mean."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[float, ...]:
        return self._get_field_values(worker_rank, "mean")

    def _sample(self, request: SampleRequest, mean: float) -> Array:
        return request.rng.exponential(mean, request.size)


class UniformDistribution(Distribution):
    """The uniform distribution between two bounds."""

    kind: Literal["uniform"]
    low: PerWorkerDuration
    """The lower bound."""
    high: PerWorkerDuration
    """The upper bound."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[float, float]:
        low, high = self._get_field_values(worker_rank, "low", "high")
        if low > high:
            message = f"`low` must be at most `high`, got {low:g} and {high:g}"
            raise InputError(message, code="invalid_value")
        return low, high

    def _sample(self, request: SampleRequest, low: float, high: float) -> Array:
        return request.rng.uniform(low, high, request.size)

    def _compute_mean(self, low: float, high: float) -> float:
        return (low + high) / 2

    def _compute_minimum(self, low: float, high: float) -> float:
        return low


class NormalDistribution(Distribution):
    """The normal distribution truncated at 0: negative samples are rejected and resampled."""

    is_prefix_stable = False

    kind: Literal["normal"]
    mean: PerWorkerDuration
    """The mean before truncation."""
    std: PerWorkerDuration
    """The standard deviation before truncation."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[float, ...]:
        return self._get_field_values(worker_rank, "mean", "std")

    def _sample(self, request: SampleRequest, mean: float, std: float) -> Array:
        samples = request.rng.normal(mean, std, request.size)
        while (negative_indices := np.flatnonzero(samples < 0)).size:
            samples[negative_indices] = request.rng.normal(mean, std, negative_indices.size)
        return samples

    def _compute_mean(self, mean: float, std: float) -> float:
        if not std:
            return mean
        z_score = mean / std
        return mean + std * _STANDARD_NORMAL.pdf(z_score) / _STANDARD_NORMAL.cdf(z_score)


class HalfNormalDistribution(Distribution):
    """The absolute value of a normal variable with mean 0."""

    kind: Literal["half_normal"]
    scale: PerWorkerDuration
    """The standard deviation of that normal variable."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[float, ...]:
        return self._get_field_values(worker_rank, "scale")

    def _sample(self, request: SampleRequest, scale: float) -> Array:
        return np.abs(request.rng.normal(0, scale, request.size))

    def _compute_mean(self, scale: float) -> float:
        return scale * math.sqrt(2 / math.pi)


class _PercentileDistribution(Distribution):
    """A distribution that two percentiles can specify, instead of its two usual parameters."""

    p50: OptionalPerWorkerDuration = None
    """The median. Together with `p99` it replaces the other two parameters."""
    p99: OptionalPerWorkerDuration = None
    """The 99th percentile."""

    def _resolve_percentiles(
        self, worker_rank: WorkerRank, *parameter_names: str
    ) -> tuple[float, float] | None:
        """Return `p50` and `p99`, or None if the fields `parameter_names` are set instead."""
        all_names = ("p50", "p99", *parameter_names)
        provided_names = {name for name in all_names if getattr(self, name) is not None}
        if provided_names == set(parameter_names):
            return None
        if provided_names != {"p50", "p99"}:
            message = f"requires either {' and '.join(parameter_names)}, or p50 and p99"
            raise InputError(message, code="invalid_parameterization")
        p50, p99 = self._get_field_values(worker_rank, "p50", "p99")
        _require_positive(p50, "p50")
        if p99 <= p50:
            message = f"`p99` must be greater than `p50`, got {p99:g} and {p50:g}"
            raise InputError(message, code="invalid_value")
        return p50, p99


class LognormalDistribution(_PercentileDistribution):
    """The log-normal distribution."""

    kind: Literal["lognormal"]
    mean: OptionalPerWorkerDuration = None
    """The mean of the time, not of its logarithm."""
    std: OptionalPerWorkerDuration = None
    """The standard deviation of the time, not of its logarithm."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[float, float]:
        """Return the mean and the standard deviation of the logarithm."""
        if percentiles := self._resolve_percentiles(worker_rank, "mean", "std"):
            p50, p99 = percentiles
            return math.log(p50), math.log(p99 / p50) / _STANDARD_NORMAL.inv_cdf(0.99)
        mean, std = self._get_field_values(worker_rank, "mean", "std")
        _require_positive(mean, "mean")
        log_variance = math.log1p((std / mean) ** 2)
        return math.log(mean) - log_variance / 2, math.sqrt(log_variance)

    def _sample(self, request: SampleRequest, mu: float, sigma: float) -> Array:
        return request.rng.lognormal(mu, sigma, request.size)

    def _compute_mean(self, mu: float, sigma: float) -> float:
        return math.exp(mu + sigma**2 / 2)


class GammaDistribution(Distribution):
    """The gamma distribution."""

    kind: Literal["gamma"]
    mean: PerWorkerDuration
    """The mean."""
    std: PerWorkerDuration
    """The standard deviation."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[float, float]:
        """Return the mean and the shape."""
        mean, std = self._get_field_values(worker_rank, "mean", "std")
        _require_positive(mean, "mean")
        _require_positive(std, "std")
        return mean, (mean / std) ** 2

    def _sample(self, request: SampleRequest, mean: float, shape: float) -> Array:
        return request.rng.gamma(shape, mean / shape, request.size)


class WeibullDistribution(Distribution):
    """The Weibull distribution."""

    kind: Literal["weibull"]
    mean: PerWorkerDuration
    """The mean."""
    shape: PerWorkerShape
    """The shape parameter. Below 1, the tail is heavier than an exponential one."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[float, ...]:
        return self._get_field_values(worker_rank, "mean", "shape")

    def _sample(self, request: SampleRequest, mean: float, shape: float) -> Array:
        return mean / math.gamma(1 + 1 / shape) * request.rng.weibull(shape, request.size)


class ParetoDistribution(_PercentileDistribution):
    """The Pareto distribution of type I: a power-law tail above a minimum time."""

    kind: Literal["pareto"]
    mean: OptionalPerWorkerDuration = None
    """The mean."""
    shape: OptionalPerWorkerShape = None
    """The tail index, above 1. A smaller value gives a heavier tail."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[float, float]:
        """Return the minimum and the shape."""
        if percentiles := self._resolve_percentiles(worker_rank, "mean", "shape"):
            p50, p99 = percentiles
            # (p99 / p50) ** shape equals the ratio of the tail probabilities, 0.5 / 0.01.
            shape = math.log(50) / max(math.log(p99 / p50), _EPSILON)
            return p50 / 2 ** (1 / shape), shape
        mean, shape = self._get_field_values(worker_rank, "mean", "shape")
        if shape <= 1:
            message = (
                f"`shape` must be above 1 for a finite mean, got {shape:g}; or set p50 and p99"
            )
            raise InputError(message, code="invalid_value")
        return mean * (shape - 1) / shape, shape

    def _sample(self, request: SampleRequest, minimum: float, shape: float) -> Array:
        # NumPy's `pareto` is the Lomax distribution, whose support starts at 0.
        return minimum * (1 + request.rng.pareto(shape, request.size))

    def _compute_mean(self, minimum: float, shape: float) -> float:
        return minimum * shape / (shape - 1) if shape > 1 else math.inf

    def _compute_minimum(self, minimum: float, shape: float) -> float:
        return minimum


class LatencyTrace(DurationTrace, Distribution):
    """The empirical distribution of measured times in a CSV, Parquet or JSON file."""

    kind: Literal["trace"]
    replay: bool = False
    """Replays the times in order and wraps around, instead of resampling them."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[Array]:
        return (self.get_worker_durations(worker_rank),)

    def _sample(self, request: SampleRequest, durations: Array) -> Array:
        if self.replay:
            indices = np.arange(request.start, request.start + request.size) % len(durations)
        else:
            indices = request.rng.integers(len(durations), size=request.size)
        return durations[indices]

    def _compute_mean(self, durations: Array) -> float:
        return float(durations.mean())

    def _compute_minimum(self, durations: Array) -> float:
        return float(durations.min())


class CustomDistribution(PluginConfig, Distribution):
    """A plug-in class with a method `sample(rng, size)` that returns times in seconds."""

    model_config = ConfigDict(extra="allow")
    is_prefix_stable = False
    required_methods = ("sample",)

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[()]:
        return ()

    def _sample(self, request: SampleRequest) -> Array:
        samples = np.asarray(self.create_instance().sample(request.rng, request.size), dtype=float)
        if samples.shape != (request.size,) or not (np.isfinite(samples) & (samples >= 0)).all():
            message = f"{self.name}.sample must return {request.size} finite, non-negative times"
            raise InputError(message, code="invalid_samples")
        return samples

    def _compute_mean(self) -> float:
        """Return a Monte Carlo estimate of the mean, from a fixed seed."""
        rng = np.random.default_rng(0)
        request = SampleRequest(rng, WorkerRank(0, 1), 0, _MEAN_ESTIMATE_SAMPLE_COUNT)
        return float(self._sample(request).mean())


def _expand_short_form(value: object) -> object:
    """Expand a list of distributions to `per_worker`, and a time, list or range to `constant`."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return {"kind": "per_worker", "of": value}
    if isinstance(value, dict) and not value.keys() & {"from", "to"}:
        return value
    if isinstance(value, str) and _is_kind_name(value):
        return value
    return {"kind": "constant", "value": value}


def _is_kind_name(text: str) -> bool:
    """Return whether `text` is meant as a kind or a plug-in, and not as a possibly invalid time."""
    is_name = text[:1].isalpha() or ":" in text
    return is_name and parse_quantity(text) is None and text.lower() not in ("nan", "inf")


# Filled in below: the composite distributions need `DistributionField` for their own fields.
DISTRIBUTION_CLASSES: dict[str, type[BaseConfig]] = {}
DistributionField = Annotated[
    Distribution, TaggedUnion(DISTRIBUTION_CLASSES, _expand_short_form, CustomDistribution)
]


class MixtureDistribution(Distribution):
    """A mixture: each sample comes from a randomly selected component."""

    is_prefix_stable = False

    kind: Literal["mixture"]
    components: list[DistributionField] = Field(min_length=1, max_length=100)
    """The component distributions."""
    weights: list[Annotated[PositiveFloat, Field(le=1e18)]] | None = None
    """The relative probabilities of the components; equal by default."""

    @model_validator(mode="after")
    def _validate_weight_count(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.components):
            raise InputError(
                f"`weights` must have {len(self.components)} values, one per component, "
                f"got {len(self.weights)}",
                code="length_mismatch",
            )
        return self

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[WorkerRank, Array]:
        weights = np.array(self.weights or [1.0] * len(self.components))
        return worker_rank, weights / weights.sum()

    def _sample(
        self, request: SampleRequest, worker_rank: WorkerRank, probabilities: Array
    ) -> Array:
        component_indices = request.rng.choice(len(probabilities), request.size, p=probabilities)
        samples = np.array([component.sample(request) for component in self.components])
        return samples[component_indices, np.arange(request.size)]

    def _compute_mean(self, worker_rank: WorkerRank, probabilities: Array) -> float:
        means = [component.get_mean(worker_rank) for component in self.components]
        return float(probabilities @ means)

    def _compute_minimum(self, worker_rank: WorkerRank, probabilities: Array) -> float:
        return min(component.get_minimum(worker_rank) for component in self.components)


class PerWorkerDistribution(Distribution):
    """One distribution for each worker of the group. A list of distributions is short for this."""

    kind: Literal["per_worker"]
    of: list[DistributionField]
    """The distributions, in worker order."""

    def _resolve_parameters(self, worker_rank: WorkerRank) -> tuple[Distribution, WorkerRank]:
        if len(self.of) != worker_rank.group_size:
            message = (
                f"expected {worker_rank.group_size} values, one per worker, got {len(self.of)}"
            )
            raise InputError(message, code="length_mismatch")
        return self.of[worker_rank.rank], worker_rank

    def _sample(
        self, request: SampleRequest, distribution: Distribution, worker_rank: WorkerRank
    ) -> Array:
        return distribution.sample(request)

    def _compute_mean(self, distribution: Distribution, worker_rank: WorkerRank) -> float:
        return distribution.get_mean(worker_rank)

    def _compute_minimum(self, distribution: Distribution, worker_rank: WorkerRank) -> float:
        return distribution.get_minimum(worker_rank)


DISTRIBUTION_CLASSES.update(
    constant=ConstantDistribution,
    exponential=ExponentialDistribution,
    uniform=UniformDistribution,
    normal=NormalDistribution,
    half_normal=HalfNormalDistribution,
    lognormal=LognormalDistribution,
    gamma=GammaDistribution,
    weibull=WeibullDistribution,
    pareto=ParetoDistribution,
    mixture=MixtureDistribution,
    trace=LatencyTrace,
    per_worker=PerWorkerDistribution,
)
CONSTANT_ZERO = ConstantDistribution(value=0)
CONSTANT_ONE = ConstantDistribution(value=1)
