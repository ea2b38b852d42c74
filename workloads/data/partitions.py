"""Partitioners, which divide the training rows into shards.

There is one shard per worker unless `workload.shards` is set. The order of the calls to `rng`
determines the results, so it must not change.
"""

import heapq
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from workloads.common.config_base import (
    BaseConfig,
    CoercedStr,
    PositiveFloat,
    TaggedUnion,
    UnambiguousCount,
)
from workloads.common.errors import InputError, MissingColumnError
from workloads.common.type_aliases import Array
from workloads.data.class_assignment import LABELS_KEY, assign_classes
from workloads.data.dataset import Dataset
from workloads.io.name_matching import find_name_indices, format_name_list

# For each worker group: its worker count, and its `sites` if it has any.
WorkerGroupSites = Sequence[tuple[int, Sequence[str] | None]]

_REGRESSION_BIN_COUNT = 10  # the Dirichlet partition uses the targets' deciles as classes
# `alpha` is clamped to this range, to keep the log weights finite.
_MIN_ALPHA = 1e-100
_MAX_ALPHA = 1e100


class Partitioner(BaseConfig):
    """The base class of partitioners. A subclass implements `_assign_rows`."""

    def split_rows(
        self,
        data: Dataset,
        shard_count: int,
        rng: np.random.Generator,
        groups: WorkerGroupSites = (),
    ) -> list[np.ndarray]:
        """Return each shard's ascending row indices: disjoint, non-empty, and covering all rows."""
        row_count = len(data.train)
        if shard_count > row_count:
            raise InputError(
                f"{shard_count:,} workers cannot share {row_count:,} training rows; "
                f"set `workload.shards` to at most {row_count:,}, so that several workers use the "
                "same shard, or use fewer workers",
                code="too_few_rows",
            )
        return _group_rows(self._assign_rows(data, shard_count, rng, groups), shard_count)

    def _assign_rows(
        self, data: Dataset, shard_count: int, rng: np.random.Generator, groups: WorkerGroupSites
    ) -> np.ndarray:
        """Return the shard index of each training row."""
        raise NotImplementedError


class IidPartitioner(Partitioner):
    """Shards of equal size, drawn at random."""

    kind: Literal["iid"] = "iid"
    """The kind of partition."""

    def _assign_rows(
        self, data: Dataset, shard_count: int, rng: np.random.Generator, groups: WorkerGroupSites
    ) -> np.ndarray:
        return rng.permutation(len(data.train)) % shard_count


