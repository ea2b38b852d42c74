"""Building blocks of validated configs: the base model, field types and tagged unions."""

import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    GetPydanticSchema,
    PlainSerializer,
    ValidationInfo,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from workloads.common.errors import InputError, UnknownKeyError, format_name_suggestion
from workloads.common.units import MAX_QUOTED_LENGTH, parse_number, parse_percentage

_PERCENTAGE_SCHEMA = {"type": "string", "pattern": "%$"}
_QUANTITY_TEXT_SCHEMA = {"type": "string", "pattern": r"^\s*[+.0-9]"}
PER_WORKER_RANGE_SCHEMA = {
    "type": "object",
    "required": ["from", "to"],
    "propertyNames": {"enum": ["from", "to", "power"]},
}


def make_unknown_key_error(key: object, known_keys: Collection[str]) -> InputError:
    """Return the validation error for a `key` that is not in `known_keys`."""
    message = f"unknown key; {format_name_suggestion(str(key), known_keys)}"
    return UnknownKeyError(message, key=str(key), known_keys=known_keys)


def make_unknown_kind_error(kind: str, hint: str) -> InputError:
    """Return the validation error for an unknown `kind`, ending in `hint`."""
    return InputError(f"unknown kind {kind!r}; {hint}", code="unknown_kind", key="kind")


