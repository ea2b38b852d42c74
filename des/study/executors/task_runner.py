"""The code that runs a task, whether in a thread, in a child process or on a Dask worker.

The scheduler requests one time slice at a time, and receives a `TaskUpdate` with its progress and
results. The only file that a runner writes is its checkpoint.
"""

import gc
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from zipfile import BadZipFile

from des.engine.compiler.cuda import device
from des.results.atomic_write import open_atomic
from des.simulation.simulation import ReplayMismatchError, Simulation
from des.simulation.task import Task, TaskUpdate
from workloads.common.type_aliases import Seconds
from workloads.data import Dataset
from workloads.plugins.loading import describe_failure

REPORT_SECONDS = 0.25  # the length of a time slice
CHECKPOINT_SECONDS = 30.0
# The interval between checkpoints is at least this multiple of the time that saving one took.
_MIN_INTERVAL_PER_SAVE_TIME = 5
_GC_WORKER_COUNT = 50_000  # A task with more workers is followed by a garbage collection.


@dataclass(frozen=True)
class TaskRequest:
    """A request to start a task.

    Attributes:
        checkpoint_path: Where to load and save its checkpoint. It is a string, because a Dask
            worker may have another kind of paths.
        checkpoint_interval: The minimum wall time between checkpoints.
    """

    task: Task
    checkpoint_path: str
    checkpoint_interval: Seconds


class FailureKind(Enum):
    """Why an attempt at a task ended without a result."""

    EXCEPTION = auto()
    CHECKPOINT_UNUSABLE = auto()  # an exception that resuming from the checkpoint would repeat
    GPU_CONTEXT_CORRUPTED = auto()  # an exception after which the process cannot use the GPU
    PROCESS_DIED = auto()
    EXECUTOR_LOST = auto()  # a Dask worker left while it had the task
    NOT_STARTED = auto()  # a Dask worker left before it had the task


@dataclass(frozen=True)
class TaskFailure:
    """A failed attempt at a task. `summary` becomes the `stop_detail` of its runs."""

    kind: FailureKind
    summary: str
    traceback: str = ""

    @classmethod
    def from_error(
        cls, error: BaseException, kind: FailureKind = FailureKind.EXCEPTION
    ) -> TaskFailure:
        return cls(kind, describe_failure(error), "".join(traceback.format_exception(error)))


type TaskResponse = TaskUpdate | TaskFailure


class TaskCancelled(BaseException):
    """Unwinds a task when its study stops. Like `KeyboardInterrupt`, it is not an `Exception`."""


class TaskRunner:
    """Runs one task at a time, in time slices.

    Args:
        heartbeat: Called often while a task runs. It may raise `TaskCancelled`.
    """

    def __init__(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        self._heartbeat = heartbeat
        self._simulation: Simulation | None = None
        self._is_on_gpu = False
        self._checkpoint_path = Path()
        self._checkpoint_interval = CHECKPOINT_SECONDS
        self._next_checkpoint_at = 0.0

    def advance(
        self, request: TaskRequest | None = None, dataset: Dataset | None = None
    ) -> TaskResponse:
        """Run one time slice of the task in `request`, or of the current task if that is None.

        Raises:
            OSError: A checkpoint cannot be written. The task's own errors are returned instead.
        """
        try:
            if request:
                self._start_task(request, dataset)
            assert self._simulation
            update = self._simulation.advance(REPORT_SECONDS)
        except (Exception, SystemExit) as error:
            kind = self._classify_error(error)
            self._simulation = None
            return TaskFailure.from_error(error, kind)
        if update.result:
            worker_count = self._simulation.task.config.worker_count
            self._simulation = None
            # A simulation has reference cycles, and would stay in memory while tables are written.
            if worker_count > _GC_WORKER_COUNT:
                gc.collect()
        elif self._simulation.can_save_checkpoint and time.monotonic() >= self._next_checkpoint_at:
            self._save_checkpoint(self._simulation)
            update.has_checkpoint = True
        return update

    def _classify_error(self, error: BaseException) -> FailureKind:
        if self._is_on_gpu and device.is_context_corrupted():
            return FailureKind.GPU_CONTEXT_CORRUPTED
        if isinstance(error, ReplayMismatchError | BadZipFile):
            return FailureKind.CHECKPOINT_UNUSABLE
        return FailureKind.EXCEPTION

    def _start_task(self, request: TaskRequest, dataset: Dataset | None) -> None:
        self._is_on_gpu = request.task.mode == "cupy"
        self._checkpoint_path = Path(request.checkpoint_path)
        self._checkpoint_interval = request.checkpoint_interval
        self._next_checkpoint_at = time.monotonic() + request.checkpoint_interval
        self._simulation = None  # Free the previous task's memory before allocating more.
        self._simulation = Simulation(request.task, dataset, self._heartbeat)
        if self._checkpoint_path.exists():
            self._simulation.load_checkpoint(self._checkpoint_path)

    def _save_checkpoint(self, simulation: Simulation) -> None:
        started_at = time.monotonic()
        with open_atomic(self._checkpoint_path) as file:
            simulation.save_checkpoint(file)
        now = time.monotonic()
        min_interval = _MIN_INTERVAL_PER_SAVE_TIME * (now - started_at)
        self._next_checkpoint_at = now + max(self._checkpoint_interval, min_interval)
