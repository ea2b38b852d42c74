"""A child process that runs the tasks of one study, on this machine or under a Dask worker.

The parent's side treats requests and responses as bytes, and imports neither the simulator nor a
plug-in. A Dask worker therefore stays small, and keeps nothing of one study for the next.
"""

import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import IO, Any
lazy import msvcrt

lazy import psutil
lazy from loky.backend import get_context

from des.garbage_collection import reduce_collection_frequency
from des.simulation.versions import CODE_VERSION
from des.study.executors.shared_files import SharedFile, load_object, map_file
lazy from des.study.executors.task_runner import FailureKind, TaskFailure, TaskRunner

_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_POLL_SECONDS = 0.1
_START_LOCK = threading.Lock()


class ProcessDiedError(Exception):
    """The child process has ended, and the state of its task with it."""


class ChildProcess:
    """A `TaskRunner` in a child process. If that process dies, the next task gets a new one.

    The process is loky's, which does not import the user's `__main__` again. It is driven through
    a pipe, because loky's `ProcessPoolExecutor` is made for stateless calls: it restarts a worker
    whose memory has grown by 300 MB, which would lose a large simulation between two time slices.
    It also reports a dead worker's exit status only as text.

    Args:
        thread_count: The threads of BLAS and OpenMP.
        environment: Further environment variables.
        scratch_directory: Where plug-ins' files are put, if they are sent with the study.
        memory_limit: The process is killed if its private memory exceeds this many bytes.
    """

    def __init__(
        self,
        thread_count: int,
        environment: Mapping[str, str],
        scratch_directory: str | None = None,
        memory_limit: float = math.inf,
    ) -> None:
        self._environment = dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count))
        self._environment.update(environment)
        self._scratch_directory = scratch_directory
        self._memory_limit = memory_limit
        self._lock = threading.RLock()  # held while the process is started or killed
        self._is_closed = False
        self._start()

    def advance(self, pickled_request: bytes | None, files: Sequence[SharedFile]) -> bytes:
        """Run one time slice, and return the pickle of its `TaskResponse` or of an `OSError`.

        Args:
            pickled_request: The `TaskRequest` that starts a task, or None to continue it.
            files: With a request, the study's `PluginSnapshot` and the task's dataset.

        Raises:
            ProcessDiedError: The process has died, or was killed.
        """
        with self._lock:
            if pickled_request and not self._is_closed and self._process.exitcode is not None:
                self._start()
        try:
            self._connection.send((pickled_request, [name for name, _ in files]))
            for _, file in files:
                _send_file(self._connection, file, self._process.pid)
            self._wait_for_response()
            should_restart = self._connection.recv()
            response = self._connection.recv_bytes()
        except EOFError, OSError, RuntimeError:  # The last is for a file that was not received.
            self._process.join(_POLL_SECONDS)
            self._kill()
            raise ProcessDiedError(
                f"its process died with status {self._process.exitcode}, perhaps out of memory"
            ) from None
        if should_restart:
            self._kill()
        return response

    def close(self) -> None:
        """Kill the process. This may be called while another thread is in `advance`."""
        self._is_closed = True
        self._kill()

    def _start(self) -> None:
        """Start a new process, and set `_process` and `_connection` to it."""
        self._connection, child_connection = multiprocessing.Pipe()
        self._process = get_context("loky").Process(
            target=_serve_requests,
            args=(child_connection, os.getpid(), CODE_VERSION, self._scratch_directory),
            env=self._environment,
            daemon=True,  # Otherwise a Dask worker that shuts down would wait for it.
        )
        with child_connection, _START_LOCK, _allow_children(), _block_sigint():
            self._process.start()

    def _wait_for_response(self) -> None:
        while not self._connection.poll(_POLL_SECONDS):
            if self._process.exitcode is not None:  # A child of its own may hold the pipe open.
                raise EOFError
            if self._memory_limit < math.inf and self._measure_memory() > self._memory_limit:
                self._kill()
                raise ProcessDiedError(
                    f"it used over the {self._memory_limit / 1e9:.2f} GB that its Dask worker's "
                    "memory limit leaves; start the workers with a higher --memory-limit"
                )

    def _measure_memory(self) -> int:
        """Return the resident bytes of the process. On Linux that is without mapped files."""
        try:
            usage = psutil.Process(self._process.pid).memory_info()
        except psutil.NoSuchProcess:
            return 0
        return int(usage.rss - getattr(usage, "shared", 0))

    def _kill(self) -> None:
        """Kill the process and its descendants, and wait until it has ended."""
        with self._lock:
            if self._process.exitcode is not None:
                return
            with suppress(psutil.NoSuchProcess):
                child = psutil.Process(self._process.pid)
                for process in [*child.children(recursive=True), child]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._process.join()


