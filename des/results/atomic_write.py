"""Atomic file replacement: neither a concurrent reader nor a crash leaves a partial file."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from des.results import layout

# The delays between the attempts of `retry_while_in_use`: about 40 seconds in all.
_RETRY_DELAYS_SECONDS = [0.01, 0.02, 0.05, 0.1, 0.2, *[0.5] * 80]
# Windows cannot open a directory, and some network file systems cannot sync one.
_UNSUPPORTED_SYNC_ERRNOS = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP}


@contextmanager
def open_atomic(path: Path, temporary_directory: Path | None = None) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success, and is deleted on an exception.

    It is created in `temporary_directory`, by default beside `path`. The replacement survives a
    power failure only after `sync_path(path.parent)`.
    """
    temporary_path = (temporary_directory or path.parent) / layout.get_temporary_name(path.name)
    try:
        with open(temporary_path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        retry_while_in_use(lambda: os.replace(temporary_path, path))
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def write_atomic(path: Path, content: bytes | str, temporary_directory: Path | None = None) -> None:
    """Replace `path` with `content`, as `open_atomic` does. Text is encoded as UTF-8."""
    with open_atomic(path, temporary_directory) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def delete_file(path: Path) -> None:
    """Delete `path` if it exists, once no other process has it open."""
    retry_while_in_use(lambda: path.unlink(missing_ok=True))


def retry_while_in_use(operation: Callable[[], object]) -> None:
    """Call `operation`, which renames or deletes a file, and retry it after a `PermissionError`.

    Windows and its file servers raise that error while another process has the file open.
    """
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            operation()
        except PermissionError:
            time.sleep(delay)
        else:
            return
    operation()


def sync_path(path: Path) -> None:
    """Flush a file's contents or a directory's entries to the disk, where the system allows it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_SYNC_ERRNOS:
            raise
