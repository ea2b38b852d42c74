"""Transforming a dataset's splits, and storing and standardizing feature matrices."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from workloads.data.dataset import Dataset, DataSplit

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_EXACT_FLOAT32_INTEGER = 2**24
_CHUNK_SIZE = 2**20  # elements processed at a time, to keep float64 copies small


def get_splits(data: Dataset) -> list[DataSplit]:
    """Return the training split, followed by the test split if there is one."""
    return [data.train] if data.test is None else [data.train, data.test]


def replace_splits(data: Dataset, splits: list[DataSplit]) -> Dataset:
    """Return `data` with `splits`, which are in the order of `get_splits`."""
    return replace(data, train=splits[0], test=splits[1] if len(splits) > 1 else None)


def replace_split_field(data: Dataset, field: str, values: np.ndarray) -> Dataset:
    """Return `data` with `field` of its splits set from `values`: training rows, then test rows."""
    parts = np.split(values, [len(data.train)])
    pairs = zip(get_splits(data), parts, strict=False)
    return replace_splits(data, [replace(split, **{field: part}) for split, part in pairs])


def map_features(data: Dataset, transform: Callable[[Any], object]) -> Dataset:
    """Return `data` with `transform` applied to the `x` of each split."""
    splits = [replace(split, x=transform(split.x)) for split in get_splits(data)]
    return replace_splits(data, splits)


def select_storage_dtype(*arrays: np.ndarray, is_lossless: bool = False) -> type[np.number]:
    """Return the smallest of uint8, float32 and float64 that can store `arrays`.

    Unless `is_lossless`, float32 may round values whose magnitude is at most 2**24.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        if all(np.array_equal(x.astype(np.uint8, copy=False), x) for x in arrays):
            return np.uint8
        if is_lossless:
            fits = all(np.array_equal(x.astype(np.float32, copy=False), x) for x in arrays)
        else:
            fits = all(np.abs(x).max(initial=0) <= _MAX_EXACT_FLOAT32_INTEGER for x in arrays)
    return np.float32 if fits else np.float64


def fit_standardizer(train_x: np.ndarray, dtype: DTypeLike) -> Callable[[np.ndarray], np.ndarray]:
    """Return the transform that gives each column of `train_x` mean 0 and standard deviation 1."""
    mean, std = _compute_mean_and_std(train_x)
    return lambda x: ((x - mean) / _replace_zeros_with_one(std)).astype(dtype, copy=False)


def standardize_dataset(data: Dataset) -> Dataset:
    """Standardize with the training rows' statistics: over all pixels of images, else by column."""
    x = data.train.x
    if data.image_shape:
        # The pixels keep their compact dtype, and the model applies `scale` and `shift`.
        mean, std = _compute_mean_and_std(x)
        total_std = float(_replace_zeros_with_one(np.sqrt(np.mean(std**2) + mean.var())))
        return replace(data, scale=1 / total_std, shift=-float(mean.mean()) / total_std)
    if isinstance(x, np.ndarray):
        return map_features(data, fit_standardizer(x, np.result_type(x.dtype, np.float32)))
    return map_features(data, _fit_sparse_scaler(x))


def _compute_mean_and_std(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation, which is exactly 0 if it is constant."""
    minimum = x.min(axis=0).astype(np.float64)
    maximum = x.max(axis=0).astype(np.float64)
    # Dividing by the largest magnitude keeps the squares from overflowing.
    magnitude = _replace_zeros_with_one(np.maximum(-minimum, maximum))
    chunks = np.array_split(x, x.size // _CHUNK_SIZE + 1)
    mean = sum((chunk / magnitude).sum(axis=0) for chunk in chunks) / len(x)
    variance = sum(((chunk / magnitude - mean) ** 2).sum(axis=0) for chunk in chunks) / len(x)
    return mean * magnitude, np.sqrt(variance) * magnitude


def _replace_zeros_with_one(divisor: np.ndarray) -> np.ndarray:
    return np.where(divisor > 0, divisor, 1.0)


def _fit_sparse_scaler(train_x: csr_array) -> Callable[[csr_array], csr_array]:
    """Return the transform that divides each column by its standard deviation in `train_x`.

    It does not center the columns, which would make the matrix dense.
    """
    row_count, column_count = train_x.shape
    columns = train_x.indices
    mean = np.bincount(columns, train_x.data, column_count) / row_count
    zero_counts = row_count - np.bincount(columns, minlength=column_count)
    stored_squares = np.bincount(columns, (train_x.data - mean[columns]) ** 2, column_count)
    std = np.sqrt((stored_squares + zero_counts * mean**2) / row_count)
    std[std <= row_count * np.finfo(float).eps * abs(mean)] = 1  # constant, up to rounding error

    def scale_columns(x: csr_array) -> csr_array:
        scaled = x.copy()
        scaled.data /= std[scaled.indices]
        return scaled

    return scale_columns
