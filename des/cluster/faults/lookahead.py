"""Reading the random streams ahead of the clock, to find workers whose jobs are all lost.

The streams are counter-based, so reading ahead changes no sample.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from des.cluster.environment import NEVER, to_nanosecond_array
from des.cluster.faults.incidents import IncidentIndex, build_slowdown_lookup
from des.cluster.faults.outages import compute_trace_outages, get_fixed_outages
from des.cluster.random_streams import iter_sample_blocks
from des.cluster.timed_job import DOWNLOAD_DROPPED, UPLOAD_DROPPED, JobSample, TimedJob
from des.cluster.worker_profiles import WorkerProfiles
from des.scenario.config.cluster import PeriodicFailuresConfig, RandomFailuresConfig
from des.scenario.config.distributions import LatencyTrace
from des.scenario.config_tree import iter_config_values
from des.scenario.per_worker import WorkerRank, has_per_worker_values
from des.server.algorithm import Algorithm
from workloads.common.type_aliases import Nanoseconds
from workloads.common.units import to_nanoseconds

_ROUNDING_MARGIN = 1 - 1e-9  # a factor that keeps a floating-point lower bound a lower bound
_TRANSFER_ROUNDING_NS = 2
# See `_has_only_long_sums`.
_MIN_SUMMED_STEPS = 16
_SUM_SAMPLE_COUNT = 256


class Horizon(NamedTuple):
    """How far to read ahead for one worker.

    Attributes:
        job_count: The number of jobs to read.
        outage_count: The minimum number of random outages to read.
        end_ns: Random outages are also read until this time.
    """

    job_count: int
    outage_count: int
    end_ns: float


class WorkerForecast(NamedTuple):
    """Conservative bounds on a worker's behavior within a `Horizon`.

    Attributes:
        can_report: False only if none of its jobs reaches the server.
        can_be_evicted: False only if none of its outages lasts for `server.give_up_after`.
        max_uptime_ns: The longest time for which it stays up.
    """

    can_report: bool
    can_be_evicted: bool
    max_uptime_ns: float


class Lookahead:
    """Forecasts the workers of `profiles` under `algorithm`, from the time `now`."""

    def __init__(self, profiles: WorkerProfiles, algorithm: Algorithm, now: Nanoseconds) -> None:
        config = profiles.config
        self._profiles = profiles
        self._now = now
        self._is_continuous = algorithm.continuous
        self._max_job_ns = algorithm.max_job_duration * 1e9 + 1  # the timer's delay is rounded
        timeout = config.server.give_up_after
        self._give_up_after_ns = math.inf if timeout == "never" else to_nanoseconds(timeout)
        self._incident_index = IncidentIndex(item for item in config.incidents if item.down)
        self._get_slowdown_schedule = build_slowdown_lookup(config.incidents, profiles.worker_index)
        self._get_trace_outages = cache(partial(compute_trace_outages, profiles))

    def forecast_worker(
        self,
        worker_id: int,
        jobs_in_flight: Sequence[TimedJob],
        next_job_index: int,
        has_model: bool,
        horizon: Horizon,
    ) -> WorkerForecast:
        """Return the forecast for a worker. `has_model` applies to a continuous one."""
        now = self._now
        rank = self._profiles.worker_index[worker_id]
        trace = self._get_trace_outages(rank.group_name)
        fixed_outages = get_fixed_outages(self._profiles, worker_id, self._incident_index, trace)
        max_uptime_ns, max_downtime_ns = self._compute_max_durations(rank, horizon)
        # A fixed outage that has ended may still be merged with the current one.
        can_be_evicted = self._give_up_after_ns < math.inf and (
            max_downtime_ns >= self._give_up_after_ns
            or any(end_ns >= now - self._give_up_after_ns for _, end_ns in fixed_outages)
        )
        if any(job.arrived_ns <= now for job in jobs_in_flight):  # it is queued at the server
            can_report = True
        elif any(start_ns < now and end_ns == NEVER for start_ns, end_ns in fixed_outages):
            can_report = False
        else:
            first_index = min((job.index for job in jobs_in_flight), default=next_job_index)
            first_sent_ns = min((job.sent_ns for job in jobs_in_flight), default=now)
            can_report = self._can_complete_job(
                worker_id,
                range(first_index, next_job_index + horizon.job_count),
                first_sent_ns,
                has_model,
                min(max_uptime_ns, self._max_job_ns),
            )
        return WorkerForecast(can_report, can_be_evicted, max_uptime_ns)

    def has_simultaneous_outages(self) -> bool:
        """Return whether, from now on, all workers crash together and recover together."""
        config = self._profiles.config
        failures, *other_failures = (group.failures for group in config.workers.values())
        if not (
            isinstance(failures, PeriodicFailuresConfig)
            and failures.offset.kind == "constant"
            and not has_per_worker_values(failures.offset)
            and all(other == failures for other in other_failures)
        ):
            return False
        settled_ns = self._now - to_nanoseconds(failures.period)
        return all(
            end_ns < settled_ns
            for worker_id in range(config.worker_count)
            for _, end_ns in get_fixed_outages(
                self._profiles, worker_id, self._incident_index, None
            )
        )

    def _can_complete_job(
        self,
        worker_id: int,
        job_indices: range,
        first_sent_ns: Nanoseconds,
        has_model: bool,
        limit_ns: float,
    ) -> bool:
        """Return whether any job in `job_indices` may reach the server within `limit_ns`."""
        schedule = self._get_slowdown_schedule(worker_id)
        factor = schedule.get_min_factor(first_sent_ns) * _ROUNDING_MARGIN if schedule else 1
        if self._has_only_long_sums(worker_id, job_indices.start, factor, limit_ns):
            return False
        all_samples = self._profiles.iter_job_samples(worker_id, job_indices.start)
        samples = itertools.islice(all_samples, len(job_indices))
        durations = self._iter_job_durations(worker_id, samples, factor, has_model)
        return any(duration_ns <= limit_ns for duration_ns in durations)

    def _compute_max_durations(self, rank: WorkerRank, horizon: Horizon) -> tuple[float, float]:
        """Return the longest uptime and downtime, in ns, under periodic or random failures.

        Without those, they are infinite and negative. Other outages only shorten an uptime.
        """
        failures = self._profiles.get_group_config(rank).failures
        if isinstance(failures, PeriodicFailuresConfig):
            uptime_ns = to_nanoseconds(failures.uptime)
            if downtime_ns := to_nanoseconds(failures.period) - uptime_ns:
                return uptime_ns, downtime_ns
        if not isinstance(failures, RandomFailuresConfig):
            return math.inf, -math.inf

        sample_block = self._profiles.streams.sample_block
        max_durations = np.zeros(2)
        end_ns = 0.0
        outage_count = 0
        blocks = iter_sample_blocks()
        while outage_count < horizon.outage_count or end_ns < horizon.end_ns:
            block = next(blocks)
            seconds = np.empty((2, block.size))
            seconds[0] = sample_block(failures.uptime, rank, "uptime", block)
            seconds[1] = sample_block(failures.downtime, rank, "downtime", block)
            durations = to_nanosecond_array(seconds).astype(float)
            durations[0] = durations[0].clip(min=1)
            end_times = end_ns + durations.sum(axis=0).cumsum()
            end_ns = end_times[-1]
            remaining = durations[:, end_times >= self._now * _ROUNDING_MARGIN]
            outage_count += remaining.shape[1]
            max_durations = np.maximum(max_durations, remaining.max(axis=1, initial=0))
        return max_durations[0], max_durations[1]

    def _iter_job_durations(
        self, worker_id: int, samples: Iterator[JobSample], factor: float, has_model: bool
    ) -> Iterator[float]:
        """Yield lower bounds, in ns, on the uptime that `samples` need to reach the server.

        `factor` multiplies compute times. A job with a dropped message yields nothing.
        """
        download_ns, upload_ns = (
            max(seconds * 1e9 * _ROUNDING_MARGIN - _TRANSFER_ROUNDING_NS, 0)
            for seconds in self._profiles.get_min_contended_transfer_times(worker_id)
        )
        if not self._is_continuous:
            for _, download, compute, upload, dropped in samples:
                if not dropped:
                    yield download_ns + download + compute * factor // 1 + upload + upload_ns
            return
        # The model may come from any earlier job, and a repeat job has no download to drop.
        model_ns = 0 if has_model else math.inf
        for _, download, compute, upload, dropped in samples:
            if dropped != DOWNLOAD_DROPPED:
                model_ns = min(model_ns, download_ns + download)
            if dropped != UPLOAD_DROPPED and model_ns < math.inf:
                yield model_ns + compute * factor // 1 + upload + upload_ns

    def _has_only_long_sums(
        self, worker_id: int, first_index: int, factor: float, limit_ns: float
    ) -> bool:
        """Return whether a short sample shows that jobs of many steps exceed `limit_ns`.

        Reading the whole horizon would take minutes. A sum of many independent steps is close to
        normal, so a margin of twice the sample's range is over ten standard deviations. Four more
        steps allow for values too rare to be in the sample.
        """
        step_count = self._profiles.local_steps[worker_id]
        group = self._profiles.get_group_config(self._profiles.worker_index[worker_id])
        if step_count < _MIN_SUMMED_STEPS or any(
            isinstance(value, LatencyTrace) and value.replay
            for _, value in iter_config_values(group)
        ):
            return False
        samples = self._profiles.iter_job_samples(worker_id, first_index)
        sums = [compute for _, _, compute, _, _ in itertools.islice(samples, _SUM_SAMPLE_COUNT)]
        margin_ns = 2 * (max(sums) - min(sums)) + 4 * max(sums) / step_count
        return (min(sums) - margin_ns) * factor > limit_ns
