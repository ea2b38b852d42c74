"""The lock that gives one process the right to write a result directory.

An operating system lock (`flock`) on one file excludes other writers, and ends with its process.
Network file systems may reject that lock, or enforce it only within one machine. So the holder
also records itself in a second file, and verifies that record before each write.
"""

import errno
import json
import os
import socket
import uuid
from pathlib import Path
from typing import NamedTuple

import filelock
import psutil

from des.results import layout
from workloads.common.errors import InputError

_ENOTSUPP = 524  # internal to Linux, but NFS and Cray's DVS return it
_UNSUPPORTED_LOCK_ERRNOS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, _ENOTSUPP}


class _Holder(NamedTuple):
    """The record of the process that holds the lock. `token` is unique to one acquisition."""

    host: str
    pid: int
    has_os_lock: bool
    token: str


class DirectoryLock:
    """An exclusive, non-blocking lock on the result directory `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._holder_path = directory / layout.LOCK_HOLDER_FILE
        self._os_lock = filelock.FileLock(
            directory / layout.LOCK_FILE, thread_local=False, fallback_to_soft=False
        )
        self._holder: _Holder | None = None  # this process's record, while it holds the lock

    def acquire(self) -> None:
        """Take the lock, also from a process that is known to have ended.

        Raises:
            InputError: Another process holds the lock, or may still hold it.
        """
        has_os_lock = self._try_acquire_os_lock()
        if self._holder_path.exists():
            previous_holder = self._read_holder()
            if not _has_ended(previous_holder, has_os_lock):
                raise self._build_recorded_holder_error(previous_holder)
            self._holder_path.unlink(missing_ok=True)
        holder = _Holder(socket.gethostname(), os.getpid(), has_os_lock, uuid.uuid4().hex)
        try:
            with open(self._holder_path, "x") as file:
                json.dump(holder._asdict(), file)
        except FileExistsError:
            raise self._build_recorded_holder_error(self._read_holder()) from None
        self._holder = holder

    def verify(self) -> None:
        """Raise `InputError` if the lock was acquired, and has since been deleted or taken over."""
        if self._holder and self._read_holder() != self._holder:
            raise InputError(
                f"the lock {self._holder_path} was deleted or taken over by another process, so "
                "this study has stopped writing; run it again once no other process is writing",
                code="output_directory_lock_lost",
                key="out",
            )

    def release(self) -> None:
        """Release whatever `acquire` took, also if it raised."""
        try:
            if self._holder and self._read_holder() == self._holder:
                self._holder_path.unlink()
        finally:
            self._os_lock.release()

    def _try_acquire_os_lock(self) -> bool:
        """Take the operating system's lock. Return False if the file system has no such locks."""
        try:
            self._os_lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"another process is writing {self._directory}; wait until it has finished",
                code="output_directory_locked",
                key="out",
            ) from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED_LOCK_ERRNOS:
                raise
            return False
        return True

    def _read_holder(self) -> _Holder | None:
        """Return the recorded holder, or None if the record is missing or incomplete."""
        try:
            return _Holder(**json.loads(self._holder_path.read_bytes()))
        except FileNotFoundError, ValueError, TypeError:
            return None

    def _build_recorded_holder_error(self, holder: _Holder | None) -> InputError:
        process = f"process {holder.pid} on {holder.host}" if holder else "another process"
        return InputError(
            f"{self._directory} is locked by {process}, and the file system cannot tell whether "
            f"that is still running. If it is, wait until it has finished; otherwise delete "
            f"{self._holder_path} and run again",
            code="output_directory_locked",
            key="out",
        )


def _has_ended(holder: _Holder | None, has_os_lock: bool) -> bool:
    """Return whether the recorded `holder` has ended, given whether this process `has_os_lock`."""
    # A crash can truncate the record, but a live process may also be writing it.
    if holder is None:
        return has_os_lock
    if has_os_lock and holder.has_os_lock:
        return True
    return holder.host == socket.gethostname() and not psutil.pid_exists(holder.pid)
