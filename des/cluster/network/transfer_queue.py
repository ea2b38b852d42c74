"""Serializes each worker's transfers in one direction, since they share the worker's link."""

from collections import deque

from des.cluster.network.fair_share import RegionLink
from des.cluster.timed_job import TimedJob
from workloads.common.type_aliases import Nanoseconds


class TransferQueue:
    """A FIFO queue for each worker, whose first job is being transferred on `region_link`."""

    def __init__(self, region_link: RegionLink) -> None:
        self._region_link = region_link
        self._queues_by_worker: dict[int, deque[TimedJob]] = {}  # only those that are not empty

    def add_transfer(self, job: TimedJob) -> None:
        queue = self._queues_by_worker.setdefault(job.worker, deque())
        queue.append(job)
        job.current_link = self
        if len(queue) == 1:
            self._region_link.add_transfer(job)

    def remove_transfer(self, job: TimedJob) -> None:
        """Remove `job`, whose transfer has not started."""
        job.current_link = None
        self._queues_by_worker[job.worker].remove(job)

    def get_transferred_fraction(self, job: TimedJob, now: Nanoseconds) -> float:
        return 0.0

    def start_next_transfer(self, ended_job: TimedJob) -> None:
        """If `ended_job` was first in its worker's queue, remove it and start the next job."""
        queue = self._queues_by_worker.get(ended_job.worker)
        if queue and queue[0] is ended_job:
            queue.popleft()
            if queue:
                self._region_link.add_transfer(queue[0])
            else:
                del self._queues_by_worker[ended_job.worker]
