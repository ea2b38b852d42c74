"""Incidents: the workers that each one affects, and the slowdowns that they cause."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

from des.cluster.environment import MAX_TIME_NS, NEVER
from des.cluster.worker_index import WorkerIndex
from des.scenario.config.cluster import IncidentConfig
from workloads.common.type_aliases import Nanoseconds
from workloads.common.units import to_nanoseconds

type Interval = tuple[Nanoseconds, Nanoseconds]  # start and end; the end is NEVER if it has none


def get_incident_interval(incident: IncidentConfig) -> Interval:
    start_ns = to_nanoseconds(incident.at)
    if incident.duration is None:
        return start_ns, NEVER
    return start_ns, start_ns + to_nanoseconds(incident.duration)


class IncidentIndex:
    """An inverted index of `incidents`, by the worker ids and group names that they list.

    Attributes:
        indices_by_target: The indices into `incidents` for each worker id or group name.
    """

    def __init__(self, incidents: Iterable[IncidentConfig]) -> None:
        self.incidents = list(incidents)
        self.indices_by_target: dict[int | str, set[int]] = defaultdict(set)
        for index, incident in enumerate(self.incidents):
            for target in incident.workers:
                self.indices_by_target[target].add(index)

    def get_incident_indices(self, worker_id: int, group_name: str) -> tuple[int, ...]:
        """Return the sorted indices of the incidents that list `worker_id` or `group_name`."""
        by_id = self.indices_by_target.get(worker_id, ())
        by_group = self.indices_by_target.get(group_name, ())
        return tuple(sorted({*by_id, *by_group}))

    def get_listed_ids(self, worker_ids: range) -> list[int]:
        """Return those of `worker_ids` that an incident lists by id, sorted."""
        return sorted(
            target
            for target in self.indices_by_target
            if isinstance(target, int) and target in worker_ids
        )


class SlowdownSchedule:
    """A worker's slowdown factor as a step function of time. Overlapping incidents multiply."""

    def __init__(self, incidents: list[IncidentConfig]) -> None:
        intervals = [get_incident_interval(incident) for incident in incidents]
        # `_factors[i]` applies from `_breakpoints[i]` until `_breakpoints[i + 1]`.
        self._breakpoints = sorted({0, NEVER}.union(*intervals))
        self._factors = [1.0] * len(self._breakpoints)
        for incident, (start_ns, end_ns) in zip(incidents, intervals, strict=True):
            start_index = bisect.bisect_left(self._breakpoints, start_ns)
            end_index = bisect.bisect_left(self._breakpoints, end_ns)
            for index in range(start_index, end_index):
                self._factors[index] *= incident.slowdown or 1

    def get_min_factor(self, start_ns: Nanoseconds) -> float:
        """Return the smallest factor that applies at or after `start_ns`."""
        return min(self._factors[bisect.bisect(self._breakpoints, start_ns) - 1 : -1])

    def compute_duration_ns(self, start_ns: Nanoseconds, work_ns: float) -> Nanoseconds:
        """Return the duration of a computation from `start_ns` that needs `work_ns` at factor 1."""
        index = bisect.bisect(self._breakpoints, start_ns) - 1
        time_ns = start_ns
        while (step_end_ns := self._breakpoints[index + 1]) < NEVER:
            if not work_ns * self._factors[index] > step_end_ns - time_ns:
                break
            work_ns -= (step_end_ns - time_ns) / self._factors[index]
            time_ns = step_end_ns
            index += 1
        # A product of many factors may be infinite, and 0 times that would be NaN.
        remaining_ns = work_ns * self._factors[index] if work_ns else 0
        if not (math.isfinite(remaining_ns) and remaining_ns < MAX_TIME_NS):
            remaining_ns = MAX_TIME_NS
        return time_ns - start_ns + round(remaining_ns)


def build_slowdown_lookup(
    incidents: list[IncidentConfig], worker_index: WorkerIndex
) -> Callable[[int], SlowdownSchedule | None]:
    """Return a function from a worker id to its schedule, or to None if no incident slows it."""
    slowdowns = IncidentIndex(incident for incident in incidents if not incident.down)
    if not slowdowns.incidents:
        return lambda worker_id: None

    @cache  # workers with the same incidents share a schedule
    def build_schedule(indices: tuple[int, ...]) -> SlowdownSchedule:
        return SlowdownSchedule([slowdowns.incidents[index] for index in indices])

    def get_schedule(worker_id: int) -> SlowdownSchedule | None:
        indices = slowdowns.get_incident_indices(worker_id, worker_index[worker_id].group_name)
        return build_schedule(indices) if indices else None

    return get_schedule
