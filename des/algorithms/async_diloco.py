"""Asynchronous DiLoCo with delayed Nesterov momentum."""

from des.algorithms.common.unsupported_options import (
    UNSUPPORTED_LOCAL_STEP_SIZE,
    UNSUPPORTED_SERVER_OPTIMIZER,
)
from des.algorithms.diloco import DiLoCo
from des.server.algorithm import Algorithm
from des.server.job import Job
from workloads.common.config_base import CountOrPercent, Fraction, resolve_count


class AsyncDiLoCo(Algorithm):
    """DiLoCo without a barrier, using delayed Nesterov momentum.

        on every arrival:     B ← B + Δ;  w ← w − rΔ/N
        on every N-th, also:  m ← βm + B/N;  w ← w − rβm;  B ← 0

    Args:
        momentum: β.
        buffer: N, the number of arrivals per momentum update, or a percentage of n (the default).

    References:
        Liu et al. 2024, with c = 0, as public code implements it.
    """

    vectors_per_worker = 1
    shared_defaults = DiLoCo.shared_defaults

    def __init__(self, momentum: Fraction = 0.9, buffer: CountOrPercent | None = None) -> None:
        self.momentum = momentum
        self.buffer = buffer

    def start(self) -> None:
        self.buffer_size = resolve_count(self.buffer, self.server.n)
        self.velocity = self.server.vector()  # m
        self.mean_delta = self.server.vector()  # B/N
        self.server.send_all()

    def on_arrival(self, job: Job) -> None:
        change = job.delta / self.buffer_size
        self.mean_delta += change
        if (self.server.version + 1) % self.buffer_size == 0:
            self.velocity.set(self.momentum * self.velocity + self.mean_delta)
            self.mean_delta.clear()
            change += self.momentum * self.velocity
        self.server.move(change)
        self.server.send(job.worker)

    def needs_its_rate_tuned(self, local_steps: float) -> bool:
        return False  # each Δ is already divided by N

    def refuses(self) -> dict[str, str]:
        return UNSUPPORTED_LOCAL_STEP_SIZE | UNSUPPORTED_SERVER_OPTIMIZER
