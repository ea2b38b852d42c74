"""Loading and validation of a user's PyTorch `Dataset`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from workloads.common.array_fingerprint import (
    ArrayFingerprint,
    compute_array_fingerprint,
    match_fingerprints,
)
from workloads.common.errors import InputError
from workloads.data import Dataset, DataSplit, LearningTask
from workloads.data.loading import split_test_rows
from workloads.io import limits
from workloads.io.name_matching import encode_categories
from workloads.plugins.loading import describe_failure
from workloads.torch import batches
from workloads.torch.config import FactoryPlugin
from workloads.torch.modules import to_numpy
from workloads.torch.rng_state import USE_GLOBAL_RNGS_HINT, GlobalRngs

_KEY = "workload.data"
_SCAN_BATCH_SIZE = 64
_FINGERPRINT_ITEM_COUNT = 16


class DatasetAdapter:
    """A user's training and test datasets under one index, with the training items first.

    A dataset may not be picklable, so it is dropped on pickling and `reopen` recreates it. The
    constructor and all methods seed the global RNGs: call them inside `GlobalRngs.fork_rng`.

    Attributes:
        sizes: The length of the training dataset, and of the test dataset if there is one.
    """

    def __init__(self, factory: FactoryPlugin) -> None:
        self._datasets: list[torch_data.Dataset] | None = _create_datasets(factory)
        self.sizes = [len(dataset) for dataset in self._datasets]
        self._fingerprints = self._compute_fingerprints()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_datasets": None}

    def reopen(self, factory: FactoryPlugin) -> None:
        """Recreate the datasets after unpickling, and verify that their contents are unchanged."""
        if self._datasets is not None:
            return
        recreated = DatasetAdapter(factory)
        if recreated.sizes != self.sizes or not match_fingerprints(
            recreated._fingerprints, self._fingerprints
        ):
            raise InputError(
                f"{factory.name} returns different data in another process; {USE_GLOBAL_RNGS_HINT}",
                code="nondeterministic_dataset",
                key=_KEY,
            )
        self._datasets = recreated._datasets

    def load_batch(self, indices: Sequence[int], seed: int) -> batches.Batch:
        """Read and collate the items at `indices`, with the global RNGs seeded by `seed`."""
        assert self._datasets
        GlobalRngs().seed(seed)
        train_set, test_set = self._datasets[0], self._datasets[-1]
        train_size = self.sizes[0]
        return _collate_items(
            [train_set[i] if i < train_size else test_set[i - train_size] for i in indices]
        )

    def is_deterministic(self) -> bool:
        """Return whether a sample of the items is unchanged when read again with the same seed."""
        return match_fingerprints(self._compute_fingerprints(), self._fingerprints)

    def _compute_fingerprints(self) -> list[ArrayFingerprint]:
        indices = np.linspace(0, sum(self.sizes) - 1, _FINGERPRINT_ITEM_COUNT).astype(int).tolist()
        tensors = batches.get_tensors(self.load_batch(indices, seed=0))
        return [compute_array_fingerprint(to_numpy(tensor)) for tensor in tensors]


def load_dataset(factory: FactoryPlugin, task: LearningTask, test_fraction: float) -> Dataset:
    """Create the user's datasets, and read every item once for the checksum and the labels.

    Each row of the result has a single feature: its index in `torch_datasets`.
    """
    try:
        with GlobalRngs().fork_rng():
            adapter = DatasetAdapter(factory)
            if not adapter.is_deterministic():
                raise InputError(
                    f"the items differ when read again with the same seed; {USE_GLOBAL_RNGS_HINT}",
                    code="nondeterministic_dataset",
                )
            checksum, targets = _scan_items(adapter)
    except Exception as error:
        code = error.code if isinstance(error, InputError) else "plugin_failed"
        message = f"{_KEY}: {factory.name}: {describe_failure(error)}"
        raise InputError(message, code=code, key=_KEY) from error

    classes: tuple[str, ...] = ()
    has_class_labels = targets.ndim == 1 and task != "regression" and not (targets % 1).any()
    train_size = adapter.sizes[0]
    if has_class_labels and len(np.unique(targets)) <= limits.MAX_CLASSES:
        has_known_test_label = np.isin(targets[train_size:], targets[:train_size]).any()
        if len(adapter.sizes) > 1 and not has_known_test_label:
            raise InputError(
                f"{_KEY}: {factory.name}: no test label occurs in the training Dataset; if the "
                "test labels are placeholders, return the training Dataset alone, so that "
                "`test_fraction` of it is held out",
                code="invalid_test_labels",
                key=_KEY,
            )
        targets, classes = encode_categories(targets)
    indices = np.arange(len(targets))[:, None]
    train = DataSplit(indices[:train_size], targets[:train_size])
    test = DataSplit(indices[train_size:], targets[train_size:]) if len(adapter.sizes) > 1 else None
    data = split_test_rows(Dataset(train, test, checksum, classes), test_fraction)
    return replace(data, torch_datasets=adapter)


def _create_datasets(factory: FactoryPlugin) -> list[torch_data.Dataset]:
    """Call `factory`, and return its training dataset, followed by its test dataset if any."""
    GlobalRngs().seed(0)  # Like a data file, the datasets are the same for every seed of a study.
    result = factory.create_instance()
    # Any other list is itself a dataset.
    is_pair_list = (
        isinstance(result, list) and len(result) == 2 and isinstance(result[0], torch_data.Dataset)
    )
    datasets = list(result) if isinstance(result, tuple) or is_pair_list else [result]
    for dataset in datasets:
        if isinstance(dataset, torch_data.DataLoader):
            raise InputError(
                "expected a Dataset, got a DataLoader; return its Dataset, and set `batch_size`",
                code="unsupported_data_loader",
            )
        if isinstance(dataset, torch_data.IterableDataset):
            raise InputError(
                "an IterableDataset cannot be partitioned; return a map-style Dataset, with "
                "`__len__` and `__getitem__`",
                code="unsupported_iterable_dataset",
            )
    if len(datasets) not in (1, 2) or not all(map(_is_map_style_dataset, datasets)):
        raise InputError(
            "expected a Dataset or a (train, test) pair of them, "
            f"got {batches.format_shapes(result)}",
            code="invalid_dataset",
        )
    sizes = [len(dataset) for dataset in datasets]
    if 0 in sizes:
        raise InputError("the Dataset is empty", code="empty_dataset")
    limits.check_limit("the Dataset", sum(sizes), limits.MAX_ROWS, "items")
    return datasets


def _is_map_style_dataset(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | Mapping | str):
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def _collate_items(items: list[object]) -> batches.Batch:
    for item in items:
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise InputError(
                f"each item must be a pair (x, y), got {batches.format_shapes(item)}; "
                "x may be a tuple or a dict",
                code="invalid_dataset_item",
            )
    try:
        x, y = torch_data.default_collate(items)
    except (RuntimeError, TypeError, KeyError) as error:
        raise InputError(
            f"all items must be tensors or numbers of the same shape, so pad them: {error}",
            code="collation_failed",
        ) from None
    return x, y


def _scan_items(adapter: DatasetAdapter) -> tuple[str, np.ndarray]:
    """Return the checksum of all items, and their targets, or (items, 0) if not scalars."""
    digest = hashlib.sha256(repr(adapter.sizes).encode())
    item_count = sum(adapter.sizes)
    target_blocks = []
    for start in range(0, item_count, _SCAN_BATCH_SIZE):
        # Every batch ends with item 0, so that collation detects any item of another shape.
        indices = [*range(start, min(start + _SCAN_BATCH_SIZE, item_count)), 0]
        x, y = adapter.load_batch(indices, seed=start)
        for leaf in batches.get_leaves((x, y)):
            is_tensor = isinstance(leaf, torch.Tensor)
            digest.update(to_numpy(leaf).tobytes() if is_tensor else str(leaf).encode())
        has_scalar_targets = isinstance(y, torch.Tensor) and y.numel() == len(indices)
        targets = to_numpy(y).ravel() if has_scalar_targets else np.empty((len(indices), 0))
        target_blocks.append(targets[:-1])
    return digest.hexdigest(), np.concatenate(target_blocks).astype(np.float64)