class DirichletPartitioner(Partitioner):
    """Label skew: each class is shared among the workers in Dirichlet proportions."""

    kind: Literal["dirichlet"] = "dirichlet"
    """The kind of partition."""
    alpha: PositiveFloat
    """The concentration. Small values give each worker few classes; large ones approach iid."""
    equal_size: bool = False
    """Give all shards the same size, and sample each worker's class proportions instead."""

    def _assign_rows(
        self, data: Dataset, shard_count: int, rng: np.random.Generator, groups: WorkerGroupSites
    ) -> np.ndarray:
        labels = data.train.y if data.classes else _bin_targets(data, _REGRESSION_BIN_COUNT)
        class_sizes = np.bincount(labels)
        # Shards are sampled for the rows sorted by class, and shuffled within each class.
        order = np.lexsort((rng.random(len(labels)), labels))
        row_shards = np.empty_like(order)
        if self.equal_size:
            row_shards[order] = self._sample_equal_shards(class_sizes, shard_count, rng)
        else:
            row_shards[order] = np.concatenate(
                [self._split_class(size, shard_count, rng) for size in class_sizes.tolist()]
            )
        _fill_empty_shards(row_shards, shard_count, rng)
        return row_shards

    def _sample_log_weights(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the logarithms of `count` Gamma(alpha) samples, which underflow for a small alpha.

        This uses Gamma(a) = Gamma(a + 1) * U ** (1 / a), where -log(U) is exponential.
        """
        alpha = min(max(self.alpha, _MIN_ALPHA), _MAX_ALPHA)
        return np.log(rng.gamma(alpha + 1, size=count)) - rng.exponential(size=count) / alpha

    def _split_class(
        self, row_count: int, shard_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the shard of each row of one class, by systematic sampling from the weights."""
        cumulative = _compute_softmax(self._sample_log_weights(shard_count, rng)).cumsum()
        quantiles = (np.arange(row_count) + rng.random()) / row_count
        return np.searchsorted(cumulative[:-1], quantiles, side="right")

    def _sample_equal_shards(
        self, class_sizes: np.ndarray, shard_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Fill each shard in turn from the remaining rows. Return the shards in class order."""
        remaining = class_sizes.copy()
        shard_sizes = split_evenly(int(class_sizes.sum()), shard_count)
        labels = [
            _sample_classes(size, self._sample_log_weights(len(class_sizes), rng), remaining, rng)
            for size in shard_sizes
        ]
        shards = np.repeat(rng.permutation(shard_count), shard_sizes)
        sorted_shards: np.ndarray = shards[np.argsort(np.concatenate(labels), kind="stable")]
        return sorted_shards


class LabelPartitioner(Partitioner):
    """Each worker gets one label, or consecutive labels if there are more labels than workers."""

    kind: Literal["by_label"] = "by_label"
    """The kind of partition."""
    labels: UnambiguousCount | None = None
    """Each worker gets this many labels, drawn at random, and a part of each one's rows."""

    def _assign_rows(
        self, data: Dataset, shard_count: int, rng: np.random.Generator, groups: WorkerGroupSites
    ) -> np.ndarray:
        if not data.classes:
            if self.labels and data.train.y.ndim == 1:
                raise InputError(
                    "`labels` needs classes, but this workload is a regression; "
                    "without `labels`, each worker gets a range of the targets",
                    code="unsupported_partition",
                    key=LABELS_KEY,
                )
            return _bin_targets(data, shard_count)
        row_shards = np.empty(len(data.train), np.int64)
        blocks = [rows for rows in _group_rows(data.train.y, len(data.classes)) if len(rows)]
        if self.labels:
            class_sizes = np.array([len(rows) for rows in blocks])
            shards_by_block = assign_classes(class_sizes, shard_count, self.labels, rng)
            _split_blocks(blocks, shards_by_block, row_shards, rng)
        else:
            _assign_blocks(blocks, np.arange(shard_count), row_shards, rng)
        return row_shards


class ColumnPartitioner(Partitioner):
    """A natural partition: each row goes to a worker of its site or user."""

    kind: Literal["by_column"] = "by_column"
    """The kind of partition."""
    column: CoercedStr
    """The column that names each row's site. It is not used as a feature."""

    def _assign_rows(
        self, data: Dataset, shard_count: int, rng: np.random.Generator, groups: WorkerGroupSites
    ) -> np.ndarray:
        if data.train.site is None:
            raise MissingColumnError(
                f"the data was loaded without its site column {self.column!r}", column=self.column
            )
        rows_by_site = _group_rows(data.train.site, len(data.sites))
        row_shards = np.empty(len(data.train), np.int64)
        for shards, sites in self._assign_sites(data.sites, groups or [(shard_count, None)]):
            blocks = [rows_by_site[site] for site in sites if len(rows_by_site[site])]
            row_count = sum(map(len, blocks))
            if row_count < len(shards):
                site_names = format_name_list([data.sites[site] for site in sites])
                raise InputError(
                    f"{len(shards):,} workers cannot share the {row_count:,} training rows of "
                    f"{site_names}; use fewer workers for these sites",
                    code="too_few_rows",
                )
            _assign_blocks(blocks, shards, row_shards, rng)
        return row_shards

    def _assign_sites(
        self, site_names: Sequence[str], groups: WorkerGroupSites
    ) -> list[tuple[np.ndarray, list[int]]]:
        """Return each group's shard indices and site indices.

        The groups without `sites` are merged into a last group, which gets all remaining sites.
        """
        counts = np.array([count for count, _ in groups])
        shards_by_group = np.split(np.arange(counts.sum()), counts.cumsum()[:-1])
        assignments = []
        shards_without_sites = []
        for shards, (count, requested_sites) in zip(shards_by_group, groups, strict=True):
            if count and requested_sites:
                prefix = f"`sites`: column {self.column!r} has no site"
                sites = find_name_indices(requested_sites, site_names, prefix, code="unknown_site")
                assignments.append((shards, sites))
            elif count:
                shards_without_sites.append(shards)

        assigned_sites = [site for _, sites in assignments for site in sites]
        remaining_sites = _find_unassigned_sites(site_names, assigned_sites)
        if remaining_sites and not shards_without_sites:
            names = format_name_list([site_names[site] for site in remaining_sites])
            raise InputError(
                f"no worker is assigned {names}; "
                "extend a group's `sites`, or add a group without `sites`",
                code="unassigned_site",
            )
        if shards_without_sites:
            if not remaining_sites:
                raise InputError(
                    "no site remains for the groups without `sites`; "
                    "remove one from another group's `sites`",
                    code="no_remaining_site",
                )
            assignments.append((np.concatenate(shards_without_sites), remaining_sites))
        return assignments


def split_evenly(total: int, part_count: int) -> np.ndarray:
    """Return `part_count` integers that sum to `total` and differ by at most 1, largest first."""
    quotient, remainder = divmod(total, part_count)
    return np.where(np.arange(part_count) < remainder, quotient + 1, quotient)


def _find_unassigned_sites(site_names: Sequence[str], assigned_sites: list[int]) -> list[int]:
    """Return the site indices that are not in `assigned_sites`, which must have no duplicates."""
    counts = np.bincount(np.array(assigned_sites, np.int64), minlength=len(site_names))
    if counts.max() > 1:
        raise InputError(
            f"`sites`: {site_names[int(counts.argmax())]!r} is listed twice; list it once",
            code="duplicate_site",
        )
    return [int(site) for site in np.flatnonzero(counts == 0)]


def _group_rows(keys: np.ndarray, key_count: int) -> list[np.ndarray]:
    """Return, for each key in `range(key_count)`, the ascending indices of the rows with it."""
    order = np.argsort(keys, kind="stable")
    ends = np.bincount(keys, minlength=key_count).cumsum().tolist()
    # Slicing is much faster than `np.split` for a large `key_count`.
    return [order[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _bin_targets(data: Dataset, bin_count: int) -> np.ndarray:
    """Return each training row's quantile bin, counted from the lowest targets."""
    targets = data.train.y
    if targets.ndim > 1:
        raise InputError(
            "this partition needs one label per row, but each row has several targets; "
            "use `iid` or `by_column`",
            code="multiple_targets",
            key="workload.partition",
        )
    ranks = np.argsort(np.argsort(targets, kind="stable"))
    return ranks * bin_count // len(targets)


def _compute_softmax(log_weights: np.ndarray) -> np.ndarray:
    weights: np.ndarray = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    return weights


def _sample_classes(
    row_count: int, log_weights: np.ndarray, remaining: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sample the classes of `row_count` rows, and subtract them from the counts in `remaining`."""
    samples = []
    while row_count:
        available = np.flatnonzero(remaining)
        # Weighting by the remaining rows keeps rare classes from being exhausted early.
        capacities: Array = remaining[available]
        probabilities = _compute_softmax(log_weights[available] + np.log(capacities))
        draws: Array = rng.multinomial(row_count, probabilities)
        counts = np.minimum(draws, capacities)
        remaining[available] -= counts
        row_count -= counts.sum()
        samples.append(np.repeat(available, counts))
    return np.concatenate(samples)


def _fill_empty_shards(row_shards: np.ndarray, shard_count: int, rng: np.random.Generator) -> None:
    """Move one random row to each empty shard, in place. Every other shard keeps its first row."""
    non_empty_shards, first_rows = np.unique(row_shards, return_index=True)
    empty_shards = np.delete(np.arange(shard_count), non_empty_shards)
    movable_rows = np.delete(np.arange(len(row_shards)), first_rows)
    row_shards[rng.choice(movable_rows, len(empty_shards), replace=False)] = empty_shards


def _assign_blocks(
    blocks: list[np.ndarray], shards: np.ndarray, row_shards: np.ndarray, rng: np.random.Generator
) -> None:
    """Assign `blocks`, each the rows of one class or site, to `shards` in order.

    Blocks are split only if they are fewer than the shards. The result is written to `row_shards`.
    """
    block_sizes = [len(rows) for rows in blocks]
    if len(blocks) >= len(shards):
        block_shards = np.repeat(shards, split_evenly(len(blocks), len(shards)))
        row_shards[np.concatenate(blocks)] = np.repeat(block_shards, block_sizes)
    else:
        shard_counts = _allocate_shards(block_sizes, len(shards))
        _split_blocks(blocks, np.split(shards, np.cumsum(shard_counts)[:-1]), row_shards, rng)


def _split_blocks(
    blocks: list[np.ndarray],
    shards_by_block: list[np.ndarray],
    row_shards: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Divide each block's rows evenly and at random among its shards, writing to `row_shards`."""
    for rows, shards in zip(blocks, shards_by_block, strict=True):
        row_shards[rows] = shards[rng.permutation(len(rows)) % len(shards)]


def _allocate_shards(block_sizes: list[int], shard_count: int) -> list[int]:
    """Return each block's number of shards: round-robin from the largest, up to one per row."""
    shard_counts = [0] * len(block_sizes)
    heap = sorted((0, -size, block) for block, size in enumerate(block_sizes))
    for _ in range(shard_count):
        _, negated_size, block = heapq.heappop(heap)
        shard_counts[block] += 1
        if shard_counts[block] < block_sizes[block]:
            heapq.heappush(heap, (shard_counts[block], negated_size, block))
    return shard_counts


def _expand_shorthand(value: object) -> object:
    """Expand `{by_column: NAME}` to the full form of a `ColumnPartitioner`."""
    if isinstance(value, dict) and list(value) == ["by_column"]:
        return {"kind": "by_column", "column": value["by_column"]}
    return value


_PARTITIONERS: dict[str, type[BaseConfig]] = {
    "iid": IidPartitioner,
    "dirichlet": DirichletPartitioner,
    "by_label": LabelPartitioner,
    "by_column": ColumnPartitioner,
}
PartitionField = Annotated[Partitioner, TaggedUnion(_PARTITIONERS, _expand_shorthand)]
