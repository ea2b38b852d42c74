"""The shards of a partitioned dataset: their weights, mini-batch sampling and statistics."""

from functools import cached_property
from typing import Any

import numpy as np

from workloads.common.counter_rng import sample_integers
from workloads.data.dataset import Dataset
from workloads.data.partitions import split_evenly


class Shards:
    """A partition of the training rows. Worker i uses shard i modulo the number of shards.

    With F_s the mean loss on shard s, the objective F is the mean over the workers of
    `gradient_scales[s]` * F_s, which equals the sum over the shards of `shard_weights[s]` * F_s.

    Args:
        data: The dataset.
        row_indices: The training row indices of each shard.
        worker_count: The number of workers, at least the number of shards.
        weight_by_rows: Whether a worker's weight in F is proportional to its shard's size.
        seed: The seed for sampling the rows of evaluations.

    Attributes:
        sizes: The row count of each shard.
        row_shard_indices: The shard index of each training row.
        gradient_scales: The factor on each shard's gradients.
        shard_weights: The weight of each shard in F.
        row_weights: The weight of each training row in F.
    """

    def __init__(
        self,
        data: Dataset,
        row_indices: list[np.ndarray],
        worker_count: int,
        weight_by_rows: bool,
        seed: int,
    ) -> None:
        self.data = data
        self.row_indices = row_indices
        self._worker_count = worker_count
        self._seed = seed
        shard_count = len(row_indices)
        self.sizes = np.array([len(rows) for rows in row_indices])
        # All shards' row indices in one array, and each shard's offset in it.
        self._flat_row_indices = np.concatenate(row_indices).astype(np.int64)
        self._offsets = self.sizes.cumsum() - self.sizes
        self.row_shard_indices = np.empty(len(data.train), np.int64)
        self.row_shard_indices[self._flat_row_indices] = np.repeat(
            np.arange(shard_count), self.sizes
        )

        workers_per_shard = split_evenly(worker_count, shard_count)
        mean_size = workers_per_shard @ self.sizes / worker_count
        self.gradient_scales = self.sizes / mean_size if weight_by_rows else np.ones(shard_count)
        total_scales = workers_per_shard * self.gradient_scales
        self.shard_weights = total_scales / worker_count
        self.row_weights = (total_scales / (worker_count * self.sizes))[self.row_shard_indices]

    def get_shard_indices[T: (int, np.ndarray)](self, workers: T) -> T:
        """Return the shard index of a worker, or of each worker in an array."""
        shards: T = workers % len(self.row_indices)
        return shards

    def expand_to_workers(self, values: np.ndarray) -> np.ndarray:
        """Expand the last axis of `values` from one element per shard to one per worker."""
        shards = self.get_shard_indices(np.arange(self._worker_count))
        expanded: np.ndarray = values.take(shards, axis=-1)
        return expanded

    def sample_batches(self, workers: np.ndarray, keys: np.ndarray, batch_size: int) -> np.ndarray:
        """Sample `batch_size` row indices with replacement for each worker and its RNG key."""
        shards = self.get_shard_indices(workers)
        positions = sample_integers(keys, batch_size, self.sizes[shards])
        positions += self._offsets[shards][:, None]
        rows: np.ndarray = self._flat_row_indices.take(positions)
        return rows

    def sample_train_rows(self, count: int) -> np.ndarray:
        """Return `count` training row indices, sampled in proportion to `row_weights`.

        Systematic sampling over the rows sorted by shard gives each shard its proportional count.
        """
        rng = np.random.default_rng(self._seed)
        order = np.lexsort((rng.random(len(self.row_shard_indices)), self.row_shard_indices))
        cumulative_weights = self.row_weights[order].cumsum()
        positions = (np.arange(count) + rng.random()) / count * cumulative_weights[-1]
        rows: np.ndarray = order[np.searchsorted(cumulative_weights[:-1], positions, side="right")]
        return rows

    def sample_test_rows(self, count: int | None) -> np.ndarray:
        """Return at most `count` random test row indices, or all for None, in ascending order."""
        test_row_count = len(self.data.test or ())
        return np.sort(np.random.default_rng(self._seed).permutation(test_row_count)[:count])

    def compute_shard_means(self, values: np.ndarray) -> np.ndarray:
        """Return each shard's mean of `values`, which has one element per training row."""
        return np.bincount(self.row_shard_indices, values, len(self.row_indices)) / self.sizes

    @cached_property
    def _sites_by_shard(self) -> list[np.ndarray]:
        """The site indices of each shard; empty if the rows have no sites."""
        sites = self.data.train.site
        return [] if sites is None else [np.unique(sites[rows]) for rows in self.row_indices]

    def compute_shard_accuracies(
        self, correct_counts: np.ndarray, target_counts: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each shard's accuracy on the test rows of its sites, or NaN if there are none.

        Both arguments have one element per test row. By default each row has one target.
        """
        test = self.data.test
        if test is None or test.site is None:
            return np.full(len(self.row_indices), np.nan)
        correct_by_site = np.bincount(test.site, correct_counts, len(self.data.sites))
        targets_by_site = np.bincount(test.site, target_counts, len(self.data.sites))
        return np.array(
            [
                correct_by_site[sites].sum() / (targets_by_site[sites].sum() or np.nan)
                for sites in self._sites_by_shard
            ]
        )

    def describe_workers(self) -> dict[str, Any]:
        """Return the data's columns for the result tables.

        "samples" and "site" have each worker's row count and site names. "labels" has three
        parallel arrays of shard index, class name and row count. The last two keys are present
        only if the data has sites or classes.
        """
        data = self.data
        columns: dict[str, Any] = {"samples": self.expand_to_workers(self.sizes)}
        if self._sites_by_shard:
            names = [", ".join(data.sites[i] for i in sites) for sites in self._sites_by_shard]
            columns["site"] = self.expand_to_workers(np.array(names, object)).tolist()
        if data.classes:
            class_count = len(data.classes)
            pair_codes = self.row_shard_indices * class_count + data.train.y
            distinct_codes, row_counts = np.unique(pair_codes, return_counts=True)
            shards, labels = np.divmod(distinct_codes, class_count)
            columns["labels"] = (shards, np.array(data.classes, object)[labels], row_counts)
        return columns
