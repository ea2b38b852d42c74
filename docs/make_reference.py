"""Generates reference.md from the JSON schemas of the config classes."""

import json
from pathlib import Path
from typing import NamedTuple

from des.scenario.schema import (
    JsonSchema,
    build_algorithm_option_schemas,
    build_config_schemas,
    list_referenced_classes,
)


class UnionField(NamedTuple):
    """A field of a config class that holds one of several classes, selected by `kind`."""

    class_name: str
    field_name: str


HEADER = """\
# Scenario reference

Generated from the config classes by `make reference`. [Scenarios](scenario.md) explains units and
short forms. A key in bold is required."""

# For each section of the page, the scenario keys that it documents, each with its config class or
# union field. An empty key stands for the section itself.
SECTIONS: dict[str, dict[str, str | UnionField]] = {
    "Top level": {
        "": "ScenarioConfig",
        "stop": "StopConfig",
        "evaluate": "EvaluationConfig",
        "target": "TargetConfig",
        "target.test_NAME": "MetricBound",
        "tune": "MetricDirection",
    },
    "The cluster": {
        "workers.NAME": "WorkerGroupConfig",
        "link, downlink, uplink": "LinkConfig",
        "failures": UnionField("WorkerGroupConfig", "failures"),
        "regions.NAME": "RegionConfig",
        "server": "ServerConfig",
        "incidents": "IncidentConfig",
    },
    "Distributions": {"": UnionField("WorkerGroupConfig", "compute")},
    "Workloads": {"": UnionField("ScenarioConfig", "workload")},
    "Data": {
        "": UnionField("MlpConfig", "data"),
        "partition": UnionField("MlpConfig", "partition"),
    },
    "The optimizer": {
        "optimizer": UnionField("ScenarioConfig", "optimizer"),
        "schedule": "ScheduleConfig",
    },
    "Algorithms": {
        "algorithm": "AlgorithmConfig",
        "compress": UnionField("AlgorithmConfig", "compress"),
    },
}
SCHEMAS = build_config_schemas()


def format_default(field: JsonSchema) -> str:
    """Return the default of `field` as a code span, in its short form, or an empty string."""
    default = field.get("default")
    if isinstance(default, dict):
        default = default.get("value", default.get("kind"))
    if default in (None, []):
        return ""
    return f"`{json.dumps(default)}`".replace('"', "")


def get_description(schema: JsonSchema) -> str:
    """Return the docstring of a class or field on one line."""
    return " ".join(schema.get("description", "").split())


def format_meaning(field: JsonSchema) -> str:
    """Return the description of `field` and its allowed values, as a table cell."""
    description = get_description(field).replace("|", "\\|")
    alternatives = [field, *field.get("anyOf", [])]
    choices = [f"`{choice}`" for schema in alternatives for choice in schema.get("enum", [])]
    return f"{description} One of {', '.join(choices)}." if choices else description


def format_class(title: str, class_name: str, previous_rows: dict[str, str]) -> str:
    """Return the heading, the description and the table of keys for a config class.

    `previous_rows` maps each key to its latest row in the tables of the same union, and is
    updated. A key whose row would repeat is only listed by name.
    """
    schema = SCHEMAS[class_name]
    rows = []
    repeated_labels = []
    for key, field in schema["properties"].items():
        label = f"**`{key}`**" if key in schema.get("required", []) else f"`{key}`"
        row = f"| {label} | {format_default(field)} | {format_meaning(field)} |"
        if previous_rows.get(key) == row:
            repeated_labels.append(label)
        elif key != "kind" or class_name == "ScheduleConfig":  # other kinds are in the headings
            previous_rows[key] = row
            rows.append(row)
    paragraphs = [f"### `{title}`"] if title else []
    if description := get_description(schema):
        paragraphs.append(description)
    if rows:
        paragraphs.append("\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *rows]))
    if repeated_labels:
        paragraphs.append(f"As above: {', '.join(repeated_labels)}.")
    return "\n\n".join(paragraphs)


def format_union(key: str, union: UnionField) -> list[str]:
    """Return one subsection for each class that `union` accepts."""
    field = SCHEMAS[union.class_name]["properties"][union.field_name]
    previous_rows: dict[str, str] = {}
    subsections = []
    for class_name in dict.fromkeys(list_referenced_classes(field)):
        kind_field = SCHEMAS[class_name]["properties"]["kind"]
        kind = kind_field.get("const") or kind_field["enum"][0]
        subsections.append(format_class(f"{key or 'kind'}: {kind}", class_name, previous_rows))
    return subsections


def format_algorithm_options() -> str:
    """Return the subsection that lists the specific options of each built-in algorithm."""
    lines = [
        "### Each algorithm's own options",
        "",
        "[Algorithms](algorithms.md) explains them.",
        "",
        "| Kind | Options and defaults |",
        "| --- | --- |",
    ]
    for kind, options in build_algorithm_option_schemas().items():
        cells = [f"`{name}` {format_default(field)}".strip() for name, field in options.items()]
        lines.append(f"| `{kind}` | {', '.join(cells)} |")
    return "\n".join(lines)


def build_reference() -> str:
    """Return the text of reference.md."""
    blocks = [HEADER]
    for section, sources in SECTIONS.items():
        blocks.append(f"## {section}")
        for key, source in sources.items():
            if isinstance(source, UnionField):
                blocks += format_union(key, source)
            else:
                blocks.append(format_class(key, source, {}))
    blocks.append(format_algorithm_options())
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(build_reference(), "utf-8")
