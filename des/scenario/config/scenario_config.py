"""The root config of one sweep point, and the validation that spans several sections."""

import math
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, model_validator

from des.scenario.config.algorithm import AlgorithmConfig, QuantizeConfig, StepSize, StepSizeGrid
from des.scenario.config.cluster import (
    DEFAULT_MESSAGE_BITS,
    MAX_WORKERS,
    IncidentConfig,
    RegionConfig,
    ServerConfig,
    WorkerGroupConfig,
)
from des.scenario.config.optimizers import AdamConfig, OptimizerField, SgdConfig
from des.scenario.config.targets import TargetConfig, TuningField
from des.scenario.config.trace_validation import validate_failure_traces
from des.scenario.per_worker import WorkerRank
from des.scenario.validation_errors import wrap_nested_error
from des.server.algorithm import Algorithm
from workloads.common.config_base import (
    BaseConfig,
    NonNegativeInt,
    PositiveInt,
    UnambiguousCount,
    convert_percentage,
    resolve_count,
)
from workloads.common.errors import InputError, format_suggestion
from workloads.common.type_aliases import Seconds
from workloads.common.units import PositiveDuration
from workloads.configs import AnyWorkloadConfig, DatasetWorkloadConfig

MAX_RUNS = 1_000_000
MAX_EVALUATIONS = 1_000_000
MAX_REGIONS = 1000
MAX_INCIDENTS = 10_000
_DEFAULT_EVALUATION_POINTS = 50
_CLOCK_RESOLUTION = 1e-9  # seconds
_SERVER_REGION = RegionConfig()


class StopConfig(BaseConfig):
    """A run ends at the first of these conditions that holds."""

    time: PositiveDuration | None = None
    """A limit on simulated time. Events at exactly this time are included."""
    updates: PositiveInt | None = None
    """A limit on the number of model updates."""
    target: bool = False
    """Also ends a run at the first evaluation that meets the `target`."""

    @model_validator(mode="after")
    def _require_limit(self) -> Self:
        if self.time is None and self.updates is None:
            raise InputError("requires `time` or `updates`", code="missing_key")
        return self

    def compute_progress(self, update_count: int, elapsed_time: Seconds) -> float:
        """Return the elapsed fraction of `time` or of `updates`, whichever is larger."""
        return max(
            elapsed_time / (self.time or math.inf), update_count / (self.updates or math.inf)
        )


