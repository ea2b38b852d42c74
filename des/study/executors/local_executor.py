"""Executors on this machine: a thread of this process, or child processes."""

import pickle
import threading
from collections.abc import Sequence

lazy import cloudpickle  # pickles classes from a script or notebook by value

from des.study.executors.base import Executor, ExecutorPool
from des.study.executors.child_process import ChildProcess, ProcessDiedError
from des.study.executors.shared_files import SharedFiles
from des.study.executors.task_runner import (
    FailureKind,
    TaskCancelled,
    TaskFailure,
    TaskRequest,
    TaskResponse,
    TaskRunner,
)
from workloads.common.errors import InputError
from workloads.data import Dataset
from workloads.plugins.state import PluginSnapshot, PluginState

_THREAD_STOP_TIMEOUT_SECONDS = 1


class ThreadExecutor(Executor):
    """Runs tasks in this process, in the thread that calls `advance`, on the first of `gpu_ids`."""

    def __init__(self, plugin_state: PluginState, gpu_ids: Sequence[str]) -> None:
        super().__init__(_format_executor_name(gpu_ids[0] if gpu_ids else None))
        self._plugin_state = plugin_state
        self._runner = TaskRunner(self._raise_if_stopped)
        self._running_lock = threading.Lock()

    def advance(
        self, request: TaskRequest | None = None, dataset: Dataset | None = None
    ) -> TaskResponse:
        if request:
            try:
                self._plugin_state.check_files()
            except InputError as error:
                return TaskFailure.from_error(error)
        with self._running_lock:
            self._raise_if_stopped()
            response = self._runner.advance(request, dataset)
        if isinstance(response, TaskFailure) and response.kind is FailureKind.GPU_CONTEXT_CORRUPTED:
            self.is_alive = False
        return response

    def stop(self) -> None:
        self.is_alive = False
        # The task ends at its next heartbeat, which a user's function may delay indefinitely.
        if self._running_lock.acquire(timeout=_THREAD_STOP_TIMEOUT_SECONDS):
            self._runner = TaskRunner(self._raise_if_stopped)  # Frees the task's memory.
            self._running_lock.release()

    def _raise_if_stopped(self) -> None:
        if not self.is_alive:
            raise TaskCancelled


class ProcessExecutor(Executor):
    """Runs tasks in a child process, with `thread_count` threads and on the GPU `gpu_id`."""

    def __init__(
        self,
        snapshot: PluginSnapshot,
        shared_files: SharedFiles,
        thread_count: int,
        gpu_id: str | None,
    ) -> None:
        super().__init__(_format_executor_name(gpu_id))
        self._snapshot = snapshot
        self._shared_files = shared_files
        environment = {} if gpu_id is None else {"CUDA_VISIBLE_DEVICES": gpu_id}
        self._child = ChildProcess(thread_count, environment)

    def advance(
        self, request: TaskRequest | None = None, dataset: Dataset | None = None
    ) -> TaskResponse:
        pickled_request = None
        files = []
        if request:
            pickled_request = cloudpickle.dumps(request)
            files = [self._shared_files.ensure_file(value) for value in (self._snapshot, dataset)]
        try:
            pickled_response = self._child.advance(pickled_request, files)
        except ProcessDiedError as error:
            return TaskFailure(FailureKind.PROCESS_DIED, str(error))
        response: TaskResponse | OSError = pickle.loads(pickled_response)
        if isinstance(response, OSError):
            raise response
        return response

    def stop(self) -> None:
        self.is_alive = False
        self._child.close()


class LocalPool(ExecutorPool):
    """A fixed set of executors."""

    def __init__(self, executors: Sequence[Executor]) -> None:
        super().__init__()
        self._executors = executors
        self._new_executors = list(executors)

    @property
    def is_exhausted(self) -> bool:
        return bool(self._executors) and not any(executor.is_alive for executor in self._executors)

    def take_new_executors(self) -> list[Executor]:
        executors = self._new_executors
        self._new_executors = []
        return executors

    def close(self) -> None:
        for executor in self._executors:
            executor.stop()


class ProcessPool(LocalPool):
    """Child processes with `thread_count` threads each, assigned round-robin to `gpu_ids`."""

    def __init__(
        self,
        snapshot: PluginSnapshot,
        process_count: int,
        thread_count: int,
        gpu_ids: Sequence[str],
    ) -> None:
        self._shared_files = SharedFiles()
        executors = []
        for index in range(process_count):
            gpu_id = gpu_ids[index % len(gpu_ids)] if gpu_ids else None
            executors.append(ProcessExecutor(snapshot, self._shared_files, thread_count, gpu_id))
        super().__init__(executors)

    def close(self) -> None:
        super().close()
        self._shared_files.close()


def _format_executor_name(gpu_id: str | None) -> str:
    return "this machine" if gpu_id is None else f"GPU {gpu_id}"
