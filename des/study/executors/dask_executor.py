"""Executors on a Dask cluster: one per worker, as workers join and leave."""

import math
import pickle
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

lazy import cloudpickle
lazy from distributed import Client, Future, KilledWorker

from des.results.atomic_write import open_atomic
from des.simulation.task import TaskUpdate
from des.simulation.versions import CODE_VERSION, get_code_version
from des.study.async_threads import start_daemon_thread
from des.study.executors import dask_worker
from des.study.executors.base import DaskScheduler, Executor, ExecutorPool
from des.study.executors.child_process import ProcessDiedError
from des.study.executors.shared_files import SharedFiles, map_file
from des.study.executors.task_runner import FailureKind, TaskFailure, TaskRequest, TaskResponse
from workloads.common.errors import InputError
from workloads.data import Dataset
from workloads.plugins.state import PluginSnapshot

JOIN_TIMEOUT_SECONDS = 15.0
_CONNECT_TIMEOUT_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 1
_RESULT_POLL_SECONDS = 0.1


class _WorkerLostError(Exception):
    """The worker has left the cluster, or cannot be reached."""


class _RemoteError(Exception):
    """A call has raised its `__cause__` on the worker."""


class DaskExecutor(Executor):
    """Runs tasks in a session on the Dask worker at `address`, one Dask call per time slice.

    The worker needs no access to the study's files. Data and checkpoints are copied in chunks,
    so that they take none of its memory.
    """

    def __init__(
        self,
        client: Client,
        address: str,
        memory_limit: float,
        snapshot: PluginSnapshot,
        shared_files: SharedFiles,
    ) -> None:
        super().__init__(_format_worker_name(address), memory_limit)
        self._client = client
        self._address = address
        self._snapshot = snapshot
        self._shared_files = shared_files
        self._session_id = ""
        self._session: Future | None = None
        self._uploaded_names: set[str] = set()
        self._checkpoint_path = Path()  # of the current task, in the result directory
        self._remote_checkpoint_path = ""

    def advance(
        self, request: TaskRequest | None = None, dataset: Dataset | None = None
    ) -> TaskResponse:
        loss_kind = FailureKind.NOT_STARTED
        try:
            arguments = self._prepare_task(request, dataset) if request else (None, [])
            loss_kind = FailureKind.EXECUTOR_LOST
            response: TaskResponse | OSError = pickle.loads(
                self._call(dask_worker.advance_task, *arguments)
            )
            if isinstance(response, TaskUpdate) and response.has_checkpoint:
                self._download_checkpoint()
        except _WorkerLostError:
            self.stop()
            return TaskFailure(loss_kind, f"{self.name} was lost")
        except _RemoteError as error:
            cause = error.__cause__
            assert cause
            if isinstance(cause, ProcessDiedError):
                return TaskFailure(FailureKind.PROCESS_DIED, str(cause))
            return TaskFailure.from_error(cause)
        # An `OSError` is about the worker's disk, so it does not end the study.
        return TaskFailure.from_error(response) if isinstance(response, OSError) else response

    def stop(self) -> None:
        self.is_alive = False
        self._session = None  # Dask releases the key, which closes the session.

    def _prepare_task(
        self, request: TaskRequest, dataset: Dataset | None
    ) -> tuple[bytes, list[str]]:
        """Copy what `request` needs to the worker, and return the arguments of `advance_task`."""
        if self._session is None:
            self._open_session()
        files = [self._shared_files.ensure_file(value) for value in (self._snapshot, dataset)]
        for name, file in files:
            if name not in self._uploaded_names:
                self._upload_file(name, file)
                self._uploaded_names.add(name)

        self._call(dask_worker.delete_checkpoint)
        self._checkpoint_path = Path(request.checkpoint_path)
        if self._checkpoint_path.exists():
            with self._checkpoint_path.open("rb") as file:
                self._upload_file(dask_worker.CHECKPOINT_NAME, file)
        remote_request = replace(request, checkpoint_path=self._remote_checkpoint_path)
        return cloudpickle.dumps(remote_request), [name for name, _ in files]

    def _open_session(self) -> None:
        self._session_id = f"des-session-{uuid.uuid4().hex}"
        session = self._submit(dask_worker.open_session, self.memory_limit, key=self._session_id)
        self._remote_checkpoint_path = self._wait_for_result(session)
        self._session = session

    def _upload_file(self, name: str, file: IO[bytes]) -> None:
        content = map_file(file)  # Other executors may be reading the same `file`.
        for offset in range(0, len(content), dask_worker.CHUNK_BYTES):
            chunk = bytes(content[offset : offset + dask_worker.CHUNK_BYTES])
            self._call(dask_worker.write_chunk, name, offset, chunk)

    def _download_checkpoint(self) -> None:
        with open_atomic(self._checkpoint_path) as file:
            while True:
                chunk = self._call(dask_worker.read_chunk, dask_worker.CHECKPOINT_NAME, file.tell())
                file.write(chunk)
                if len(chunk) < dask_worker.CHUNK_BYTES:
                    break

    def _call(self, function: Callable[..., object], *args: object) -> Any:  # noqa: ANN401
        return self._wait_for_result(self._submit(function, *args))

    def _submit(
        self, function: Callable[..., object], *args: object, key: str | None = None
    ) -> Future:
        """Submit `function` to the worker, with the session's id before `args`."""
        try:
            return self._client.submit(
                function, self._session_id, *args, key=key, workers=[self._address], pure=False
            )
        except Exception as error:  # The client has lost the Dask scheduler.
            raise _WorkerLostError from error

    def _wait_for_result(self, future: Future) -> Any:  # noqa: ANN401
        """Return the result of `future`, unless the executor is stopped first."""
        # A timeout of `Future.result` would also abort the transfer of a large result.
        result = start_daemon_thread(future.result)
        while self.is_alive and not result.done():
            wait([result], _RESULT_POLL_SECONDS)
        if not self.is_alive:
            with suppress(Exception):  # The cluster may have shut down.
                future.cancel()
            raise _WorkerLostError
        error = result.exception()
        if error is None:
            return result.result()
        is_lost = isinstance(error, KilledWorker | dask_worker.SessionClosedError)
        if is_lost or future.status != "error":
            raise _WorkerLostError from error
        raise _RemoteError from error


