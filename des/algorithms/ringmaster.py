"""Ringmaster ASGD."""

from des.server.algorithm import Algorithm
from des.server.job import Job
from workloads.common.config_base import PositiveInt


class Ringmaster(Algorithm):
    """ASGD that discards gradients that are too stale. It assumes homogeneous data.

    Args:
        threshold: The smallest staleness that is discarded. The default is n.

    References:
        Maranjyan, Tyurin and Richtárik 2025.
    """

    vectors_per_worker = 1

    def __init__(self, threshold: PositiveInt | None = None) -> None:
        self.threshold = threshold

    def on_arrival(self, job: Job) -> None:
        if job.staleness < (self.threshold or self.server.n):
            self.server.step(job.gradient)
        self.server.send(job.worker)
