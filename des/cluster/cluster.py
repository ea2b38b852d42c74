"""The cluster: the server's `Transport`, which connects workers, network, faults and job log."""

from collections.abc import Callable, Sequence
from functools import partial

from des.cluster.accounting.costs import CostTracker, WorkersTable
from des.cluster.accounting.job_log import JobLog
from des.cluster.accounting.job_record import JobOutcome
from des.cluster.accounting.traffic import TrafficCounter
from des.cluster.backpressure import Backpressure
from des.cluster.environment import (
    DEADLINE_PRIORITY,
    NEVER,
    POST_MEMBERSHIP_PRIORITY,
    PriorityEvent,
    SimulationEnvironment,
)
from des.cluster.fast_path import needs_staged_jobs
from des.cluster.faults.outages import start_outages
from des.cluster.network.all_reduce import RingAllReduce
from des.cluster.network.links import ClusterNetwork, NetworkCallbacks
from des.cluster.server_queue import ServerQueue
from des.cluster.timed_job import JobStage, TimedJob
from des.cluster.worker import Worker, WorkerContext
from des.cluster.worker_pool import WorkerPool
from des.cluster.worker_profiles import WorkerProfiles
from des.server.dispatcher import Dispatcher
from des.server.model import GlobalModel
from workloads.common.type_aliases import Nanoseconds, Seconds