class _WorkerMemory(NamedTuple):
    """A worker's memory limit, and the part that the worker's own process leaves to a task."""

    limit: float
    free_bytes: float


class DaskPool(ExecutorPool):
    """The workers of a Dask cluster that run this version of dude-des and have enough memory.

    It opens a separate client, so the user's client may be asynchronous and is never modified.
    """

    def __init__(self, scheduler: DaskScheduler, snapshot: PluginSnapshot) -> None:
        super().__init__(JOIN_TIMEOUT_SECONDS)
        if isinstance(scheduler, str):
            self._address = scheduler
            security = None
        else:
            self._address = scheduler.scheduler.address
            security = scheduler.security
        self._client = _connect_client(self._address, security)
        self._snapshot = snapshot
        self._shared_files = SharedFiles()
        self._required_bytes = 0.0
        self._has_found_usable_worker = False
        self._executors: dict[str, DaskExecutor] = {}  # by worker address
        self._code_versions: dict[str, str | Exception] = {}  # by worker address

    @property
    def is_exhausted(self) -> bool:
        return False  # Workers may join at any time.

    def validate_cluster(self, required_bytes: float) -> None:
        """Make the pool offer only workers with `required_bytes` of memory for a task.

        Raises:
            InputError: The Dask scheduler has another version, or no present worker is usable.
        """
        self._required_bytes = required_bytes
        try:
            version = self._client.run_on_scheduler(get_code_version)
        except (ImportError, AttributeError) as error:
            version = error
        if version != CODE_VERSION:
            raise _build_version_error(f"the Dask scheduler {self._address}", version)
        self._find_usable_workers()

    def take_new_executors(self) -> list[Executor]:
        workers = self._find_usable_workers()
        for address, executor in self._executors.items():
            if address not in workers:
                executor.stop()
        executors = {
            address: executor for address, executor in self._executors.items() if executor.is_alive
        }
        new_executors = {
            address: DaskExecutor(
                self._client, address, memory.free_bytes, self._snapshot, self._shared_files
            )
            for address, memory in workers.items()
            if address not in executors
        }
        self._executors = executors | new_executors
        return list(new_executors.values())

    def close(self) -> None:
        for executor in self._executors.values():
            executor.stop()
        with suppress(Exception):  # The cluster may have shut down.
            self._client.close(timeout=_CLOSE_TIMEOUT_SECONDS)
        self._shared_files.close()

    def _find_usable_workers(self) -> dict[str, _WorkerMemory]:
        """Return the usable workers by address, and update `exclusions` and `waiting_for`.

        Raises:
            InputError: There are workers, but none has been usable so far.
        """
        workers = self._client.scheduler_info(n_workers=-1).get("workers", {})
        if self._client.status != "running":
            raise ConnectionError(f"lost the Dask scheduler at {self._address}")
        # Any other worker is shutting down, or is paused because other work fills its memory.
        running_workers = {
            address: _get_worker_memory(info)
            for address, info in workers.items()
            if info["status"] == "running"
        }
        self._update_code_versions(running_workers)
        usable_workers = {}
        errors = {}
        for address in sorted(running_workers.keys() & self._code_versions):
            if error := self._find_worker_error(address, running_workers[address]):
                errors[_format_worker_name(address)] = error
            else:
                usable_workers[address] = running_workers[address]

        self._has_found_usable_worker |= bool(usable_workers)
        if errors and not self._has_found_usable_worker:
            raise next(iter(errors.values()))
        self.exclusions = self.exclusions | {name: str(error) for name, error in errors.items()}
        if usable_workers:
            self.waiting_for = None
        else:
            self.waiting_for = f"a worker to join the Dask scheduler at {self._address}"
            if errors:
                self.waiting_for += f": {next(iter(errors.values()))}"
            elif any(info["status"] == "paused" for info in workers.values()):
                self.waiting_for += ", or for a paused one to free its memory"
        return usable_workers

    def _update_code_versions(self, addresses: Collection[str]) -> None:
        """Ask the new ones of `addresses` for their version, and forget the workers that left."""
        versions = {
            address: version
            for address, version in self._code_versions.items()
            if address in addresses
        }
        if new_addresses := [address for address in addresses if address not in versions]:
            replies = self._client.run(get_code_version, workers=new_addresses, on_error="return")
            # An `OSError` is a failed connection, so that worker is asked again.
            versions |= {
                address: reply
                for address, reply in replies.items()
                if not isinstance(reply, OSError)
            }
        self._code_versions = versions

    def _find_worker_error(self, address: str, memory: _WorkerMemory) -> InputError | None:
        """Return why the worker at `address` cannot run the study, if it cannot."""
        name = _format_worker_name(address)
        if self._code_versions[address] != CODE_VERSION:
            return _build_version_error(name, self._code_versions[address])
        if address not in self._executors and memory.free_bytes < self._required_bytes:
            return InputError(
                f"{name} has a memory limit of {memory.limit / 1e9:.2f} GB, of which "
                f"{memory.free_bytes / 1e9:.2f} GB is free, and a run needs about "
                f"{self._required_bytes / 1e9:.2f} GB; start the workers with a higher "
                "--memory-limit, or use fewer simulated workers or a smaller model",
                code="out_of_memory",
                key="scheduler",
            )
        return None


