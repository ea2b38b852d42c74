"""Run and timeline ids that are valid across several result directories.

The ids that a directory stores (*source ids*) cannot be compared between directories: they omit
the plug-ins' inputs and the initial weights, and they depend on `events`, which changes no result.
Two *merged ids* are equal if and only if the runs are.
"""

import json
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pandas as pd

from analysis.errors import AnalysisError
from des import Results
from des.results import layout
from des.scenario.run_id import compute_digest
from workloads.common.array_fingerprint import match_fingerprints

# The canonical config from which an id is hashed.
type Identity = dict[str, Any]
# For each of the columns `run` and `timeline`, a mapping from source ids to merged ids.
type IdMaps = dict[str, dict[str, str]]


class MergedIds:
    """Assigns merged ids, one directory at a time. The first directory's ids are unchanged."""

    def __init__(self, varies_events: bool) -> None:
        self._ignored_keys = () if varies_events else ("events",)
        # The distinct initial weights or inputs seen so far, by digest of the model or plug-in.
        self._records: dict[str, list[Any]] = defaultdict(list)
        self._timeline_by_digest: dict[str, str] = {}
        self._used_timeline_ids: set[str] = set()

    def read_identities(self, source: Results, seeds: set[int]) -> dict[str, Identity]:
        """Return the full identity of each timeline of `source`, by source id."""
        try:
            plan = json.loads((source.path / layout.PLAN_FILE).read_bytes())
        except OSError, ValueError:
            raise AnalysisError(
                f"Cannot read {source.path / layout.PLAN_FILE}.", code="unreadable_plan"
            ) from None
        # All digests are computed first, because `_build_full_identity` modifies the entries.
        entries = {compute_digest(entry["identity"]): entry for entry in plan}
        identities = {digest: self._build_full_identity(entry) for digest, entry in entries.items()}
        return {
            compute_digest(digest, seed): identity
            for digest, identity in identities.items()
            for seed in seeds
        }

    def _build_full_identity(self, entry: dict[str, Any]) -> Identity:
        """Extend the identity of a plan `entry`, in place, by its initial weights and inputs.

        They are added as a record index, and only if they differ from the first record seen for
        the same model or plug-in. Result format 1 stores no such records.
        """
        identity: Identity = entry["identity"]
        if fingerprint := entry.get("start"):
            workload = identity["workload"]
            index = self._register_record(compute_digest(workload), fingerprint, match_fingerprints)
            if index > 0:
                workload["model"]["start weights"] = index
        for key, inputs in entry.get("inputs", {}).items():
            plugin: Any = identity
            for name in key.split("."):
                plugin = plugin[int(name) if isinstance(plugin, list) else name]
            index = self._register_record(compute_digest(plugin["kind"], plugin["code"]), inputs)
            if index > 0:
                plugin["inputs"] = index
        return identity

    def _register_record[T](
        self, owner_digest: str, record: T, is_equal: Callable[[T, T], bool] = operator.eq
    ) -> int:
        """Return the index of `record` among those of `owner_digest`, adding it if it is new."""
        records = self._records[owner_digest]
        for index, other in enumerate(records):
            if is_equal(other, record):
                return index
        records.append(record)
        return len(records) - 1

    def build_id_maps(self, runs: pd.DataFrame, identities: dict[str, Identity]) -> IdMaps:
        """Map the source ids in one directory's `runs` to merged ids."""
        seeds = dict(zip(runs["timeline"], runs["seed"].tolist(), strict=True))
        timeline_ids = {
            source_id: self._assign_timeline_id(source_id, identities[source_id], seed)
            for source_id, seed in seeds.items()
        }
        run_ids = {}
        rows = runs[["run", "timeline", "step_size", "theory_step"]].itertuples(index=False)
        for run_id, timeline_id, step_size, is_theory_step in rows:
            if timeline_ids[timeline_id] == timeline_id:
                run_ids[run_id] = run_id
            else:
                step_size_key = _get_step_size_key(step_size, is_theory_step)
                run_ids[run_id] = compute_digest(timeline_ids[timeline_id], step_size_key)
        return {"run": run_ids, "timeline": timeline_ids}

    def _assign_timeline_id(self, source_id: str, identity: Identity, seed: int) -> str:
        """Return a timeline's merged id. A new timeline keeps `source_id` unless that is in use."""
        relevant = {key: value for key, value in identity.items() if key not in self._ignored_keys}
        digest = compute_digest(relevant, seed)
        if digest not in self._timeline_by_digest:
            is_in_use = source_id in self._used_timeline_ids
            self._timeline_by_digest[digest] = digest if is_in_use else source_id
            self._used_timeline_ids.add(source_id)
        return self._timeline_by_digest[digest]


def _get_step_size_key(step_size: float, is_theory_step: bool) -> float | str | None:
    """Return the value that represents a step size in the digest of a run."""
    if is_theory_step:
        return "theory"
    return None if pd.isna(step_size) else float(step_size)
