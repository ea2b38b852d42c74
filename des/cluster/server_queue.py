"""The FIFO queue of a server that needs time to handle each arrival."""

from collections import deque
from collections.abc import Iterator

from des.cluster.environment import HANDLING_PRIORITY, PriorityEvent, SimulationEnvironment
from des.cluster.timed_job import JobCallback, JobStage, TimedJob
from workloads.common.type_aliases import Nanoseconds


class ServerQueue:
    """A single-server queue, which calls `handle_job` at the end of each job's handling time.

    Attributes:
        busy_time_ns: The total duration of the handlings that have completed.
    """

    def __init__(
        self,
        environment: SimulationEnvironment,
        handling_times: Iterator[Nanoseconds],
        handle_job: JobCallback,
    ) -> None:
        self._environment = environment
        self._handling_times = handling_times
        self._handle_job = handle_job
        self._queue: deque[TimedJob] = deque()  # the first job is in service
        self._service_start_ns = 0
        self._service_end_event: PriorityEvent | None = None
        self.busy_time_ns = 0

    def enqueue_job(self, job: TimedJob) -> None:
        self._queue.append(job)
        self.start_next_job()

    def start_next_job(self) -> None:
        """Remove aborted jobs from the head, even one in service, and serve the next if idle."""
        queue = self._queue
        while queue and queue[0].stage is JobStage.ABORTED:
            queue.popleft()
            self._service_end_event = None
        if queue and self._service_end_event is None:
            self._service_start_ns = self._environment.now
            self._service_end_event = self._environment.schedule_after(
                next(self._handling_times), HANDLING_PRIORITY, self._finish_service
            )

    def _finish_service(self, event: PriorityEvent) -> None:
        if event is self._service_end_event:  # otherwise its job was aborted in service
            self._service_end_event = None
            self.busy_time_ns += self._environment.now - self._service_start_ns
            self._handle_job(self._queue.popleft())
            self.start_next_job()
