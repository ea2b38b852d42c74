"""One timeline: the cluster and the algorithm in simulated time, without any vector arithmetic."""

import itertools
from functools import cached_property

import numpy as np

from des.cluster.accounting.costs import WorkersTable
from des.cluster.cluster import Cluster
from des.cluster.environment import (
    MAX_TIME_NS,
    START_PRIORITY,
    STOP_PRIORITY,
    PriorityEvent,
    SimulationEnvironment,
)
from des.cluster.stall_forecast import StallForecaster
from des.cluster.worker_profiles import WorkerProfiles
from des.scenario.config.scenario_config import ScenarioConfig
from des.server.algorithm import Algorithm
from des.server.termination import StopRun, format_worker_ids
from des.simulation import diagnostics
from des.simulation.evaluation_schedule import EvaluationScheduler
from des.simulation.server_factory import build_server
from des.tape.tape import Tape
from workloads.common.type_aliases import Array, Nanoseconds
from workloads.common.units import to_nanoseconds
from workloads.models.problem import Problem

# Stalls are checked at fixed multiples of this event count, so that the event at which a run ends
# does not depend on the arguments of `advance`.
_STALL_CHECK_INTERVAL = 2**16
MAX_EVENTS_WITHOUT_UPDATE = 5_000_000
_STALL_EVENTS_PER_WORKER = 100  # added to the limit of each stall check
_MAX_CANCELLED_EVENTS = 1000  # in SimPy's queue
_CANCELLED_EVENTS_PER_WORKER = 4  # added to that limit


