"""The `algorithm` section: its kind, and the options that all algorithms share."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from des.algorithms import BUILT_IN_ALGORITHMS
from des.scenario.config.optimizers import (
    LocalOptimizerField,
    LocalSgdConfig,
    OptimizerField,
    expand_bare_kind,
)
from des.scenario.validation_errors import get_error_code
from des.server.algorithm import Algorithm
from workloads.common.config_base import (
    OR_PERCENTAGE,
    BaseConfig,
    CoercedStr,
    CountOrPercent,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TaggedUnion,
)
from workloads.common.errors import InputError
from workloads.common.units import parse_number
from workloads.plugins.config import PluginConfig
from workloads.plugins.loading import describe_failure

MAX_STEP_SIZES = 1000
MAX_LOCAL_STEPS = 100_000
_STEP_SIZE_UPPER_BOUND = 1e30
_JOB_LENGTH_KEYS = {"local_steps", "local_epochs"}  # mutually exclusive


def _is_numeric_step_size(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return 0 < value < _STEP_SIZE_UPPER_BOUND


def _validate_step_sizes(value: object) -> list[object]:
    """Return the distinct step sizes in `value`, which is one step size or a list of them."""
    step_sizes = [
        # A YAML 1.1 library loads 1e-3 as a string.
        parse_number(item) or item if isinstance(item, str) else item
        for item in (value if isinstance(value, list) else [value])
    ]
    if "auto" in step_sizes and len(step_sizes) > 1:
        message = "auto runs a search, so it cannot be part of a grid"
        raise InputError(message, code="auto_in_grid")
    for step_size in step_sizes:
        if step_size not in ("theory", "auto") and not _is_numeric_step_size(step_size):
            message = f"expected a positive number, auto or theory, got {str(step_size)[:60]!r}"
            raise InputError(message, code="invalid_value")
    if not 0 < len(step_sizes) <= MAX_STEP_SIZES:
        message = f"expected 1 to {MAX_STEP_SIZES} step sizes, got {len(step_sizes)}"
        raise InputError(message, code="limit_exceeded")
    return list(dict.fromkeys(step_sizes))


StepSize = float | Literal["theory", "auto"]
StepSizeGrid = Annotated[
    list[StepSize],
    BeforeValidator(_validate_step_sizes, json_schema_input_type=StepSize | list[StepSize]),
]


class TopKConfig(BaseConfig):
    """Top-k sparsification with error feedback: the residual is added to the next message."""

    kind: Literal["top_k"]
    fraction: Annotated[PositiveFloat, Field(le=1), OR_PERCENTAGE]
    """The fraction of elements sent, those of largest magnitude. It also scales the upload size."""

    def get_size_ratio(self, element_bits: int) -> float:
        """Return the compressed size over the uncompressed size."""
        return self.fraction


class QuantizeConfig(BaseConfig):
    """Unbiased stochastic rounding of each element to evenly spaced levels."""

    kind: Literal["quantize"]
    bits: Annotated[PositiveInt, Field(le=16)]
    """Bits per element. The upload size scales in proportion."""

    def get_size_ratio(self, element_bits: int) -> float:
        """Return the compressed size over the size at `element_bits` bits per element."""
        return self.bits / element_bits


CompressionField = Annotated[
    TopKConfig | QuantizeConfig, TaggedUnion({"top_k": TopKConfig, "quantize": QuantizeConfig})
]


class SharedAlgorithmOptions(BaseConfig):
    """The options of every algorithm. An algorithm's `shared_defaults` override these defaults."""

    local_steps: Annotated[PositiveInt, Field(le=MAX_LOCAL_STEPS)] | None = 1
    """H, the number of local steps in a job, starting from the model that was sent."""
    local_epochs: Annotated[PositiveFloat, Field(le=MAX_LOCAL_STEPS)] | None = None
    """Instead of `local_steps`: H is this × the worker's row count / the batch size, rounded up."""
    balance_steps: bool = False
    """Scales H by the worker's configured speed relative to the fastest worker's. The result is
    rounded down, to at least 1."""
    local_optimizer: LocalOptimizerField = LocalSgdConfig()
    """The optimizer of a worker's local steps."""
    proximal: NonNegativeFloat = 0.0
    """The proximal coefficient μ: adds μ × (local model − sent model) to each local gradient."""
    local_step_size: PositiveFloat | None = None
    """A separate step size for local SGD steps. The message is then their mean gradient, not
    their sum."""
    server_rate: Annotated[PositiveFloat, Field(le=1e9)] = 1.0
    """The server's learning rate: a factor on its step."""
    optimizer: OptimizerField | None = None
    """Overrides the scenario's `optimizer`, but inherits its `schedule` unless it sets one."""
    concurrency: CountOrPercent | None = None
    """The number of workers sampled for each round, or a percentage of all, rounded up. Without
    rounds, the maximum number of jobs in flight, each sent to a random worker."""
    clip: PositiveFloat | None = None
    """Clips the norm of each message to this value times its number of local steps."""
    compress: CompressionField | None = None
    """Compresses each message, after clipping."""


