"""Summarizes a scenario in a few lines, as the assumptions of the report.

The scenario is read as unvalidated data, because validation would import its plug-ins. Its
defaults may or may not be filled in, so every key is optional and may have its short form.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from analysis.common import formatting
from analysis.common.formatting import format_duration
from analysis.study.study_view import StudyView
from analysis.text import display_tables
from des import InputError
from des.scenario.dotted_keys import get_varied_keys, replace_value, split_key
from workloads.common.units import parse_quantity

type _RawConfig = Mapping[str, Any]
type _Formatter = Callable[[float], str]

# Replaces the value of each varied key, which would otherwise appear to hold for all cases.
_VARIED = "varied"
_PER_WORKER_TEXT = "set for each worker"
_MAX_LIST_LENGTH = 5  # Of groups, regions, or numeric values of a varied key.
_MODEL_LIMITATIONS = (
    "Packets and network topology; failures of the server; slowness that workers share, unless an "
    "incident or a trace brings it; the time that compression takes. Compute time does not depend "
    "on the model or the batch size."
)

# The labels of config keys, in display order.
_DISTRIBUTION_LABELS = {
    "mean": "mean",
    "p50": "median",
    "low": "from",
    "high": "up to",
    "p99": "p99",
    "std": "std",
    "scale": "scale",
}
_LINK_PREFIXES = {"link": "", "downlink": "downlink ", "uplink": "uplink "}
_MEMBERSHIP_LABELS = {"joins_at": "joins at", "leaves_at": "leaves at"}
_FAILURE_LABELS = {"uptime": "up for", "downtime": "down for", "period": "in every"}
_WORKLOAD_LABELS = {"batch_size": "batch size", "heterogeneity": "heterogeneity", "noise": "noise"}


def describe_assumptions(study_view: StudyView) -> dict[str, list[str]]:
    """Return the lines that describe the study's scenario, by topic."""
    scenario = _mark_varied_keys(study_view.results.settings)
    topics = {
        "Cluster": _describe_cluster(scenario),
        "Training": [_describe_training(study_view, scenario.get("workload"))],
        "Messages": [_describe_messages(study_view, _as_mapping(scenario.get("server")))],
        "Varied": [_describe_varied_key(study_view, key) for key in study_view.varied_keys],
        "Budget": _describe_budget(study_view, scenario.get("stop")),
        "Seeds and tuning": [display_tables.format_legend(study_view)],
        "Left out": [_MODEL_LIMITATIONS],
    }
    return {topic: lines for topic, lines in topics.items() if lines}


def _mark_varied_keys(scenario: _RawConfig) -> _RawConfig:
    """Return a copy of `scenario` with `_VARIED` as the value of each varied key."""
    keys = get_varied_keys(_as_mapping(scenario.get("vary")))
    for key in sorted(keys, key=len, reverse=True):  # A parent goes last, to replace its children.
        with suppress(InputError):  # The key's parent exists only in other cases.
            scenario = replace_value(scenario, split_key(key), _VARIED)
    return scenario


def _as_mapping(value: object) -> _RawConfig:
    return value if isinstance(value, Mapping) else {}


def _format_bandwidth(bytes_per_second: float) -> str:
    return formatting.format_bytes(8 * bytes_per_second).removesuffix("B") + "bit/s"


def _format_factor(factor: float) -> str:
    return f"{factor:.3g}×"


def _format_quantity(value: object, format_number: _Formatter) -> str:
    """Format a quantity, the range of per-worker quantities, or a distribution."""
    if (number := parse_quantity(value)) is not None:
        return format_number(number)
    if isinstance(value, list):
        numbers = [number for number in map(parse_quantity, value) if number is not None]
        if not numbers or len(numbers) < len(value):
            return _PER_WORKER_TEXT
        return formatting.format_range(format_number(min(numbers)), format_number(max(numbers)))
    if not isinstance(value, Mapping):
        return str(value)
    if "kind" in value or "from" not in value:
        return _format_distribution(value, format_number)
    first = parse_quantity(value["from"])
    last = parse_quantity(value.get("to"))
    power = parse_quantity(value.get("power", 1))
    if first is None or last is None or power is None:
        return _VARIED
    return _format_quantity([first**power, last**power], format_number)


