"""The base class of the executors."""

from abc import ABC, abstractmethod

from des.engine.compiler.executable import Executable
from des.engine.launch_table import LaunchTable, LaunchTableBuilder
from des.engine.plan import ExecutionPlan
from workloads.common.type_aliases import Array


class PlanExecutor[E: Executable](ABC):
    """Executes a plan's elementwise operations, and the launches in its launch table.

    A subclass translates the plan to a list of tasks, which it may run asynchronously.

    Attributes:
        gradient_batch_size: The maximum number of jobs in a gradient batch.
        table_builder: The compiled code that the executor can launch.
    """

    def __init__(self, gradient_batch_size: int, table_builder: LaunchTableBuilder[E]) -> None:
        self.gradient_batch_size = gradient_batch_size
        self.table_builder = table_builder
        self._task_stops: list[int] = []
        self._started_task_count = 0

    def load_plan(
        self, arena: Array, step_sizes: Array, plan: ExecutionPlan, launch_table: LaunchTable[E]
    ) -> None:
        """Prepare to execute `plan` on `arena`. Call `synchronize` first."""
        self._task_stops = self._create_tasks(arena, step_sizes, plan, launch_table)
        self._started_task_count = 0

    def run_until(self, sync_index: int) -> None:
        """Start all tasks before the sync point `sync_index`. One past the last starts the rest."""
        self.synchronize()
        stop = self._task_stops[sync_index]
        if stop > self._started_task_count:
            self._run_tasks(self._started_task_count, stop)
            self._started_task_count = stop

    def synchronize(self) -> None:  # noqa: B027 (only an executor with threads overrides it)
        """Ensure that any later access to the arena is ordered after all started tasks."""

    @abstractmethod
    def _create_tasks(
        self, arena: Array, step_sizes: Array, plan: ExecutionPlan, launch_table: LaunchTable[E]
    ) -> list[int]:
        """Store the tasks of `plan`. Return their count before each sync point, and in total."""

    @abstractmethod
    def _run_tasks(self, start: int, stop: int) -> None:
        """Start the tasks in `range(start, stop)`."""
