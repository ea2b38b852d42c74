"""Config values that may differ between the workers of a group: lists and ranges."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeForm

from pydantic import Field, GetCoreSchemaHandler, GetJsonSchemaHandler, TypeAdapter
from pydantic_core import CoreSchema, core_schema

from des.scenario.config_tree import iter_config_values
from workloads.common.config_base import (
    PER_WORKER_RANGE_SCHEMA,
    FiniteFloat,
    Fraction,
    NonNegativeFloat,
    PositiveFloat,
    make_unknown_key_error,
)
from workloads.common.errors import InputError
from workloads.common.units import Duration

# The distribution kinds whose samples may depend on the worker's rank.
_RANK_DEPENDENT_KINDS = ("per_worker", "trace")
_RANGE_KEYS = ("from", "to", "power")
# With these bounds on its base, a `_Power` cannot overflow a float.
_MIN_BASE = 1e-9
_MAX_BASE = 1e30
_Power = Annotated[FiniteFloat, Field(ge=-8, le=8)]


class WorkerRank(NamedTuple):
    """A worker's zero-based index in its group, with the group's size and name."""

    rank: int
    group_size: int
    group_name: str = ""


class PerWorkerValues(tuple[float, ...]):
    """One value for each worker of a group, indexed by rank."""


@dataclass(frozen=True)
class PerWorkerRange:
    """Values spaced linearly over a group from `first` to `last`, then raised to `power`.

    The field names are part of run ids.
    """

    first: float
    last: float
    power: float = 1.0


PerWorkerFloat = float | PerWorkerValues | PerWorkerRange


def get_worker_value[T](
    value: T | PerWorkerValues | PerWorkerRange, worker_rank: WorkerRank
) -> T | float:
    """Return the element of a per-worker `value` for `worker_rank`, or a shared `value` itself."""
    if isinstance(value, PerWorkerValues):
        return value[worker_rank.rank]
    if isinstance(value, PerWorkerRange):
        if 0 < worker_rank.rank == worker_rank.group_size - 1:
            base = value.last  # exact, whereas the sum below has a rounding error
        else:
            step = (value.last - value.first) / max(worker_rank.group_size - 1, 1)
            base = value.first + step * worker_rank.rank
        result: float = base**value.power
        return result
    return value


def is_listed_per_worker(value: object) -> bool:
    """Return whether `value` may be arbitrary for each rank, unlike a constant or a range."""
    return isinstance(value, PerWorkerValues) or getattr(value, "kind", "") in _RANK_DEPENDENT_KINDS


def has_per_worker_values(config: object) -> bool:
    """Return whether any value in `config` may differ between the workers of a group."""
    return any(
        isinstance(value, PerWorkerRange) or is_listed_per_worker(value)
        for _, value in iter_config_values(config)
    )


@cache
def _get_adapter(annotation: TypeForm[Any]) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


@dataclass(frozen=True)
class PerWorkerValidator:
    """A pydantic annotation for a field that takes one value, a list, or `{from, to, power}`.

    Attributes:
        item_type: The annotated type of one worker's value.
        is_optional: Whether the field also accepts None.
    """

    item_type: object
    is_optional: bool = False

    def _validate(self, value: object) -> object:
        if value is None and self.is_optional:
            return None
        if isinstance(value, list):
            adapter = _get_adapter(list[self.item_type])  # type: ignore[name-defined]
            return PerWorkerValues(adapter.validate_python(value))
        if isinstance(value, dict):
            return self._validate_range(value)
        return _get_adapter(self.item_type).validate_python(value)

    def _validate_range(self, spec: dict[str, object]) -> PerWorkerRange:
        unknown_keys = [key for key in spec if key not in _RANGE_KEYS]
        if unknown_keys:
            raise make_unknown_key_error(unknown_keys[0], _RANGE_KEYS)
        if "from" not in spec or "to" not in spec:
            raise InputError("a range requires `from` and `to`", code="invalid_range")
        # The endpoints are validated as a dict, so that an error is located at its key.
        adapter = _get_adapter(dict[str, self.item_type])  # type: ignore[name-defined]
        endpoints = adapter.validate_python({"from": spec["from"], "to": spec["to"]})
        power = _get_adapter(_Power).validate_python(spec.get("power", 1))
        if power < 0 and min(endpoints.values()) < _MIN_BASE:
            message = f"`from` and `to` must be positive in a range with `power` {power:g}"
            raise InputError(message, code="invalid_range")
        for endpoint in endpoints.values():  # it must also be valid when raised to the power
            self._validate(self._serialize(min(endpoint, _MAX_BASE) ** power))
        return PerWorkerRange(endpoints["from"], endpoints["to"], power)

    def _serialize(self, value: object) -> object:
        if value is None:
            return None
        if isinstance(value, PerWorkerValues):
            return [self._serialize(item) for item in value]
        if isinstance(value, PerWorkerRange):
            return {
                "from": self._serialize(value.first),
                "to": self._serialize(value.last),
                "power": value.power,
            }
        return _get_adapter(self.item_type).dump_python(value)

    def __get_pydantic_core_schema__(
        self, source: object, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        serialization = core_schema.plain_serializer_function_ser_schema(self._serialize)
        return core_schema.no_info_plain_validator_function(
            self._validate, serialization=serialization
        )

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        item_schema = _get_adapter(self.item_type).json_schema()
        alternatives = [
            item_schema,
            {"type": "array", "items": item_schema},
            PER_WORKER_RANGE_SCHEMA,
        ]
        if self.is_optional:
            alternatives.append({"type": "null"})
        return {"title": f"{item_schema.get('title', 'number')}, per worker", "anyOf": alternatives}


Price = Annotated[NonNegativeFloat, Field(le=1e15)]
_Shape = Annotated[PositiveFloat, Field(ge=0.01, le=1e6)]
_OptionalPerWorkerFloat = PerWorkerFloat | None

PerWorkerDuration = Annotated[PerWorkerFloat, PerWorkerValidator(Duration)]
PerWorkerShape = Annotated[PerWorkerFloat, PerWorkerValidator(_Shape)]
PerWorkerPrice = Annotated[PerWorkerFloat, PerWorkerValidator(Price)]
OptionalPerWorkerDuration = Annotated[
    _OptionalPerWorkerFloat, PerWorkerValidator(Duration, is_optional=True)
]
OptionalPerWorkerShape = Annotated[
    _OptionalPerWorkerFloat, PerWorkerValidator(_Shape, is_optional=True)
]
PerWorkerProbability = Annotated[
    _OptionalPerWorkerFloat, PerWorkerValidator(Fraction, is_optional=True)
]
