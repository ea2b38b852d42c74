"""Periodic availability, such as day and night, vectorized over the workers of a group."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from des.cluster.environment import CRASH_PRIORITY, MAX_TIME_NS, NEVER, RECOVERY_PRIORITY
from workloads.common.type_aliases import Array, Nanoseconds

# (time, worker id, whether it is a crash and not a recovery, whether that crash is permanent)
type AvailabilityChange = tuple[Nanoseconds, int, bool, bool]

_CHANGES_PER_WINDOW = 2**18  # the approximate number of changes that are computed together
_CHANGES_PER_CHUNK = 2**12  # the number of changes that are converted to Python objects together


class OutageIntervals(NamedTuple):
    """The outages of a group as parallel arrays, with times in nanoseconds."""

    worker_ranks: Array
    starts: Array
    ends: Array


class PeriodicAvailability:
    """The crashes and recoveries of a group with periodic failures.

    A worker is up while (t - offset) mod period < uptime, except during its `other_outages`.
    """

    def __init__(
        self,
        period: Nanoseconds,
        uptime: Nanoseconds,
        offsets_ns: Array,
        other_outages: OutageIntervals,
    ) -> None:
        self._period = period
        self._uptime = uptime
        self._offsets = offsets_ns % period
        self._other_outages = other_outages

    def iter_changes(self, first_worker_id: int) -> Iterator[AvailabilityChange]:
        """Yield the changes in event order. Outages that overlap or touch are merged."""
        worker_count = len(self._offsets)
        next_change_times = self._find_next_crashes(np.full(worker_count, -1))
        is_initially_down = -self._offsets % self._period >= self._uptime
        next_change_times[is_initially_down] = 0
        is_down = np.zeros(worker_count, bool)
        # Each worker has two changes per period.
        window_ns = self._period // math.ceil(2 * worker_count / _CHANGES_PER_WINDOW)
        while (window_start := int(next_change_times.min())) < MAX_TIME_NS:
            window_end = min(window_start + window_ns, MAX_TIME_NS)
            previous_times = next_change_times.copy()
            was_down = is_down.copy()
            columns = self._advance_window(next_change_times, is_down, window_end, first_worker_id)
            if np.array_equal(is_down, was_down):
                columns = self._repeat_window(columns, previous_times, next_change_times)
            for start in range(0, len(columns[0]), _CHANGES_PER_CHUNK):
                chunk = (column[start : start + _CHANGES_PER_CHUNK].tolist() for column in columns)
                yield from zip(*chunk, strict=True)

    def _advance_window(
        self,
        next_change_times: Array,
        is_down: Array,
        window_end: Nanoseconds,
        first_worker_id: int,
    ) -> list[Array]:
        """Return the changes before `window_end` in event order, as one array for each field.

        `next_change_times` and `is_down` are advanced in place past those changes.
        """
        batches = []
        while len(ranks := np.flatnonzero(next_change_times < window_end)):
            change_times = next_change_times[ranks]
            goes_down = ~is_down[ranks]
            clipped_times = np.minimum(next_change_times, window_end)  # NEVER would overflow
            next_change_times[ranks] = np.where(
                is_down,
                self._find_next_crashes(clipped_times),
                self._find_recoveries(clipped_times),
            )[ranks]
            is_down[ranks] = goes_down
            never_recovers = goes_down & (next_change_times[ranks] == NEVER)
            batches.append((change_times, first_worker_id + ranks, goes_down, never_recovers))

        columns = [np.concatenate(column) for column in zip(*batches, strict=True)]
        times, worker_ids, is_crash, _ = columns
        priorities = np.where(is_crash, CRASH_PRIORITY, RECOVERY_PRIORITY) + worker_ids
        order = np.lexsort((priorities, times))
        return [column[order] for column in columns]

    def _repeat_window(
        self, columns: list[Array], previous_times: Array, next_change_times: Array
    ) -> list[Array]:
        """Return `columns` with its copies in later periods, up to the next irregular change.

        A small group has too few changes in one period to amortize `_advance_window`. That call
        moved `next_change_times` from `previous_times`; they are advanced in place past the copies.
        """
        shifts = next_change_times - previous_times
        has_changed = shifts != 0
        if (shifts[has_changed] != self._period).any():
            return columns
        starts = self._other_outages.starts
        later_starts = starts[starts >= previous_times.min()]
        end_ns = min(
            later_starts.min(initial=MAX_TIME_NS),
            next_change_times[~has_changed].min(initial=MAX_TIME_NS),
        )
        period_count = (end_ns - 1 - next_change_times[has_changed].max()) // self._period
        copy_count = min(period_count, _CHANGES_PER_CHUNK // len(columns[0]))
        if copy_count < 1:
            return columns
        next_change_times[has_changed] += copy_count * self._period
        period_starts = np.arange(copy_count + 1) * self._period
        times = period_starts[:, None] + columns[0]
        return [times.ravel(), *(np.tile(column, copy_count + 1) for column in columns[1:])]

    def _find_next_crashes(self, times: Array) -> Array:
        """Return the start of each worker's first outage strictly after its entry in `times`."""
        time_since_crash = (times - self._offsets - self._uptime) % self._period
        crash_times: Array = times + self._period - time_since_crash
        ranks, starts, _ = self._other_outages
        is_later = starts > times[ranks]
        np.minimum.at(crash_times, ranks[is_later], starts[is_later])
        return crash_times

    def _find_recoveries(self, times: Array) -> Array:
        """Return the first time at which each worker is up, at or after its entry in `times`."""
        ranks, starts, ends = self._other_outages
        recovery_times = times.copy()
        while True:
            phases = (recovery_times - self._offsets) % self._period
            is_in_periodic_outage = (phases >= self._uptime) & (recovery_times < NEVER)
            recovery_times += np.where(is_in_periodic_outage, self._period - phases, 0)
            is_covering = (starts <= recovery_times[ranks]) & (recovery_times[ranks] < ends)
            if not is_covering.any():
                return recovery_times
            np.maximum.at(recovery_times, ranks[is_covering], ends[is_covering])
