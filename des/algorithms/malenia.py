"""Malenia SGD."""

from collections.abc import Set

from des.algorithms.common.barrier import ContinuousBarrier
from des.server.algorithm import Algorithm
from des.server.job import Job
from workloads.common.config_base import PositiveFloat

# Relative; it absorbs the rounding errors in a running sum of reciprocals.
_TOLERANCE = 1e-9


class Malenia(Algorithm):
    """Workers compute continuously on one model, and the step is along the mean of their means.

    The server steps once every worker has reported and the harmonic mean of their gradient counts
    has reached `threshold`. It then cancels the jobs in flight, and sends to all workers.

    Args:
        threshold: The minimum harmonic mean of the number of gradients per worker in a round.

    References:
        Tyurin and Richtárik 2023.
    """

    continuous = True

    def __init__(self, threshold: PositiveFloat = 1.0) -> None:
        self.threshold = threshold

    def start(self) -> None:
        self.table = self.server.table()
        self.barrier = ContinuousBarrier(self.server, self.step_if_ready)
        self.begin_round()

    def begin_round(self) -> None:
        self.barrier.members = set(self.server.counted_in)
        self.barrier.pending_workers = set(self.barrier.members)
        self.reciprocal_sum = 0.0  # Σ 1/count over the members that have reported
        self.server.send_all(self.server.counted_in)

    def on_arrival(self, job: Job) -> None:
        self.table.add(job)
        self.barrier.pending_workers.discard(job.worker)
        if job.worker in self.barrier.members:
            count = self.table.count(job.worker)
            previous_term = 1 / (count - 1) if count > 1 else 0
            self.reciprocal_sum += 1 / count - previous_term
        if not self.barrier.pending_workers:
            self.step_if_ready()

    def step_if_ready(self) -> None:
        """End the round if the threshold is reached or no member remains, and begin the next."""
        server, table = self.server, self.table
        if self.barrier.members and not self.is_threshold_reached(self.reciprocal_sum):
            return
        if table:
            server.step(table.mean, server.n / len(table))
            table.clear()
            server.cancel_all()
        elif not server.up:  # the first worker to recover begins the round
            return
        self.begin_round()

    def is_threshold_reached(self, reciprocal_sum: float) -> bool:
        """Return whether the harmonic mean, members / `reciprocal_sum`, reaches `threshold`."""
        return self.threshold * reciprocal_sum <= len(self.barrier.members) * (1 + _TOLERANCE)

    def on_give_up(self, worker: int) -> None:
        if worker in self.barrier.members and worker in self.table:
            self.reciprocal_sum -= 1 / self.table.count(worker)
        self.barrier.evict_worker(worker)

    def on_return(self, worker: int) -> None:
        self.barrier.on_return(worker)

    def can_update(self, gone: Set[int]) -> bool:
        if self.barrier.is_elastic:
            return True
        counts = [self.table.count(worker) for worker in gone]
        if not all(counts):
            return False
        # The other workers' terms tend to 0 but stay positive, so the inequality must be strict.
        final_sum = sum(1 / count for count in counts)
        return self.is_threshold_reached(final_sum * (1 + 2 * _TOLERANCE))

    def is_blocked(self, unreachable: Set[int], retained: Set[int], has_timers: bool) -> bool:
        if self.barrier.pending_workers & retained:
            return True
        final_sum = sum(1 / self.table.count(worker) for worker in self.barrier.members & retained)
        if not self.is_threshold_reached(final_sum):
            return True
        return len(unreachable) == self.server.n and not self.table

    def jobs_per_update(self, workers: int) -> int:
        return workers

    def remarks(self) -> list[str]:
        return self.barrier.get_remarks()
