"""The reader of text for byte-level language modeling, where each byte's target is the next."""

import hashlib
from pathlib import Path

import numpy as np

from workloads.common.errors import InputError
from workloads.data.base import LoadOptions
from workloads.data.dataset import Dataset, DataSplit, SourceShape
from workloads.io import limits
from workloads.io.files import list_files, read_text
from workloads.io.name_matching import find_column_indices


def read_text_dataset(path: Path, context_length: int, options: LoadOptions) -> Dataset:
    """Cut the file or directory `path` into rows of `context_length` bytes.

    Rows do not overlap, so that no input is in both the training and the test split.
    """
    if not options.allows_any_shape:
        raise InputError(
            f"{path}: text data needs a custom model; use the workload `torch`",
            code="unsupported_data",
        )
    if options.site_column is not None:
        find_column_indices([options.site_column], ["file"], path)  # raises for any other name
    texts = _read_texts(path, context_length)

    inputs = []
    targets = []
    for text in texts.values():
        byte_count = (len(text) - 1) // context_length * context_length
        inputs.append(text[:byte_count].reshape(-1, context_length))
        targets.append(text[1 : byte_count + 1].reshape(-1, context_length))
    sites = None
    if options.site_column:
        sites = np.repeat(np.array(list(texts), object), [len(rows) for rows in inputs])
    return Dataset(
        DataSplit(np.concatenate(inputs), np.concatenate(targets), sites),
        None,
        _hash_texts(texts, include_names=bool(options.site_column)),
        source_shape=SourceShape((context_length,), (context_length,)),
    )


def _hash_texts(texts: dict[str, np.ndarray], include_names: bool) -> str:
    """Return the SHA-256 of `texts`. File names matter only if they are the sites."""
    digest = hashlib.sha256()
    for name, text in texts.items():
        digest.update(repr((name if include_names else "", len(text))).encode())
        digest.update(text.data)
    return digest.hexdigest()


def _read_texts(path: Path, context_length: int) -> dict[str, np.ndarray]:
    """Return each file's UTF-8 bytes by name, with LF line endings and no byte order mark."""
    texts = {}
    total_bytes = 0
    for name, file in _list_files(path).items():
        content = read_text(file).encode()
        if len(content) <= context_length:
            raise InputError(
                f"{file}: {len(content):,} bytes are too few for one row with a `context` of "
                f"{context_length:,}; lower `context`, or remove the file",
                code="text_too_short",
            )
        total_bytes += len(content)
        limits.check_limit(path, total_bytes, limits.MAX_BYTES, "bytes")
        texts[name] = np.frombuffer(content, np.uint8)
    return texts


def _list_files(path: Path) -> dict[str, Path]:
    """Return the file `path`, or the non-hidden files under it, sorted by relative name."""
    if not path.is_dir():
        return {path.name: path}
    files = list_files(path)
    if not files:
        raise InputError(f"{path}: the directory has no files", code="empty_directory")
    return dict(sorted(files.items()))
