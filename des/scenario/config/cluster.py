"""The config of the cluster: worker groups, links, failures, regions, the server and incidents."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from des.scenario.config.bandwidths import PerWorkerBandwidth
from des.scenario.config.distributions import (
    CONSTANT_ONE,
    CONSTANT_ZERO,
    Distribution,
    DistributionField,
)
from des.scenario.config_tree import iter_config_values
from des.scenario.dotted_keys import format_key
from des.scenario.per_worker import (
    OptionalPerWorkerDuration,
    PerWorkerPrice,
    PerWorkerProbability,
    PerWorkerValues,
    Price,
    WorkerRank,
    get_worker_value,
    is_listed_per_worker,
)
from des.scenario.traces.failure_trace import FailureTrace
from des.scenario.traces.trace_table import TextList
from des.scenario.validation_errors import wrap_nested_error
from workloads.common.config_base import (
    ONE_OR_MORE,
    BaseConfig,
    CoercedStr,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TaggedUnion,
)
from workloads.common.errors import InputError
from workloads.common.units import (
    Bandwidth,
    ByteSize,
    Duration,
    DurationOrNever,
    PositiveDuration,
    get_unit_family,
)

MAX_WORKERS = 1_000_000
DEFAULT_MESSAGE_BITS = 32
_MIN_FAILURE_INTERVAL = 1e-6  # seconds


class LinkConfig(BaseConfig):
    """One direction of the link between a worker and the server.

    A bare time or distribution is short for its `latency`.
    """

    latency: DistributionField | None = None
    """The one-way latency; 0 by default."""
    bandwidth: PerWorkerBandwidth = None
    """Unlimited by default. A distribution or a trace is sampled once for each worker and seed."""
    drop_probability: PerWorkerProbability = None
    """The probability that a message is lost; 0 by default."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_latency(cls, value: object) -> object:
        has_link_keys = isinstance(value, dict) and not value.keys() & {"kind", "from", "to"}
        return value if has_link_keys or isinstance(value, LinkConfig) else {"latency": value}

    @property
    def effective_latency(self) -> Distribution:
        """`latency`, or a constant 0 if it is not set."""
        return self.latency or CONSTANT_ZERO


class RandomFailuresConfig(BaseConfig):
    """A worker alternates between up and down, for random durations."""

    kind: Literal["random"] = "random"
    uptime: DistributionField
    """The time to failure."""
    downtime: DistributionField
    """The time to recovery."""


class PeriodicFailuresConfig(BaseConfig):
    """Periodic availability, as by day and night: up while (t − offset) mod period < uptime."""

    kind: Literal["periodic"]
    period: PositiveDuration
    """The duration of a cycle."""
    uptime: PositiveDuration
    """How long a worker is up in each cycle."""
    offset: DistributionField = CONSTANT_ZERO
    """The start of its uptime. A distribution is sampled once for each worker and seed."""

    @model_validator(mode="after")
    def _validate_period(self) -> Self:
        if self.period < _MIN_FAILURE_INTERVAL:
            message = f"must be at least 1us, got {self.period:g} s"
            raise InputError(message, code="invalid_value", key="period")
        if self.uptime > self.period:
            message = f"must be at most the `period` of {self.period:g} s, got {self.uptime:g} s"
            raise InputError(message, code="invalid_value", key="uptime")
        return self


def _infer_failure_kind(value: object) -> object:
    """Add the `kind` that the other keys of a `failures` mapping imply."""
    if not isinstance(value, dict) or "kind" in value:
        return value
    if "path" in value:
        return {"kind": "trace", **value}
    if "period" in value:
        return {"kind": "periodic", **value}
    return {"kind": "random", **value}


FailuresField = Annotated[
    RandomFailuresConfig | PeriodicFailuresConfig | FailureTrace,
    TaggedUnion(
        {"random": RandomFailuresConfig, "periodic": PeriodicFailuresConfig, "trace": FailureTrace},
        _infer_failure_kind,
    ),
]


