"""Assignment of classes to shards, so that every shard has the same number of distinct classes.

Each class is cut into pieces, and each shard takes pieces of different classes. This generalizes
the non-IID partition of McMahan et al. (2017) to classes of unequal size.
"""

import heapq
import math

import numpy as np

from workloads.common.errors import InputError
from workloads.common.text import pluralize

LABELS_KEY = "workload.partition.labels"


def assign_classes(
    class_sizes: np.ndarray, shard_count: int, classes_per_shard: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return, for each class, the shards that get a piece of it. `class_sizes` must be positive."""
    # A piece has at least one row, and a shard has at most one piece of a class.
    max_piece_counts = np.minimum(class_sizes, shard_count)
    _validate_feasibility(max_piece_counts, shard_count, classes_per_shard)
    piece_counts = _allocate_pieces(
        class_sizes.tolist(), max_piece_counts.tolist(), shard_count * classes_per_shard
    )
    piece_classes = _sample_pieces(piece_counts, shard_count, classes_per_shard, rng)
    # The sampling order is shuffled, because later shards have fewer classes to choose from.
    piece_shards = rng.permutation(shard_count).repeat(classes_per_shard)
    shards_by_class = piece_shards[np.argsort(piece_classes, kind="stable")]
    return np.split(shards_by_class, piece_counts.cumsum()[:-1])


def _validate_feasibility(
    max_piece_counts: np.ndarray, shard_count: int, classes_per_shard: int
) -> None:
    class_count = len(max_piece_counts)
    piece_count = shard_count * classes_per_shard
    if classes_per_shard > class_count:
        raise InputError(
            f"`labels` is {classes_per_shard:,}, but the training rows have only "
            f"{class_count:,} {'class' if class_count == 1 else 'classes'}",
            code="too_many_labels",
            key=LABELS_KEY,
        )
    if piece_count < class_count:
        raise InputError(
            f"`labels`: {shard_count:,} {pluralize('shard', shard_count)} of {classes_per_shard:,} "
            f"cannot cover the {class_count:,} classes; "
            f"set it to at least {math.ceil(class_count / shard_count):,}",
            code="too_few_labels",
            key=LABELS_KEY,
        )
    if piece_count > max_piece_counts.sum():
        raise InputError(
            f"`labels`: the classes have too few rows to give {classes_per_shard:,} distinct "
            f"classes to each of {shard_count:,} shards; lower `labels` or `workload.shards`",
            code="too_few_rows",
            key=LABELS_KEY,
        )


def _allocate_pieces(
    class_sizes: list[int], max_piece_counts: list[int], total_piece_count: int
) -> np.ndarray:
    """Return each class's number of pieces, greedily adding one where the pieces are largest."""
    piece_counts = [1] * len(class_sizes)
    # A max-heap by piece size, of the classes that can be cut further.
    heap = sorted(
        (-float(size), label)
        for label, size in enumerate(class_sizes)
        if max_piece_counts[label] > 1
    )
    for _ in range(total_piece_count - len(class_sizes)):
        _, label = heapq.heappop(heap)
        piece_counts[label] += 1
        if piece_counts[label] < max_piece_counts[label]:
            heapq.heappush(heap, (-class_sizes[label] / piece_counts[label], label))
    return np.array(piece_counts)


def _sample_pieces(
    piece_counts: np.ndarray, shard_count: int, classes_per_shard: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the concatenated classes of each shard in turn, weighted by their remaining pieces."""
    remaining = piece_counts.copy()
    samples = []
    for remaining_shard_count in range(shard_count, 0, -1):
        available = np.flatnonzero(remaining)
        # Weighted sampling without replacement: take the smallest exponential keys.
        keys = rng.exponential(size=len(available)) / remaining[available]
        # A class with a piece for every remaining shard is forced, or a later shard would get two.
        keys[remaining[available] == remaining_shard_count] = -1
        classes = available[np.argpartition(keys, classes_per_shard - 1)[:classes_per_shard]]
        remaining[classes] -= 1
        samples.append(classes)
    return np.concatenate(samples)