class AlgorithmConfig(PluginConfig, SharedAlgorithmOptions):
    """The algorithm's `kind`, its specific options, and these options that all algorithms share."""

    builtin_kinds = BUILT_IN_ALGORITHMS
    overridable_fields = (
        "local_epochs",
        "balance_steps",
        "local_optimizer",
        "proximal",
        "server_rate",
        "optimizer",
    )

    label: CoercedStr | None = None
    """The algorithm's name in results; by default its kind and options."""
    step_size: StepSizeGrid | None = None
    """A step size or grid for this algorithm, which overrides the scenario's."""

    @classmethod
    def apply_defaults(cls, target: object, fields: dict[str, Any]) -> dict[str, Any]:
        """Return `fields` merged with the `shared_defaults` of the algorithm class `target`."""
        if not (isinstance(target, type) and issubclass(target, Algorithm)):
            message = f"{fields['kind'].rpartition(':')[2]} must be a subclass of des.Algorithm"
            raise InputError(message, code="invalid_plugin", key="kind")
        return _merge_with_defaults(fields, target.shared_defaults)

    @model_validator(mode="after")
    def _reject_unsupported_options(self) -> Self:
        try:
            algorithm = self.create_instance()
        except Exception as error:
            raise InputError(describe_failure(error), code=get_error_code(error)) from error
        non_default_options = self.non_default_options | self.non_default_shared_options
        for key, reason in algorithm.refuses().items():
            message = f"is not supported by {self.name}: {reason}"
            # `ScenarioConfig` checks the optimizer, which may be the scenario's.
            if key in non_default_options and key != "optimizer":
                raise InputError(message, code="unsupported_option", key=key)
            if self.compress and key == self.compress.kind:
                raise InputError(f"{key} {message}", code="unsupported_option", key="compress")
        return self

    @model_validator(mode="after")
    def _validate_local_steps(self) -> Self:
        if self.local_steps and self.local_epochs:
            message = "cannot be combined with `local_steps`; set one of the two"
            raise InputError(message, code="conflicting_keys", key="local_epochs")
        if self.local_step_size and self.local_optimizer != LocalSgdConfig():
            message = "cannot be combined with `local_optimizer`, whose steps use `step_size`"
            raise InputError(message, code="conflicting_keys", key="local_step_size")
        if self.local_steps != 1:
            return self
        ineffective_keys = self.multi_step_option_keys
        if self.default_shared_options.proximal:
            # A proximal term is part of this algorithm, so `des check` only warns about it.
            ineffective_keys = [key for key in ineffective_keys if key != "proximal"]
        if ineffective_keys:
            message = "has no effect unless `local_steps` is above 1"
            raise InputError(message, code="ineffective_option", key=ineffective_keys[0])
        return self

    @property
    def default_shared_options(self) -> SharedAlgorithmOptions:
        """The shared options at this algorithm's defaults."""
        return get_default_shared_options(self.target)

    @property
    def non_default_shared_options(self) -> dict[str, Any]:
        """The shared options that are set and differ from this algorithm's defaults."""
        return {
            name: getattr(self, name)
            for name, default in self.default_shared_options
            if getattr(self, name) not in (default, None)
        }

    @property
    def can_overlap_jobs(self) -> bool:
        """Whether a worker may have several jobs in flight. This is assumed for a plug-in."""
        is_plugin = self.kind not in BUILT_IN_ALGORITHMS
        return is_plugin or bool(self.target.continuous or self.target.queues_jobs)

    @property
    def multi_step_option_keys(self) -> list[str]:
        """The keys of the options that are set and have no effect in a job of one local step."""
        keys = [
            key for key in ("local_step_size", "balance_steps", "proximal") if getattr(self, key)
        ]
        optimizer = self.local_optimizer
        if optimizer.kind == "sgd" and optimizer.momentum and not optimizer.keep_state:
            keys.append("local_optimizer.momentum")
        return keys

    def get_non_default_fields(self) -> dict[str, Any]:
        """Return the non-default fields. Shared options have this algorithm's defaults."""
        unshared_fields = {
            name: value
            for name, value in super().get_non_default_fields().items()
            if name not in SharedAlgorithmOptions.model_fields
        }
        return unshared_fields | self.non_default_shared_options

    def format_label(self, excluded_options: Collection[str] = ()) -> str:
        """Return `label`, or else the name and the non-default options: `fedbuff(buffer=5)`."""
        if self.label:
            return self.label
        options = self.non_default_options | {
            name: _format_option(value, getattr(self.default_shared_options, name))
            for name, value in self.non_default_shared_options.items()
        }
        arguments = ", ".join(
            f"{name}={_format_option(value)}"
            for name, value in options.items()
            if name not in excluded_options
        )
        return f"{self.name}({arguments})" if arguments else self.name


