"""Traces of machines that fail and recover, converted to each worker's outage intervals."""

import heapq
import math
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field
lazy import pandas as pd

from des.scenario.traces.trace_table import (
    TextList,
    TraceTable,
    normalize_strings,
    require_distinct_columns,
)
from workloads.common.config_base import CoercedStr, NonNegativeFloat
from workloads.common.errors import InputError, MissingColumnError
from workloads.common.type_aliases import Array, Seconds
from workloads.common.units import (
    MAX_SECONDS,
    Duration,
    PositiveDuration,
    get_unit_family,
    parse_quantity,
)
from workloads.io import limits
from workloads.io.name_matching import quote_value
lazy from des.scenario.traces.column_roles import find_series_column
lazy from des.scenario.traces.dates import is_serial_day_range
lazy from des.scenario.traces.repeated_events import (
    classify_repeats,
    find_duplicate_events,
    sort_events,
)

_MAX_MACHINES = 1_000_000
# After events at time 0, a longer gap than this suggests that the times are not in seconds.
_MAX_INITIAL_GAP: Seconds = 999
# The units next to a second differ from it by 60 and by 1000. So these lengths of a trace, relative
# to the run or to `offset`, suggest another unit.
_MIN_RELATIVE_LENGTH = 1 / 50
_MAX_RELATIVE_LENGTH = 100

# The time, the index of the machine or worker, and whether it is up from then on.
type StateChange = tuple[Seconds, int, bool]
type Interval = tuple[Seconds, Seconds]


def _parse_offset(offset: object) -> object:
    """Convert a time with a unit to seconds. A Unix timestamp exceeds the limit of `Duration`."""
    unit = get_unit_family(offset)
    return parse_quantity(offset) if unit and unit.kind == "times" else offset


