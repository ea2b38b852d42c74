"""Resuming a result directory: checking that its finished runs still belong to the study.

A study may gain seeds, step sizes and varied values. Any other change would mix incomparable
results, so it makes the affected runs outdated. Runs that were planned but never finished do not
constrain the study.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from des.results import layout
from des.results.schemas import Row
from des.results.store import Plan, RunRows
from des.scenario.config.algorithm import StepSize
from des.scenario.run_id import compute_digest, find_differences
from des.study.plan import CanonicalConfig, PreparedConfig, RunSpec, Study
from des.study.run_queue import RunQueue
from workloads.common import array_fingerprint
from workloads.common.errors import Diagnostic, InputError
from workloads.plugins.dependencies import describe_dependency_changes

_MAX_REPORTED_CHANGES = 3


def has_ids_with_events(directory: Path) -> bool:
    """Return whether the run ids in `directory` were computed with `events: true`."""
    try:
        plan = json.loads((directory / layout.PLAN_FILE).read_bytes())
    except OSError, ValueError:  # The directory is new, or the store will reject it.
        return False
    return not any("events" in entry["identity"] for entry in plan)


class StudyManifest:
    """Describes a study to its `ResultStore`. It implements the protocol `StoreManifest`.

    Args:
        study: The study to execute.
        run_queue: Its queue, which receives the finished runs.
        directory: The result directory.
        should_replace: Whether outdated runs are deleted. Otherwise they are an error.
    """

    def __init__(
        self, study: Study, run_queue: RunQueue, directory: Path, should_replace: bool
    ) -> None:
        self.scenario_yaml = study.scenario.to_yaml()
        self.varied_keys = study.varied_keys
        self.tuned_columns = study.tuned_columns
        self.is_numeric_by_column = study.is_numeric_by_key
        self.custom_metrics = study.custom_metrics
        self.missing_run_ids: list[str] = []
        self._study = study
        self._run_queue = run_queue
        self._directory = directory
        self._should_replace = should_replace

    def build_plan(self) -> Plan:
        return [
            {
                "identity": prepared.canonical_config,
                "start": prepared.problem_info.initial_fingerprints,
                "inputs": prepared.plugin_dependencies,
                "training_rows": _count_training_rows(prepared),
            }
            for prepared in self._study.list_all_configs()
        ]

    def find_outdated_runs(self, previous_plan: Plan, finished_runs: RunRows) -> set[str]:
        """Return the ids of the outdated runs. The study retains the others that it lacks.

        Raises:
            InputError: A run is outdated, and `should_replace` is False.
        """
        seeds = {row["seed"] for row in finished_runs.values()}
        previous_configs = [_PreviousConfig(self._study, entry) for entry in previous_plan]
        configs_by_timeline = {
            compute_digest(previous.config_id, seed): previous
            for previous in previous_configs
            for seed in seeds
        }
        outdated_run_ids = set()
        for run_id, row in finished_runs.items():
            if previous := configs_by_timeline.get(row["timeline"]):
                changes = previous.try_retain_run(run_id, row)
            else:
                changes = [Diagnostic("run_not_in_plan", f"{layout.PLAN_FILE} lacks run {run_id}")]
            if not changes:
                continue
            if not self._should_replace:
                raise self._build_outdated_error(changes)
            outdated_run_ids.add(run_id)
        return outdated_run_ids

    def can_resume_checkpoints(self, previous_plan: Plan) -> bool:
        return not any(
            _PreviousConfig(self._study, entry).changes_outside_id for entry in previous_plan
        )

    def set_finished_runs(self, finished_runs: RunRows) -> None:
        self.missing_run_ids = self._run_queue.restore(finished_runs, self._directory)

    def get_config_columns(self, run_ids: Collection[str]) -> dict[str, dict[str, Any]]:
        """Return the columns of `run_ids`: requested runs in sweep order, then retained ones."""
        requested_runs = self._study.runs.copy()  # A search may add runs in another thread.
        specs = dict(
            sorted(requested_runs.items(), key=lambda item: item[1].prepared_config.sweep_index)
        )
        for run_id, spec in self._study.retained_runs.items():
            specs.setdefault(run_id, spec)
        return {
            run_id: {
                **spec.get_config_columns(run_id),
                "asked": run_id in requested_runs,
                "search_limit": self._run_queue.get_search_limit(spec.prepared_config),
            }
            for run_id, spec in specs.items()
            if run_id in run_ids
        }

    def is_complete(self, run_ids: Collection[str], timeline_ids: Collection[str]) -> bool:
        if not (self._run_queue.are_searches_finished and self._study.runs):
            return False
        return all(
            run_id in run_ids and spec.timeline in timeline_ids
            for run_id, spec in self._study.runs.items()
        )

    def _build_outdated_error(self, changes: list[Diagnostic]) -> InputError:
        """Return an error that lists the first `changes`, with the code and key of the first."""
        details = "; ".join(change.message for change in changes[:_MAX_REPORTED_CHANGES])
        return InputError(
            f"{self._directory} holds another scenario: {details}. A result directory can only "
            "gain seeds, step sizes and varied values; choose another --out, or add --replace to "
            "archive the outdated runs",
            code=changes[0].code,
            key=changes[0].key,
        )


class _PreviousConfig:
    """One entry of the stored plan, compared with the configs of the current study."""

    def __init__(self, study: Study, plan_entry: dict[str, Any]) -> None:
        self._study = study
        self._plan_entry = plan_entry
        self._canonical_config: CanonicalConfig = plan_entry["identity"]

    @cached_property
    def config_id(self) -> str:
        return compute_digest(self._canonical_config)

    @cached_property
    def changes_outside_id(self) -> list[Diagnostic]:
        """The changes that run ids do not reflect: of the training rows or the initial weights."""
        fingerprints = self._plan_entry.get("start")  # Format 1 did not record them.
        if not self._matching_configs or fingerprints is None:
            return []
        current = self._matching_configs[0]
        # The data's checksum is of the concatenated files, so moving rows between them keeps it.
        row_count = _count_training_rows(current)
        if self._plan_entry.get("training_rows", row_count) != row_count:
            message = "the split of workload.data into training and test rows changed"
            return [Diagnostic("contents_changed", message, "workload.data")]
        current_fingerprints = current.problem_info.initial_fingerprints
        if array_fingerprint.match_fingerprints(fingerprints, current_fingerprints):
            return []
        message = "the start weights of workload.model changed"
        return [Diagnostic("start_weights_changed", message, "workload.model")]

    def try_retain_run(self, run_id: str, row: Row) -> list[Diagnostic]:
        """Keep a finished run of this config in the study, or return why it is outdated."""
        changes = self.changes_outside_id if self._matching_configs else self._config_changes
        if changes:
            return changes
        seed = row["seed"]
        if row.get("has_events") is False and self._needs_events(seed):
            message = f"its seed {seed} ran with `events: false`"
            return [Diagnostic("events_not_recorded", message, "events")]

        step_size: StepSize | None = "theory" if row["theory_step"] else row["step_size"]
        # A step size that the scenario did not list when it last ran cannot have been removed.
        was_unlisted = row.get("searched") or row.get("asked") is False
        for prepared in self._matching_configs:
            config = prepared.config
            if was_unlisted or config.has_step_size_search or step_size in config.step_sizes:
                if run_id not in self._study.runs:
                    spec = RunSpec(prepared, row["timeline"], seed, step_size)
                    self._study.retained_runs[run_id] = spec
                return []
        message = f"it has step size {step_size}, which the scenario no longer lists"
        return [Diagnostic("step_size_removed", message, "step_size")]

    @cached_property
    def _matching_configs(self) -> list[PreparedConfig]:
        return self._study.find_configs(self._canonical_config)

    @cached_property
    def _config_changes(self) -> list[Diagnostic]:
        """The differences from the most similar config of the study."""
        nearest = min(
            self._study.prepared_configs,
            key=lambda prepared: _compute_distance(
                self._canonical_config, prepared.canonical_config
            ),
        )
        changes = find_differences(self._canonical_config, nearest.canonical_config)
        for key, values in nearest.plugin_dependencies.items():
            changes = self._explain_plugin_changes(changes, key, values)
        return changes

    def _explain_plugin_changes(
        self, changes: list[Diagnostic], key: str, values: dict[str, str]
    ) -> list[Diagnostic]:
        """Replace the record of changed inputs of the plug-in at `key` by records of the cause."""
        section: Any = self._canonical_config
        with suppress(LookupError, TypeError):  # The previous config has no plug-in there.
            for name in key.split("."):
                section = section[int(name) if isinstance(section, list) else name]
            if "code" in section and "inputs" not in section:
                message = f"the plug-in for {key} ran under a release before 0.3.0, with other ids"
                return [Diagnostic("plugin_ids_changed", message, key)]
        codes = [change.code for change in changes if change.key == key]
        if "inputs_changed" not in codes:
            return changes
        others = [item for item in changes if (item.code, item.key) != ("inputs_changed", key)]
        previous_values = self._plan_entry.get("inputs", {}).get(key)
        if "code_changed" in codes or previous_values is None:
            return others or changes
        return others + [
            Diagnostic("plugin_dependency_changed", f"the plug-in for {key} reads {change}", key)
            for change in describe_dependency_changes(previous_values, values)
        ]

    def _needs_events(self, seed: int) -> bool:
        return any(
            prepared.config.events and seed in prepared.seeds for prepared in self._matching_configs
        )


def _count_training_rows(prepared: PreparedConfig) -> int | None:
    return len(prepared.dataset.train) if prepared.dataset else None


def _compute_distance(previous: CanonicalConfig, current: CanonicalConfig) -> tuple[bool, int]:
    """Return a sort key: whether the algorithms differ, then the number of differences.

    Rule revisions are ignored, since the user did not change them.
    """
    is_other_algorithm = previous["algorithm"]["kind"] != current["algorithm"]["kind"]
    differences = find_differences(previous | {"rules": None}, current | {"rules": None})
    return is_other_algorithm, len(differences)
