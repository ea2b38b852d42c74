"""SCAFFOLD: stochastic controlled averaging."""

from des.algorithms.common.rounds import Rounds
from des.algorithms.common.unsupported_options import UNSUPPORTED_LOCAL_STEP_SIZE
from des.server.job import Job
from des.tape.vectors import Vector


class Scaffold(Rounds):
    """FedAvg that adds c − c_i to each local gradient, which cancels client drift.

    The control variate c_i is the mean gradient of worker i's last job, and c is the weighted mean
    of all n of them. They double the size of messages in both directions. Its options are those of
    `Rounds`.

    References:
        Karimireddy et al. 2020, option II, as public code implements it.
    """

    message_vectors = 2
    vectors_per_worker = 2
    shared_defaults = {"local_epochs": 1, "local_optimizer": {"keep_state": False}}

    def start(self) -> None:
        self.worker_variates = self.server.table()  # each c_i, times its worker's weight
        self.server_variate = self.server.vector()  # c, which is constant during a round
        super().start()

    def local_correction(self, worker: int) -> Vector:
        return self.server_variate - self.worker_variates[worker] / self.server.weights[worker]

    def message(self, job: Job) -> Vector:
        self.worker_variates.replace(job, job.uncorrected_gradient * job.weight)
        return job.delta

    def update(self, mean: Vector) -> None:
        self.server_variate.set(self.worker_variates.mean)
        self.server.move(mean)

    def refuses(self) -> dict[str, str]:
        return super().refuses() | UNSUPPORTED_LOCAL_STEP_SIZE
