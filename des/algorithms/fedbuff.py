"""FedBuff: federated learning with buffered asynchronous aggregation."""

from des.server.algorithm import Algorithm
from des.server.job import Job
from workloads.common.config_base import CountOrPercent, NonNegativeFloat, resolve_count


class FedBuff(Algorithm):
    """Sums gradients in a buffer, and steps along their mean when it is full. No worker waits.

    Args:
        buffer: The number of messages per update, or a percentage of the workers.
        staleness_exponent: Each gradient is scaled by (1 + δ)^−staleness_exponent.

    References:
        Nguyen et al. 2022.
    """

    vectors_per_worker = 1

    def __init__(
        self, buffer: CountOrPercent = 10, staleness_exponent: NonNegativeFloat = 0.0
    ) -> None:
        self.buffer = buffer
        self.staleness_exponent = staleness_exponent

    def start(self) -> None:
        self.buffer_size = resolve_count(self.buffer, self.server.n)
        self.gradient_sum = self.server.vector()
        self.arrival_count = 0
        self.server.send_all()

    def on_arrival(self, job: Job) -> None:
        self.gradient_sum.add(job.gradient, (1 + job.staleness) ** -self.staleness_exponent)
        self.arrival_count += 1
        if self.arrival_count % self.buffer_size == 0:
            self.server.step(self.gradient_sum, 1 / self.buffer_size)
            self.gradient_sum.clear()
        self.server.send(job.worker)

    def jobs_per_update(self, workers: int) -> int:
        return resolve_count(self.buffer, workers)