class FailureTrace(TraceTable):
    """Up and down events, or counts of running machines, from a CSV, Parquet or JSON file."""

    kind: Literal["trace"]
    time: CoercedStr = "time"
    """The column of timestamps: numbers, or dates, which count from the earliest."""
    worker: CoercedStr = "worker"
    """The column that identifies the machine. Its sorted values map to the group's workers."""
    event: CoercedStr = "event"
    """The column of event types."""
    count: CoercedStr | None = None
    """Instead of `worker` and `event`, a column with the number of machines up from then on."""
    interval: PositiveDuration | None = None
    """With `count`, instead of `time`: the fixed time from one row to the next."""
    sum_over: TextList | None = None
    """With `count`, the columns that identify separate series, such as zones. Their counts are
    summed. `[]` means that the rows are one series."""
    up: Annotated[TextList, Field(min_length=1)] = ["up"]
    """The event types for a machine that joins or recovers."""
    down: Annotated[TextList, Field(min_length=1)] = ["down"]
    """The event types for a machine that fails or leaves."""
    offset: Annotated[Duration | NonNegativeFloat, BeforeValidator(_parse_offset)] = 0.0
    """The time in the trace at which the run starts."""
    initially: Literal["up", "down"] | None = None
    """Every machine's state before its first event; by default the opposite of that event."""
    overlapping_faults: bool | None = None
    """Whether each down event opens a fault that needs its own up event, or only repeats a state.
    By default faults overlap where a machine's down and up events pair off."""
    reuse_slots: bool = False
    """A machine that joins takes over a vacant worker id, and that worker's shard."""
    extra_machines: Literal["refuse", "ignore"] = "refuse"
    """What to do if the trace has more machines than the group has workers."""

    def load_arrays(self) -> list[Array]:
        """Return the times, machine indices and `is_up` flags of the events, sorted by time."""
        self._validate_keys()
        table = self._load_rows()
        if self.count:
            return self._convert_counts(*self._read_counts(table))
        return self._convert_events(table)

    def _validate_keys(self) -> None:
        if not self.count:
            require_distinct_columns(self.model_dump(include={"time", "worker", "event"}))
            for key in ("interval", "sum_over"):
                if getattr(self, key):
                    raise InputError("requires `count`", code="ineffective_option", key=key)
            return
        if self.overlapping_faults is not None:
            message = "applies to events, not to `count`"
            raise InputError(message, code="ineffective_option", key="overlapping_faults")
        if self.interval and self.time != "time":
            message = "replaces `time`; remove one of them"
            raise InputError(message, code="conflicting_keys", key="interval")
        columns = {"time": None if self.interval else self.time, "count": self.count}
        require_distinct_columns(columns)
        for name in self.sum_over or []:
            require_distinct_columns(columns | {"sum_over": name})

    def _load_rows(self) -> pd.DataFrame:
        time_name = None if self.interval else self.time
        text_columns = (self.sum_over or []) if self.count else [self.worker, self.event]
        try:
            table = self.load_table([time_name, self.count], text_columns)
        except MissingColumnError as error:
            if self.count and error.column == time_name:
                fix = "set `time`, or `interval` to the fixed time from one count to the next"
            elif not self.count and error.column == self.worker:
                fix = "set `worker`, or `count` for a column with the number of machines up"
            else:
                raise
            raise MissingColumnError(f"{error} ({fix})", column=error.column) from None
        return self.drop_missing_rows(table, time_name) if self.missing and time_name else table

    def _parse_times(self, table: pd.DataFrame) -> Array:
        """Return the time of each row, counted from `offset`."""
        times = self.to_seconds(self.parse_timestamps(table[self.time]), table.columns, self.offset)
        self.update_metadata(end_time=float(times.max()))
        last_timestamp = times.max() + self.offset
        if 0 < last_timestamp < self.offset * _MIN_RELATIVE_LENGTH:
            raise InputError(
                f"{self.offset:.12g} s is long after the last row of {self.path.name}, at "
                f"{last_timestamp:.12g} s; write the offset with its unit, and check `unit`",
                code="ambiguous_unit",
                key="offset",
            )
        return times

    def _convert_events(self, table: pd.DataFrame) -> list[Array]:
        """Return the event arrays for a table with one event per row."""
        times = self._parse_times(table)
        event_types = normalize_strings(table[self.event])
        is_up = event_types.isin(normalize_strings(pd.Series(self.up))).to_numpy()
        is_down = event_types.isin(normalize_strings(pd.Series(self.down))).to_numpy()
        self.reject_invalid_rows(
            is_up == is_down,
            table[self.event],
            f"an event must be in either `up` ({', '.join(self.up)}) "
            f"or `down` ({', '.join(self.down)})",
            code="unknown_event",
        )
        machines = self.rank_values(table[self.worker])
        order = sort_events(times, machines, is_up)
        order = order[~find_duplicate_events(table.iloc[order], machines[order], is_up[order])]
        arrays = [array[order] for array in (times, machines, is_up)]
        self._resolve_repeats(arrays, table[self.worker].iloc[order])
        return arrays

    def _resolve_repeats(self, arrays: list[Array], machine_names: pd.Series) -> None:
        """Record in `metadata` the machines whose repeated down events are overlapping faults."""
        times, machines, is_up = arrays
        starts_up = self._get_initial_states(machines, is_up)
        repeats = classify_repeats(times, machines, is_up, starts_up)
        if self.overlapping_faults is not None:
            overlapping_machines = range(len(starts_up) if self.overlapping_faults else 0)
            self.update_metadata(overlapping_machines=frozenset(overlapping_machines))
            return
        if repeats.ambiguous:
            name = machine_names[machines == min(repeats.ambiguous)].iloc[0]
            raise InputError(
                f"{self.path}: the repeated down events of {quote_value(name)} could be polled "
                "states or overlapping faults; set `overlapping_faults` to false or true",
                code="ambiguous_repeats",
                key="overlapping_faults",
            )
        self.update_metadata(
            overlapping_machines=frozenset(repeats.overlapping),
            has_repeated_states=bool(repeats.polled),
        )

    def _read_counts(self, table: pd.DataFrame) -> tuple[Array, Array]:
        """Return the sorted times of the rows, and the number of machines up after each row."""
        column = table[self.count]
        counts = self.to_numbers(column)
        is_valid = (counts >= 0) & (counts <= _MAX_MACHINES) & (counts == counts.round())
        message = f"a count must be an integer from 0 to {_MAX_MACHINES:,}"
        self.reject_invalid_rows(~is_valid, column, message, code="invalid_count")
        series_keys = [self.rank_values(table[name]) for name in self.sum_over or []]
        series = column.groupby(series_keys or np.zeros(len(table)))
        if self.interval:
            times = series.cumcount().to_numpy() * self.interval - self.offset
            self._validate_interval_rows(table, times)
            self.update_metadata(has_unit=True)
        else:
            times = self._parse_times(table)
        order = np.argsort(times, kind="stable")
        series_ids = series.ngroup().to_numpy()[order]
        if self.sum_over != []:
            self._reject_unlisted_series(table.iloc[order], times[order], series_ids)
        # The first count of each series applies from the start.
        counts_by_series = pd.Series(counts[order]).groupby(series_ids)
        totals = counts_by_series.first().sum() + counts_by_series.diff().fillna(0).cumsum()
        return times[order], totals.to_numpy()

    def _validate_interval_rows(self, table: pd.DataFrame, times: Array) -> None:
        column = table[self.count]
        message = f"at this `interval` the row is later than {MAX_SECONDS:g} s"
        self.reject_invalid_rows(times > MAX_SECONDS, column, message, code="invalid_time")
        if table.shape[1] == 1:  # the reader skips a blank count as an empty line
            line_gaps = table.index.to_series().diff()
            message = "an empty line above it could be a missing count; fill it in or remove it"
            is_after_gap = line_gaps > line_gaps.min()
            self.reject_invalid_rows(is_after_gap, column, message, code="invalid_count")

    def _reject_unlisted_series(self, table: pd.DataFrame, times: Array, series_ids: Array) -> None:
        other_columns = table.drop(columns=[self.time, self.count], errors="ignore")
        if name := find_series_column(other_columns, times, series_ids):
            names = ", ".join([*(self.sum_over or []), name])
            raise InputError(
                f"{self.path}: the counts may be separate for each value of {name!r}; set "
                f"`sum_over: [{names}]` to sum them, or select one value with `where`. If the rows "
                "are one series, set `sum_over: []`",
                code="ambiguous_series",
                key="sum_over",
            )

    def _convert_counts(self, times: Array, values: Array) -> list[Array]:
        """Return the event arrays for the machine counts `values` at the sorted `times`.

        With a count of n, machines 0 to n - 1 are up. The first count applies from time 0.
        """
        is_last_at_time = np.append(np.diff(times) > 0, True)
        counts = values[is_last_at_time].astype(np.int64)
        times = times[is_last_at_time]
        times[0] = min(times[0], 0)
        deltas = np.diff(counts, prepend=0)
        event_counts = np.abs(deltas)
        total_event_count = int(event_counts.sum())
        limits.check_limit(self.path, total_event_count, limits.MAX_ROWS, "up and down events")
        if total_event_count == 0:
            message = f"{self.path}: no machine is ever up; check `count`"
            raise InputError(message, code="no_machines")
        # A row's events are for consecutive machines, from the lower of the old and new count.
        first_machines = np.minimum(counts, counts - deltas)
        first_event_indices = event_counts.cumsum() - event_counts
        index_offsets = np.repeat(first_machines - first_event_indices, event_counts)
        machines = index_offsets + np.arange(total_event_count)
        return [np.repeat(times, event_counts), machines, np.repeat(deltas > 0, event_counts)]

    def validate_time_unit(
        self, stop_time: Seconds, min_run_time: Seconds, max_run_time: Seconds
    ) -> None:
        """Raise `InputError` if nothing states the times' unit, and they do not look like seconds.

        Milliseconds or a spreadsheet's days, read as seconds, would move the events past
        `stop_time`. Hours or days would move them into the first moments of a run, whose length is
        estimated to be between `min_run_time` and `max_run_time`.
        """
        times = self._arrays[0]
        if self.metadata.has_clock_times and times[0] > 0 and "offset" not in self.model_fields_set:
            raise InputError(
                f"the timestamps of {self.path.name} could be times of day; set `offset` to the "
                "time at which the run starts, such as 9h, or to 0 if they are elapsed times",
                code="ambiguous_date",
                key="offset",
            )
        positive_times = times[times > 0]
        if self.metadata.has_unit or not len(positive_times):
            return
        # Events at time 0 are the same in every unit, so only a long gap after them is evidence.
        latest_plausible_time = max(stop_time, _MAX_INITIAL_GAP) if times[0] <= 0 else stop_time
        end_time = self.metadata.end_time
        if positive_times[0] > latest_plausible_time or is_serial_day_range(times):
            evidence = f"the first event of {self.path.name} is at {positive_times[0]:.12g} s"
        elif end_time - min(times[0], 0) < min_run_time * _MIN_RELATIVE_LENGTH:
            evidence = f"{self.path.name} ends at {end_time:.12g} s, at the very start of the run"
        elif end_time > max(max_run_time * _MAX_RELATIVE_LENGTH, _MAX_INITIAL_GAP):
            evidence = f"{self.path.name} ends at {end_time:.12g} s, long after the run"
        else:
            return
        raise InputError(
            f"read as seconds, {evidence}, which suggests another unit; set `unit`, even if it is "
            "s, and `offset` if the trace does not start at 0",
            code="ambiguous_unit",
        )

    def compute_outages(self, worker_count: int) -> list[list[Interval]]:
        """Return each worker's outages as sorted `(start, end)` pairs; `end` may be infinite."""
        starts_up = self._get_initial_states(*self._arrays[1:])
        machine_count = len(starts_up)
        changes = list(self._iter_state_changes(starts_up))
        if self.reuse_slots:
            slot_count = worker_count if self.extra_machines == "ignore" else machine_count
            changes = list(_assign_slots(changes, slot_count))
        required_count = max((worker for _, worker, _ in changes), default=-1) + 1
        if required_count > worker_count and self.extra_machines == "refuse":
            reuse_hint = "" if self.reuse_slots else "reuse_slots: true, "
            raise InputError(
                f"the trace requires {required_count} workers, but the group has {worker_count}; "
                f"set count: {required_count}, {reuse_hint}or extra_machines: ignore",
                code="worker_count_mismatch",
            )
        if not self.reuse_slots and all(starts_up):
            # This is a log of faults, so a worker that it does not list never failed.
            changes += [(-math.inf, worker, True) for worker in range(machine_count, worker_count)]
        return _convert_to_outages(changes, worker_count)

    def _get_initial_states(self, machines: Array, is_up: Array) -> list[bool]:
        """Return whether each machine is up before its first event."""
        first_event_indices = np.unique(machines, return_index=True)[1]
        if self.initially is None:
            return list(~is_up[first_event_indices])
        return [self.initially == "up"] * len(first_event_indices)

    def _iter_state_changes(self, starts_up: list[bool]) -> Iterator[StateChange]:
        """Yield the events that change a machine's state, starting from all machines down.

        A machine whose faults overlap is down until the last one ends.
        """
        for machine, is_up in enumerate(starts_up):
            if is_up:
                yield -math.inf, machine, True
        overlapping_machines = self.metadata.overlapping_machines
        open_fault_counts = [0 if is_up else 1 for is_up in starts_up]
        for time, machine, is_up in zip(*(array.tolist() for array in self._arrays), strict=True):
            old_count = open_fault_counts[machine]
            if is_up:
                new_count = max(old_count - 1, 0)
            elif machine in overlapping_machines:
                new_count = old_count + 1
            else:
                new_count = 1
            open_fault_counts[machine] = new_count
            if (old_count == 0) != (new_count == 0):
                yield time, machine, is_up


