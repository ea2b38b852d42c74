"""The reader of NumPy's .npz archives. It never unpickles an array."""

import math
import zipfile
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Literal

import numpy as np
from numpy.lib import format as npy_format

from workloads.common.errors import InputError
from workloads.data import features
from workloads.data.base import LoadOptions
from workloads.data.dataset import Dataset, DataSplit, SourceShape
from workloads.data.placeholder_labels import make_hidden_labels_error
from workloads.io import limits
from workloads.io.files import hash_files, wrap_read_errors
from workloads.io.name_matching import find_name_indices, normalize_name

type ChannelPosition = Literal["first", "last"]

_MAX_CHANNELS = 4
_MAX_IMAGE_NDIM = 4  # including the row axis
# What zipfile and NumPy's header parser raise for a corrupt archive.
_PARSE_ERRORS = (zipfile.BadZipFile, ValueError, TypeError, RuntimeError, SyntaxError, TokenError)


def read_npz(path: Path, channels: ChannelPosition | None, options: LoadOptions) -> Dataset:
    """Read the arrays `x`, `y` and the site column, and those with the suffix `_test` if present.

    Each row of `x` is flattened, and images are stored channels-first.
    """
    names = ["x", "y", options.site_column] if options.site_column else ["x", "y"]
    arrays_by_split = _read_arrays(path, names)
    for arrays in arrays_by_split[1:]:
        name, labels = list(arrays.items())[1]
        if _is_blank(labels).all():
            raise make_hidden_labels_error(path, f"every label in `{name}` is NaN or empty")
    raw_splits = [
        _build_split(arrays, path, options.allows_any_shape) for arrays in arrays_by_split
    ]
    row_shape = raw_splits[0].x.shape[1:]
    target_shape = raw_splits[0].y.shape[1:]
    train, *test = map(_flatten_column_vectors, raw_splits)
    if test and _get_signature(test[0]) != _get_signature(train):
        raise InputError(
            f"{path}: the test arrays differ from the training arrays in shape or type; "
            "save both in the same form",
            code="split_mismatch",
        )
    channels = _resolve_channels(row_shape, channels, path, options.allows_any_shape)
    is_channels_last = channels == "last"
    dtype = features.select_storage_dtype(*(split.x for split in raw_splits), is_lossless=True)

    def flatten_rows(x: np.ndarray) -> np.ndarray:
        channels_first = np.moveaxis(x, 3, 1) if is_channels_last else x
        return np.ascontiguousarray(channels_first, dtype).reshape(len(x), -1)

    source_shape = SourceShape(row_shape, target_shape, is_channels_last)
    data = Dataset(train, test[0] if test else None, hash_files(path), source_shape=source_shape)
    data = features.map_features(data, flatten_rows)
    image_shape = _get_image_shape(row_shape, channels)
    if image_shape is None:
        return data
    scale = 1 / 255 if dtype is np.uint8 and data.train.x.max() > 1 else 1.0
    return replace(data, image_shape=image_shape, scale=scale)


def _flatten_column_vectors(split: DataSplit) -> DataSplit:
    """Return `split` with labels and sites of shape (rows, 1) reshaped to (rows,)."""
    y = split.y.ravel() if split.y.shape[1:] == (1,) else split.y
    return DataSplit(split.x, y, None if split.site is None else split.site.ravel())


def _get_signature(split: DataSplit) -> tuple[object, ...]:
    """Return what both splits must share: the row shapes, and which arrays hold strings."""
    is_string = [array.dtype.kind == "U" for array in (split.y, split.site) if array is not None]
    return split.x.shape[1:], split.y.shape[1:], is_string


def _resolve_channels(
    row_shape: tuple[int, ...],
    requested: ChannelPosition | None,
    path: Path,
    allows_any_shape: bool,
) -> ChannelPosition | None:
    """Return the position of the channel axis in `row_shape`, or None if it has no known one."""
    if len(row_shape) != 3:
        return None
    if requested:
        return requested
    could_be_first = row_shape[0] <= _MAX_CHANNELS
    could_be_last = row_shape[2] <= _MAX_CHANNELS
    if could_be_first != could_be_last:
        return "first" if could_be_first else "last"
    if allows_any_shape:
        return None
    raise InputError(
        f"{path}: the channel axis of images of shape {row_shape} is ambiguous; "
        "set `channels` to first or last",
        code="ambiguous_channels",
        key="workload.data.channels",
    )


def _get_image_shape(
    row_shape: tuple[int, ...], channels: ChannelPosition | None
) -> tuple[int, int, int] | None:
    """Return (channels, height, width), or None if the rows are not images."""
    if len(row_shape) == 2:
        return 1, row_shape[0], row_shape[1]
    if channels == "first":
        return row_shape[0], row_shape[1], row_shape[2]
    if channels == "last":
        return row_shape[2], row_shape[0], row_shape[1]
    return None


