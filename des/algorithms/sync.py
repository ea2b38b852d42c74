"""Synchronous mini-batch SGD."""

from des.algorithms.common.rounds import Rounds
from des.server.job import Job
from des.tape.vectors import Vector


class Sync(Rounds):
    """Synchronous SGD: waits for a round's gradients, and steps along their mean.

    Its options are those of `Rounds`.
    """

    def message(self, job: Job) -> Vector:
        return job.gradient

    def update(self, mean: Vector) -> None:
        self.server.step(mean)