def _assign_slots(changes: list[StateChange], slot_count: int) -> Iterator[StateChange]:
    """Convert the `changes` of machines to those of `slot_count` workers.

    A machine that comes up takes the lowest free slot, or waits in FIFO order while there is none.
    """
    free_slots = list(range(slot_count))  # a heap
    slots_by_machine: dict[int, int] = {}
    waiting_machines: dict[int, None] = {}  # an ordered set
    for index, (time, machine, is_up) in enumerate(changes):
        if is_up:
            waiting_machines[machine] = None
        elif machine in slots_by_machine:
            slot = slots_by_machine.pop(machine)
            heapq.heappush(free_slots, slot)
            yield time, slot, False
        else:
            del waiting_machines[machine]
        # All departures at this time free their slots before any slot is assigned.
        is_last_at_time = index + 1 == len(changes) or changes[index + 1][0] > time
        while is_last_at_time and waiting_machines and free_slots:
            next_machine = next(iter(waiting_machines))
            del waiting_machines[next_machine]
            slots_by_machine[next_machine] = heapq.heappop(free_slots)
            yield time, slots_by_machine[next_machine], True


def _convert_to_outages(changes: list[StateChange], worker_count: int) -> list[list[Interval]]:
    """Return the intervals after time 0 in which each worker is down. All workers start down."""
    outages_by_worker = [[(-math.inf, math.inf)] for _ in range(worker_count)]
    for time, worker, is_up in changes:
        if worker >= worker_count:
            continue
        outages = outages_by_worker[worker]
        if is_up:
            outages[-1] = (outages[-1][0], time)
        else:
            outages.append((time, math.inf))
    return [
        [(max(start, 0), end) for start, end in outages if end > 0] for outages in outages_by_worker
    ]
