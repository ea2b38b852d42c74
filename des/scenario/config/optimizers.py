"""The configs of the server's optimizer, its step size schedule, and workers' local optimizers."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from workloads.common.config_base import (
    BaseConfig,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TaggedUnion,
)
from workloads.common.errors import InputError

_DEFAULT_DECAY_FACTOR = 0.1
# The schedule kinds that use each optional key.
_KINDS_BY_SCHEDULE_KEY = {"every": ("step", "inverse_sqrt"), "factor": ("step",)}


def expand_bare_kind[T](value: T) -> T | dict[str, str]:
    """Return `{"kind": value}` if `value` is a string, and otherwise `value`."""
    return {"kind": value} if isinstance(value, str) else value


class ScheduleConfig(BaseConfig):
    """A factor on the step size that changes during a run.

    Progress is the elapsed fraction of `stop.time` or of `stop.updates`, whichever is larger.
    """

    kind: Literal["constant", "linear", "cosine", "inverse_sqrt", "step"] = "constant"
    """`linear` and `cosine` decay to 0 with progress; `inverse_sqrt` and `step` decay with the
    number of updates."""
    every: PositiveInt | None = None
    """A number of updates. `inverse_sqrt` is 1/√(1 + updates/every), with 1 by default; `step`
    requires it."""
    factor: Annotated[PositiveFloat, Field(le=1)] | None = None
    """The decay that `step` applies after each `every` updates; 0.1 by default."""
    warmup: NonNegativeInt = 0
    """The number of updates of linear warm-up, which multiplies the decay."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: object) -> object:
        return expand_bare_kind(value)

    @model_validator(mode="after")
    def _validate_keys_for_kind(self) -> Self:
        if self.kind == "step" and self.every is None:
            raise InputError("a step schedule requires `every`", code="missing_key")
        for key, kinds in _KINDS_BY_SCHEDULE_KEY.items():
            if getattr(self, key) is not None and self.kind not in kinds:
                message = f"has no effect in a {self.kind} schedule"
                raise InputError(message, code="ineffective_option", key=key)
        return self

    def compute_factor(self, update_count: int, progress: float) -> float:
        """Return the step size factor after `update_count` updates, at `progress` from 0 to 1."""
        warmup_factor = min(1.0, (update_count + 1) / self.warmup) if self.warmup else 1.0
        match self.kind:
            case "linear":
                return warmup_factor * (1 - progress)
            case "cosine":
                return warmup_factor * (1 + math.cos(math.pi * progress)) / 2
            case "inverse_sqrt":
                return warmup_factor / math.sqrt(1 + update_count / (self.every or 1))
            case "step":
                decay_count = update_count // (self.every or 1)
                return warmup_factor * (self.factor or _DEFAULT_DECAY_FACTOR) ** decay_count
        return warmup_factor


class SgdConfig(BaseConfig):
    """SGD on the algorithm's update direction v: m ← momentum·m + v, then w ← w − ηm."""

    kind: Literal["sgd"] = "sgd"
    momentum: Fraction = 0.0
    """Heavy-ball momentum."""
    nesterov: bool = False
    """Nesterov momentum as in PyTorch: steps along v + momentum·m instead of m."""
    schedule: ScheduleConfig = ScheduleConfig()
    """The step size schedule."""

    @model_validator(mode="after")
    def _validate_nesterov(self) -> Self:
        if self.nesterov and not self.momentum:
            message = "has no effect without `momentum`"
            raise InputError(message, code="ineffective_option", key="nesterov")
        return self


class AdamConfig(BaseConfig):
    """Adam (Kingma and Ba 2015), with bias correction, on the algorithm's update direction."""

    kind: Literal["adam"]
    beta1: Fraction = 0.9
    """The decay rate of the first moment."""
    beta2: Fraction = 0.999
    """The decay rate of the second moment."""
    epsilon: PositiveFloat = 1e-8
    """Added to the square root of the second moment."""
    schedule: ScheduleConfig = ScheduleConfig()
    """The step size schedule."""


def _add_default_kind(value: object) -> object:
    return {"kind": "sgd", **value} if isinstance(value, dict) else value


OptimizerField = Annotated[
    SgdConfig | AdamConfig, TaggedUnion({"sgd": SgdConfig, "adam": AdamConfig}, _add_default_kind)
]


class _LocalOptimizerConfig(BaseConfig):
    """The fields that all local optimizers share."""

    kind: str
    keep_state: bool = True
    """Whether a worker keeps the optimizer state between jobs; false by default for the FedAvg
    family and `scaffold`."""


class LocalSgdConfig(_LocalOptimizerConfig):
    """SGD on the local model y with gradient g: m ← momentum·m + g, then y ← y − ηm."""

    kind: Literal["sgd"] = "sgd"
    momentum: Fraction = 0.0
    """Heavy-ball momentum."""

    @property
    def state_vector_count(self) -> int:
        """The number of model-sized vectors in the optimizer state."""
        return 1 if self.momentum > 0 else 0


class LocalAdamWConfig(_LocalOptimizerConfig):
    """AdamW as in PyTorch (Loshchilov and Hutter 2019). The DiLoCo variants have other defaults."""

    kind: Literal["adamw"]
    beta1: Fraction = 0.9
    """The decay rate of the first moment."""
    beta2: Fraction = 0.999
    """The decay rate of the second moment."""
    epsilon: PositiveFloat = 1e-8
    """Added to the square root of the second moment."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay: each step also subtracts η × this × the model."""

    @model_validator(mode="before")
    @classmethod
    def _reject_momentum(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "momentum" in fields:
            message = "is not an option of adamw; set `beta1`, or write `kind: sgd`"
            raise InputError(message, code="unknown_key", key="momentum")
        return fields

    @property
    def state_vector_count(self) -> int:
        """The number of model-sized vectors in the optimizer state."""
        return 2


LocalOptimizerField = Annotated[
    LocalSgdConfig | LocalAdamWConfig,
    TaggedUnion({"sgd": LocalSgdConfig, "adamw": LocalAdamWConfig}, _add_default_kind),
]
