"""Operations on unvalidated scenario data: normalization, dotted keys and `--set` overrides."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from types import FunctionType
from typing import Any

import numpy as np

from des.scenario.ranges import is_range
from des.scenario.yaml_io import MAX_DEPTH, KeyPath
from workloads.common.errors import InputError, format_suggestion
from workloads.common.units import parse_quantity

_LINK_KEYS = ("link", "uplink", "downlink")
_PATH_KEYS = ("path", "test_path")
_TORCH_KEYS = ("model", "loss", "metrics", "data")
# The keys whose value may name a plug-in as `module:Name`.
_PLUGIN_KEYS = ("kind", "algorithm", "workload", "compute", "latency", *_TORCH_KEYS, *_LINK_KEYS)
_MAX_INDEX_DIGITS = 9  # int() raises on a very long string of digits


def normalize_data(data: Mapping[str, object], directory: Path, depth: int = 0) -> dict[str, Any]:
    """Return a deep copy of `data` that consists of dicts, lists and scalars.

    Relative paths are resolved against `directory`. A class or function becomes `module:name`.
    """
    return {
        str(key): _normalize_value(value, directory, str(key), depth + 1)
        for key, value in data.items()
    }


def _normalize_value(value: object, directory: Path, key: str, depth: int) -> object:
    if depth > MAX_DEPTH:
        message = f"{key}: nesting exceeds the limit of {MAX_DEPTH} levels"
        raise InputError(message, code="limit_exceeded")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return normalize_data(value, directory, depth)
    if isinstance(value, list | tuple | range):
        return [_normalize_value(item, directory, key, depth + 1) for item in value]
    if isinstance(value, type | FunctionType):
        return f"{value.__module__}:{value.__name__}"
    if isinstance(value, str | PurePath):
        return _resolve_paths(str(value), directory, key.rpartition(".")[2])
    return value


def _resolve_paths(text: str, directory: Path, key: str) -> str:
    """Make `text` absolute if it is a file path, or a plug-in in a file under `directory`."""
    if "\0" in text:
        raise InputError(f"{key}: the string contains a NUL character", code="invalid_value")
    if key in _PATH_KEYS:
        return _make_absolute(text, directory)
    module, _, name = text.rpartition(":")
    if key in _PLUGIN_KEYS and module.isidentifier() and os.path.isfile(directory / f"{module}.py"):
        module = f"{module}.py"
        text = f"{module}:{name}"
    if module.endswith(".py") and name.isidentifier():
        return f"{_make_absolute(module, directory)}:{name}"
    return text


def _make_absolute(path: str, directory: Path) -> str:
    return os.path.abspath(directory / os.path.expanduser(path))


def split_key(dotted_key: str) -> KeyPath:
    """Return the parts of `dotted_key`, or raise `InputError` if it is malformed."""
    parts = dotted_key.strip().split(".")
    if not all(parts) or len(parts) > MAX_DEPTH:
        message = f"expected a dotted key such as workers.slow.slowdown, got {dotted_key[:100]!r}"
        raise InputError(message, code="invalid_key")
    return tuple(parts)


def format_key(key: KeyPath) -> str:
    """Return `key` as a dotted string."""
    return ".".join(map(str, key))


def has_prefix(key: KeyPath, prefix: KeyPath) -> bool:
    """Return whether `key` equals `prefix` or is nested below it."""
    return key[: len(prefix)] == prefix


def replace_value(
    data: Mapping[str, Any], key: KeyPath, value: object, parent_key: KeyPath = ()
) -> dict[str, Any]:
    """Return a copy of `data` with `value` at the non-empty `key`.

    Only the containers along `key` are copied. `parent_key` locates `data` in the scenario.
    """
    name = str(key[0])
    if parent_key == ("workers",) and name not in data and len(key) > 1:
        message = f"unknown worker group {name!r}; {format_suggestion(name, data)}"
        raise InputError(message, code="unknown_group")
    return {**data, name: _replace_in_node(data.get(name), key[1:], value, (*parent_key, key[0]))}


def _replace_in_node(node: object, key: KeyPath, value: object, node_key: KeyPath) -> object:
    """Return `node`, which is at `node_key`, with `value` at the relative `key`."""
    if not key:
        return value
    name = str(key[0])
    if not (isinstance(node, list) and name.isdecimal()):
        return replace_value(expand_short_form(node, node_key), key, value, node_key)
    if len(name) > _MAX_INDEX_DIGITS or int(name) >= len(node):
        message = f"index out of range: {format_key(node_key)} has {len(node)} items, from index 0"
        raise InputError(message, code="index_out_of_range")
    index = int(name)
    items = list(node)
    items[index] = _replace_in_node(node[index], key[1:], value, (*node_key, key[0]))
    return items


def is_link_key(key: KeyPath) -> bool:
    """Return whether `key` is that of a group's link, such as `workers.NAME.uplink`."""
    return len(key) == 3 and key[-1] in _LINK_KEYS


