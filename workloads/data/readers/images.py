"""Readers of scikit-learn's digits, the IDX files of MNIST and Fashion-MNIST, and CIFAR-10."""

import io
import math
import os
import struct
import tarfile
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

import numpy as np

from workloads.common.errors import InputError
from workloads.data.dataset import Dataset, DataSplit
from workloads.data.readers import download
from workloads.io.files import hash_files, read_bytes

_IDX_UINT8_TYPE = 0x08
_IDX_FIELD_BYTES = 4  # of the magic number, and of each dimension's size

_CIFAR_BATCH_FILES = (*(f"data_batch_{index}.bin" for index in range(1, 6)), "test_batch.bin")
_CIFAR_IMAGE_SHAPE = (3, 32, 32)
_CIFAR_RECORD_BYTES = 1 + math.prod(_CIFAR_IMAGE_SHAPE)
_CIFAR_MAX_LABEL = 9


def read_digits() -> Dataset:
    """Read the digits file from scikit-learn's directory. Importing it would take a second."""
    spec = find_spec("sklearn")
    if spec is None or spec.origin is None:
        raise InputError(
            "`digits` comes with scikit-learn; run `pip install scikit-learn`",
            code="missing_dependency",
        )
    path = Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = np.loadtxt(io.BytesIO(read_bytes(path)), delimiter=",").astype(np.uint8)
    train = DataSplit(table[:, :-1].copy(), table[:, -1])
    return Dataset(train, None, hash_files(path), image_shape=(1, 8, 8), scale=1 / 16)


def read_idx_dataset(kind: str, directory: Path | None) -> Dataset:
    """Read the four IDX files in `directory`, or fetch those of `kind` if it is None."""
    directory = directory or download.fetch_dataset(kind)
    paths = [_find_idx_file(directory, name) for name in download.IDX_FILES]
    train_images, train_labels, test_images, test_labels = paths
    train, image_size = _read_idx_split(train_images, train_labels)
    test, test_image_size = _read_idx_split(test_images, test_labels)
    if test_image_size != image_size:
        raise InputError(
            f"{test_images}: the images have shape {test_image_size}, "
            f"but the training images have shape {image_size}",
            code="split_mismatch",
        )
    return Dataset(train, test, hash_files(*paths), image_shape=(1, *image_size), scale=1 / 255)


def _find_idx_file(directory: Path, name: str) -> Path:
    """Return the path of the gzip file `name`, or of its decompressed copy."""
    decompressed_name = name.removesuffix(".gz")
    for candidate in (name, decompressed_name, decompressed_name.replace("-idx", ".idx")):
        if os.path.isfile(directory / candidate):
            return directory / candidate
    raise InputError(
        f"{directory}: no {name}; `path` must be a directory with {', '.join(download.IDX_FILES)}",
        code="file_not_found",
    )


def _read_idx_split(images_path: Path, labels_path: Path) -> tuple[DataSplit, tuple[int, int]]:
    """Return the flattened images with their labels, and an image's height and width."""
    x = parse_idx(read_bytes(images_path), 3, images_path)
    y = parse_idx(read_bytes(labels_path), 1, labels_path)
    if len(x) != len(y):
        raise InputError(
            f"{labels_path}: {len(y):,} labels for the {len(x):,} images of {images_path.name}; "
            "use files of the same dataset",
            code="length_mismatch",
        )
    return DataSplit(x.reshape(len(x), -1), y), (x.shape[1], x.shape[2])