class Cluster:
    """Carries jobs to the workers and back, and reports their outcomes to a `Dispatcher`.

    If `is_continuous` is true, a worker that has no new job starts another at the model it holds.
    """

    # `start` sets these two, since they cannot be constructed before their transport.
    _dispatcher: Dispatcher
    _model: GlobalModel

    def __init__(
        self, environment: SimulationEnvironment, profiles: WorkerProfiles, is_continuous: bool
    ) -> None:
        self._environment = environment
        self._profiles = profiles
        self._is_continuous = is_continuous
        self.worker_count = len(profiles.worker_index)
        self.local_steps = profiles.local_steps

        self.job_log = JobLog(self.worker_count)
        utilization = self.job_log.utilization
        self._traffic = TrafficCounter(profiles)
        self._ring = RingAllReduce(
            profiles.config,
            profiles.worker_index,
            profiles.streams,
            profiles.downlink,
            profiles.uplink,
            utilization.is_down,
        )
        self._costs = CostTracker(profiles, utilization, self._traffic, self._ring)

        handling_times = profiles.iter_handling_times()
        self._backpressure = None
        if is_continuous and (handling_times or profiles.is_contended):
            self._backpressure = Backpressure(environment, self._wake_worker)
        # The callbacks are selected here, so that a job pays nothing for an unused feature.
        handle_job = self._handle_and_release_job if self._backpressure else self._handle_job
        self._server_queue = None
        if handling_times:
            self._server_queue = ServerQueue(environment, handling_times, handle_job)
        on_arrival = self._server_queue.enqueue_job if self._server_queue else handle_job

        self._network = None  # the fast path has none
        if is_continuous or needs_staged_jobs(profiles):
            callbacks = NetworkCallbacks(
                on_delivery=self._deliver_job,
                on_arrival=on_arrival,
                on_drop=self._drop_job,
                on_dequeue=self._backpressure.release_job if self._backpressure else None,
            )
            self._network = ClusterNetwork(
                environment,
                profiles.worker_index,
                profiles.downlink,
                profiles.uplink,
                callbacks,
                profiles.is_serverless,
            )

        context = WorkerContext(
            environment,
            on_arrival,
            start_upload=self._network.start_upload if self._network else None,
            get_next_job=self._get_next_continuous_job if is_continuous else None,
        )
        # These two aliases shorten the attribute chains in per-job code.
        self.job_counts = self._traffic.job_counts
        self._worker_pool = WorkerPool(profiles, context, self.job_counts)
        self._workers = self._worker_pool.workers

    def start(self, dispatcher: Dispatcher, model: GlobalModel) -> None:
        """Start the outages, and then the algorithm of `dispatcher`."""
        self._dispatcher = dispatcher
        self._model = model
        if self._profiles.config.has_outages:
            start_outages(
                self._environment, self._profiles, self._crash_worker, self._recover_worker
            )
        dispatcher.start()

    # The `Transport` protocol, which documents these methods.

    @property
    def now(self) -> Nanoseconds:
        return self._environment.now

    def dispatch_job(self, worker_id: int) -> TimedJob:
        worker = self._workers[worker_id] or self._worker_pool.start_worker(worker_id)
        job = self._create_job(worker)
        worker.queue.append(job)
        if self._network:
            self._network.start_download(job)
        else:
            job.stage = JobStage.PRESCHEDULED
            if worker.wait_event.callbacks:  # usually false, so this saves a call
                worker.wake()
        return job

    def cancel_jobs(self, worker_id: int) -> None:
        for job in self.get_jobs_in_flight(worker_id).copy():
            self._abort_job(job, JobOutcome.CANCELLED)

    def count_jobs_in_flight(self, worker_id: int) -> int:
        return len(self.get_jobs_in_flight(worker_id))

    def schedule_timeout(
        self, delay: Nanoseconds, callback: Callable[[], None], run_last: bool = False
    ) -> PriorityEvent:
        def fire_timeout(_: PriorityEvent) -> None:
            callback()
            self._resume_server_queue()

        priority = POST_MEMBERSHIP_PRIORITY if run_last else DEADLINE_PRIORITY
        return self._environment.schedule_after(delay, priority, fire_timeout)

    def cancel_timeout(self, timeout_event: PriorityEvent) -> None:
        self._environment.cancel_event(timeout_event)

    def start_all_reduce(self, worker_ids: Sequence[int]) -> Nanoseconds:
        return self._ring.start(worker_ids, self.now)

    def abort_all_reduce(self) -> None:
        self._ring.abort(self.now)

    def defer_job_outcome(self) -> Callable[[bool], None]:
        return partial(self.job_log.resolve_deferred_row, self.job_log.defer_next_row())

    def compute_mean_round_trip_times(self) -> list[Seconds]:
        return self._profiles.compute_mean_round_trip_times()

    def compute_min_round_trip_times(self) -> list[Seconds]:
        return self._profiles.compute_min_round_trip_times()

    # Accounting.

    def compute_min_all_reduce_time(self) -> Nanoseconds:
        """Return a lower bound on the duration of an all-reduce over all workers."""
        return self._ring.compute_min_duration()

    def compute_total_bytes(self) -> float:
        """Return the bytes that all workers have sent and received so far."""
        return self._costs.compute_total_bytes(self._worker_pool.iter_jobs_in_flight(), self.now)

    def compute_total_cost(self) -> float:
        """Return the monetary cost of all workers so far."""
        return self._costs.compute_total_cost(self._worker_pool.iter_jobs_in_flight(), self.now)

    @property
    def server_load(self) -> float:
        """The fraction of the elapsed time that the server has spent handling arrivals."""
        return self._server_queue.busy_time_ns / max(self.now, 1) if self._server_queue else 0.0

    def build_workers_table(self) -> WorkersTable:
        """Return the `workers` table. The job log must be finalized and drained first."""
        region_links = self._network.region_links if self._network else []
        return self._costs.build_workers_table(
            self._worker_pool.iter_jobs_in_flight(), region_links, self.now
        )

    @property
    def is_log_window_full(self) -> bool:
        return self.job_log.is_window_full(self._worker_pool.process_count)

    def close_log_window(self) -> None:
        """Make the rows of all jobs that have ended available to `JobLog.drain_rows`."""
        self.job_log.close_window(self._worker_pool.iter_jobs_in_flight(), self.now)

    def finalize_job_log(self) -> None:
        """Log the jobs in flight as unfinished, and close the log."""
        for job in self._worker_pool.iter_jobs_in_flight():
            self.job_log.add_unhandled(job, self.now, JobOutcome.UNFINISHED)
        self.job_log.close(self.now)

    # The life cycle of a job. A worker with a job in flight is never evicted from the pool.

    def get_jobs_in_flight(self, worker_id: int) -> list[TimedJob]:
        """Return a worker's jobs that have not ended, oldest first."""
        worker = self._workers[worker_id]
        return worker.jobs_in_flight if worker else []

    def _create_job(self, worker: Worker) -> TimedJob:
        """Return a new job in flight with the next sample of `worker`; the caller sets `stage`."""
        job: TimedJob = TimedJob()
        job.worker = worker.id
        job.sent_ns = self._environment.now
        job.callbacks = None  # until it is scheduled
        (
            job.index,
            job.download_duration,
            job.compute_duration,
            job.upload_duration,
            job.dropped_message,
        ) = next(worker.job_samples)
        if worker.jobs_in_flight:
            self.job_log.utilization.has_overlapping_jobs = True
        worker.jobs_in_flight.append(job)
        self.job_counts[worker.id] += 1
        return job

    def _deliver_job(self, job: TimedJob) -> None:
        job.stage = JobStage.DELIVERED
        job.delivered_ns = self._environment.now
        worker = self._workers[job.worker]
        assert worker is not None
        worker.wake()

    def _wake_worker(self, worker_id: int) -> None:
        worker = self._workers[worker_id] or self._worker_pool.start_worker(worker_id)
        worker.wake()

    def _get_next_continuous_job(self, worker: Worker) -> TimedJob | None:
        """Return the newest delivered job of `worker`, or else a new job at the model it holds.

        Older jobs that have not started are cancelled. Return None if the worker is throttled
        or holds no model.
        """
        backpressure = self._backpressure
        if backpressure and backpressure.should_throttle(worker.id, worker.jobs_in_flight):
            return None
        if worker.queue:
            delivered_jobs = [job for job in worker.queue if job.stage is JobStage.DELIVERED]
            if delivered_jobs:
                newest_job = delivered_jobs[-1]
                # The queue holds exactly the jobs that have not started, oldest first.
                superseded_jobs = worker.queue[: worker.queue.index(newest_job)]
                worker.queue.remove(newest_job)
                for superseded_job in superseded_jobs:
                    self._abort_job(superseded_job, JobOutcome.CANCELLED)
                self._dispatcher.set_worker_model(newest_job)
                return newest_job
        if not self._dispatcher.has_worker_model(worker.id):
            return None
        repeat_job = self._create_job(worker)
        repeat_job.stage = JobStage.DELIVERED
        repeat_job.delivered_ns = repeat_job.sent_ns
        repeat_job.computed_ns = repeat_job.arrived_ns = NEVER
        self._traffic.skip_download(repeat_job)
        self._dispatcher.register_repeat_job(repeat_job)
        return repeat_job

    def _handle_job(self, job: TimedJob) -> None:
        """Pass an arrived `job` to the algorithm, and log it."""
        worker = self._workers[job.worker]
        assert worker is not None
        worker.jobs_in_flight.remove(job)
        try:
            self._dispatcher.handle_arrival(job)
        finally:  # the last update raises StopRun from inside the algorithm
            # Without a queue the two times are equal, and `now` is a slower property.
            now = self._environment.now if self._server_queue else job.arrived_ns
            self.job_log.add_handled(job, now, self._model.version)

    def _handle_and_release_job(self, job: TimedJob) -> None:
        assert self._backpressure
        self._handle_job(job)
        self._backpressure.release_job(job)

    def _abort_job(self, job: TimedJob, outcome: JobOutcome, is_dropped: bool = False) -> None:
        """End `job` unhandled, at any stage. `is_dropped` means that a link lost its message."""
        now = self._environment.now
        self._traffic.record_abort(job, now, is_dropped)
        if self._network and job.current_link:
            self._network.cancel_transfer(job)
        job.stage = JobStage.ABORTED  # only now, since `cancel_transfer` reads the stage
        if self._backpressure:
            self._backpressure.release_job(job)
        worker = self._workers[job.worker]
        assert worker is not None
        worker.abort_job(job)
        self._environment.cancel_event(job)
        self.job_log.add_unhandled(job, now, outcome, self._dispatcher.is_handling_arrival)
        self._dispatcher.on_job_aborted(job)

    def _drop_job(self, job: TimedJob) -> None:
        """End `job`, whose message was dropped, and schedule a retry if the worker needs one."""
        # A continuous worker that has received its model continues without a new one.
        needs_retry = not self._is_continuous or job.stage is JobStage.DOWNLOADING
        self._abort_job(job, JobOutcome.LOST, is_dropped=True)
        if needs_retry:
            self._dispatcher.schedule_retry(job.worker)

    # Outages.

    def _crash_worker(self, worker_id: int, is_permanent: bool) -> None:
        """Mark a worker as down, and lose its jobs that have not reached the server."""
        now = self._environment.now
        self._set_worker_down(worker_id, True)
        if worker := self._workers[worker_id]:
            lost_jobs = [job for job in worker.jobs_in_flight if job.arrived_ns > now]
            for job in lost_jobs:
                self._abort_job(job, JobOutcome.LOST)
        self._dispatcher.on_worker_crash(worker_id, is_permanent)
        self._resume_server_queue()

    def _recover_worker(self, worker_id: int) -> None:
        self._set_worker_down(worker_id, False)
        self._dispatcher.on_worker_recovery(worker_id)
        self._resume_server_queue()

    def _set_worker_down(self, worker_id: int, is_down: bool) -> None:
        if self._profiles.is_serverless:  # charge the all-reduce to the members that were up so far
            self._ring.update_counters(self._environment.now)
        self.job_log.utilization.set_down(worker_id, is_down, self._environment.now)

    def _resume_server_queue(self) -> None:
        """Serve the next job, in case the algorithm has just cancelled the one in service."""
        if self._server_queue:
            self._server_queue.start_next_job()