class WorkerGroupConfig(BaseConfig):
    """A group of workers with a common configuration."""

    count: Annotated[PositiveInt, Field(le=MAX_WORKERS)] = 1
    """The number of workers; by default 1, or one for each of `sites`."""
    compute: DistributionField
    """The time to compute one gradient."""
    slowdown: DistributionField = CONSTANT_ONE
    """A factor on compute times. A distribution is sampled once for each worker and seed."""
    link: LinkConfig = LinkConfig()
    """The default for each key of `downlink` and `uplink`."""
    downlink: LinkConfig = LinkConfig()
    """The link from the server to a worker."""
    uplink: LinkConfig = LinkConfig()
    """The link from a worker to the server."""
    region: CoercedStr | None = None
    """A name in `regions`; by default the server's region."""
    price_per_hour: PerWorkerPrice = 0.0
    """The cost of one worker for each hour that it is up."""
    failures: FailuresField | None = None
    """When workers crash and recover."""
    joins_at: OptionalPerWorkerDuration = None
    """The workers are down until this time."""
    leaves_at: OptionalPerWorkerDuration = None
    """The workers leave permanently at this time."""
    sites: TextList | None = None
    """The sites whose rows the group trains on, under the partition `by_column`."""

    @model_validator(mode="before")
    @classmethod
    def _infer_count_from_sites(cls, value: object) -> object:
        if isinstance(value, dict) and isinstance(value.get("sites"), list):
            return {"count": len(value["sites"]), **value}
        return value

    @field_validator("slowdown", mode="before")
    @classmethod
    def _reject_time_as_slowdown(cls, value: object) -> object:
        """Reject a unit, which the factor's distribution would take for that of a time."""
        is_plugin = isinstance(value, dict) and ":" in str(value.get("kind"))
        if isinstance(value, dict) and not (is_plugin or value.get("kind") == "trace"):
            cls._reject_time_as_slowdown(list(value.values()))
        elif isinstance(value, list):
            for item in value:
                cls._reject_time_as_slowdown(item)
        elif get_unit_family(value):
            message = f"expected a factor such as 4, got {value!r}; `compute.shift` adds a time"
            raise InputError(message, code="invalid_factor")
        return value

    @model_validator(mode="after")
    def _validate_group_size(self) -> Self:
        """Check that per-worker lists, distributions and traces match `count`."""
        descendants = list(iter_config_values(self))
        # List lengths go first, since the checks below index the lists by rank.
        for key, value in descendants:
            if isinstance(value, PerWorkerValues) and len(value) != self.count:
                raise InputError(
                    f"expected {self.count} values, one per worker, got {len(value)}; "
                    "or change the group's `count`",
                    code="length_mismatch",
                    key=format_key(key),
                )
        for key, value in descendants:
            try:
                if isinstance(value, Distribution):
                    value.validate_group_size(self.count)
                elif isinstance(value, FailureTrace):
                    value.compute_outages(self.count)
            except ValueError as error:
                raise wrap_nested_error(error, format_key(key)) from None
        return self

    @model_validator(mode="after")
    def _validate_times(self) -> Self:
        for worker_rank in self.get_representative_ranks():
            if self.slowdown.get_mean(worker_rank) <= 0:
                raise InputError("must be positive", code="invalid_value", key="slowdown")
            if (
                isinstance(self.failures, RandomFailuresConfig)
                and self.failures.uptime.get_mean(worker_rank) < _MIN_FAILURE_INTERVAL
            ):
                message = "must have a mean of at least 1us"
                raise InputError(message, code="invalid_value", key="failures.uptime")
            join_time = get_worker_value(self.joins_at, worker_rank) or 0
            leave_time = get_worker_value(self.leaves_at, worker_rank)
            if leave_time is not None and leave_time <= join_time:
                message = f"must be after the workers join at {join_time:g} s, got {leave_time:g} s"
                raise InputError(message, code="invalid_value", key="leaves_at")
        return self

    def get_representative_ranks(self) -> list[WorkerRank]:
        """Return the ranks that a check of per-worker values must cover.

        These are all ranks if any value is listed per worker. Otherwise the first and the last
        suffice, since a range is monotonic.
        """
        has_lists = any(is_listed_per_worker(value) for _, value in iter_config_values(self))
        ranks = range(self.count) if has_lists else sorted({0, self.count - 1})
        return [WorkerRank(rank, self.count) for rank in ranks]

    @property
    def has_bandwidth(self) -> bool:
        """Whether any of the group's links sets a `bandwidth`."""
        return any(link.bandwidth for link in (self.link, self.downlink, self.uplink))

    def resolve_link(self, direction: Literal["downlink", "uplink"]) -> LinkConfig:
        """Return the link of `direction`, with its unset fields taken from `link`."""
        overrides = {name: value for name, value in getattr(self, direction) if value is not None}
        return self.link.model_copy(update=overrides)


