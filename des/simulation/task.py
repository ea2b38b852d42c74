"""The unit of work that an executor simulates, and the updates that it reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from des.engine.backend import ExecutionMode
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.run_id import compute_digest
from workloads.common.type_aliases import Array, Seconds
from workloads.models.problem import Problem

type EvaluationKey = tuple[Seconds, int]  # the time and the version of an evaluation
type StepSizeRule = Callable[[ScenarioConfig, int, Problem], float]  # the int is the seed
type Row = dict[str, Any]  # values by column name
type Columns = dict[str, Any]  # by name: an array, or one value for all rows


@dataclass(frozen=True)
class Task:
    """One timeline with some of its step sizes.

    Attributes:
        runs: The step size of each run id, which is None in a timing-only run. A task without
            runs only logs its timeline.
        should_log_timeline: Whether this is the one task of its timeline that reports the
            `events`, `workers` and `shards` tables.
        estimated_slot_count: The initial capacity of the arena.
        fallback_reason: Why `mode` differs from the one that was first chosen, if it does.
        final_evaluation: The evaluation at which a task without runs stops.
    """

    timeline_id: str
    config: ScenarioConfig
    seed: int
    runs: dict[str, float | StepSizeRule | None]
    mode: ExecutionMode = "plain"
    thread_count: int = 1
    should_log_timeline: bool = True
    estimated_slot_count: int = 1
    fallback_reason: str | None = None
    final_evaluation: EvaluationKey | None = None

    @property
    def name(self) -> str:
        """A digest that identifies the task in the result directory."""
        return compute_digest(self.timeline_id, list(self.runs), *(self.final_evaluation or ()))


@dataclass
class TaskResult:
    """The output of a finished task.

    Attributes:
        runs: The row of the `runs` table for each run id.
        models: The final model of each run id.
        files: The contents of additional model files, by file name.
        tables: The task's part of the other tables, by table name.
    """

    runs: dict[str, Row]
    models: dict[str, Array] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    tables: dict[str, Columns] = field(default_factory=dict)


@dataclass
class TaskUpdate:
    """The output of a task since its previous update.

    Attributes:
        progress: The fraction of the timeline that has been simulated.
        events: Arrays of new job records.
        metrics: New rows of the `metrics` table.
        result: The result, if the task has finished.
        has_checkpoint: Whether the task has saved a checkpoint since its previous update.
    """

    progress: float
    events: list[Array]
    metrics: list[Row]
    result: TaskResult | None = None
    has_checkpoint: bool = False
