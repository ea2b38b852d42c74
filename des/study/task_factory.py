"""Grouping runs into tasks. The runs of one task share a timeline and differ in step size."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from des.results.atomic_write import delete_file
from des.results.store import ResultStore
from des.scenario.config.algorithm import StepSize
from des.simulation.task import EvaluationKey, StepSizeRule, Task
from des.simulation.trainer import read_checkpoint_header
from des.study.plan import RunSpec, Study
from des.study.resources import cost_model
from des.study.resources.allocation import ResourceAllocation
from des.theory.step_size import compute_theory_step_size
from workloads.common.memory import USABLE_FRACTION


class TaskFactory:
    """Creates the tasks of a study within the limits of its `ResourceAllocation`.

    Attributes:
        process_count: How many processes the tasks can keep busy. `create_initial_tasks` sets it.
        thread_count: The threads of each task, which `create_initial_tasks` may increase.
    """

    def __init__(self, study: Study, resources: ResourceAllocation) -> None:
        self.process_count = 0
        self.thread_count = resources.thread_count
        self._study = study
        self._resources = resources
        self._run_costs: dict[int, float] = {}  # by sweep index

    def create_initial_tasks(self, run_ids: list[str], store: ResultStore) -> list[Task]:
        """Return tasks for `run_ids`, keeping the grouping of runs that have a checkpoint."""
        requested_ids = set(run_ids)
        groups = []
        checkpointed_ids: set[str] = set()
        # A task that failed and was split has a checkpoint, and so may each of its runs.
        for checkpoint in sorted(prune_checkpoints(store), reverse=True):
            group = checkpoint.run_ids
            if requested_ids.issuperset(group) and checkpointed_ids.isdisjoint(group):
                groups.append(group)
                checkpointed_ids.update(group)
        groups += self._group_runs([run_id for run_id in run_ids if run_id not in checkpointed_ids])

        if groups:
            # A search starts with one seed, and later runs all of its seeds in parallel.
            search_seed_count = sum(
                len(prepared.seeds)
                for prepared in self._study.prepared_configs
                if prepared.config.has_step_size_search
            )
            max_task_count = max(len(groups), search_seed_count)
            self.process_count = min(self._resources.process_count, max_task_count)
        # The CPUs of the processes that are not needed become threads of the others.
        self.thread_count *= self._resources.process_count // max(self.process_count, 1)
        return self._create_sorted_tasks(groups)

    def create_tasks(self, run_ids: list[str]) -> list[Task]:
        return self._create_sorted_tasks(self._group_runs(run_ids))

    def split_to_fit(self, task: Task, memory_limit: float) -> list[Task]:
        """Return the runs of `task` in as few tasks as are estimated to fit in `memory_limit`."""
        if len(task.runs) < 2 or memory_limit == math.inf or task.mode == "cupy":
            return [task]
        prepared = self._study.runs[next(iter(task.runs))].prepared_config
        resources = replace(self._resources, task_bytes=USABLE_FRACTION * memory_limit)
        return split_task(task, resources.get_max_runs_per_task(prepared))

    def estimate_cost(self, run_ids: Iterable[str]) -> float:
        """Return the total estimated cost of `run_ids`."""
        return sum(map(self._get_run_cost, run_ids))

    def _get_run_cost(self, run_id: str) -> float:
        prepared = self._study.runs[run_id].prepared_config
        if prepared.sweep_index not in self._run_costs:
            self._run_costs[prepared.sweep_index] = cost_model.estimate_run_cost(prepared)
        return self._run_costs[prepared.sweep_index]

    def _group_runs(self, run_ids: list[str]) -> list[list[str]]:
        """Split the runs of each timeline evenly into the fewest groups that fit in a task."""
        runs_by_timeline = defaultdict(list)
        for run_id in run_ids:
            runs_by_timeline[self._study.runs[run_id].timeline].append(run_id)
        groups = []
        for timeline_runs in runs_by_timeline.values():
            prepared = self._study.runs[timeline_runs[0]].prepared_config
            run_count = len(timeline_runs)
            group_count = math.ceil(run_count / self._resources.get_max_runs_per_task(prepared))
            bounds = [index * run_count // group_count for index in range(group_count + 1)]
            groups += [timeline_runs[start:stop] for start, stop in itertools.pairwise(bounds)]
        return groups

    def _create_sorted_tasks(self, groups: list[list[str]]) -> list[Task]:
        """Return one task per group, longest processing time first, which balances the load."""
        sorted_groups = sorted(groups, key=self.estimate_cost, reverse=True)
        return [self._create_task(group) for group in sorted_groups]

    def _create_task(self, run_ids: list[str]) -> Task:
        specs = self._study.runs
        first_spec = specs[run_ids[0]]
        prepared = first_spec.prepared_config
        return Task(
            timeline_id=first_spec.timeline,
            config=prepared.config,
            seed=first_spec.seed,
            runs={run_id: resolve_step_size(specs[run_id].step_size) for run_id in run_ids},
            mode=self._resources.get_mode(prepared),
            thread_count=self.thread_count,
            estimated_slot_count=cost_model.estimate_slot_count(prepared),
        )


def create_logging_task(spec: RunSpec, end: EvaluationKey) -> Task:
    """Return a timing-only task that logs the timeline of `spec` up to the evaluation `end`."""
    return Task(spec.timeline, spec.prepared_config.config, spec.seed, {}, final_evaluation=end)


def split_task(task: Task, max_run_count: int = 1) -> list[Task]:
    """Return the runs of `task` in tasks of at most `max_run_count` runs."""
    batches = itertools.batched(task.runs.items(), max_run_count, strict=False)
    return [replace(task, runs=dict(batch)) for batch in batches]


def resolve_step_size(step_size: StepSize | None) -> float | StepSizeRule | None:
    """Return `step_size` as a task takes it, with a function in place of `"theory"`."""
    assert step_size != "auto"
    return compute_theory_step_size if step_size == "theory" else step_size


class CheckpointInfo(NamedTuple):
    """What a checkpoint holds. `saved_work` is its number of events times its number of runs."""

    saved_work: int
    run_ids: list[str]


def prune_checkpoints(store: ResultStore) -> list[CheckpointInfo]:
    """Delete the checkpoints that are damaged or have a finished run, and return the others."""
    finished_ids = {run_id for run_id, row in store.runs.items() if row["stop_reason"] != "failed"}
    checkpoints = []
    for path in store.list_checkpoints():
        checkpoint = _read_checkpoint_info(path)
        if checkpoint and finished_ids.isdisjoint(checkpoint.run_ids):
            checkpoints.append(checkpoint)
        else:
            delete_file(path)
    return checkpoints


def _read_checkpoint_info(path: Path) -> CheckpointInfo | None:
    try:
        with np.load(path, allow_pickle=False) as checkpoint:
            header = read_checkpoint_header(checkpoint)
        return CheckpointInfo(header["events"] * len(header["runs"]), list(header["runs"]))
    except Exception:  # A damaged checkpoint only means that its runs start again.
        return None
