"""A worker: a SimPy process that receives a model, computes, and uploads the result."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from des.cluster.environment import (
    ARRIVAL_PRIORITY,
    PROGRESS_PRIORITY,
    RESUME_PRIORITY,
    Interrupt,
    PriorityEvent,
    ProcessGenerator,
    SimulationEnvironment,
)
from des.cluster.faults.incidents import SlowdownSchedule
from des.cluster.timed_job import JobCallback, JobSample, JobStage, TimedJob


class WorkerContext(NamedTuple):
    """The environment and the callbacks that all workers of a cluster share."""

    environment: SimulationEnvironment
    on_arrival: JobCallback
    start_upload: JobCallback | None  # None on the fast path
    get_next_job: Callable[[Worker], TimedJob | None] | None  # None unless workers are continuous


class Worker:
    """Computes its jobs one at a time, in the order in which they were sent.

    Attributes:
        job_samples: The random durations of its future jobs.
        jobs_in_flight: Its jobs that have not ended, oldest first.
        queue: The jobs that were sent to it and that it has not started.
        wait_event: The wait that `wake` ends early. The process is waiting if it has callbacks.
    """

    def __init__(
        self,
        worker_id: int,
        job_samples: Iterator[JobSample],
        slowdown_schedule: SlowdownSchedule | None,
        context: WorkerContext,
    ) -> None:
        self.id = worker_id
        self.job_samples = job_samples
        self.jobs_in_flight: list[TimedJob] = []
        self.queue: list[TimedJob] = []
        self._slowdown_schedule = slowdown_schedule
        self._environment = context.environment
        self._get_next_job = context.get_next_job
        self._computing_job: TimedJob | None = None  # on the general path
        self._busy_until_ns = 0  # on the fast path: when its last prescheduled computation ends
        self._idle_event = PriorityEvent(self._environment)  # never scheduled; `wake` ends the wait
        self.wait_event = self._idle_event
        if context.start_upload:
            self._generator = self._run_general_path(context.start_upload)
        else:
            self._generator = self._run_fast_path(context.on_arrival)
        self._process = self._environment.process(self._generator)

    def _run_fast_path(self, on_arrival: JobCallback) -> ProcessGenerator:
        """Compute each job's timestamps when it is sent, and schedule only its arrival."""
        environment = self._environment
        queue = self.queue
        priority = ARRIVAL_PRIORITY + self.id
        while True:
            if not queue:
                self.wait_event = self._idle_event
                yield self._idle_event
                continue
            job = queue.pop(0)
            job.delivered_ns = time_ns = job.sent_ns + job.download_duration
            if time_ns < self._busy_until_ns:  # cheaper than a call of max()
                time_ns = self._busy_until_ns
            job.started_ns = time_ns
            job.computed_ns = self._busy_until_ns = time_ns = time_ns + job.compute_duration
            job.arrived_ns = time_ns = time_ns + job.upload_duration
            job.callbacks = [on_arrival]
            environment.schedule(job, priority, time_ns - job.sent_ns)
            if not queue:  # a queued job must be scheduled now, at the time when it was sent
                self.wait_event = job
                yield job

    def _run_general_path(self, start_upload: JobCallback) -> ProcessGenerator:
        """Compute each job once it is delivered, and then pass it to `start_upload`."""
        environment = self._environment
        while True:
            job = self._take_next_job()
            if job is None:
                yield self._idle_event
                continue
            compute_event = self._start_computing(job)
            try:
                yield compute_event
            except Interrupt:  # the job was aborted
                environment.cancel_event(compute_event)
                continue
            self._computing_job = None
            job.stage = JobStage.COMPUTED
            job.computed_ns = environment.now
            start_upload(job)
            if self._get_next_job:  # lets a reply that is sent at this time be the next job
                yield environment.schedule_after(0, RESUME_PRIORITY)

    def _take_next_job(self) -> TimedJob | None:
        """Remove and return the job to compute next, or return None if the worker must wait."""
        if self._get_next_job:
            return self._get_next_job(self)
        queue = self.queue
        return queue.pop(0) if queue and queue[0].stage is JobStage.DELIVERED else None

    def _start_computing(self, job: TimedJob) -> PriorityEvent:
        """Start `job`, and return the event at which its computation ends."""
        self._computing_job = job
        job.stage = JobStage.COMPUTING
        job.started_ns = self._environment.now
        duration = job.compute_duration
        if self._slowdown_schedule:
            duration = self._slowdown_schedule.compute_duration_ns(job.started_ns, duration)
        return self._environment.schedule_after(duration, PROGRESS_PRIORITY)

    def wake(self) -> None:
        """Resume the process immediately if it waits on `wait_event`.

        This calls the process's callback directly, since an event would double the event count.
        """
        if self.wait_event.callbacks:
            self.wait_event.callbacks.pop()(self.wait_event)

    @property
    def is_idle(self) -> bool:
        return not self.jobs_in_flight and bool(self._idle_event.callbacks)

    def terminate(self) -> None:
        """End the process of an idle worker."""
        self._idle_event.callbacks.clear()
        self._generator.close()

    def abort_job(self, job: TimedJob) -> None:
        """Stop all work on `job`, which was lost or cancelled."""
        self.jobs_in_flight.remove(job)
        self._busy_until_ns = 0  # a worker's prescheduled jobs are always cancelled together
        if job is self.wait_event:
            self.wake()
        elif job is self._computing_job:
            self._computing_job = None
            self._process.interrupt()
        elif job in self.queue:
            self.queue.remove(job)
            if self.queue:  # a delivered job may have been blocked behind it
                self._environment.schedule_after(0, PROGRESS_PRIORITY, lambda _: self.wake())
