"""CA²FL: cache-aided asynchronous federated learning."""

from des.server.algorithm import Algorithm
from des.server.job import Job
from workloads.common.config_base import CountOrPercent, resolve_count


class Ca2fl(Algorithm):
    """FedBuff with a cached gradient h_i for each worker, initially zero.

    An arrival adds g − h_i to a buffer, and then sets h_i ← g. When the buffer is full, the server
    steps along h + sum / `buffer`, and only then sets h ← mean(h_i).

    Args:
        buffer: The number of messages per update, or a percentage of the workers.

    References:
        Wang et al. 2024, as third-party code implements it.
    """

    def __init__(self, buffer: CountOrPercent = 10) -> None:
        self.buffer = buffer

    def start(self) -> None:
        self.buffer_size = resolve_count(self.buffer, self.server.n)
        self.cache = self.server.table()
        self.direction = self.server.vector()  # h + sum / buffer
        self.arrival_count = 0
        self.server.send_all()

    def on_arrival(self, job: Job) -> None:
        self.direction.add(job.gradient - self.cache[job.worker], 1 / self.buffer_size)
        self.cache.replace(job)
        self.arrival_count += 1
        if self.arrival_count % self.buffer_size == 0:
            self.server.step(self.direction)
            self.direction.set(self.cache.mean)
        self.server.send(job.worker)

    def jobs_per_update(self, workers: int) -> int:
        return resolve_count(self.buffer, workers)

    def remark_on_absences(self) -> str:
        return "frozen"
