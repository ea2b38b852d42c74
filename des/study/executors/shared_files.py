"""Passing large objects, such as datasets, to child processes through memory-mapped files.

A file holds a pickle, then its out-of-band buffers, then their positions as JSON, then the length
of that JSON. Only files that a study has just written are loaded.
"""

import json
import mmap
import os
import pickle
import struct
import tempfile
import threading
from typing import IO, Any, NamedTuple

lazy import cloudpickle  # pickles classes from a script or notebook by value

from workloads.common.errors import CodedError

_BUFFER_ALIGNMENT = 64
_INDEX_LENGTH = struct.Struct("<Q")


class SharedFile(NamedTuple):
    """The open `file` of one object. `name` identifies that object within its study."""

    name: str
    file: IO[bytes]


class SharedFiles:
    """Writes each object once. The files have no path, so not even a kill leaves them behind."""

    def __init__(self) -> None:
        # By the object's `id`. Holding the object keeps that unique.
        self._entries: dict[int, tuple[object, SharedFile]] = {}
        self._lock = threading.Lock()

    def ensure_file(self, value: object) -> SharedFile:
        """Return the file of `value`, which the first call writes."""
        with self._lock:
            if id(value) not in self._entries:
                shared_file = SharedFile(f"object{len(self._entries)}", _write_object(value))
                self._entries[id(value)] = (value, shared_file)
            return self._entries[id(value)][1]

    def close(self) -> None:
        for _, shared_file in list(self._entries.values()):
            shared_file.file.close()


def map_file(file: IO[bytes]) -> memoryview:
    """Return the contents of `file` as a copy-on-write mapping, which outlives `file`."""
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def load_object(content: memoryview) -> Any:  # noqa: ANN401
    """Return the object in the `content` of a shared file. Its arrays are views of `content`."""
    index_end = len(content) - _INDEX_LENGTH.size
    [index_length] = _INDEX_LENGTH.unpack_from(content, index_end)
    spans = json.loads(bytes(content[index_end - index_length : index_end]))
    return pickle.loads(content, buffers=[content[start:stop] for start, stop in spans])


def _write_object(value: object) -> IO[bytes]:
    """Return a new temporary file that contains `value`."""
    buffers: list[pickle.PickleBuffer] = []
    spans = []
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        cloudpickle.dump(value, file, protocol=5, buffer_callback=buffers.append)
        for buffer in buffers:
            start = file.seek(-file.tell() % _BUFFER_ALIGNMENT, os.SEEK_CUR)
            file.write(buffer.raw())
            spans.append((start, file.tell()))
        index = json.dumps(spans).encode()
        file.write(index + _INDEX_LENGTH.pack(len(index)))
        file.flush()
    except OSError as error:
        raise CodedError(
            f"cannot write the data for other processes to {tempfile.gettempdir()}: "
            f"{error.strerror}; set the environment variable TMPDIR to another directory",
            code="temporary_directory_unwritable",
        ) from None
    return file
