"""The number of local steps in each worker's jobs."""

import numpy as np

from des.scenario.config.algorithm import MAX_LOCAL_STEPS
from des.scenario.config.scenario_config import ScenarioConfig
from workloads.common.errors import InputError
from workloads.common.type_aliases import Array
from workloads.configs import DatasetWorkloadConfig

_ROUNDING_TOLERANCE = 1e-9  # so that a quotient such as 0.3 / 0.1 counts as exactly 3


def compute_local_steps(config: ScenarioConfig, shard_sizes: Array | None) -> Array:
    """Return each worker's step count, from `algorithm.local_epochs` or `algorithm.local_steps`.

    Raises:
        InputError: `local_epochs` gives a worker more than MAX_LOCAL_STEPS steps.
    """
    epoch_count = config.algorithm.local_epochs
    workload = config.workload
    if not epoch_count or not isinstance(workload, DatasetWorkloadConfig) or shard_sizes is None:
        return np.full(config.worker_count, config.algorithm.local_steps or 1)
    step_counts: Array = np.ceil(
        epoch_count * shard_sizes / workload.batch_size - _ROUNDING_TOLERANCE
    )
    if step_counts.max() > MAX_LOCAL_STEPS:
        raise InputError(
            f"`local_epochs` = {epoch_count:g} gives a job of {step_counts.max():,.0f} steps, "
            f"above the limit of {MAX_LOCAL_STEPS:,}; use fewer epochs or a larger `batch_size`",
            code="limit_exceeded",
            key="algorithm.local_epochs",
        )
    return step_counts.clip(min=1).astype(np.int64)


def balance_local_steps(step_counts: Array, step_seconds: Array) -> Array:
    """Scale `step_counts` by each worker's speed relative to the fastest, rounded down to >= 1.

    `step_seconds` is the time that each worker needs for one step.
    """
    min_seconds = step_seconds.min()
    relative_speeds = np.divide(
        min_seconds, step_seconds, out=np.ones(len(step_seconds)), where=step_seconds > min_seconds
    )
    scaled_counts: Array = np.floor(step_counts * relative_speeds + _ROUNDING_TOLERANCE)
    return scaled_counts.clip(min=1).astype(np.int64)
