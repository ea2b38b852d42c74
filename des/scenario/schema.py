"""The JSON Schema of a scenario file, for `des schema` and the reference page."""

from collections.abc import Iterator, Mapping
from typing import Any

from des.algorithms import BUILT_IN_ALGORITHMS
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.search_space import TUNABLE_SECTIONS
from workloads.common.config_base import BaseConfig
from workloads.common.metrics import CUSTOM_METRIC_PREFIX
from workloads.plugins.config import build_options_model

type JsonSchema = dict[str, Any]

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
# `TaggedUnion` refers to a config class by name under this keyword, in place of `$ref`.
_CLASS_NAME_KEYWORD = "settings"
# The config classes that also accept a string, as a short form of `{kind: STRING}`.
_STRING_FORM_CLASSES = ("AlgorithmConfig", "FactoryPlugin", "MetricPlugin", "ScheduleConfig")
# The config classes whose `kind` the other keys, or the algorithm, imply.
_IMPLIED_KIND_CLASSES = ("FailureTrace", "LocalAdamWConfig", "PeriodicFailuresConfig")
# pydantic writes a bound that follows a validator under its own name.
_BOUND_KEYWORDS = {"ge": "minimum", "le": "maximum"}
_ANNOTATION_KEYWORDS = ("title", "description", "default")
_UNTUNABLE_OPTIONS = ("label", "step_size")


def _iter_subclasses(config_class: type[BaseConfig]) -> Iterator[type[BaseConfig]]:
    """Yield the descendants of `config_class` that this project defines."""
    for subclass in config_class.__subclasses__():
        if subclass.__module__.startswith(("des.", "workloads.")):
            yield subclass
            yield from _iter_subclasses(subclass)


def build_config_schemas() -> dict[str, JsonSchema]:
    """Return the schema of each config class that is reachable from `ScenarioConfig`, by name."""
    classes = {subclass.__name__: subclass for subclass in _iter_subclasses(BaseConfig)}
    schemas: dict[str, JsonSchema] = {}

    def add_schema(class_name: str) -> None:
        if class_name in schemas:
            return
        schemas[class_name] = {}  # a placeholder, which ends the recursion of a recursive class
        schema = classes[class_name].model_json_schema()
        schema.pop("$defs", None)
        schemas[class_name] = resolve_references(schema)

    def resolve_references(schema: JsonSchema) -> JsonSchema:
        """Return `schema` with each class reference as a `$ref`, and add those classes."""
        class_name = schema.get(_CLASS_NAME_KEYWORD) or schema.get("$ref", "").rpartition("/")[2]
        if class_name:
            add_schema(class_name)
        resolved = {
            _BOUND_KEYWORDS.get(key, key): resolve_value(value)
            for key, value in schema.items()
            if key != _CLASS_NAME_KEYWORD
        }
        if class_name:
            resolved["$ref"] = f"#/$defs/{class_name}"
        return resolved

    def resolve_value(value: object) -> object:
        if isinstance(value, list):
            return [resolve_value(item) for item in value]
        return resolve_references(value) if isinstance(value, dict) else value

    add_schema(ScenarioConfig.__name__)
    return schemas


def list_referenced_classes(schema: JsonSchema) -> list[str]:
    """Return the names of the classes that `schema` or its alternatives refer to."""
    class_names = [schema["$ref"].rpartition("/")[2]] if "$ref" in schema else []
    for alternative in schema.get("anyOf", []):
        class_names += list_referenced_classes(alternative)
    return class_names


def build_algorithm_option_schemas() -> dict[str, dict[str, JsonSchema]]:
    """Return the schema of each option of each built-in algorithm, by kind and option name."""
    algorithm_classes: Mapping[str, type] = BUILT_IN_ALGORITHMS
    return {
        kind: build_options_model(algorithm_class).model_json_schema()["properties"]
        for kind, algorithm_class in algorithm_classes.items()
    }


