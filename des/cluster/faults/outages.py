"""Merges failures, traces, incidents, late joins and departures into crashes and recoveries."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from des.cluster.environment import (
    CRASH_PRIORITY,
    MAX_TIME_NS,
    NEVER,
    RECOVERY_PRIORITY,
    PriorityEvent,
    ProcessGenerator,
    SimulationEnvironment,
    to_nanosecond_array,
)
from des.cluster.faults.incidents import IncidentIndex, Interval, get_incident_interval
from des.cluster.faults.periodic import AvailabilityChange, OutageIntervals, PeriodicAvailability
from des.cluster.worker_profiles import WorkerProfiles
from des.scenario.config.cluster import (
    PeriodicFailuresConfig,
    RandomFailuresConfig,
    WorkerGroupConfig,
)
from des.scenario.per_worker import PerWorkerFloat, WorkerRank, get_worker_value
from des.scenario.traces.failure_trace import FailureTrace
from workloads.common.type_aliases import Array, Nanoseconds, Seconds
from workloads.common.units import to_nanoseconds

type CrashCallback = Callable[[int, bool], None]  # (worker id, whether the crash is permanent)
type RecoveryCallback = Callable[[int], None]
type TraceOutages = list[list[tuple[Seconds, Seconds]]]  # (start, end) pairs, by rank


def start_outages(
    environment: SimulationEnvironment,
    profiles: WorkerProfiles,
    on_crash: CrashCallback,
    on_recovery: RecoveryCallback,
) -> None:
    """Start the processes that call `on_crash` and `on_recovery`.

    For workers that are down at time 0, `on_crash` is called before this function returns.
    """
    incident_index = IncidentIndex(
        incident for incident in profiles.config.incidents if incident.down
    )
    for group_name in profiles.config.workers:
        for changes in _iter_change_sequences(profiles, group_name, incident_index):
            for change in changes:
                time_ns, worker_id, is_crash, is_permanent = change
                if time_ns == 0 and is_crash:
                    on_crash(worker_id, is_permanent)
                else:
                    later_changes = itertools.chain([change], changes)
                    environment.process(
                        _run_outage_process(environment, later_changes, on_crash, on_recovery)
                    )
                    break


def _run_outage_process(
    environment: SimulationEnvironment,
    changes: Iterator[AvailabilityChange],
    on_crash: CrashCallback,
    on_recovery: RecoveryCallback,
) -> ProcessGenerator:
    """Schedule `changes` one at a time.

    The callbacks run as event callbacks. They may raise StopRun, which SimPy would turn into a
    failed event if it were raised inside the process.
    """
    for time_ns, worker_id, is_crash, is_permanent in changes:
        if is_crash:
            priority = CRASH_PRIORITY + worker_id
            callback = partial(_run_callback, on_crash, (worker_id, is_permanent))
        else:
            priority = RECOVERY_PRIORITY + worker_id
            callback = partial(_run_callback, on_recovery, (worker_id,))
        yield environment.schedule_after(time_ns - environment.now, priority, callback)


def _run_callback(
    callback: Callable[..., None], arguments: tuple[object, ...], _: PriorityEvent
) -> None:
    callback(*arguments)


def _iter_change_sequences(
    profiles: WorkerProfiles, group_name: str, incident_index: IncidentIndex
) -> Iterator[Iterator[AvailabilityChange]]:
    """Yield a group's changes: one sequence if it is periodic, else one per affected worker."""
    group = profiles.config.workers[group_name]
    worker_ids = profiles.worker_index.ids_by_group[group_name]
    failures = group.failures
    if isinstance(failures, PeriodicFailuresConfig):
        period = to_nanoseconds(failures.period)
        uptime = to_nanoseconds(failures.uptime)
        if uptime < period:
            offsets = profiles.streams.sample_per_worker(
                failures.offset, group_name, group.count, "offset"
            )
            other_outages = _collect_nonperiodic_outages(profiles, group_name, incident_index)
            availability = PeriodicAvailability(
                period, uptime, to_nanosecond_array(offsets), other_outages
            )
            yield availability.iter_changes(worker_ids.start)
            return
        failures = None  # the uptime fills the period

    trace = compute_trace_outages(profiles, group_name)
    has_group_incident = group_name in incident_index.indices_by_target
    is_group_affected = failures or group.joins_at or group.leaves_at or has_group_incident
    affected_ids = worker_ids if is_group_affected else incident_index.get_listed_ids(worker_ids)
    for worker_id in affected_ids:
        outages = heapq.merge(
            get_fixed_outages(profiles, worker_id, incident_index, trace),
            _iter_random_outages(profiles, profiles.worker_index[worker_id]),
        )
        yield _iter_availability_changes(worker_id, _merge_intervals(outages))


