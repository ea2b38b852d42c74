"""The loading pipeline: read a source, encode its labels, split it and scale its features."""

from dataclasses import replace

import numpy as np

from workloads.data import features
from workloads.data.base import DataSource, LoadOptions
from workloads.data.dataset import Dataset, DataSplit
from workloads.data.labels import LearningTask, encode_labels
from workloads.data.placeholder_labels import validate_test_labels
from workloads.data.sources import TableSource
from workloads.io import limits
from workloads.io.files import make_out_of_memory_error
from workloads.io.name_matching import encode_categories
lazy from workloads.data import encoding


def load_dataset(
    source: DataSource,
    *,
    task: LearningTask,
    test_fraction: float = 0.2,
    standardize: bool | None = None,
    site_column: str | None = None,
    any_shape: bool = False,
) -> Dataset:
    """Read `source` and prepare it for training. Encoders are fitted on the training rows.

    Args:
        source: The config of the data.
        task: What the labels are encoded for.
        test_fraction: The fraction of rows to hold out if the source has no test rows.
        standardize: Whether to standardize the features. None means only for tables.
        site_column: The column that names each row's site. It is not a feature.
        any_shape: Whether inputs and targets may have any shape, as for a PyTorch module.

    Raises:
        InputError: If the data cannot be read, does not suit `task`, or exceeds a limit.
    """
    source_name = source.display_name
    needs_numeric_label = task == "regression" and not source.positive
    try:
        data = source.read_dataset(LoadOptions(site_column, needs_numeric_label, any_shape))
        limits.check_limit(source_name, len(data.train), limits.MAX_ROWS, "rows")
        if source.check_test_labels:
            test_name = str(getattr(source, "test_path", None) or source_name)
            validate_test_labels(data, task == "regression", source.positive, test_name)
        data = encode_labels(_encode_sites(data), task, source.positive, source_name)
        data = split_test_rows(data, test_fraction)
        if not isinstance(source, TableSource):
            return features.standardize_dataset(data) if standardize else data
        if any_shape and standardize is None:
            # It is not yet known whether the module takes token ids, which must not be scaled.
            return _encode_scaled_and_unscaled(data, source_name)
        return encoding.encode_columns(data, source_name, standardize=standardize is not False)
    except MemoryError as error:
        raise make_out_of_memory_error(source_name) from error


def _encode_sites(data: Dataset) -> Dataset:
    """Return `data` with its site values replaced by indices into `sites`."""
    sites = [split.site for split in features.get_splits(data) if split.site is not None]
    if not sites:
        return data
    codes, names = encode_categories(np.concatenate(sites))
    return replace(features.replace_split_field(data, "site", codes), sites=names)


def _encode_scaled_and_unscaled(data: Dataset, source_name: str) -> Dataset:
    """Encode a table twice: standardized as `x`, and without standardization as `unscaled_x`."""
    scaled = encoding.encode_columns(data, source_name, standardize=True, keep_columns=True)
    unscaled = encoding.encode_columns(data, source_name, standardize=False)
    pairs = zip(features.get_splits(scaled), features.get_splits(unscaled), strict=True)
    splits = [replace(split, unscaled_x=unscaled_split.x) for split, unscaled_split in pairs]
    return features.replace_splits(scaled, splits)


def split_test_rows(data: Dataset, fraction: float) -> Dataset:
    """Hold out `fraction` of each site's rows as the test split, unless `data` already has one.

    Every site keeps at least one training row. The split does not depend on a run's seed.
    """
    if data.test is not None:
        return data
    rows = data.train
    sites = np.zeros(len(rows), np.int32) if rows.site is None else rows.site
    row_counts = np.bincount(sites)
    test_counts = np.minimum(np.floor(row_counts * fraction + 0.5), row_counts - 1)
    if not test_counts.any():
        return data
    # Sort by site, and randomly within a site. The stream of the legacy `RandomState` is frozen,
    # so the split is the same in every NumPy version.
    order = np.lexsort((np.random.RandomState(0).random_sample(len(rows)), sites))
    # In that order, each site is a range of test rows followed by a range of training rows.
    range_lengths = np.column_stack([test_counts, row_counts - test_counts]).astype(int).ravel()
    is_test = np.empty(len(rows), bool)
    is_test[order] = np.repeat(np.tile([True, False], len(row_counts)), range_lengths)
    return replace(data, train=_select_rows(rows, ~is_test), test=_select_rows(rows, is_test))


def _select_rows(split: DataSplit, mask: np.ndarray) -> DataSplit:
    return DataSplit(split.x[mask], split.y[mask], None if split.site is None else split.site[mask])