def _read_arrays(path: Path, names: list[str]) -> list[dict[str, np.ndarray]]:
    """Return each split's arrays in the order of `names`, keyed by their names in the archive."""
    with wrap_read_errors(path):
        try:
            with zipfile.ZipFile(path) as archive:
                byte_count = sum(member.file_size for member in archive.infolist())
                limits.check_limit(path, byte_count, limits.MAX_BYTES, "bytes once decompressed")
                return [
                    {_get_array_name(member): _read_member(archive, member) for member in members}
                    for members in _find_members(archive, names, path)
                ]
        except InputError:  # a ValueError, but already specific
            raise
        except _PARSE_ERRORS as error:
            raise InputError(
                f"{path}: not a valid .npz file ({str(error)[:200]}); "
                "write it with numpy.savez(path, x=x, y=y)",
                code="invalid_npz",
            ) from error


def _get_array_name(member: zipfile.ZipInfo) -> str:
    return member.filename.removesuffix(".npy")


def _find_members(
    archive: zipfile.ZipFile, names: list[str], path: Path
) -> list[list[zipfile.ZipInfo]]:
    """Return the members for `names` in the training split, and in the test split if present."""
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    array_names = [_get_array_name(member).removesuffix("_train") for member in members]
    for name in names:
        if array_names.count(name) > 1:
            raise InputError(
                f"{path}: the training rows could be `{name}` or `{name}_train`; save only one",
                code="duplicate_array",
            )
    test_names = {"x_test", "y_test"}.intersection(map(normalize_name, array_names))
    if test_names == {"x_test"}:
        raise make_hidden_labels_error(path, "there is an `x_test` but no `y_test`")
    suffixes = ["", "_test"] if test_names else [""]
    members_by_split = []
    for suffix in suffixes:
        indices = find_name_indices(
            [name + suffix for name in names],
            array_names,
            f"{path}: no array",
            code="missing_array",
        )
        members_by_split.append([members[index] for index in indices])
    return members_by_split


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """Read an array after validating its header, since NumPy allocates whatever that declares."""
    with archive.open(member) as file:
        if npy_format.read_magic(file) == (1, 0):
            shape, _, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, _, dtype = npy_format.read_array_header_2_0(file)
        if dtype.kind not in "biufSU":
            raise ValueError(f"{member.filename} has dtype {dtype}, not numbers or strings")
        if not 0 < math.prod(shape) * dtype.itemsize <= member.file_size:
            raise ValueError(f"{member.filename} is empty or smaller than its shape {shape}")
        file.seek(0)
        array = npy_format.read_array(file, allow_pickle=False)
    return np.strings.decode(array, "utf-8") if dtype.kind == "S" else array


def _build_split(arrays: dict[str, np.ndarray], path: Path, allows_any_shape: bool) -> DataSplit:
    """Validate `arrays`, which are the features, the labels and optionally the sites."""
    (x_name, x), *label_and_site = arrays.items()
    if x.dtype.kind == "U" or not x.ndim or (x.ndim > _MAX_IMAGE_NDIM and not allows_any_shape):
        raise InputError(
            f"{path}: `{x_name}` is {x.dtype} of shape {x.shape}; it must be numbers shaped "
            "(rows, features), or images shaped (n, h, w), (n, c, h, w) or (n, h, w, c)",
            code="invalid_features",
        )
    limits.check_limit(path, x[0].size, limits.MAX_FEATURES, "features")
    for index, (name, array) in enumerate(label_and_site):
        is_numeric_label = index == 0 and array.dtype.kind != "U"
        is_valid_row = array.shape[1:] in ((), (1,)) or (allows_any_shape and is_numeric_label)
        if array.shape[:1] != (len(x),) or not is_valid_row:
            raise InputError(
                f"{path}: `{name}` has shape {array.shape}; "
                f"it needs one value for each of the {len(x):,} rows of `{x_name}`",
                code="length_mismatch",
            )
    for name, array in arrays.items():
        _validate_values(array, f"{path}: `{name}`")
    return DataSplit(x[:, None] if x.ndim == 1 else x, *(array for _, array in label_and_site))


def _is_blank(array: np.ndarray) -> np.ndarray:
    """Return the mask of the NaN values or empty strings in `array`."""
    mask: np.ndarray = array == "" if array.dtype.kind == "U" else np.isnan(array)
    return mask


def _validate_values(array: np.ndarray, location: str) -> None:
    """Reject NaN, infinity and empty strings."""
    if array.dtype.kind == "U" and (is_empty := array.ravel() == "").any():
        raise InputError(
            f"{location} is empty in row {is_empty.argmax()} (counting from 0); "
            "fill it in or remove the row",
            code="missing_value",
        )
    if array.dtype.kind != "f":
        return
    is_finite_row = np.isfinite(array).reshape(len(array), -1).all(axis=1)
    if not is_finite_row.all():
        raise InputError(
            f"{location} has NaN or infinity in row {is_finite_row.argmin()} (counting from 0); "
            "replace the value or remove the row",
            code="non_finite_value",
        )