def compute_trace_outages(profiles: WorkerProfiles, group_name: str) -> TraceOutages | None:
    """Return the outages in a group's failure trace, or None if it has none."""
    group = profiles.config.workers[group_name]
    failures = group.failures
    return failures.compute_outages(group.count) if isinstance(failures, FailureTrace) else None


def get_fixed_outages(
    profiles: WorkerProfiles,
    worker_id: int,
    incident_index: IncidentIndex,
    trace: TraceOutages | None,
) -> list[Interval]:
    """Return a worker's sorted outages from incidents, `trace`, `joins_at` and `leaves_at`."""
    rank = profiles.worker_index[worker_id]
    outages = [
        get_incident_interval(incident_index.incidents[index])
        for index in incident_index.get_incident_indices(worker_id, rank.group_name)
    ]
    traced_outages = trace[rank.rank] if trace else []
    membership_outages = _iter_membership_outages(profiles.get_group_config(rank), rank)
    for start, end in [*traced_outages, *membership_outages]:
        outages.append((_to_timestamp(start), _to_timestamp(end)))
    return sorted(outages)


def _collect_nonperiodic_outages(
    profiles: WorkerProfiles, group_name: str, incident_index: IncidentIndex
) -> OutageIntervals:
    """Return a group's outages from incidents, `joins_at` and `leaves_at`."""
    group = profiles.config.workers[group_name]
    worker_ids = profiles.worker_index.ids_by_group[group_name]
    all_ranks = np.arange(group.count)
    # Each part is (ranks, starts, ends), to be broadcast. The empty part sets the dtypes.
    parts: list[tuple[ArrayLike, ArrayLike, ArrayLike]] = [(all_ranks[:0], 0, 0)]
    targets: list[int | str] = [group_name, *incident_index.get_listed_ids(worker_ids)]
    for target in targets:
        ranks = all_ranks if isinstance(target, str) else [target - worker_ids.start]
        for index in incident_index.indices_by_target.get(target, ()):
            parts.append((ranks, *get_incident_interval(incident_index.incidents[index])))
    if group.joins_at:
        join_times = _get_group_times_ns(profiles, group_name, group.joins_at)
        is_late = join_times > 0
        parts.append((all_ranks[is_late], 0, join_times[is_late]))
    if group.leaves_at:
        parts.append((all_ranks, _get_group_times_ns(profiles, group_name, group.leaves_at), NEVER))
    columns = zip(*(np.broadcast_arrays(*part) for part in parts), strict=True)
    return OutageIntervals(*map(np.concatenate, columns))


def _get_group_times_ns(
    profiles: WorkerProfiles, group_name: str, field_value: PerWorkerFloat
) -> Array:
    """Return the value of a per-worker time field for each worker in `group_name`."""
    seconds = profiles.worker_index.map_group_workers(
        group_name, lambda rank: get_worker_value(field_value, rank), field_value
    )
    return to_nanosecond_array(seconds)


def _to_timestamp(seconds: Seconds) -> Nanoseconds:
    return to_nanoseconds(seconds) if seconds < math.inf else NEVER


def _iter_membership_outages(
    group: WorkerGroupConfig, rank: WorkerRank
) -> Iterator[tuple[Seconds, Seconds]]:
    """Yield the intervals before a worker joins and after it leaves."""
    if join_time := get_worker_value(group.joins_at, rank):
        yield 0, join_time
    if leave_time := get_worker_value(group.leaves_at, rank):
        yield leave_time, math.inf


def _iter_random_outages(profiles: WorkerProfiles, rank: WorkerRank) -> Iterator[Interval]:
    """Yield the outages of a worker's alternating renewal process, if it has random failures."""
    failures = profiles.get_group_config(rank).failures
    if not isinstance(failures, RandomFailuresConfig):
        return
    uptimes = profiles.streams.iter_samples_ns(failures.uptime, rank, "uptime")
    downtimes = profiles.streams.iter_samples_ns(failures.downtime, rank, "downtime")
    end_ns = 0
    while end_ns < MAX_TIME_NS:
        start_ns = end_ns + max(next(uptimes), 1)
        end_ns = start_ns + next(downtimes)
        yield start_ns, end_ns


def _merge_intervals(intervals: Iterable[Interval]) -> Iterator[Interval]:
    """Merge those of the sorted `intervals` that overlap or touch. Stop at an unbounded one."""
    merged = None
    for start_ns, end_ns in intervals:
        if merged is None:
            merged = start_ns, end_ns
        elif start_ns <= merged[1]:
            merged = merged[0], max(merged[1], end_ns)
        else:
            yield merged
            merged = start_ns, end_ns
        if merged[1] == NEVER:
            break
    if merged:
        yield merged


def _iter_availability_changes(
    worker_id: int, outages: Iterable[Interval]
) -> Iterator[AvailabilityChange]:
    for start_ns, end_ns in outages:
        is_permanent = end_ns == NEVER
        yield start_ns, worker_id, True, is_permanent
        if end_ns < NEVER:
            yield end_ns, worker_id, False, False