@contextmanager
def _allow_children() -> Iterator[None]:
    """Let this process start a child even if it is daemonic, as a Dask worker under a nanny is.

    `multiprocessing` forbids that to prevent orphans, and this child exits with its parent.
    """
    process = multiprocessing.current_process()
    is_daemon = process.daemon
    process.daemon = False
    try:
        yield
    finally:
        process.daemon = is_daemon


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Block SIGINT in this thread. A child inherits the mask, so Ctrl-C reaches only its parent."""
    if os.name != "posix":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _send_file(connection: Connection, file: IO[bytes], pid: int) -> None:
    handle = file.fileno()
    if sys.platform == "win32":
        handle = msvcrt.get_osfhandle(handle)
    reduction.send_handle(connection, handle, pid)


# The rest of this module runs in the child.


def _receive_file(connection: Connection) -> IO[bytes]:
    handle = reduction.recv_handle(connection)
    if sys.platform == "win32":
        handle = msvcrt.open_osfhandle(handle, os.O_RDONLY)
    return open(handle, "rb", buffering=0)


class _RequestHandler:
    """Unpickles requests and runs them, in the state that the study's plug-ins need."""

    def __init__(self, parent_code_version: str, scratch_directory: str | None) -> None:
        self._parent_code_version = parent_code_version
        self._scratch_directory = scratch_directory
        self._runner = TaskRunner()
        self._objects: dict[str, Any] = {}  # by the name of their shared file
        self._snapshot: Any = None

    def advance(self, pickled_request: bytes | None, files: list[SharedFile]) -> object:
        """Return the `TaskResponse` to a call of `ChildProcess.advance`, or its `OSError`."""
        if self._parent_code_version != CODE_VERSION:
            return TaskFailure(
                FailureKind.EXCEPTION,
                f"the installed dude-des has changed from {self._parent_code_version} to "
                f"{CODE_VERSION} since it was imported; restart Python, and any Dask workers",
            )
        try:
            if pickled_request:
                self._snapshot = self._load(files[0])
            with self._snapshot.activate(self._scratch_directory):
                request = pickle.loads(pickled_request) if pickled_request else None
                dataset = self._load(files[1]) if request else None
                try:
                    return self._runner.advance(request, dataset)
                except OSError as error:  # A checkpoint could not be written.
                    return error
        except (Exception, SystemExit) as error:  # Unpickling runs the plug-ins' code.
            return TaskFailure.from_error(error)

    def _load(self, shared_file: SharedFile) -> Any:  # noqa: ANN401
        if shared_file.name not in self._objects:
            self._objects[shared_file.name] = load_object(map_file(shared_file.file))
        return self._objects[shared_file.name]


def _serve_requests(
    connection: Connection, parent_pid: int, parent_code_version: str, scratch_directory: str | None
) -> None:
    """Answer the calls of a `ChildProcess` until it disconnects. This is the child's main."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reduce_collection_frequency()
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    multiprocessing.current_process().daemon = False  # A plug-in may start processes.
    handler = _RequestHandler(parent_code_version, scratch_directory)
    with suppress(EOFError, ConnectionError):
        while True:
            pickled_request, names = connection.recv()
            files = [SharedFile(name, _receive_file(connection)) for name in names]
            response = handler.advance(pickled_request, files)
            for _, file in files:
                file.close()
            failure_kind = response.kind if isinstance(response, TaskFailure) else None
            connection.send(failure_kind is FailureKind.GPU_CONTEXT_CORRUPTED)
            connection.send(response)


def _exit_with_parent(parent_pid: int) -> None:
    """Exit once the parent has died, since an orphan could write into a resumed directory.

    This polls, because loky gives a child no sentinel for `multiprocessing.parent_process()`.
    """
    while os.getppid() == parent_pid:
        time.sleep(_POLL_SECONDS)
    os._exit(1)
