"""The files that a plug-in's options name: their checksums, and their copies on other machines."""

import copy
import dataclasses
import hashlib
import os
import socket
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple, NewType

from pydantic import BaseModel

from workloads.common.errors import InputError

OutputPath = NewType("OutputPath", Path)
OutputPath.__doc__ = """The annotation of a plug-in's option that names a file which it writes.

A file that any other option names is an input, whose contents are part of the run's id.
"""
OUTPUT_PATH_HINT = "if the plug-in writes that file, annotate the option as `des.OutputPath`"

_MAX_SENT_BYTES = 2**30  # in total; a Dask worker must have its own copy of further files
_DIRECTORY_CHECK_SECONDS = 10  # the minimum interval, since listing a directory may be slow

# The path of this process's copy, by the path in an option. Only a Dask worker has entries.
relocated_paths: dict[str, str] = {}


class OptionFile(NamedTuple):
    """An input file or directory, with the `path` that the plug-in's `option` has."""

    option: str
    path: str
    checksum: str


class OptionFiles:
    """The input files of a study's plug-ins, with their checksums at its start."""

    def __init__(self) -> None:
        self._files: dict[str, OptionFile] = {}  # by path
        self._next_check_at = 0.0

    def add(self, file: OptionFile) -> None:
        self._files.setdefault(file.path, file)

    def check(self) -> None:
        """Raise `InputError` if a file differs in this process."""
        is_due = time.monotonic() >= self._next_check_at
        for file in self._files.values():
            path = relocated_paths.get(file.path, file.path)
            if not is_due and os.path.isdir(path):
                continue
            if compute_path_checksum(path) != file.checksum:
                raise InputError(
                    f"{file.option}: {os.path.abspath(path)} on {socket.gethostname()} is missing, "
                    f"or differs from the file at the start of the study; {OUTPUT_PATH_HINT}",
                    code="option_file_changed",
                    key=file.option,
                )
        if is_due:
            self._next_check_at = time.monotonic() + _DIRECTORY_CHECK_SECONDS

    def read_contents(self) -> dict[str, dict[str, bytes]]:
        """Return the bytes to send to another machine, by path and by key of `_list_files`."""
        contents = {}
        remaining_bytes = _MAX_SENT_BYTES
        for path in self._files:
            files = _list_files(path)
            size = sum(file.stat().st_size for file in files.values())
            # A bare word may be a file's name by coincidence, so it is never replaced by a path.
            if size <= remaining_bytes and path != Path(path).stem:
                remaining_bytes -= size
                contents[path] = {name: file.read_bytes() for name, file in files.items()}
        return contents

    def relocate(self, contents: dict[str, dict[str, bytes]], directory: Path) -> None:
        """Write to `directory` those `contents` that this machine lacks, for options to name."""
        for index, (path, files) in enumerate(contents.items()):
            if compute_path_checksum(path) == self._files[path].checksum:
                continue
            root = directory / f"option-file-{index}" / Path(path).name
            for name, content in files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(content)
            relocated_paths[path] = str(root)


def map_leaves(value: object, function: Callable[[object], object]) -> object:
    """Copy the containers and records in `value`, and apply `function` to everything else."""
    if type(value) is list or type(value) is tuple or type(value) is set:
        return type(value)(map_leaves(item, function) for item in value)
    if type(value) is dict:
        return {key: map_leaves(item, function) for key, item in value.items()}
    is_record = isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))
    if is_record and hasattr(value, "__dict__"):
        record = copy.copy(value)
        vars(record).update({key: map_leaves(item, function) for key, item in vars(value).items()})
        return record
    return function(value)


def list_leaves(value: object) -> list[object]:
    leaves: list[object] = []
    map_leaves(value, leaves.append)
    return leaves


def relocate_path(value: object) -> object:
    """Return the path of the local copy if `value` is a relocated path, and else `value`."""
    if isinstance(value, str | Path) and str(value) in relocated_paths:
        return type(value)(relocated_paths[str(value)])
    return value


def _list_files(path: str) -> dict[str, Path]:
    """Return the file `path` under the key ".", or a directory's visible files by relative path."""
    root = Path(os.path.expanduser(path))
    if os.path.isfile(root):
        return {".": root}
    files = {file.relative_to(root): file for file in root.glob("**/*", recurse_symlinks=True)}
    return {
        name.as_posix(): file
        for name, file in sorted(files.items())
        if file.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts)
    }


def compute_path_checksum(path: str) -> str:
    """Return a checksum of the contents of the file or directory `path`, which may be missing."""
    checksums = {}
    for name, file in _list_files(path).items():
        status = file.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        checksums[name] = _compute_file_checksum(file.absolute(), version)
    return hashlib.sha256(repr(checksums).encode()).hexdigest()


@cache
def _compute_file_checksum(path: Path, version: tuple[int, ...]) -> str:
    """Return the SHA-256 of a file. `version` is only a part of the cache key."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", code="unreadable_file") from None