def _format_distribution(distribution: _RawConfig, format_number: _Formatter) -> str:
    """Format a distribution by its kind and parameters, as `lognormal (mean 1 s, std 500 ms)`."""
    kind = str(distribution.get("kind"))
    parameters = {
        name: _format_quantity(value, format_number)
        for name, value in distribution.items()
        if value is not None
    }
    has_shift = "shift" in parameters and parse_quantity(distribution["shift"]) != 0
    prefix = f"{parameters['shift']} + " if has_shift else ""
    if kind == "trace":
        return f"{prefix}as measured in {distribution.get('path')}"
    if kind == "constant":
        return prefix + parameters.get("value", _VARIED)
    parts = [
        f"{label} {parameters[name]}"
        for name, label in _DISTRIBUTION_LABELS.items()
        if name in parameters
    ]
    is_plugin = ":" in kind  # The meaning of its options is unknown.
    if parts and not is_plugin:
        return f"{prefix}{kind} ({', '.join(parts)})"
    return prefix + kind.replace("per_worker", _PER_WORKER_TEXT)


def _format_fields(
    config: _RawConfig, labels: Mapping[str, str], format_number: _Formatter
) -> list[str]:
    """Return `LABEL VALUE` for each key of `labels` that `config` sets, unless it displays as 0."""
    fields = []
    for key, label in labels.items():
        if config.get(key) is None:
            continue
        value = _format_quantity(config[key], format_number)
        if value != format_number(0):
            fields.append(f"{label} {value}")
    return fields


def _describe_link(link: object, prefix: str = "") -> list[str]:
    """Describe a link config, or its short form, which is the latency alone."""
    is_short_form = not isinstance(link, Mapping) or "kind" in link or "from" in link
    config = {"latency": link} if is_short_form else _as_mapping(link)
    fields = [
        *_format_fields(config, {"latency": "latency"}, format_duration),
        *_format_fields(config, {"bandwidth": "bandwidth"}, _format_bandwidth),
        *_format_fields(config, {"drop_probability": "message loss"}, formatting.format_percent),
    ]
    return [prefix + field for field in fields]


def _describe_group(name: str, group: object) -> str:
    if not isinstance(group, Mapping):
        return f"{name}: {group}."
    count = group.get("count") or len(group.get("sites") or [name])
    size = formatting.format_count(count, "worker") if isinstance(count, int) else f"size {count}"
    parts = [f"{size} in {group['region']}" if group.get("region") else size]
    parts += _format_fields(group, {"compute": "time for a gradient"}, format_duration)
    slowdown = _format_quantity(group.get("slowdown") or 1, _format_factor)
    if slowdown != _format_factor(1):
        parts.append(f"slowdown {slowdown}")
    for key, prefix in _LINK_PREFIXES.items():
        parts += _describe_link(group.get(key), prefix)
    parts += _describe_failures(group.get("failures"))
    parts += _format_fields(group, _MEMBERSHIP_LABELS, format_duration)
    return f"{name}: {'; '.join(parts)}."


def _describe_failures(failures: object) -> list[str]:
    if not isinstance(failures, Mapping):
        return [f"failures {failures}"] if failures else []
    if failures.get("path"):
        return [f"failures as measured in {failures['path']}"]
    return [", ".join(_format_fields(failures, _FAILURE_LABELS, format_duration))]


def _truncate_lines(lines: list[str], plural_noun: str) -> list[str]:
    """Shorten `lines` to `_MAX_LIST_LENGTH`, of which the last counts the omitted ones."""
    if len(lines) <= _MAX_LIST_LENGTH:
        return lines
    retained = lines[: _MAX_LIST_LENGTH - 1]
    return [*retained, f"And {len(lines) - len(retained)} more {plural_noun}."]


