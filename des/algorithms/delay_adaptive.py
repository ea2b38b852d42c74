"""Asynchronous SGD with delay-adaptive step sizes."""

from des.server.algorithm import Algorithm
from des.server.job import Job


class DelayAdaptive(Algorithm):
    """ASGD that shrinks the step if the staleness δ exceeds n: w ← w − ηg · n / max(n, δ).

    References:
        Mishchenko, Bach, Even and Woodworth 2022, with the rule of their code.
    """

    vectors_per_worker = 1

    def on_arrival(self, job: Job) -> None:
        worker_count = self.server.n
        self.server.step(job.gradient, worker_count / max(worker_count, job.staleness))
        self.server.send(job.worker)