class Timeline:
    """Runs the event loop, and records the algorithm's vector operations on `tape`.

    The tape records nothing if `problem` is None or `should_record_tape` is false. By default,
    `algorithm` is a new instance of the one that `config` names.

    Attributes:
        event_count: The number of SimPy events processed. Replaying this many restores the state.
        stop_signal: The reason why the timeline has stopped, or None while it runs.
        evaluation_points: The evaluation points so far.
    """

    def __init__(
        self,
        config: ScenarioConfig,
        seed: int,
        problem: Problem | None = None,
        should_record_tape: bool = True,
        algorithm: Algorithm | None = None,
    ) -> None:
        self._config = config
        self._algorithm = algorithm or config.algorithm.create_instance()
        self._worker_count = config.worker_count
        self._pauses_at_evaluations = config.stops_at_target
        is_recording = should_record_tape and problem is not None
        has_buffers = problem is not None and len(problem.initial_buffers) > 0
        self.tape = Tape(is_recording, has_buffers)
        self.event_count = 0
        self.stop_signal: StopRun | None = None

        self._environment = SimulationEnvironment(
            _MAX_CANCELLED_EVENTS + _CANCELLED_EVENTS_PER_WORKER * self._worker_count
        )
        self._profiles = WorkerProfiles(config, seed, problem, self._algorithm)
        self._cluster = Cluster(self._environment, self._profiles, self._algorithm.continuous)
        self._components = build_server(
            config, seed, problem, self._algorithm, self._cluster, self.tape
        )
        self._evaluation_scheduler = EvaluationScheduler(
            config, self._environment, self._components, self.tape, self._cluster
        )
        self.evaluation_points = self._evaluation_scheduler.evaluation_points

        self._stall_forecaster = StallForecaster(
            self._profiles, self._cluster, self._components.dispatcher, self._algorithm
        )
        # The values at the latest stall check, and the event counts when they were first seen.
        self._checked_version = 0
        self._checked_version_event_count = 0
        self._checked_time_ns = 0
        self._checked_time_event_count = 0
        self._environment.schedule_after(0, START_PRIORITY, self._start)

    @property
    def version_and_time_ns(self) -> tuple[int, Nanoseconds]:
        return self._components.model.version, self._environment.now

    @property
    def gradient_count(self) -> int:
        return self._components.job_results.gradient_count

    @property
    def progress(self) -> float:
        """The fraction of the way to `stop`, from 0 to 1."""
        if self.stop_signal:
            return 1.0
        version, time_ns = self.version_and_time_ns
        return self._config.stop.compute_progress(version, time_ns / 1e9)

    @property
    def max_local_steps(self) -> int:
        return max(self._profiles.local_steps)

    @cached_property
    def local_training_summary(self) -> str:
        return diagnostics.format_local_training(self._config, self._profiles.local_steps)

    @cached_property
    def diagnostic_messages(self) -> list[str]:
        """The warnings about this timeline. Valid under the same conditions as `workers_table`."""
        return diagnostics.collect_diagnostics(
            self._config, self._algorithm, self.workers_table, self._cluster.server_load
        )

    @cached_property
    def workers_table(self) -> WorkersTable:
        """The `workers` table. Valid once the timeline has stopped and its records are drained."""
        table = self._cluster.build_workers_table()
        wait_times = self._components.dispatcher.wait_times
        # Idle time consists of server, retry, barrier and standby time.
        remaining_times = np.maximum(table["idle_time"] - table["server_time"], 0)
        retry_times = np.minimum(np.asarray(wait_times.retry_times) / 1e9, remaining_times)
        barrier_times = np.asarray(wait_times.finalize_barrier_times()) / 1e9
        if self._profiles.is_serverless:  # the all-reduce is at the barrier, but is not idle time
            barrier_times = np.maximum(barrier_times - table["network_time"], 0)
        standby_times = np.maximum(remaining_times - retry_times - barrier_times, 0)
        return table | {"retry_time": retry_times, "standby_time": standby_times}

    def advance(self, max_event_count: int) -> None:
        """Process up to `max_event_count` events.

        Return early if the timeline stops or, under `stop.target`, reaches an evaluation point.
        """
        end_event_count = self.event_count + max_event_count
        initial_point_count = len(self.evaluation_points)
        try:
            while self.event_count < end_event_count and not self.is_paused(initial_point_count):
                count_until_check = _STALL_CHECK_INTERVAL - self.event_count % _STALL_CHECK_INTERVAL
                batch_size = min(end_event_count - self.event_count, count_until_check)
                self.event_count += self._process_events(batch_size)
                if self.event_count % _STALL_CHECK_INTERVAL == 0:
                    self._check_version_advances()
                    self._check_time_advances()
        except StopRun as stop_signal:
            self.stop(stop_signal.with_traceback(None))
        if self._cluster.is_log_window_full:
            self._cluster.close_log_window()

    def is_paused(self, previous_point_count: int) -> bool:
        """Return whether, under `stop.target`, a point beyond `previous_point_count` exists.

        The timeline must not advance until that point is evaluated, since it may end the runs.
        """
        return self._pauses_at_evaluations and len(self.evaluation_points) > previous_point_count

    def stop(self, stop_signal: StopRun) -> None:
        """End the timeline now, with a final evaluation point."""
        self.stop_signal = stop_signal
        self._evaluation_scheduler.record_point()
        self._cluster.finalize_job_log()

    def drain_job_records(self, should_flush: bool = False) -> list[Array]:
        """Remove and return the log's closed windows, closing the open one if `should_flush`."""
        if should_flush and not self._cluster.job_log.is_window_empty:
            self._cluster.close_log_window()
        return self._cluster.job_log.drain_rows()

    def _start(self, _: PriorityEvent) -> None:
        stop_time = self._config.stop.time
        stop_ns = to_nanoseconds(stop_time) if stop_time else MAX_TIME_NS
        self._environment.schedule_after(stop_ns, STOP_PRIORITY, self._raise_time_limit)
        self._evaluation_scheduler.start()
        self._cluster.start(self._components.dispatcher, self._components.model)

    def _raise_time_limit(self, _: PriorityEvent) -> None:
        if self._config.stop.time:
            raise StopRun("time")
        raise StopRun("stalled", "the clock reached its limit of 126 years")  # MAX_TIME_NS

    def _process_events(self, max_count: int) -> int:
        """Process `max_count` events, or fewer if the timeline pauses, and return the count."""
        step = self._environment.step
        if not self._pauses_at_evaluations:
            for _ in itertools.repeat(None, max_count):  # unlike range, it allocates no integers
                step()
            return max_count
        points = self.evaluation_points
        initial_point_count = len(points)
        for count in range(1, max_count + 1):
            step()
            if len(points) > initial_point_count:
                return count
        return max_count

    def _check_version_advances(self) -> None:
        """Raise StopRun if a run without `stop.time` makes no updates, and so would never end."""
        version = self._components.model.version
        if version != self._checked_version:
            self._checked_version = version
            self._checked_version_event_count = self.event_count
            self._stall_forecaster.reset()
            return
        if self._config.stop.time:
            return
        allowance = _STALL_EVENTS_PER_WORKER * self._worker_count
        limit = MAX_EVENTS_WITHOUT_UPDATE + allowance
        idle_event_count = self.event_count - self._checked_version_event_count
        if idle_event_count > limit:
            raise StopRun("stalled", f"no update in {limit:,} events; set stop.time to go on")
        # A forecast is costly, so the interval between two of them doubles.
        check_count = idle_event_count // _STALL_CHECK_INTERVAL
        if idle_event_count >= allowance and check_count.bit_count() == 1:
            max_event_count = self._checked_version_event_count + limit + _STALL_CHECK_INTERVAL
            forecaster = self._stall_forecaster
            if workers := forecaster.find_blocking_workers(self.event_count, max_event_count):
                raise StopRun(
                    "stalled",
                    "the next update waits for workers whose jobs all end in a failure, a lost "
                    f"message or a deadline (workers: {format_worker_ids(workers)})",
                )

    def _check_time_advances(self) -> None:
        """Raise StopRun if too many consecutive events have had the same simulated time."""
        limit = _STALL_CHECK_INTERVAL + _STALL_EVENTS_PER_WORKER * self._worker_count
        if self._environment.now != self._checked_time_ns:
            self._checked_time_ns = self._environment.now
            self._checked_time_event_count = self.event_count
        elif self.event_count - self._checked_time_event_count > limit:
            raise StopRun("stalled", "simulated time does not advance: a round trip rounds to 0 ns")
