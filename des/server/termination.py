"""The signal that stops a run, and the detection of runs that can make no further update."""

from des.server.protocols import AlgorithmCallbacks, Transport

_MAX_LISTED_WORKERS = 5


class StopRun(BaseException):
    """Stops the run from any call depth. An algorithm's `except Exception` does not catch it.

    Attributes:
        reason: The value of the column `stop_reason`, such as `"stalled"`.
        detail: The value of the column `stop_detail`.
    """

    def __init__(self, reason: str, detail: str | None = None) -> None:
        self.reason = reason
        self.detail = detail


class StallDetector:
    """Stops a run as `stalled` once no further update is possible."""

    def __init__(self, algorithm: AlgorithmCallbacks, transport: Transport) -> None:
        self._algorithm = algorithm
        self._transport = transport
        # A worker that is permanently down is departing while a message of it may still be queued
        # at the server, and has departed once none is.
        self._departing_workers: set[int] = set()
        self._departed_workers: set[int] = set()
        self._checked_version: int | None = None  # at the last call of `can_update`

    def record_departure(self, worker: int) -> None:
        """Record that `worker` is permanently down."""
        self._departing_workers.add(worker)

    def raise_if_stalled(
        self, version: int, down_count: int, has_work: bool, has_timers: bool
    ) -> None:
        """Raise `StopRun` if the run has stalled.

        Args:
            version: The current model version.
            down_count: The number of workers that are down, temporarily or permanently.
            has_work: Whether a job is in flight, or a continuous worker will start one.
            has_timers: Whether a timer is pending.
        """
        newly_departed = {
            worker
            for worker in self._departing_workers
            if not self._transport.count_jobs_in_flight(worker)
        }
        if newly_departed:
            # Build a new set: one that was once large stays slow to iterate over.
            self._departing_workers = self._departing_workers - newly_departed
            self._departed_workers |= newly_departed
        departed = self._departed_workers

        # Right after the last departure, a pending timer (a deadline) may still make an update.
        if len(departed) == self._transport.worker_count and not (newly_departed and has_timers):
            raise StopRun("stalled", "every worker is down for good")
        if departed and (newly_departed or self._checked_version != version):
            self._checked_version = version
            if not self._algorithm.can_update(departed):
                ids = format_worker_ids(departed)
                detail = f"the next update waits for workers that never return (gone: {ids})"
                raise StopRun("stalled", detail)
        expects_recovery = down_count > len(departed)
        if not (has_work or has_timers or expects_recovery):
            raise StopRun("stalled", "no job is out, and the algorithm sends none")


def format_worker_ids(workers: set[int]) -> str:
    """Return the first few ids of `workers`, in ascending order."""
    ids = ", ".join(map(str, sorted(workers)[:_MAX_LISTED_WORKERS]))
    return f"{ids}, ..." if len(workers) > _MAX_LISTED_WORKERS else ids