@cache
def get_default_shared_options(algorithm_class: type[Algorithm]) -> SharedAlgorithmOptions:
    """Return the shared options at the defaults of `algorithm_class`."""
    fields = _merge_with_defaults({}, algorithm_class.shared_defaults)
    return SharedAlgorithmOptions.model_validate(fields)


def _merge_with_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `defaults` overridden by the items of `fields` that are not None."""
    explicit_fields = {key: value for key, value in fields.items() if value is not None}
    merged = {**defaults, **explicit_fields}
    # Setting one of the job length keys clears the default of the other.
    length_source = explicit_fields if explicit_fields.keys() & _JOB_LENGTH_KEYS else defaults
    if length_source.keys() & _JOB_LENGTH_KEYS:
        merged |= {key: length_source.get(key) for key in _JOB_LENGTH_KEYS}
    optimizer = expand_bare_kind(explicit_fields.get("local_optimizer", {}))
    if isinstance(optimizer, Mapping):
        default_optimizer = expand_bare_kind(defaults.get("local_optimizer", {}))
        merged["local_optimizer"] = _merge_local_optimizer(optimizer, default_optimizer)
    return merged


def _merge_local_optimizer(
    fields: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `defaults` overridden by `fields`. Another `kind` inherits only `keep_state`."""
    if "kind" in defaults and fields.get("kind", defaults["kind"]) != defaults["kind"]:
        defaults = {key: value for key, value in defaults.items() if key == "keep_state"}
    return {**defaults, **fields}


def _format_option(value: object, default: object = None) -> str:
    """Format `value` for a label. A config shows only the fields that differ from `default`."""
    if isinstance(value, TopKConfig | QuantizeConfig):
        value = value.model_dump()
    if isinstance(value, dict):
        return " ".join(map(_format_option, value.values()))
    if isinstance(value, BaseConfig):
        return _format_config(value, default)
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _format_config(config: BaseConfig, default: object) -> str:
    if isinstance(default, BaseConfig) and type(default) is type(config):
        fields = dict(config)
        default_fields = dict(default)
    else:
        fields = config.get_non_default_fields()
        default_fields = {}
    words = [fields.pop("kind")]
    for name, value in fields.items():
        if value != default_fields.get(name):
            words += [name, _format_option(value)]
    return " ".join(words)
