"""Dynamic scheduling of a plan whose gradients are computed by model replicas, one per thread.

There are no gradient batches, so no thread waits for a slower one. A thread that finishes a
gradient advances the plan as far as possible, and then starts the job that is needed soonest.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush

import numpy as np

from des.engine.compiler.executable import Executable
from des.engine.executors.base import PlanExecutor
from des.engine.plan import ExecutionPlan, SyncPoint
from des.tape.tape import MODEL_SLOT, FunctionCall, Opcode, Slot
from workloads.common.type_aliases import Array
from workloads.models.problem import ReplicatedProblem

# One gradient to compute: (the index of the sync point that needs it, job index, run index).
type _WorkItem = tuple[int, int, int]


class ReplicaScheduler:
    """The scheduler of a `ReplicatedProblem`'s gradients, and the owner of its models' buffers.

    Attributes:
        active_runs: The indices of the runs whose gradients are computed.
        buffers: The buffers by slot and run index. The arrays are immutable, so slots share them.
    """

    def __init__(
        self,
        problem: ReplicatedProblem,
        executor: PlanExecutor[Executable],
        run_count: int,
        execute_call: Callable[[FunctionCall], None],
    ) -> None:
        self._problem = problem
        self._executor = executor
        self._execute_call = execute_call
        self.active_runs = list(range(run_count))
        self.buffers = {MODEL_SLOT: [problem.initial_buffers] * run_count}
        # The current plan.
        self._vectors: Array = np.empty(0)
        self._sync_points: Sequence[SyncPoint] = ()
        self._samples: Sequence[object] = ()
        self._calls: Sequence[object] = ()
        self._job_slots: list[Slot] = []
        self._use_indices: dict[int, int] = {}  # by job: the sync point that needs its gradient
        # The progress in that plan, which the condition's lock guards while threads run.
        self._condition = threading.Condition(threading.Lock())
        self._sync_index = 0
        self._ready_items: list[_WorkItem] = []  # a heap
        self._pending_run_counts: list[int] = []  # for each job that has been sent
        self._is_paused = False

    def execute_plan(
        self,
        vectors: Array,
        plan: ExecutionPlan,
        sync_points: Sequence[SyncPoint],
        samples: Sequence[object],
        calls: Sequence[object],
    ) -> Iterator[object]:
        """Execute `plan`, which the executor has loaded, and yield each marker among `calls`."""
        self._vectors = vectors
        self._sync_points = sync_points
        self._samples = samples
        self._calls = calls
        self._job_slots = plan.jobs.target_slots.tolist()
        self._use_indices = {point.job: index for index, point in enumerate(sync_points)}
        self._sync_index = 0
        self._ready_items = []
        self._pending_run_counts = []
        while self._sync_index < len(sync_points):
            self._is_paused = False
            self._problem.run_parallel(self._run_replica)
            if self._sync_index < len(sync_points):  # the threads have paused at a marker
                yield calls[sync_points[self._sync_index].x]
                self._sync_index += 1
        self._executor.run_until(len(sync_points))

    def _run_replica(self, replica: int) -> None:
        """Compute gradients until the plan pauses. An exception pauses the other threads too."""
        job = None
        try:
            with np.errstate(all="ignore"):  # NumPy's error state is thread-local
                while item := self._wait_for_item(finished_job=job):
                    _, job, run_index = item
                    self._problem.array_backend.heartbeat()
                    if run_index in self.active_runs:
                        self._compute_gradient(replica, job, run_index)
        finally:
            with self._condition:
                self._is_paused = True
                self._condition.notify_all()

    def _compute_gradient(self, replica: int, job: int, run_index: int) -> None:
        slot = self._job_slots[job]
        # If the model has no buffers, the tape copies none, and only MODEL_SLOT has an entry.
        buffers = self.buffers.get(slot, self.buffers[MODEL_SLOT])
        buffers[run_index] = self._problem.compute_gradient(
            replica, self._vectors[slot, run_index], self._samples[job], buffers[run_index]
        )

    def _wait_for_item(self, finished_job: int | None) -> _WorkItem | None:
        """Count one run of `finished_job`, and return the next item, or None if the plan pauses."""
        with self._condition:
            if finished_job is not None:
                self._pending_run_counts[finished_job] -= 1
            if not self._is_paused:
                needs_gradient = self._advance_plan()
                self._is_paused = not needs_gradient
            while not (self._ready_items or self._is_paused):
                self._condition.wait()
            if self._is_paused:
                return None
            self._condition.notify(len(self._ready_items) - 1)
            return heappop(self._ready_items)

    def _advance_plan(self) -> bool:
        """Execute sync points. Return True at a pending gradient, False at a marker or the end."""
        while self._sync_index < len(self._sync_points):
            opcode, dst, x, job, sent_job_count = self._sync_points[self._sync_index]
            if opcode == Opcode.COPY_BUFFERS:
                self.buffers[dst] = list(self.buffers[x])
            elif opcode == Opcode.CALL:
                self._flush_operations(sent_job_count)
                call = self._calls[x]
                if not isinstance(call, FunctionCall):
                    return False
                self._execute_call(call)
            elif job >= len(self._pending_run_counts) or self._pending_run_counts[job]:
                self._flush_operations(sent_job_count)
                if self._pending_run_counts[job]:
                    return True
            self._sync_index += 1
        return False

    def _flush_operations(self, sent_job_count: int) -> None:
        """Run all operations before the current sync point at once, and enqueue the jobs sent."""
        self._executor.run_until(self._sync_index)
        self._executor.synchronize()
        for job in range(len(self._pending_run_counts), sent_job_count):
            self._pending_run_counts.append(len(self.active_runs))
            for run_index in self.active_runs:
                heappush(self._ready_items, (self._use_indices[job], job, run_index))
