"""The functions that a `DaskExecutor` submits to its Dask worker.

A worker runs a study's tasks in a child process, which with its files forms a session. So a run
cannot crash or pause the worker, sees no module of an earlier study, and does not share the global
random generator with Dask's threads, which draw from it.
"""

import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

lazy from distributed import Status, Worker, get_worker

from des.study.executors.child_process import ChildProcess
from des.study.executors.shared_files import SharedFile

CHECKPOINT_NAME = "checkpoint.npz"
CHUNK_BYTES = 2**23  # Dask warns of a task with over 10 MB of arguments.
_SESSION_POLL_SECONDS = 0.2


class SessionClosedError(Exception):
    """The worker does not have the session, as after a restart under the same address."""


class _Session(NamedTuple):
    child: ChildProcess
    directory: Path


_sessions: dict[str, _Session] = {}


def open_session(session_id: str, memory_limit: float) -> str:
    """Start a session, and return the path of its checkpoint.

    `session_id` must be the key of this Dask task. The session lasts until Dask releases that key,
    which it also does for a client that was killed.
    """
    worker = get_worker()
    # Dask deletes its local directory even if the worker is killed.
    directory = Path(tempfile.mkdtemp(prefix="des-", dir=worker.local_directory))
    child = ChildProcess(1, {}, str(directory), memory_limit)
    _sessions[session_id] = _Session(child, directory)
    threading.Thread(target=_close_when_released, args=(session_id, worker), daemon=True).start()
    return str(directory / CHECKPOINT_NAME)


def write_chunk(session_id: str, name: str, offset: int, chunk: bytes) -> None:
    """Append `chunk` to the file `name`, or start that file if `offset` is 0."""
    with open(_get_session(session_id).directory / name, "ab" if offset else "wb") as file:
        file.write(chunk)


def read_chunk(session_id: str, name: str, offset: int) -> bytes:
    with open(_get_session(session_id).directory / name, "rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def delete_checkpoint(session_id: str) -> None:
    (_get_session(session_id).directory / CHECKPOINT_NAME).unlink(missing_ok=True)


def advance_task(session_id: str, pickled_request: bytes | None, names: Sequence[str]) -> bytes:
    """Call `ChildProcess.advance` with the files `names`."""
    child, directory = _get_session(session_id)
    with ExitStack() as stack:
        files = [
            SharedFile(name, stack.enter_context(open(directory / name, "rb"))) for name in names
        ]
        return child.advance(pickled_request, files)


def _get_session(session_id: str) -> _Session:
    if session := _sessions.get(session_id):
        return session
    raise SessionClosedError


def _close_when_released(session_id: str, worker: Worker) -> None:
    while session_id in worker.state.tasks and worker.status is not Status.closed:
        time.sleep(_SESSION_POLL_SECONDS)
    child, directory = _sessions.pop(session_id)
    child.close()
    shutil.rmtree(directory, ignore_errors=True)
