"""Rennala SGD."""

from des.server.algorithm import Algorithm
from des.server.job import Job
from workloads.common.config_base import CountOrPercent, resolve_count


class Rennala(Algorithm):
    """Discards stale gradients, and steps along the mean of each batch of the others.

    It assumes homogeneous data.

    Args:
        batch: The number of gradients per update, or a percentage of n (the default).

    References:
        Tyurin and Richtárik 2023.
    """

    vectors_per_worker = 1

    def __init__(self, batch: CountOrPercent | None = None) -> None:
        self.batch = batch

    def start(self) -> None:
        self.batch_size = resolve_count(self.batch, self.server.n)
        self.gradient_sum = self.server.vector()
        self.gradient_count = 0
        self.server.send_all()

    def on_arrival(self, job: Job) -> None:
        if job.staleness == 0:
            self.gradient_sum += job.gradient
            self.gradient_count += 1
        if self.gradient_count == self.batch_size:
            self.server.step(self.gradient_sum, 1 / self.gradient_count)
            self.gradient_sum.clear()
            self.gradient_count = 0
        self.server.send(job.worker)

    def jobs_per_update(self, workers: int) -> int:
        return max(resolve_count(self.batch, workers), workers)