def _validate_shared_distribution(distribution: Distribution) -> Distribution:
    """Check that `distribution`, which belongs to no worker group, has no per-worker lists."""
    descendants = list(iter_config_values(distribution))
    for key, value in descendants:
        if isinstance(value, PerWorkerValues):
            message = "expected one value, not a per-worker list"
            raise InputError(message, code="unexpected_list", key=format_key(key))
    for _, value in descendants:
        if isinstance(value, Distribution):
            value.validate_group_size(1)
    return distribution


SharedDistributionField = Annotated[
    DistributionField, AfterValidator(_validate_shared_distribution)
]


class RegionConfig(BaseConfig):
    """The link between a region and the server's region, in series with each worker's link."""

    latency: SharedDistributionField = CONSTANT_ZERO
    """The one-way latency."""
    bandwidth: Bandwidth | None = None
    """The bandwidth in each direction, shared by concurrent transfers; unlimited by default."""
    price_per_gb: Price = 0.0
    """The cost of each 10⁹ bytes that cross the link, in either direction."""


class ServerConfig(BaseConfig):
    """The parameter server."""

    handling_time: SharedDistributionField = CONSTANT_ZERO
    """The service time of one arrival. Arrivals queue while the server is busy."""
    ingress: Bandwidth | None = None
    """The bandwidth that concurrent uploads share; unlimited by default."""
    egress: Bandwidth | None = None
    """The bandwidth that concurrent downloads share; unlimited by default."""
    message_size: ByteSize | None = None
    """The size of a model or gradient on the wire; by default the size of the workload's model."""
    message_bits: Annotated[PositiveInt, Field(le=128)] | None = None
    """Bits per element on the wire; by default 32 if `message_size` is set, and otherwise those
    of the model's dtype."""
    retry_after: PositiveDuration = 1.0
    """The time from when a lost message would have arrived until the server resends."""
    give_up_after: DurationOrNever = 0.0
    """A barrier stops waiting for a worker that has been down for this time; or `never`."""
    restart_time: Duration = 0.0
    """The time to re-form a ring after a crash has aborted its all-reduce."""

    def get_non_default_fields(self) -> dict[str, Any]:
        """Return the non-default fields. With a `message_size`, `message_bits` defaults to 32."""
        fields = super().get_non_default_fields()
        if self.message_size is not None and self.message_bits == DEFAULT_MESSAGE_BITS:
            del fields["message_bits"]
        return fields


class IncidentConfig(BaseConfig):
    """A scheduled slowdown or outage of some workers."""

    at: Duration
    """The start time."""
    duration: Duration | None = None
    """The duration; permanent by default."""
    workers: Annotated[list[Annotated[NonNegativeInt, Field(strict=True)] | str], ONE_OR_MORE]
    """A group name or a worker id, or a list of them."""
    slowdown: Annotated[PositiveFloat, Field(ge=1e-6, le=1e9)] | None = None
    """A factor on compute times, including those of jobs in progress."""
    down: bool = False
    """Whether the workers crash."""

    @model_validator(mode="after")
    def _require_one_effect(self) -> Self:
        if self.down == (self.slowdown is not None):
            code = "conflicting_keys" if self.down else "missing_key"
            raise InputError("requires exactly one of `slowdown` and `down: true`", code=code)
        return self
