"""The life cycle of jobs at the server, between the algorithm and the transport."""

from functools import partial

from des.server.job import UNREAD, Job
from des.server.job_results import DeferredJob, JobResults
from des.server.membership import ConcurrencyLimiter, Membership
from des.server.model import GlobalModel
from des.server.protocols import AlgorithmCallbacks, Transport
from des.server.run_statistics import WaitTimeTracker
from des.server.snapshots import SnapshotStore
from des.server.termination import StallDetector
from des.server.timers import Timer, TimerRegistry
from des.tape.errors import AlgorithmError
from des.tape.tape import MODEL_SLOT, NO_SLOT, Tape
from des.tape.vectors import expire_temporaries
from workloads.common.type_aliases import Nanoseconds

# A continuous worker's job gets its slot when it starts only while that worker has at most this
# many jobs in flight. See `Dispatcher.register_repeat_job`.
_MAX_JOBS_WITH_EAGER_SLOTS = 3


class Dispatcher:
    """Starts and cancels jobs, and turns the transport's events into the algorithm's callbacks.

    `Server` exposes `send`, `cancel`, `is_busy` and `hold` to the algorithm.

    Args:
        algorithm: The receiver of the callbacks.
        transport: Carries the jobs.
        tape: The tape on which the sent models are copied.
        model: The server's model.
        job_results: The source of the jobs' vectors.
        concurrency_limiter: Limits the jobs in flight, if given.
        retry_after_ns: The time from the loss of a message to `on_lost`.
        give_up_after_ns: The time from a crash to `on_give_up`, or None for never.

    Attributes:
        in_flight_count: The number of jobs in flight. A job whose message was lost counts until its
            retry.
        is_waiting: For each worker, whether it has reported and has been sent no model since.
    """

    def __init__(
        self,
        algorithm: AlgorithmCallbacks,
        transport: Transport,
        tape: Tape,
        model: GlobalModel,
        job_results: JobResults,
        concurrency_limiter: ConcurrencyLimiter | None,
        retry_after_ns: Nanoseconds,
        give_up_after_ns: Nanoseconds | None,
    ) -> None:
        self._algorithm = algorithm
        self._transport = transport
        self._tape = tape
        self._model = model
        self._job_results = job_results
        self._limiter = concurrency_limiter
        self._retry_after_ns = retry_after_ns
        worker_count = transport.worker_count
        # Indexing this checks an id from the algorithm, and converts it to a non-negative int.
        self._worker_ids = range(worker_count)

        self.in_flight_count = 0
        self.is_waiting = [False] * worker_count
        self.timers = TimerRegistry(transport, self._run_post_callback)
        self.membership = Membership(
            worker_count, self.timers, give_up_after_ns, algorithm.on_give_up
        )
        self.wait_times = WaitTimeTracker(transport)
        self._stall_detector = StallDetector(algorithm, transport)
        self._snapshots = SnapshotStore(tape)
        self._retry_timers: dict[int, list[Timer]] = {}
        self._current_job: Job | None = None  # during its `on_arrival`
        self._held_job: Job | None = None  # the current job, if `hold` was called for it
        self._has_started = False

        # Aliases and flags that keep attribute chains and calls out of the per-job path.
        self._is_down = self.membership.is_down
        self._barrier_entry_times = self.wait_times.barrier_entry_times
        self._needs_snapshots = algorithm.keeps_models or algorithm.continuous
        local_update = job_results.local_update
        self._local_update = local_update if local_update.needs_job_callbacks else None
        self._needs_post_callback_per_job = concurrency_limiter is not None

    def start(self) -> None:
        """Start the algorithm. It gets no callback for a crash before this."""
        self._has_started = True
        self._algorithm.start()
        self._run_post_callback()

    # Called by the algorithm, through `Server`.

    def send(self, worker: int) -> None:
        """Send the current model to a worker, which starts a job.

        A busy worker queues the job. A worker that is down is sent nothing now: by default,
        `on_return` sends it the model when it recovers. Under `concurrency`, an algorithm without
        rounds has the send delayed until fewer jobs than that are in flight.

        Args:
            worker: The worker's id.
        """
        self.is_waiting[worker] = False
        if self._is_down[worker]:
            return
        if self._limiter is None:
            self._launch_job(worker)
        else:
            self._limiter.enqueue_worker(self._worker_ids[worker])

    def cancel(self, worker: int) -> None:
        """Cancel all jobs of a worker immediately, at any stage, and its pending retries.

        Args:
            worker: The worker's id.
        """
        worker = self._worker_ids[worker]
        self._transport.cancel_jobs(worker)
        self._cancel_future_jobs(worker)

    def is_busy(self, worker: int) -> bool:
        """Test whether the server still expects a message from a worker.

        Args:
            worker: The worker's id.

        Returns:
            Whether it has a job in flight or a pending retry.
        """
        worker = self._worker_ids[worker]
        return bool(self._transport.count_jobs_in_flight(worker) or self._retry_timers.get(worker))

    def hold(self, job: Job) -> DeferredJob:
        """Keep a job unread beyond its `on_arrival`, and count it as used.

        Args:
            job: The job that is being handled.

        Returns:
            A handle, on which either `use(action)` or `lose()` is to be called later.

        Raises:
            AlgorithmError: If `job` is not being handled, or has already been read or held.
        """
        is_unread = job is self._job_results.readable_job and job.result_state is UNREAD
        if not is_unread or job is not self._current_job or job is self._held_job:
            raise AlgorithmError(
                "server.hold(job) must be called once, during that job's on_arrival and before its "
                f"gradient is read; got a job of worker {job.worker}",
                code="job_not_holdable",
            )

        def on_resolved(is_lost: bool) -> None:
            self._release_job(job)
            log_outcome(is_lost)

        deferred_job = DeferredJob(job, self._job_results, on_resolved)
        self._held_job = job
        log_outcome = self._transport.defer_job_outcome()
        return deferred_job

    # Called by the transport.

    @property
    def is_handling_arrival(self) -> bool:
        """Whether the algorithm's `on_arrival` is running."""
        return self._current_job is not None

    @property
    def has_algorithm_timers(self) -> bool:
        """Whether a timer is pending, other than those of retries and evictions."""
        retry_count = sum(map(len, self._retry_timers.values()))
        return self.timers.pending_count > retry_count + self.membership.eviction_timer_count

    def handle_arrival(self, job: Job) -> None:
        """Pass `job`, which has arrived and left the server's queue, to the algorithm."""
        # This runs for every job, so it tests inline whether each step has anything to do.
        self.is_waiting[job.worker] = True
        self.in_flight_count -= 1
        version = self._model.version
        job.staleness = version - job.model_version

        self._job_results.readable_job = self._current_job = job
        self._algorithm.on_arrival(job)
        self._job_results.readable_job = self._current_job = None

        if job.snapshot or self._local_update or self._held_job:
            if job is not self._held_job:
                self._release_job(job)
            self._held_job = None
        elif job.slot_to_free != NO_SLOT:
            self._tape.release_slot(job.slot_to_free)

        if self._model.version != version:
            if self._barrier_entry_times:
                self.wait_times.release_barrier_if_updated(self._model.version)
        elif self.is_waiting[job.worker]:
            self.wait_times.enter_barrier(job.worker, version)

        if self._needs_post_callback_per_job or not self.in_flight_count:
            self._run_post_callback()
        elif self._tape.temporaries:
            expire_temporaries(self._tape)

    def on_job_aborted(self, job: Job) -> None:
        """Release `job`, which was lost or cancelled before it was handled."""
        self.in_flight_count -= 1
        self._release_job(job)

    def schedule_retry(self, worker: int) -> None:
        """Schedule `on_lost(worker)`, because a message to or from `worker` was lost."""
        timer = Timer(self.timers, self._retry_after_ns, partial(self._fire_retry, worker))
        self._retry_timers.setdefault(worker, []).append(timer)
        self.in_flight_count += 1

    def on_worker_crash(self, worker: int, is_permanent: bool) -> None:
        """Mark `worker` as down and notify the algorithm. The transport has aborted its jobs."""
        is_evicted = self.membership.mark_down(worker)
        self._cancel_future_jobs(worker)
        self.wait_times.leave_barrier(worker)
        if is_permanent:
            self._stall_detector.record_departure(worker)
            self._needs_post_callback_per_job = True  # the run can stall with jobs in flight
        if self._has_started:
            self._algorithm.on_crash(worker)
            if is_evicted:
                self._algorithm.on_give_up(worker)
            self._run_post_callback()

    def on_worker_recovery(self, worker: int) -> None:
        """Mark `worker` as up and notify the algorithm."""
        self.membership.mark_up(worker)
        self._algorithm.on_return(worker)
        self._run_post_callback()

    def set_worker_model(self, job: Job) -> None:
        """Make the model of `job` the one on which its continuous worker repeats jobs."""
        self._snapshots.set_worker_snapshot(job.worker, job.snapshot)

    def has_worker_model(self, worker: int) -> bool:
        """Return whether the continuous `worker` has a model on which to repeat jobs."""
        return worker in self._snapshots

    def register_repeat_job(self, job: Job) -> None:
        """Set up `job`, which a continuous worker has started on the model that it already has."""
        # This parallels `_launch_job`. Sharing the common lines would cost a call per job.
        job.result_source = self._job_results
        job.result_state = UNREAD
        job.snapshot = snapshot = self._snapshots.acquire_worker_snapshot(job.worker)
        job.model_version = snapshot.version
        # With a high latency, many repeat jobs are in flight. To bound memory, the later ones get
        # no slot until `JobResults.use_message` copies the model from their snapshot.
        if (
            self._tape.is_recording
            and self._transport.count_jobs_in_flight(job.worker) <= _MAX_JOBS_WITH_EAGER_SLOTS
        ):
            job.slot = job.slot_to_free = self._tape.record_send(snapshot.slot)
        else:
            job.slot = job.slot_to_free = NO_SLOT
        if self._local_update:
            self._local_update.begin_job(job)
        self.in_flight_count += 1

    # Internals.

    def _launch_job(self, worker: int) -> None:
        """Start a job for `worker` on the current model."""
        job = self._transport.dispatch_job(worker)
        job.result_source = self._job_results
        job.result_state = UNREAD
        job.model_version = version = self._model.version
        job.snapshot = self._snapshots.acquire_current(version) if self._needs_snapshots else None
        job.slot = job.slot_to_free = (
            self._tape.record_send(MODEL_SLOT) if self._tape.is_recording else NO_SLOT
        )
        if self._local_update:
            self._local_update.begin_job(job)
        self.in_flight_count += 1

    def _release_job(self, job: Job) -> None:
        """Release the slots and the snapshot of `job`."""
        self._tape.release_slot(job.slot_to_free)
        self._snapshots.release(job.snapshot)
        if self._local_update:
            self._local_update.end_job(job)

    def _cancel_future_jobs(self, worker: int) -> None:
        """Drop all that would start a job of `worker`: retries, a queued send, and its model."""
        for timer in self._retry_timers.pop(worker, ()):
            timer.cancel()
            self.in_flight_count -= 1
        if self._limiter:
            self._limiter.discard_worker(worker)
        self._snapshots.set_worker_snapshot(worker, None)

    def _fire_retry(self, worker: int) -> None:
        self._retry_timers[worker].pop(0)  # all have the same delay, so the oldest has fired
        self.in_flight_count -= 1
        self.wait_times.retry_times[worker] += self._retry_after_ns
        self._algorithm.on_lost(worker)

    def _run_post_callback(self) -> None:
        """Finish a callback: expire its temporaries, launch queued jobs, and check for a stall."""
        expire_temporaries(self._tape)
        if self._barrier_entry_times:
            self.wait_times.release_barrier_if_updated(self._model.version)
        if self._limiter:
            while (worker := self._limiter.pop_worker(self.in_flight_count)) is not None:
                self._launch_job(worker)
        if self._needs_post_callback_per_job or not self.in_flight_count:
            # A continuous worker that has a model may be between two jobs.
            has_work = self.in_flight_count > 0 or self._snapshots.has_worker_snapshots()
            down_count = len(self._worker_ids) - len(self.membership.up)
            has_timers = self.timers.pending_count > 0
            self._stall_detector.raise_if_stalled(
                self._model.version, down_count, has_work, has_timers
            )
