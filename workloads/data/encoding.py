"""Encoding of table columns as features: imputation, standardization and one-hot encoding.

Every encoder is fitted on the training rows only.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.api import types

from workloads.common.errors import InputError
from workloads.common.type_aliases import Array
from workloads.data import features
from workloads.data.dataset import Dataset
from workloads.io import limits
from workloads.io.name_matching import format_name, format_name_list

_CHUNK_SIZE = 2**17  # elements copied at a time, so that they stay in the CPU cache
_MIN_CHUNK_ROWS = 1024
_MAX_UNCHECKED_CATEGORIES = 20  # a text column with at most this many values is always accepted
_NUMBER_WITH_UNIT_PATTERN = re.compile(r"[$€£¥]? ?[+-]?\d[\d.,' ]*(%|[$€£¥]|[^\W\d]{1,3})?")


@dataclass(frozen=True)
class _ColumnEncoder:
    """A fitted function from a column to a matrix with one column per feature name."""

    feature_names: list[str]
    transform: Callable[[pd.Series], np.ndarray]


def encode_columns(
    data: Dataset, source_name: str, *, standardize: bool, keep_columns: bool = False
) -> Dataset:
    """Return `data` with the row indices in `x` replaced by the encoded `data.columns`.

    Unless `keep_columns`, each column is removed from `data.columns` once it is encoded, to free
    its memory.
    """
    columns = data.columns
    assert columns is not None
    encoders_by_column = {
        name: _fit_encoders(column, data.train.x, standardize, source_name)
        for name, column in columns.items()
    }
    feature_names = tuple(
        name
        for encoders in encoders_by_column.values()
        for encoder in encoders
        for name in encoder.feature_names
    )
    row_count = sum(map(len, features.get_splits(data)))
    if row_count * len(feature_names) > limits.MAX_CELLS:
        widest = max(columns, key=lambda name: len(encoders_by_column[name][0].feature_names))
        raise InputError(
            f"{source_name}: {row_count:,} rows of {len(feature_names):,} features exceed the "
            f"limit of {limits.MAX_CELLS:,} cells; list columns such as {widest!r} under `drop`",
            code="limit_exceeded",
        )
    blocks: list[np.ndarray] = []
    for name, encoders in encoders_by_column.items():
        column = columns[name] if keep_columns else columns.pop(name)
        blocks += [_downcast(encoder.transform(column)) for encoder in encoders]
    dtype = np.result_type(*{block.dtype for block in blocks})
    encoded = features.map_features(data, lambda indices: _gather_rows(blocks, indices, dtype))
    return replace(encoded, feature_names=feature_names, columns=None)


def _downcast(block: np.ndarray) -> np.ndarray:
    return block.astype(features.select_storage_dtype(block))


def _gather_rows(blocks: list[np.ndarray], row_indices: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the rows at the ascending `row_indices` of the horizontally stacked `blocks`."""
    matrix = np.empty((len(row_indices), sum(block.shape[1] for block in blocks)), dtype)
    rows_per_chunk = max(_CHUNK_SIZE // matrix.shape[1], _MIN_CHUNK_ROWS)
    for start in range(0, len(row_indices), rows_per_chunk):
        indices = row_indices[start : start + rows_per_chunk]
        # Stacking the transposes copies contiguous ranges, which is faster than strided writes.
        first_row = int(indices[0])
        rows = slice(first_row, int(indices[-1]) + 1)
        parts: list[Array] = [block[rows].T for block in blocks]
        matrix[start : start + rows_per_chunk] = np.concatenate(parts).T[indices - first_row]
    return matrix


def _fit_encoders(
    column: pd.Series, train_indices: np.ndarray, standardize: bool, source_name: str
) -> list[_ColumnEncoder]:
    """Return the encoder of `column`, and a missing-value indicator if a training row needs one."""
    has_missing = column.hasnans
    train = pd.Series(column.array.take(train_indices), name=column.name, copy=False)
    if isinstance(train.dtype, pd.CategoricalDtype):
        encoder = _fit_one_hot_encoder(train)
    elif types.is_bool_dtype(train):
        encoder = _fit_numeric_encoder(train, standardize=False, has_missing=has_missing)
    elif types.is_numeric_dtype(train):
        encoder = _fit_numeric_encoder(train, standardize=standardize, has_missing=has_missing)
    else:
        _validate_categories(train, source_name)
        encoder = _fit_one_hot_encoder(train)
    if has_missing and train.hasnans:
        return [encoder, _ColumnEncoder([f"{column.name} is missing"], _encode_missing)]
    return [encoder]


def _encode_missing(column: pd.Series) -> np.ndarray:
    return np.asarray(column.isna())[:, None]


def _to_column_vector(column: pd.Series) -> np.ndarray:
    values: np.ndarray = column.to_numpy(np.float64, na_value=np.nan)
    return values[:, None]


def _fit_numeric_encoder(
    train: pd.Series, *, standardize: bool, has_missing: bool
) -> _ColumnEncoder:
    """Return an encoder that imputes the median and optionally standardizes.

    `has_missing` refers to the entire column, including its test rows.
    """
    feature_names = [str(train.name)]
    values = _to_column_vector(train)
    observed = values[~np.isnan(values)] if has_missing else values
    if not len(observed):
        return _ColumnEncoder(feature_names, lambda column: np.zeros((len(column), 1), np.uint8))
    median = np.median(observed, overwrite_input=True) if has_missing else None

    def fill_missing(x: np.ndarray) -> np.ndarray:
        return x if median is None else np.where(np.isnan(x), median, x)

    scaler = features.fit_standardizer(fill_missing(values), np.float64) if standardize else None

    def transform_column(column: pd.Series) -> np.ndarray:
        x = fill_missing(_to_column_vector(column))
        return scaler(x) if scaler else x

    return _ColumnEncoder(feature_names, transform_column)


def _fit_one_hot_encoder(train: pd.Series) -> _ColumnEncoder:
    """Return a one-hot encoder. A missing value, or one that is not in `train`, gives all zeros."""
    categories = pd.Index(sorted(train.dropna().unique().tolist()), dtype=object)

    def transform_column(column: pd.Series) -> np.ndarray:
        codes, distinct = column.factorize()
        # A missing value has the code -1, which selects the appended -1.
        category_indices = np.append(categories.get_indexer(distinct.astype(object)), -1)
        one_hot: np.ndarray = category_indices[codes][:, None] == np.arange(len(categories))
        return one_hot

    feature_names = [f"{train.name}={format_name(category)}" for category in categories]
    return _ColumnEncoder(feature_names, transform_column)


def _validate_categories(train: pd.Series, source_name: str) -> None:
    """Reject a text column of ids, dates or numbers with units, which is not categorical."""
    values = train.dropna().unique().tolist()
    if len(values) <= _MAX_UNCHECKED_CATEGORIES:
        return
    problem = (
        f"{source_name}: column {train.name!r} has {len(values):,} distinct text values "
        f"({format_name_list(values[:3])}, ...)"
    )
    if all(map(_NUMBER_WITH_UNIT_PATTERN.fullmatch, values)):
        raise InputError(
            f"{problem}; write numbers without units, or list it under `drop` or `categorical`",
            code="numbers_with_units",
        )
    if len(values) > min(limits.MAX_CATEGORIES, train.count() / 2):
        raise InputError(
            f"{problem}; list it under `drop`, or under `categorical` for one feature per value",
            code="too_many_categories",
        )