def parse_idx(content: bytes | bytearray, ndim: int, location: object) -> np.ndarray:
    """Return a view of the `ndim`-dimensional uint8 array in the IDX file `content`."""
    header_size = _IDX_FIELD_BYTES * (1 + ndim)
    magic_number = bytes([0, 0, _IDX_UINT8_TYPE, ndim])
    if len(content) < header_size or not content.startswith(magic_number):
        expected = "labels" if ndim == 1 else "images"
        raise InputError(
            f"{location}: not an IDX file of {expected}; download it again", code="invalid_idx"
        )
    shape = struct.unpack_from(f">{ndim}I", content, _IDX_FIELD_BYTES)
    data_size = len(content) - header_size
    if math.prod(shape) != data_size or 0 in shape:
        raise InputError(
            f"{location}: the header declares {' × '.join(map(str, shape))} bytes, and "
            f"{data_size} follow; the file is empty or corrupt, so download it again",
            code="corrupt_file",
        )
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def read_cifar(path: Path | None) -> Dataset:
    """Read CIFAR-10 from the archive or directory `path`, or fetch it if that is None."""
    paths = _find_cifar_files(path or download.fetch_dataset("cifar10"))
    if len(paths) == 1:
        batches = parse_cifar_archive(read_bytes(paths[0]), paths[0])
    else:
        batches = [parse_cifar_batch(read_bytes(file), file) for file in paths]
    train = _concat_batches(batches[:-1])
    test = _concat_batches(batches[-1:])  # copies the view, which makes it contiguous
    return Dataset(train, test, hash_files(*paths), image_shape=_CIFAR_IMAGE_SHAPE, scale=1 / 255)


def _concat_batches(batches: list[DataSplit]) -> DataSplit:
    x = np.concatenate([batch.x for batch in batches])
    y = np.concatenate([batch.y for batch in batches])
    return DataSplit(x, y)


def _find_cifar_files(path: Path) -> list[Path]:
    """Return the paths of the six batch files, or of the archive alone."""
    if not os.path.isdir(path):
        return [path]
    for directory in (path, path / "cifar-10-batches-bin"):
        if os.path.isfile(directory / _CIFAR_BATCH_FILES[0]):
            return [directory / name for name in _CIFAR_BATCH_FILES]
    if os.path.isfile(path / download.CIFAR_ARCHIVE):
        return [path / download.CIFAR_ARCHIVE]
    raise _make_missing_batch_error(path, _CIFAR_BATCH_FILES[0])


def _make_missing_batch_error(location: object, name: str) -> InputError:
    return InputError(
        f"{location}: no {name}; use the binary version of CIFAR-10, {download.CIFAR_ARCHIVE}",
        code="file_not_found",
    )


def parse_cifar_archive(content: bytes | bytearray, location: object) -> list[DataSplit]:
    """Return the five training batches and the test batch in a tar archive, without extracting."""
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r|") as archive:
            members = {PurePosixPath(item.name).name: item for item in archive if item.isfile()}
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{location}: not a valid tar archive ({error}); download it again", code="invalid_tar"
        ) from None
    batches = []
    for name in _CIFAR_BATCH_FILES:
        if name not in members:
            raise _make_missing_batch_error(location, name)
        start = members[name].offset_data
        batch_content = memoryview(content)[start : start + members[name].size]
        batches.append(parse_cifar_batch(batch_content, f"{location}, {name}"))
    return batches


def parse_cifar_batch(content: bytes | bytearray | memoryview, location: object) -> DataSplit:
    """Return views of a batch's records: a label byte, then the red, green and blue planes."""
    if not content or len(content) % _CIFAR_RECORD_BYTES:
        raise InputError(
            f"{location}: {len(content):,} bytes is not a positive multiple of the record size "
            f"{_CIFAR_RECORD_BYTES:,}; the file is truncated or not CIFAR-10, so download it again",
            code="corrupt_file",
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, _CIFAR_RECORD_BYTES)
    labels = records[:, 0]
    if labels.max() > _CIFAR_MAX_LABEL:
        raise InputError(
            f"{location}, record {labels.argmax() + 1}: label {labels.max()} is not between 0 and "
            f"{_CIFAR_MAX_LABEL}; download the file again",
            code="corrupt_file",
        )
    return DataSplit(records[:, 1:], labels)