class EvaluationConfig(BaseConfig):
    """When the model is evaluated, besides at the start and the end; by default at 50 points."""

    points: Annotated[PositiveInt, Field(le=MAX_EVALUATIONS)] | None = None
    """The number of evaluations, distributed over the run up to `stop`."""
    spacing: Literal["linear", "log"] = "linear"
    """The spacing of `points`; `log` covers the last three orders of magnitude."""
    every: PositiveDuration | None = None
    """Evaluates at each multiple of this time."""
    every_updates: PositiveInt | None = None
    """Evaluates at each multiple of this number of updates."""
    rows: UnambiguousCount | None = None
    """Evaluates on a fixed sample of this many training and test rows, except at the end."""
    grad_norm: bool = True
    """Whether to compute `grad_norm_sq`, which costs a backward pass."""

    @model_validator(mode="before")
    @classmethod
    def _add_default_points(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        has_interval = value.get("every") or value.get("every_updates")
        if has_interval or value.get("points") is not None:
            return value
        return {**value, "points": _DEFAULT_EVALUATION_POINTS}

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        schedules = (self.points, self.every, self.every_updates)
        if len([schedule for schedule in schedules if schedule is not None]) > 1:
            message = "set only one of `points`, `every` and `every_updates`"
            raise InputError(message, code="conflicting_keys")
        if self.spacing == "log" and self.points is None:
            message = "has no effect without `points`"
            raise InputError(message, code="ineffective_option", key="spacing")
        return self


class ScenarioConfig(BaseConfig):
    """A dude-des scenario."""

    seed: NonNegativeInt = 1
    """The first random seed."""
    replicates: Annotated[PositiveInt, Field(le=MAX_RUNS)] = 1
    """The number of consecutive seeds, starting at `seed`."""
    workers: dict[str, WorkerGroupConfig] = Field(min_length=1)
    """The worker groups, by name. Worker ids count from 0 in the order written."""
    regions: dict[str, RegionConfig] = Field({}, max_length=MAX_REGIONS)
    """The regions other than the server's, by name."""
    server: ServerConfig = ServerConfig()
    """The server's capacity and timeouts, and the message size."""
    incidents: list[IncidentConfig] = Field([], max_length=MAX_INCIDENTS)
    """Scheduled slowdowns and outages."""
    workload: AnyWorkloadConfig | None = None
    """The model and data to train. Without it the run is timing-only."""
    algorithm: AlgorithmConfig = Field("dude", validate_default=True)
    """The training algorithm, which handles each arrival at the server."""
    optimizer: OptimizerField = SgdConfig()
    """The server's optimizer."""
    step_size: StepSizeGrid | None = None
    """A number, a grid, `theory`, or `auto`, the default, which searches for the best value."""
    stop: StopConfig
    """When a run ends."""
    evaluate: EvaluationConfig = EvaluationConfig(points=_DEFAULT_EVALUATION_POINTS)
    """When the model is evaluated."""
    target: TargetConfig | None = None
    """The metric threshold that defines time-to-target."""
    tune: TuningField | None = None
    """The objective that selects the best step size; by default the time to the `target`, or
    without one the loss."""
    events: bool = True
    """Whether to write the event log."""
    vary: dict[str, list[Any] | dict[str, Any]] = {}
    """The sweep: dotted keys with lists or ranges, or names with named cases. Every combination
    runs."""

    @property
    def worker_count(self) -> int:
        """The number of workers in all groups."""
        return sum(group.count for group in self.workers.values())

    @property
    def concurrency(self) -> int | None:
        """`algorithm.concurrency` as a number of workers, or None for no limit."""
        concurrency = self.algorithm.concurrency
        return None if concurrency is None else resolve_count(concurrency, self.worker_count)

    @property
    def step_sizes(self) -> list[StepSize | None]:
        """The step size grid, which is `[None]` for a timing-only run."""
        if self.workload is None:
            return [None]
        grid = self.algorithm.step_size or self.step_size
        return list(grid) if grid else ["auto"]

    @property
    def has_step_size_search(self) -> bool:
        return self.step_sizes == ["auto"]

    @property
    def tuning_objective(self) -> TuningField:
        """`tune`, or its default."""
        return self.tune or ("time_to_target" if self.target else "loss")

    @property
    def stops_at_target(self) -> bool:
        """Whether `stop.target` applies, which it does not to a timing-only run."""
        return self.stop.target and self.workload is not None

    @property
    def server_optimizer(self) -> SgdConfig | AdamConfig:
        """The algorithm's optimizer, by default with the scenario's schedule; or the scenario's."""
        override = self.algorithm.optimizer
        if override is None:
            return self.optimizer
        if "schedule" in override.model_fields_set:
            return override
        return override.model_copy(update={"schedule": self.optimizer.schedule})

    @property
    def has_float64_model(self) -> bool:
        return self.workload is not None and self.workload.dtype == "float64"

    @property
    def message_bits(self) -> int:
        """The number of bits per element in an uncompressed message."""
        if self.server.message_bits:
            return self.server.message_bits
        if self.has_float64_model and self.server.message_size is None:
            return 64
        return DEFAULT_MESSAGE_BITS

    @property
    def has_outages(self) -> bool:
        """Whether any worker can be down at some time."""
        has_group_outages = any(
            group.failures or group.joins_at or group.leaves_at for group in self.workers.values()
        )
        return has_group_outages or any(incident.down for incident in self.incidents)

    def resolve_percentage(self, dotted_key: str, percentage: str) -> float:
        """Return the count or the fraction that `percentage`, the value of `dotted_key`, means."""
        algorithm = self.algorithm
        option = dotted_key.removeprefix("algorithm.")
        value = algorithm.options.get(option, getattr(algorithm, option, None))
        if not isinstance(value, str):  # only a count is still a percentage after validation
            return cast("float", convert_percentage(percentage))
        total = self.worker_count
        if option == "wait_for" and algorithm.target.has_rounds:
            total = min(self.concurrency or total, total)
        return resolve_count(value, total)

    def get_region(self, group: WorkerGroupConfig) -> RegionConfig:
        """Return the region of `group`. The server's region has no latency, limit or cost."""
        return _SERVER_REGION if group.region is None else self.regions[group.region]

    def has_bandwidth_limit(self, group: WorkerGroupConfig) -> bool:
        """Return whether any link between `group` and the server has a finite bandwidth."""
        shared_limit = self.get_region(group).bandwidth or self.server.ingress or self.server.egress
        return bool(group.has_bandwidth or shared_limit)

    # pydantic runs the validators below in order, and each may rely on the preceding ones.

    @model_validator(mode="after")
    def _validate_groups_and_regions(self) -> Self:
        if self.worker_count > MAX_WORKERS:
            message = f"{self.worker_count:,} workers exceed the limit of {MAX_WORKERS:,}"
            raise InputError(message, code="limit_exceeded", key="workers")
        for key, noun in (("workers", "group"), ("regions", "region")):
            for name in getattr(self, key):
                if "." in name or not name:
                    message = f"a {noun} name must be non-empty and have no dots, got {name!r}"
                    raise InputError(message, code="invalid_name", key=key)
        for name, group in self.workers.items():
            if group.region is not None and group.region not in self.regions:
                suggestion = format_suggestion(group.region, self.regions)
                message = f"{group.region!r} is not defined under `regions`; {suggestion}"
                raise InputError(message, code="unknown_region", key=f"workers.{name}.region")
        return self

    @model_validator(mode="after")
    def _validate_incident_workers(self) -> Self:
        for index, incident in enumerate(self.incidents):
            key = f"incidents.{index}.workers"
            for selector in incident.workers:
                if isinstance(selector, int) and self._names_other_workers(selector):
                    message = (
                        f"{selector} is both a worker id and the name of a group; "
                        f'write "{selector}" in quotes for the group, or rename the group'
                    )
                    raise InputError(message, code="ambiguous_worker", key=key)
                if isinstance(selector, int) and selector >= self.worker_count:
                    message = (
                        f"a worker id must be from 0 to {self.worker_count - 1}, got {selector}"
                    )
                    raise InputError(message, code="unknown_worker", key=key)
                if isinstance(selector, str) and selector not in self.workers:
                    suggestion = format_suggestion(selector, self.workers)
                    message = f"unknown worker group {selector!r}; {suggestion}"
                    raise InputError(message, code="unknown_group", key=key)
        return self

    def _names_other_workers(self, worker_id: int) -> bool:
        """Return whether a group is named like `worker_id`, and is not just that worker."""
        if str(worker_id) not in self.workers:
            return False
        counts = [group.count for group in self.workers.values()]
        index = list(self.workers).index(str(worker_id))
        return (sum(counts[:index]), counts[index]) != (worker_id, 1)

    @model_validator(mode="after")
    def _validate_group_timing(self) -> Self:
        algorithm = self.algorithm.create_instance()
        for name, group in self.workers.items():
            self._require_message_size(group)
            self._reject_message_loss_in_ring(name, algorithm)
            self._reject_zero_job_time(name, algorithm)
        return self

    def _require_message_size(self, group: WorkerGroupConfig) -> None:
        """Raise if the links of `group` depend on a message size, and there is none."""
        if self.workload or self.server.message_size is not None:
            return
        has_limit = self.has_bandwidth_limit(group)
        if has_limit or self.get_region(group).price_per_gb:
            cause = "a bandwidth" if has_limit else "`price_per_gb`"
            message = f"is required by {cause} in a timing-only run; set a size such as 100MB"
            raise InputError(message, code="missing_key", key="server.message_size")

    def _reject_message_loss_in_ring(self, group_name: str, algorithm: Algorithm) -> None:
        if not algorithm.serverless:
            return
        group = self.workers[group_name]
        links = (group.resolve_link("downlink"), group.resolve_link("uplink"))
        if any(link.drop_probability for link in links):
            message = "`drop_probability` is not supported with `transport: ring`; set it to 0"
            raise InputError(message, code="unsupported_option", key=f"workers.{group_name}")

    def _reject_zero_job_time(self, group_name: str, algorithm: Algorithm) -> None:
        """Raise if a worker could complete jobs forever without advancing the clock."""
        group = self.workers[group_name]
        links = (group.resolve_link("downlink"), group.resolve_link("uplink"))
        waits_for_links = not (algorithm.continuous or algorithm.serverless)
        has_transfer_time = self.has_bandwidth_limit(group) and self.server.message_size != 0
        for worker_rank in group.get_representative_ranks():
            job_time = group.compute.get_mean(worker_rank) * group.slowdown.get_mean(worker_rank)
            if waits_for_links:
                job_time += sum(link.effective_latency.get_mean(worker_rank) for link in links)
                job_time += self.get_region(group).latency.get_mean(WorkerRank(0, 1))
                if has_transfer_time:
                    job_time += 1  # only whether it is positive matters
            if not job_time >= _CLOCK_RESOLUTION:  # also true for NaN
                quantity = "round-trip time" if waits_for_links else "compute time"
                message = f"the {quantity} is always zero; set a positive time"
                raise InputError(message, code="zero_job_time", key=f"workers.{group_name}.compute")

    @model_validator(mode="after")
    def _validate_algorithm(self) -> Self:
        options = self.algorithm
        algorithm = options.create_instance()
        try:
            algorithm.check(self.worker_count)
            algorithm.check_concurrency(self.concurrency or self.worker_count)
        except ValueError as error:
            raise wrap_nested_error(error, "algorithm") from None
        self._reject_unsupported_optimizer(algorithm)
        compression = options.compress
        if isinstance(compression, QuantizeConfig) and compression.bits > self.message_bits:
            raise InputError(
                f"must be at most `server.message_bits` ({self.message_bits}), "
                f"got {compression.bits}",
                code="invalid_value",
                key="algorithm.compress.bits",
            )
        has_dataset = isinstance(self.workload, DatasetWorkloadConfig)
        if "local_epochs" in options.non_default_shared_options and not has_dataset:
            message = "requires a workload with a dataset; set `local_steps` instead"
            raise InputError(message, code="dataset_required", key="algorithm.local_epochs")
        return self

    def _reject_unsupported_optimizer(self, algorithm: Algorithm) -> None:
        """Raise if `algorithm` supports only SGD without momentum, and another optimizer is set."""
        reason = algorithm.refuses().get("optimizer")
        optimizer = self.server_optimizer
        if not reason or optimizer == SgdConfig(schedule=optimizer.schedule):
            return
        message = f"is not supported by {self.algorithm.name}: {reason}"
        if self.algorithm.optimizer:
            raise InputError(message, code="unsupported_option", key="algorithm.optimizer")
        fix = "write `optimizer: sgd` in its entry"
        raise InputError(f"{message}; {fix}", code="unsupported_option", key="optimizer")

    @model_validator(mode="after")
    def _validate_failure_traces(self) -> Self:
        validate_failure_traces(self.workers, self.stop.time, self.stop.updates)
        return self

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if self.stop.target and self.target is None:
            raise InputError("requires a `target`", code="missing_target", key="stop.target")
        if self.stop.target and self.tuning_objective != "time_to_target":
            raise InputError(
                "runs that stop at the target end with similar metrics; "
                "tune on time_to_target, or remove `stop.target`",
                code="conflicting_keys",
                key="tune",
            )
        if self.tune == "time_to_target" and self.target is None:
            message = "time_to_target requires a `target`"
            raise InputError(message, code="missing_target", key="tune")
        return self

    @model_validator(mode="after")
    def _validate_evaluation_count(self) -> Self:
        for limit, interval in (
            (self.stop.time, self.evaluate.every),
            (self.stop.updates, self.evaluate.every_updates),
        ):
            if limit and interval and limit / interval > MAX_EVALUATIONS:
                message = f"exceeds the limit of {MAX_EVALUATIONS:,} evaluations per run"
                raise InputError(message, code="limit_exceeded", key="evaluate")
        return self

    @model_validator(mode="after")
    def _validate_workload(self) -> Self:
        workload = self.workload
        if workload is None:
            return self
        workload.validate_worker_count(self.worker_count)
        for name, group in self.workers.items():
            if not group.sites:
                continue
            if not workload.has_sites:
                message = "requires the partition `by_column`"
                raise InputError(message, code="ineffective_option", key=f"workers.{name}.sites")
            if isinstance(workload, DatasetWorkloadConfig) and workload.shards:
                raise InputError(
                    f"assigns shards by worker id, but the group {name} sets `sites`; "
                    "remove one of the two",
                    code="conflicting_keys",
                    key="workload.shards",
                )
        if "theory" in self.step_sizes and not workload.has_theory_constants:
            message = "theory requires known constants: a quadratic, logistic or softmax workload"
            raise InputError(message, code="unknown_constants", key="step_size")
        return self
