"""Asynchronous SGD."""

from des.server.algorithm import Algorithm
from des.server.job import Job


class Asgd(Algorithm):
    """Asynchronous SGD: steps along each gradient as it arrives, w ← w − ηg.

    Fast workers contribute more steps, so on heterogeneous data it minimises a biased objective.

    References:
        Analysed by Koloskova et al. 2022 and by Mishchenko et al. 2022.
    """

    vectors_per_worker = 1

    def on_arrival(self, job: Job) -> None:
        self.server.step(job.gradient)
        self.server.send(job.worker)