def _connect_client(address: str, security: object) -> Client:
    try:
        client_class = Client  # This triggers the lazy import.
    except ImportError:
        raise InputError(
            "--scheduler needs Dask: pip install 'dask[distributed]'",
            code="missing_dependency",
            key="scheduler",
        ) from None
    try:
        return client_class(
            address, security=security, set_as_default=False, timeout=_CONNECT_TIMEOUT_SECONDS
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot reach a Dask scheduler at {address}: {error}",
            code="scheduler_unreachable",
            key="scheduler",
        ) from None


def _get_worker_memory(info: dict[str, Any]) -> _WorkerMemory:
    """Return the memory of the worker whose entry in `Client.scheduler_info` is `info`."""
    limit = info["memory_limit"] or math.inf
    return _WorkerMemory(limit, max(limit - info["metrics"]["memory"], 0))


def _build_version_error(subject: str, version: object) -> InputError:
    """Return the error for `subject`, whose `get_code_version` returned or raised `version`."""
    actual = f"dude-des {version}" if isinstance(version, str) else "an older dude-des, or none"
    return InputError(
        f"{subject} has {actual}, but this process has dude-des {CODE_VERSION}; "
        "install the same code there, and restart it",
        code="version_mismatch",
        key="scheduler",
    )


def _format_worker_name(address: str) -> str:
    return f"the Dask worker {address}"
