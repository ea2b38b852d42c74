"""Each worker's weight in the objective, from `workload.weights` and the shard sizes."""

import numpy as np

from des.scenario.config.scenario_config import ScenarioConfig
from workloads.common.errors import InputError
from workloads.common.type_aliases import Array


def compute_worker_weights(config: ScenarioConfig, shard_sizes: Array | None) -> list[float] | None:
    """Return the workers' weights, scaled to a mean of 1, or None if they are all equal.

    Raises:
        InputError: Shard sizes differ by more than one row, the algorithm was published with
            weights by sample count, and `workload.weights` is not set.
    """
    if config.workload is None or shard_sizes is None:
        return None
    min_size = shard_sizes.min()
    max_size = shard_sizes.max()
    weighting = config.workload.weights
    is_ambiguous = max_size - min_size > 1 and config.algorithm.target.published_with_samples
    if weighting is None and is_ambiguous:
        raise InputError(
            f"shards have from {min_size:,} to {max_size:,} rows, so {config.algorithm.name} "
            "requires `workload.weights`, which applies to every algorithm and to `loss`: "
            "`weights: samples` weights workers by their row counts, as published, and "
            "`weights: equal` weights them equally",
            code="weights_required",
            key="workload.weights",
        )
    if weighting != "samples" or min_size == max_size:
        return None
    # Workers with equal sizes share one float object, which saves memory in a large cluster.
    unique_sizes, size_indices = np.unique(shard_sizes, return_inverse=True)
    unique_weights = (unique_sizes / shard_sizes.mean()).astype(object)
    weights: list[float] = unique_weights[size_indices].tolist()
    return weights
