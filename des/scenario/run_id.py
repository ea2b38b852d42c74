"""Run ids: digests of a canonical form of the config, called its identity.

An id does not change when its study gains other runs, or when its input files move.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.config_tree import iter_config_values
from des.scenario.rule_revisions import get_changed_rules
from des.scenario.yaml_io import KeyPath
from workloads.common.config_base import BaseConfig
from workloads.common.errors import Diagnostic
from workloads.plugins.config import PluginConfig
from workloads.plugins.option_files import OUTPUT_PATH_HINT

# These keys select which runs exist, or how they are reported, and affect no run's results.
_EXCLUDED_KEYS = ("seed", "replicates", "step_size", "target", "tune", "vary")
_EXCLUDED_ALGORITHM_KEYS = ("label", "step_size")
_RULE_REVISION = 2
_DIGEST_LENGTH = 12
_MAX_VALUE_LENGTH = 60
# The identity keys that hold a checksum, and the code of a difference in each.
_CODES_BY_CHECKSUM_KEY = {
    "code": "code_changed",
    "contents": "contents_changed",
    "inputs": "inputs_changed",
    "start weights": "start_weights_changed",
}


def build_identity(config: ScenarioConfig) -> dict[str, Any]:
    """Return the JSON-serializable values of `config` that determine a run's results.

    Fields at their defaults are omitted, so that adding an option changes no existing id.
    """
    identity = _canonicalize_config(config)
    for key in _EXCLUDED_KEYS:
        identity.pop(key, None)
    if config.stops_at_target and config.target:
        identity["target"] = _canonicalize_mapping(config.target.model_dump(exclude_none=True))
    for key in _EXCLUDED_ALGORITHM_KEYS:
        identity["algorithm"].pop(key, None)
    if config.algorithm.optimizer:  # this includes a schedule inherited from the scenario
        identity["algorithm"]["optimizer"] = _canonicalize_config(config.server_optimizer)
    if rules := get_changed_rules(config):
        identity["rules"] = dict.fromkeys(rules, _RULE_REVISION)
    identity["groups"] = list(config.workers)  # their order determines the worker ids
    return identity


def _canonicalize_config(config: BaseConfig) -> dict[str, Any]:
    # A file is identified by the checksum in the fingerprint, not by its path.
    fields = {
        name: value
        for name, value in config.get_non_default_fields().items()
        if not isinstance(value, Path)
    }
    return _canonicalize_mapping(fields | config.get_fingerprint())


def _canonicalize_mapping(mapping: Mapping[str, object]) -> dict[str, Any]:
    return {str(key): _canonicalize_value(value) for key, value in mapping.items()}


def _canonicalize_value(value: object) -> object:
    if isinstance(value, BaseConfig):
        return _canonicalize_config(value)
    if dataclasses.is_dataclass(value):
        return _canonicalize_value(vars(value))
    if isinstance(value, dict):
        return _canonicalize_mapping(value)
    if isinstance(value, list | tuple):
        return [_canonicalize_value(item) for item in value]
    return value if isinstance(value, int | float | str | None) else repr(value)


def compute_digest(*parts: object) -> str:
    """Return a truncated SHA-256 digest of the JSON-serializable `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


def iter_user_plugins(config: ScenarioConfig) -> Iterator[tuple[KeyPath, PluginConfig]]:
    """Yield the key and the config of each plug-in in `config` that is not built in."""
    for key, value in iter_config_values(config):
        if isinstance(value, PluginConfig) and not value.is_built_in:
            yield key, value


def find_differences(old: object, new: object, key: str = "") -> list[Diagnostic]:
    """Return one record for each value that differs between the identities `old` and `new`.

    The code is `rule_changed`, `value_changed`, or one of `_CODES_BY_CHECKSUM_KEY`. The key of a
    changed checksum is that of the plug-in or file that it belongs to.
    """
    if old == new:
        return []
    if isinstance(old, dict) and new is None:
        new = {}
    is_new_file = isinstance(new, dict) and "contents" in new and isinstance(old, str)
    if isinstance(new, dict) and (old is None or is_new_file):
        old = {}
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [_describe_difference(old, new, key)]
    differences = []
    for name in old | new:
        child_key = f"{key}.{name}" if key else name
        differences += find_differences(old.get(name), new.get(name), child_key)
    return differences


def _describe_difference(old: object, new: object, key: str) -> Diagnostic:
    parent_key, _, name = key.rpartition(".")
    if parent_key == "rules" and old is None:
        message = f"the rule for {name} changed in a later release, as the changelog describes"
        return Diagnostic("rule_changed", message, key)
    if name in _CODES_BY_CHECKSUM_KEY:
        message = f"the {name} of {parent_key} changed"
        if ".options." in key:
            parent_key = parent_key.replace(".options.", ".", 1)
            message = f"the {name} of {parent_key} changed ({OUTPUT_PATH_HINT})"
        return Diagnostic(_CODES_BY_CHECKSUM_KEY[name], message, parent_key)
    message = f"{key} was {_format_value(old)} and is now {_format_value(new)}"
    return Diagnostic("value_changed", message, key)


def _format_value(value: object) -> str:
    return "the default" if value is None else str(value)[:_MAX_VALUE_LENGTH]
