"""Mapping a log's workers, which come and go, to a scenario's, which are always present."""

import numpy as np
import pandas as pd

from des.calibration.job_times import compute_active_time, compute_round_trip_times

# A worker is permanent if it is absent for at most this fraction of the log, plus the time of
# `_TRUNCATED_JOB_COUNT` of its jobs: those that the start and the end of the log cut off.
_MAX_ABSENT_FRACTION = 0.1
_TRUNCATED_JOB_COUNT = 2
_POOL_PREFIX = "pool"


def assign_slots(jobs: pd.DataFrame) -> pd.Series:
    """Return the name of the scenario's worker that resamples each job, or null if none does.

    A permanent worker keeps its name. The jobs of the others are divided among as many pooled
    workers as were present on average, in equal shares of time. That may be none.
    """
    slots = jobs["worker"].astype(str)
    active_time = compute_active_time(jobs)
    round_trip_times = compute_round_trip_times(jobs)
    times_by_worker = round_trip_times.groupby(slots)
    absent_times = active_time - times_by_worker.transform("sum")
    truncated_times = _TRUNCATED_JOB_COUNT * times_by_worker.transform("mean")
    is_transient = absent_times > _MAX_ABSENT_FRACTION * active_time + truncated_times

    pooled_times = round_trip_times[slots[is_transient].sort_values(kind="stable").index]
    slot_count = round(pooled_times.sum() / active_time)
    if slot_count == slots[is_transient].nunique():
        return slots
    if not slot_count:
        return slots.mask(is_transient)
    midpoints = (pooled_times.cumsum() - pooled_times / 2) / pooled_times.sum()
    slot_indices = np.minimum(midpoints * slot_count, slot_count - 1).astype(int)
    return slots.mask(is_transient, _POOL_PREFIX + slot_indices.astype(str))
