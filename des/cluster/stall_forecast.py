"""Deciding early that a run without updates would reach its limit on events without one.

Such a run is busy: jobs are sent and lost, and workers crash and recover.
"""

import math
from typing import NamedTuple

from des.algorithms.common.rounds import Rounds
from des.cluster.cluster import Cluster
from des.cluster.faults.lookahead import Horizon, Lookahead
from des.cluster.worker_profiles import WorkerProfiles
from des.server.algorithm import Algorithm
from des.server.dispatcher import Dispatcher
from workloads.common.type_aliases import Nanoseconds

_SCREENING_HORIZON = Horizon(job_count=16, outage_count=16, end_ns=0)
_EXTRAPOLATION_FACTOR = 1.25  # allows for fluctuations of the rates
_MIN_EVENTS_PER_SAMPLE = 2  # a lost job or an outage takes at least this many events
_ROUNDING_MARGIN_NS = 2


class _Observation(NamedTuple):
    event_count: int
    time_ns: Nanoseconds
    job_counts: list[int]


class StallForecaster:
    """Finds the workers that cannot report, and asks `algorithm` whether that blocks it."""

    def __init__(
        self,
        profiles: WorkerProfiles,
        cluster: Cluster,
        dispatcher: Dispatcher,
        algorithm: Algorithm,
    ) -> None:
        self._profiles = profiles
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._algorithm = algorithm
        self._previous: _Observation | None = None

    def reset(self) -> None:
        """Forget the previous call of `find_blocking_workers`."""
        self._previous = None

    def find_blocking_workers(self, event_count: int, max_event_count: int) -> set[int]:
        """Return workers that prevent any update until `max_event_count`, or else an empty set.

        The number of jobs and outages until then is extrapolated from the events since the
        previous call, so the first call after `reset` finds none.
        """
        cluster = self._cluster
        can_lose_jobs = self._profiles.config.has_outages or self._profiles.is_lossy
        if not can_lose_jobs and self._algorithm.max_job_duration == math.inf:
            return set()
        previous = self._previous
        current = self._previous = _Observation(event_count, cluster.now, list(cluster.job_counts))
        if previous is None:
            return set()

        remaining_event_count = max_event_count - event_count
        scale = _EXTRAPOLATION_FACTOR * remaining_event_count / (event_count - previous.event_count)
        end_ns = current.time_ns + scale * (current.time_ns - previous.time_ns)
        # A worker that has been idle still gets an equal share of the events.
        min_count = math.ceil(remaining_event_count / _MIN_EVENTS_PER_SAMPLE / cluster.worker_count)

        def get_horizon(worker_id: int) -> Horizon:
            job_count = current.job_counts[worker_id] - previous.job_counts[worker_id]
            return Horizon(max(math.ceil(scale * job_count), min_count), min_count, end_ns)

        all_ids = range(cluster.worker_count)
        candidates = self._select_if_blocking(dict.fromkeys(all_ids, _SCREENING_HORIZON))
        if not candidates:
            return set()
        # The other workers may decide whether these are evicted from a ring.
        worker_ids = all_ids if self._has_ring_rounds else candidates
        return self._select_if_blocking({worker: get_horizon(worker) for worker in worker_ids})

    @property
    def _has_ring_rounds(self) -> bool:
        return isinstance(self._algorithm, Rounds) and self._algorithm.serverless

    def _select_if_blocking(self, horizons: dict[int, Horizon]) -> set[int]:
        """Return those workers in `horizons` that block all updates within their horizons."""
        cluster = self._cluster
        dispatcher = self._dispatcher
        lookahead = Lookahead(self._profiles, self._algorithm, cluster.now)
        forecasts = {
            worker: lookahead.forecast_worker(
                worker,
                cluster.get_jobs_in_flight(worker),
                cluster.job_counts[worker],
                dispatcher.has_worker_model(worker),
                horizon,
            )
            for worker, horizon in horizons.items()
        }
        unreachable = {worker for worker in forecasts if not forecasts[worker].can_report}
        retained = {
            worker
            for worker in forecasts
            if worker in dispatcher.membership.counted_in and not forecasts[worker].can_be_evicted
        }
        if unreachable and self._algorithm.is_blocked(
            unreachable, retained & unreachable, dispatcher.has_algorithm_timers
        ):
            return unreachable
        if self._has_ring_rounds and (
            len(retained) == cluster.worker_count or lookahead.has_simultaneous_outages()
        ):
            # Every all-reduce includes all workers, and a crash of any one aborts it.
            min_duration_ns = cluster.compute_min_all_reduce_time() - _ROUNDING_MARGIN_NS
            return {
                worker for worker in forecasts if forecasts[worker].max_uptime_ns < min_duration_ns
            }
        return set()