def _describe_cluster(scenario: _RawConfig) -> list[str]:
    """Describe the worker groups, the regions' links, the server and the incidents."""
    if scenario.get("workers") == _VARIED:
        group_lines = ["The workers are varied."]
    else:
        groups = _as_mapping(scenario.get("workers"))
        group_lines = [_describe_group(name, group) for name, group in groups.items()]
    region_lines = []
    for name, link in _as_mapping(scenario.get("regions")).items():
        if fields := _describe_link(link):
            region_lines.append(f"Link of {name}: {'; '.join(fields)}.")
    lines = [
        *_truncate_lines(group_lines, "groups"),
        *_truncate_lines(region_lines, "regions"),
        _describe_server(scenario.get("server")),
    ]
    if incidents := scenario.get("incidents"):
        incident_count = len(incidents) if isinstance(incidents, list) else incidents
        lines.append(f"Incidents at set times: {incident_count}.")
    return lines


def _describe_server(server: object) -> str:
    if server == _VARIED:
        return f"Server: {_VARIED}."
    config = _as_mapping(server)
    limits = [
        *_format_fields(config, {"ingress": "ingress", "egress": "egress"}, _format_bandwidth),
        *_format_fields(config, {"handling_time": "time for an arrival"}, format_duration),
    ]
    return f"Server: {'; '.join(limits) or 'no limit on its bandwidth or speed'}."


def _get_config_name(config: object) -> str:
    """Return the `path` or the `kind` of `config`, or its short form."""
    if isinstance(config, Mapping):
        return str(config.get("path") or config.get("kind"))
    return str(config)


def _describe_training(study_view: StudyView, workload: object) -> str:
    if study_view.is_timing_only:
        return "None: only the timing is simulated."
    config = _as_mapping(workload)
    parts = [f"Model {_get_config_name(config.get('model') or workload or _VARIED)}"]
    if data := config.get("data"):
        parts.append(f"data {_get_config_name(data)}")
    if partition := config.get("partition"):
        alpha = _as_mapping(partition).get("alpha")
        suffix = f" (alpha {alpha})" if alpha else ""
        parts.append(f"partition {_get_config_name(partition)}{suffix}")
    parts += _format_fields(config, _WORKLOAD_LABELS, formatting.format_precise)
    return f"{'; '.join(parts)}."


def _describe_messages(study_view: StudyView, server: _RawConfig) -> str:
    if server.get("message_size") is None:
        if study_view.is_timing_only:
            return "No size is set, so only latency counts."
        return "The size of the model that is trained, before any compression."
    size = _format_quantity(server["message_size"], formatting.format_bytes)
    text = f"Size {size}, before any compression."
    if study_view.is_timing_only:
        return text
    return f"{text} That sets the timing; convergence is that of the model that is trained."


def _describe_varied_key(study_view: StudyView, key: str) -> str:
    values = study_view.get_selected_values(key).unique()
    names = [study_view.format_key_value(key, value) for value in values]
    if study_view.is_numeric_key(key) and len(names) > _MAX_LIST_LENGTH:
        return f"{key}: {len(names)} values from {names[0]} to {names[-1]}."
    return f"{key}: {formatting.format_list(names)}."


def _describe_budget(study_view: StudyView, stop: object) -> list[str]:
    """Describe the stop conditions, and the runs' durations unless those are implied."""
    config = _as_mapping(stop)
    time_limits = _format_fields(config, {"time": "a simulated time of"}, format_duration)
    update_limits = _format_fields(config, {"updates": "update"}, formatting.format_number)
    sentences = []
    if stop == _VARIED or _VARIED in config.values():
        sentences.append("The end of a run is varied.")
    elif conditions := time_limits + update_limits:
        if study_view.stops_at_target:
            conditions.insert(0, "the target")
        sentences.append(f"A run ends at {' or at '.join(conditions)}.")

    if durations := study_view.selected_best_runs["ended_at"].dropna().tolist():
        duration_range = _format_quantity(durations, format_duration)
        is_implied = (
            time_limits
            and not update_limits
            and duration_range == _format_quantity(config["time"], format_duration)
        )
        if not is_implied:
            sentences.append(f"The runs lasted {duration_range} of simulated time.")
    return [" ".join(sentences)] if sentences else []
