"""Reading files, with transparent decompression, size limits, and failures as `InputError`."""

import bz2
import gzip
import hashlib
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from workloads.common.errors import InputError, format_suggestion
from workloads.io import limits

DECOMPRESSING_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".zip")
_CHUNK_BYTES = 2**20


@contextmanager
def wrap_read_errors(path: Path, *, allows_directory: bool = False) -> Iterator[None]:
    """Validate `path`, and convert a failure to read it in the block to an `InputError`."""
    try:
        if not (allows_directory and path.is_dir()):
            _validate_file(path)
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if strerror := getattr(error, "strerror", None):
            raise InputError(
                f"{path}: cannot be read: {strerror}", code="unreadable_file"
            ) from error
        raise InputError(
            f"{path}: cannot be read: corrupt or truncated ({error}); copy it again",
            code="corrupt_file",
        ) from error
    except UnicodeDecodeError:
        raise InputError(
            f"{path}: not UTF-8 text; save the file as UTF-8, or if it is compressed or Parquet, "
            "give it the suffix .gz, .bz2, .xz or .parquet",
            code="invalid_encoding",
        ) from None
    except MemoryError as error:
        raise make_out_of_memory_error(path) from error


def make_out_of_memory_error(location: object) -> InputError:
    return InputError(
        f"{location}: does not fit in memory; use a subset of the data", code="out_of_memory"
    )


def _validate_file(path: Path) -> None:
    """Raise an `InputError` unless `path` is a regular file of at most `MAX_BYTES`."""
    if not path.exists():
        names = sorted(os.listdir(path.parent)) if path.parent.is_dir() else []
        hint = format_suggestion(path.name, names) if names else "check the directory name"
        raise InputError(f"{path}: no such file; {hint}", code="file_not_found")
    if not path.is_file():  # reading a pipe or a device could block indefinitely
        raise InputError(
            f"{path}: not a regular file; give the path of the file itself", code="not_a_file"
        )
    limits.check_limit(path, path.stat().st_size, limits.MAX_BYTES, "bytes")


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a compression suffix."""
    is_compressed = path.suffix.lower() in DECOMPRESSING_OPENERS
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def list_files(directory: Path, hidden_prefixes: tuple[str, ...] = (".",)) -> dict[str, Path]:
    """Return the files under `directory` by relative name, enforcing `MAX_FILES`.

    Files and directories whose names start with one of `hidden_prefixes` are skipped.
    """

    def raise_unreadable(error: OSError) -> None:
        message = f"{error.filename}: cannot be read: {error.strerror}"
        raise InputError(message, code="unreadable_file") from error

    paths = {}
    entries = directory.walk(on_error=raise_unreadable, follow_symlinks=True)
    for parent, directory_names, file_names in entries:
        directory_names[:] = [n for n in directory_names if not n.startswith(hidden_prefixes)]
        for name in file_names:
            if not name.startswith(hidden_prefixes):
                paths[(parent / name).relative_to(directory).as_posix()] = parent / name
        limits.check_limit(directory, len(paths), limits.MAX_FILES, "files")
    return paths


@contextmanager
def open_file(path: Path, mode: str = "rb", encoding: str | None = None) -> Iterator[IO[Any]]:
    """Open `path` for reading, and decompress it if its suffix is a compression format's."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"{path}: workbooks and ZIP archives are not supported; export as CSV, or extract it",
            code="unsupported_format",
        )
    opener = DECOMPRESSING_OPENERS.get(suffix, open)
    with wrap_read_errors(path), opener(path, mode, encoding=encoding) as file:
        yield file


def open_text(path: Path) -> AbstractContextManager[IO[str]]:
    """Open `path` as UTF-8 text with universal newlines, skipping a byte order mark."""
    return open_file(path, "rt", encoding="utf-8-sig")


def iter_chunks(path: Path) -> Iterator[bytes]:
    """Yield the decompressed content of `path` in chunks, enforcing `MAX_BYTES`."""
    with open_file(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            limits.check_limit(path, file.tell(), limits.MAX_BYTES, "bytes once decompressed")
            yield chunk


def count_lines(path: Path, on_chunk: Callable[[bytes], None] | None = None) -> int:
    """Count the lines of `path`, ended by LF, CRLF or CR, enforcing `MAX_BYTES` and `MAX_ROWS`.

    The file is streamed, so that one over a limit is rejected before it takes any memory.
    `on_chunk` receives each chunk, which saves the caller a second pass.
    """
    line_count = 0
    last_byte = b"\n"
    for chunk in iter_chunks(path):
        if on_chunk:
            on_chunk(chunk)
        # NumPy is faster here than `bytes.count`.
        line_count += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
        if b"\r" in chunk:
            line_count += chunk.count(b"\r") - chunk.count(b"\r\n")
        if last_byte + chunk[:1] == b"\r\n":  # a CRLF across two chunks was counted twice
            line_count -= 1
        limits.check_limit(path, line_count - 1, limits.MAX_ROWS, "rows")  # minus a header
        last_byte = chunk[-1:]
    return line_count if last_byte in b"\r\n" else line_count + 1


def read_bytes(path: Path) -> bytearray:
    """Return the decompressed content of `path`."""
    return bytearray().join(iter_chunks(path))


def read_text(path: Path) -> str:
    """Return the decompressed content of `path` as text."""
    count_lines(path)  # enforces the limits before the file is loaded
    with open_text(path) as file:
        return file.read()


def hash_files(*paths: Path) -> str:
    """Return the SHA-256 of the concatenated bytes of `paths`, without decompressing them."""
    digest = hashlib.sha256()
    for path in paths:
        with wrap_read_errors(path), path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