def build_json_schema() -> JsonSchema:
    """Return the schema of a scenario file, including the short forms that it accepts."""
    schemas = build_config_schemas()
    for class_name in _list_tunable_classes(schemas):
        schemas[class_name]["properties"] = _allow_tuning(schemas[class_name]["properties"])
    schemas["AlgorithmConfig"] = _add_algorithm_kinds(schemas["AlgorithmConfig"])
    schemas["TargetConfig"] = _add_target_bounds(schemas["TargetConfig"])
    for class_name in _IMPLIED_KIND_CLASSES:
        required_keys = schemas[class_name].get("required", [])
        schemas[class_name]["required"] = [key for key in required_keys if key != "kind"]
    for class_name in _STRING_FORM_CLASSES:
        kind_schema = schemas[class_name]["properties"]["kind"]
        schemas[class_name] = {"anyOf": [schemas[class_name], kind_schema]}
    link_schema = schemas["LinkConfig"]
    schemas["LinkConfig"] = {"anyOf": [link_schema, link_schema["properties"]["latency"]]}
    root_schema = schemas.pop(ScenarioConfig.__name__)
    # `vary` may supply a required section, and may be empty.
    root_schema["anyOf"] = [{"required": root_schema.pop("required")}, {"required": ["vary"]}]
    root_schema["properties"]["vary"]["type"] = ["object", "null"]
    return {"$schema": _DIALECT, **root_schema, "$defs": schemas}


def _list_tunable_classes(schemas: Mapping[str, JsonSchema]) -> set[str]:
    """Return the names of the classes in the sections whose options take `{tune: [...]}`."""
    root_fields = schemas[ScenarioConfig.__name__]["properties"]
    fields = [root_fields[section] for section in TUNABLE_SECTIONS]
    class_names = set()
    while fields:
        for class_name in list_referenced_classes(fields.pop()):
            class_names.add(class_name)
            fields += schemas[class_name]["properties"].values()
    return class_names


def _allow_tuning(fields: Mapping[str, JsonSchema]) -> dict[str, JsonSchema]:
    """Return `fields` with `{tune: [...]}` as an alternative for each numeric option."""
    result = dict(fields)
    for name, field in fields.items():
        if name not in _UNTUNABLE_OPTIONS and _accepts_numbers(field):
            annotations = {key: field[key] for key in _ANNOTATION_KEYWORDS if key in field}
            value = {key: item for key, item in field.items() if key not in annotations}
            values = {"type": "array", "minItems": 1, "items": value}
            tuned = {
                "type": "object",
                "properties": {"tune": values},
                "required": ["tune"],
                "additionalProperties": False,
            }
            result[name] = {**annotations, "anyOf": [value, tuned]}
    return result


def _accepts_numbers(schema: JsonSchema) -> bool:
    types = schema.get("type", "")  # a name or a list of names
    is_numeric = "number" in types or "integer" in types
    return is_numeric or any(map(_accepts_numbers, schema.get("anyOf", [])))


def _add_algorithm_kinds(schema: JsonSchema) -> JsonSchema:
    """Return the `schema` of an algorithm entry with the built-in kinds and their options."""
    fields = schema["properties"]
    kinds = [{"enum": list(BUILT_IN_ALGORITHMS)}, {"type": "string", "pattern": ":"}]
    conditions = [
        {
            "if": {"properties": {"kind": {"const": kind}}, "required": ["kind"]},
            "then": {
                "properties": _allow_tuning(options),
                "propertyNames": {"enum": [*fields, *options]},
            },
        }
        for kind, options in build_algorithm_option_schemas().items()
    ]
    return schema | {
        "properties": fields | {"kind": {"anyOf": kinds}},
        "additionalProperties": True,  # the options of a plug-in
        "allOf": conditions,
    }


def _add_target_bounds(schema: JsonSchema) -> JsonSchema:
    """Return the `schema` of `target` with `{at_most: x}` or `{at_least: x}` for every metric."""
    bound = schema["additionalProperties"]
    fields = {
        name: field | {"anyOf": [*field["anyOf"], bound]}
        for name, field in schema["properties"].items()
    }
    names = [{"enum": list(fields)}, {"pattern": f"^{CUSTOM_METRIC_PREFIX}"}]
    return schema | {"properties": fields, "propertyNames": {"anyOf": names}}
