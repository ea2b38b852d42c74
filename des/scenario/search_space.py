"""Tuned options, written `{tune: [...]}`, whose values are selected together with the step size."""

from collections.abc import Iterator, Mapping
from typing import Any

from des.scenario.dotted_keys import format_key
from des.scenario.yaml_io import KeyPath

MAX_CHOICES = 1000
COLUMN_PREFIX = "tuned."
TUNABLE_SECTIONS = ("algorithm", "optimizer")


def find_tuned_options(data: Mapping[str, Any]) -> dict[KeyPath, Any]:
    """Return the unvalidated candidate values of each tuned option in `data`, by key."""
    candidates: dict[KeyPath, Any] = {}
    for section in TUNABLE_SECTIONS:
        candidates.update(_iter_tuned_options(data.get(section), (section,)))
    algorithm = data.get("algorithm")
    if isinstance(algorithm, Mapping) and algorithm.get("optimizer"):
        # The algorithm's optimizer replaces the scenario's, except for its schedule. The other
        # candidates of the scenario's optimizer would all give the same run, so one is enough.
        for key, values in candidates.items():
            if key[0] == "optimizer" and "schedule" not in key and isinstance(values, list):
                candidates[key] = values[:1]
    return candidates


def _iter_tuned_options(node: object, key: KeyPath) -> Iterator[tuple[KeyPath, object]]:
    if not isinstance(node, Mapping):
        return
    if list(node) == ["tune"] and len(key) > 1:
        yield key, node["tune"]
        return
    for name, child in node.items():
        yield from _iter_tuned_options(child, (*key, name))


def get_column_name(key: KeyPath) -> str:
    """Return the runs table's column for the tuned option at `key`, such as `tuned.server_rate`."""
    return COLUMN_PREFIX + format_key(key[1:] if key[0] == "algorithm" else key)


def estimate_search_run_count(seed_count: int, should_search_rate: bool) -> int:
    """Return the typical number of runs of a step-size search."""
    return 20 + 11 * seed_count if should_search_rate else 5 + 4 * seed_count