class BaseConfig(BaseModel):
    """An immutable, validated mapping of a scenario. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: object) -> object:
        """Reject an unknown key before pydantic does, to suggest the closest known key."""
        if isinstance(value, Mapping) and cls.model_config["extra"] == "forbid":
            known_keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in value:
                if key not in known_keys:
                    raise make_unknown_key_error(key, known_keys)
        return value

    def get_non_default_fields(self) -> dict[str, Any]:
        """Return `kind` and the fields that differ from their defaults."""
        return {
            name: getattr(self, name)
            for name, field in type(self).model_fields.items()
            if name == "kind" or getattr(self, name) != field.default
        }

    def get_fingerprint(self) -> dict[str, Any]:
        """Return what a run id hashes besides the fields: checksums of code and of files."""
        return {}


def _reject_boolean(value: object) -> object:
    """Reject `true` and `false`, which pydantic would coerce to 1 and 0."""
    if isinstance(value, bool):
        raise InputError(f"expected a number, not {str(value).lower()}", code="invalid_value")
    return value


def _parse_integer_text(value: object) -> object:
    """Convert a text such as "1e3", which is how a YAML 1.1 library loads that number."""
    if isinstance(value, str) and not value.isdecimal():
        number = parse_number(value)
        return value if number is None else number
    return _reject_boolean(value)


def convert_percentage(value: object) -> object:
    """Convert a percentage such as "20%" to a fraction, and return any other `value` as it is."""
    percent = parse_percentage(value)
    return value if percent is None else float(f"{percent / 100:.15g}")


def _coerce_to_str(value: object) -> object:
    return str(value) if isinstance(value, int | float) else value


def _resolve_path(path: Path) -> Path:
    """Return `path` as an absolute path with `~` expanded. Symbolic links are not followed."""
    return Path(os.path.abspath(os.path.expanduser(path)))


class _OrPercentage:
    """Annotation for a field that holds a fraction, and also accepts it as a percentage."""

    def __get_pydantic_core_schema__(
        self, source_type: object, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        schema = handler(source_type)
        return core_schema.no_info_before_validator_function(convert_percentage, schema)

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return {"anyOf": [handler(schema), _PERCENTAGE_SCHEMA]}


FiniteFloat = Annotated[float, BeforeValidator(_reject_boolean)]
PositiveFloat = Annotated[float, Field(gt=0), BeforeValidator(_reject_boolean)]
NonNegativeFloat = Annotated[float, Field(ge=0), BeforeValidator(_reject_boolean)]
OR_PERCENTAGE = _OrPercentage()
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_reject_boolean), OR_PERCENTAGE]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_parse_integer_text)]
PositiveInt = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_parse_integer_text)]
CoercedStr = Annotated[
    str, BeforeValidator(_coerce_to_str, json_schema_input_type=str | float | bool)
]
# A relative path starts at the working directory. A scenario file's paths arrive already absolute.
ResolvedPath = Annotated[Path, AfterValidator(_resolve_path)]


def _get_fraction(value: object) -> float | None:
    """Return `value` if it is written as a fraction of a whole, as 0.8 and 1.0 are and 1 is not."""
    number = _parse_integer_text(value)
    return number if isinstance(number, float) and 0 < number <= 1 else None


def _reject_fraction(value: object) -> object:
    if fraction := _get_fraction(value):
        message = f"is a count, not a fraction of the total; write an integer, not {fraction}"
        raise InputError(message, code="fraction_as_count")
    return value


# A count that other tools let be a fraction of the total, so that 1.0 may mean all.
UnambiguousCount = Annotated[PositiveInt, BeforeValidator(_reject_fraction)]


def _validate_count_or_percent(value: object, validate_count: Callable[[object], object]) -> object:
    """Normalize a percentage such as "80%", and pass an integer `value` to `validate_count`."""
    if fraction := _get_fraction(value):
        raise InputError(
            f"expected a count or a percentage, not {fraction}; "
            f"write {fraction * 100:.12g}% for that fraction of the workers, or 1 for one worker",
            code="fraction_as_count",
        )
    percent = parse_percentage(value)
    if percent is None:
        return validate_count(value)
    if not 0 < percent <= 100:
        quoted_value = repr(str(value)[:MAX_QUOTED_LENGTH])
        message = f"a percentage must be above 0% and at most 100%, not {quoted_value}"
        raise InputError(message, code="out_of_range")
    return f"{percent:.12g}%"


CountOrPercent = Annotated[
    int | str,
    GetPydanticSchema(
        lambda _, handler: handler(
            Annotated[PositiveInt, WrapValidator(_validate_count_or_percent)]
        )
    ),
    PlainSerializer(lambda value: value),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, _PERCENTAGE_SCHEMA]}),
]


def resolve_count(count_or_percent: int | str | None, total: int) -> int:
    """Return a count as it is, a percentage of `total` rounded up, or `total` for None."""
    if isinstance(count_or_percent, str):
        # Rounding first keeps a floating-point error from raising the ceiling by one.
        return max(math.ceil(round(float(count_or_percent[:-1]) * total / 100, 6)), 1)
    return count_or_percent or total


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class _OneOrMore:
    """Annotation for a list field that also accepts a single item without brackets."""

    def __get_pydantic_core_schema__(
        self, source_type: object, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.no_info_before_validator_function(_wrap_in_list, handler(source_type))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        list_schema = handler(schema)
        return {"anyOf": [list_schema["items"], list_schema]}


ONE_OR_MORE = _OneOrMore()


@dataclass(frozen=True, eq=False)
class TaggedUnion:
    """Annotation for a field that holds one of several config classes, selected by `kind`.

    Attributes:
        kinds: The config class of each built-in kind.
        shorthand: A function that expands a raw value's short forms before validation.
        plugin_config: The config class for a kind written as `file.py:Class`, if that is allowed.
    """

    kinds: Mapping[str, type[BaseConfig]]
    shorthand: Callable[[Any], Any] | None = None
    plugin_config: type[BaseConfig] | None = None

    def _validate(self, value: object, info: ValidationInfo) -> BaseConfig:
        """Validate `value` with the config class of its `kind`. A bare string is a kind."""
        if isinstance(value, BaseConfig):
            return value
        if self.shorthand:
            value = self.shorthand(value)
        if isinstance(value, str):
            value = {"kind": value}
        if not isinstance(value, Mapping) or not isinstance(value.get("kind"), str):
            raise InputError(f"needs a `kind`, one of {', '.join(self.kinds)}", code="missing_kind")
        return self._get_config_class(value["kind"]).model_validate(value, context=info.context)

    def _get_config_class(self, kind: str) -> type[BaseConfig]:
        if kind in self.kinds:
            return self.kinds[kind]
        if self.plugin_config and ":" in kind:
            return self.plugin_config
        raise make_unknown_kind_error(kind, format_name_suggestion(kind, self.kinds))

    def __get_pydantic_core_schema__(
        self, source_type: object, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(self._validate)

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        # Classes are listed by name because unions are recursive: a mixture holds distributions.
        # `des.scenario.schema` replaces each name with a `$ref`.
        alternatives: list[JsonSchemaValue] = [
            {"settings": config_class.__name__} for config_class in self.kinds.values()
        ]
        alternatives.append({"enum": list(self.kinds)})
        if self.shorthand:
            alternatives += self._build_short_form_schemas()
        if self.plugin_config:
            plugin_kind = {"type": "string", "pattern": ":"}
            alternatives.append(plugin_kind)
            alternatives.append(
                {"type": "object", "properties": {"kind": plugin_kind}, "required": ["kind"]}
            )
        return {"anyOf": alternatives}

    def _build_short_form_schemas(self) -> list[JsonSchemaValue]:
        """Return the schemas of the values without a `kind` that `shorthand` may expand."""
        if "constant" in self.kinds:  # a time, a list or a range
            return [{"type": ["number", "array"]}, _QUANTITY_TEXT_SCHEMA, PER_WORKER_RANGE_SCHEMA]
        # As in `{by_column: site}`.
        return [{"type": "object", "propertyNames": {"enum": list(self.kinds)}, "minProperties": 1}]