def expand_short_form(value: object, key: KeyPath) -> dict[str, Any]:
    """Return the mapping that `value` abbreviates at `key`, so that a nested key can be set."""
    if value is None:
        return {"kind": "dude"} if key == ("algorithm",) else {}
    if is_link_key(key) and (not isinstance(value, dict) or value.keys() & {"kind", "from", "to"}):
        return {"latency": value}
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and parse_quantity(value) is None:
        return {"kind": value}
    return {"kind": "constant", "value": value}


def has_named_cases(axis: object) -> bool:
    return isinstance(axis, dict) and not is_range(axis)


def get_varied_keys(vary: Mapping[str, Any]) -> dict[str, str]:
    """Map each dotted key that `vary` sets to the name of the entry that sets it."""
    axis_names: dict[str, str] = {}
    for name, axis in vary.items():
        if not has_named_cases(axis):
            axis_names[name] = name
            continue
        for case in axis.values():
            if isinstance(case, dict):
                axis_names |= dict.fromkeys(case, name)
    return axis_names


def apply_override(
    data: dict[str, Any], dotted_key: str, value: object
) -> tuple[dict[str, Any], KeyPath]:
    """Apply `--set dotted_key=value` to `data`, and return the result and the key that was set.

    An override takes precedence over `vary`: it selects a named case, replaces the axis of a varied
    key, or, below a varied key, becomes an axis with a single value.
    """
    key = split_key(dotted_key)
    vary = data.get("vary")
    if key[0] == "vary" and len(key) > 1:
        key = ("vary", format_key(key[1:]))  # the names in `vary` contain dots themselves
    elif isinstance(vary, dict) and has_named_cases(vary.get(dotted_key)):
        key = ("vary", dotted_key)
        value = _select_case(vary[dotted_key], value)
    elif isinstance(vary, dict):
        other_axes = {name: axis for name, axis in vary.items() if name != dotted_key}
        data = data | {"vary": other_axes}
        if _is_below_varied_key(key, other_axes):
            key = ("vary", dotted_key)
            value = [value]
    return replace_value(data, key, value), key


def _select_case(cases: dict[str, object], name: object) -> dict[str, object]:
    if not isinstance(name, str | int) or str(name) not in cases:
        message = f"unknown case {str(name)[:60]!r}; {format_suggestion(name, cases)}"
        raise InputError(message, code="unknown_case")
    return {str(name): cases[str(name)]}


def _is_below_varied_key(key: KeyPath, vary: dict[str, Any]) -> bool:
    """Return whether `vary` sets an ancestor of `key`; raise if it would overwrite `key`."""
    is_below = False
    for dotted_key, axis_name in get_varied_keys(vary).items():
        varied_key = split_key(dotted_key)
        if has_prefix(varied_key, key) and len(key) > 1:
            message = f"vary.{axis_name} would overwrite this key; set {axis_name} instead"
            raise InputError(message, code="overwritten_by_vary")
        if len(varied_key) < len(key) and has_prefix(key, varied_key):
            is_below = True
    return is_below
