"""Backpressure for continuous workers, which could otherwise queue jobs without bound."""

from collections.abc import Callable

from des.cluster.environment import RESUME_PRIORITY, SimulationEnvironment
from des.cluster.timed_job import JobStage, TimedJob

_MAX_PENDING_MESSAGES = 2  # for each worker and direction


class Backpressure:
    """Throttles a worker while too many of its messages wait for bandwidth or for the server."""

    def __init__(
        self, environment: SimulationEnvironment, wake_worker: Callable[[int], None]
    ) -> None:
        self._environment = environment
        self._wake_worker = wake_worker
        self._throttled_workers: set[int] = set()

    def should_throttle(self, worker_id: int, jobs_in_flight: list[TimedJob]) -> bool:
        """Return whether the worker must not start a job. If so, `release_job` wakes it later.

        A message is pending while it is queued for a link or for the server, and while it is
        being transferred or handled. It is not pending during its latency.
        """
        if len(jobs_in_flight) < _MAX_PENDING_MESSAGES:
            return False
        now = self._environment.now
        download_count = upload_count = 0
        for job in jobs_in_flight:
            if job.current_link or job.arrived_ns <= now:
                if job.stage is JobStage.DOWNLOADING:
                    download_count += 1
                else:
                    upload_count += 1
        if max(download_count, upload_count) < _MAX_PENDING_MESSAGES:
            return False
        self._throttled_workers.add(worker_id)
        return True

    def release_job(self, job: TimedJob) -> None:
        """Wake the worker of `job`, whose message has stopped pending, if it is throttled."""
        worker_id = job.worker
        if worker_id in self._throttled_workers:
            self._throttled_workers.remove(worker_id)
            # RESUME_PRIORITY lets a reply that is sent at this time reach the worker first.
            self._environment.schedule_after(
                0, RESUME_PRIORITY, lambda _: self._wake_worker(worker_id)
            )
