"""The order and the meaning of a failure trace's events where they repeat a machine's state."""

from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from workloads.common.type_aliases import Array, Seconds

# Polls are evenly spaced if each gap is within this fraction of the median gap.
_POLL_JITTER = 0.25
# Fewer evenly spaced events than this are no evidence of polling by themselves.
_MIN_POLL_COUNT = 5


class RepeatedDowns(NamedTuple):
    """The machines that start up, and have several down events before an up event.

    Attributes:
        overlapping: Those for which each down event opens a fault.
        polled: Those for which a repeated event only confirms the state.
        ambiguous: Those that could be either.
    """

    overlapping: list[int]
    polled: list[int]
    ambiguous: list[int]


def sort_events(times: Array, machines: Array, is_up: Array) -> Array:
    """Return the indices that sort the events by `times`, with ties in the file's order.

    In a file with the newest event first, ties are reversed if fewer events then repeat a state.
    """
    order = np.argsort(times, kind="stable")
    is_decreasing = np.diff(times) <= 0
    if times[0] == times[-1] or not is_decreasing.all():
        return order
    reversed_order = np.arange(len(times))[::-1]
    return min(
        (order, reversed_order),
        key=lambda indices: _find_repeats(machines[indices], is_up[indices]).sum(),
    )


def _find_repeats(machines: Array, values: Array) -> Array:
    """Return a mask of the `values` that equal the previous value of the same machine."""
    series = pd.Series(values, dtype=np.int64)
    is_repeat: Array = (series == series.groupby(machines).shift()).to_numpy()
    return is_repeat


def find_duplicate_events(table: pd.DataFrame, machines: Array, is_up: Array) -> Array:
    """Return a mask of the rows that equal the previous row of the same machine.

    A repeated up event is not marked if, without the repetitions, its machine would have more down
    events than up events: it then ends another fault.
    """
    rows = table.reset_index(drop=True).astype(str)
    row_ids = rows.groupby(list(rows.columns), dropna=False).ngroup()
    is_repeat = _find_repeats(machines, row_ids.to_numpy())
    fault_deltas = np.where(is_repeat, 0, np.where(is_up, -1, 1))
    has_open_faults = np.bincount(machines, fault_deltas) > 0
    is_duplicate: Array = is_repeat & ~(is_up & has_open_faults[machines])
    return is_duplicate


def classify_repeats(
    times: Array, machines: Array, is_up: Array, starts_up: list[bool]
) -> RepeatedDowns:
    """Tell overlapping faults from polled states, given the events sorted by `times`.

    Faults overlap only where a machine's down and up events pair off. Polled states can pair off
    by chance, so the spacing of its events and the rest of the file count too.
    """
    is_repeat = _find_repeats(machines, is_up)
    indices_by_machine = pd.Series(machines).groupby(machines).indices
    repeats = RepeatedDowns([], [], [])
    paired_machines: list[int] = []
    has_unpaired_machine = False
    for machine in np.unique(machines[is_repeat]).tolist():
        states = is_up[indices_by_machine[machine]]
        open_fault_counts = _count_open_faults(states)
        is_paired = open_fault_counts.min(initial=0) == 0 and not open_fault_counts[-1:].any()
        has_unpaired_machine |= not is_paired
        if starts_up[machine] and _has_up_during_fault(open_fault_counts):
            (paired_machines if is_paired else repeats.polled).append(machine)

    is_polled_file = has_unpaired_machine and 2 * is_repeat.sum() > len(is_repeat)
    for machine in paired_machines:
        event_times = times[indices_by_machine[machine]].tolist()
        is_evenly_spaced = _is_evenly_spaced(event_times)
        if is_polled_file and is_evenly_spaced:
            repeats.polled.append(machine)
        elif is_polled_file or (is_evenly_spaced and len(event_times) >= _MIN_POLL_COUNT):
            repeats.ambiguous.append(machine)
        else:
            repeats.overlapping.append(machine)
    return repeats


def _count_open_faults(is_up: Array) -> Array:
    """Return the down events less the up events, after each up event of one machine.

    An up event in the first row only gives the machine's initial state.
    """
    is_up = is_up[1:] if is_up[0] else is_up
    open_fault_counts: Array = np.where(is_up, -1, 1).cumsum()[is_up]
    return open_fault_counts


def _has_up_during_fault(open_fault_counts: Array) -> bool:
    """Return whether an up event leaves a fault open, if surplus up events are ignored."""
    surplus_up_counts = -np.minimum.accumulate(open_fault_counts.clip(max=0))
    return bool((open_fault_counts + surplus_up_counts).any())


def _is_evenly_spaced(times: list[Seconds]) -> bool:
    gaps = [later - earlier for earlier, later in pairwise(times)]
    median_gap = median(gaps)
    return all(abs(gap - median_gap) < _POLL_JITTER * median_gap for gap in gaps)
