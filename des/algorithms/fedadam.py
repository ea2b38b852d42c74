"""FedAdam: federated averaging with Adam on the server."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from des.algorithms.common.unsupported_options import UNSUPPORTED_SERVER_OPTIMIZER
from des.algorithms.fedavg import FedAvg
from des.tape.jit import jit
from des.tape.vectors import Vector
from workloads.common.config_base import Fraction, PositiveFloat
from workloads.common.type_aliases import Array


@jit
def compute_adam_step(
    m: Array, v: Array, mean: Array, beta1: float, beta2: float, tau: float
) -> tuple[Array, Array, Array]:
    """Return the new values of the moments `m` and `v`, and the change of the model."""
    new_m = beta1 * m + (1 - beta1) * mean
    new_v = beta2 * v + (1 - beta2) * mean * mean
    return new_m, new_v, new_m / (np.sqrt(new_v) + tau)


@dataclass(eq=False)
class FedAdam(FedAvg):
    """FedAvg whose server applies Adam, without bias correction, to D = mean(Δ).

        m ← β₁m + (1 − β₁)D;  v ← β₂v + (1 − β₂)D²;  w ← w − r·m / (√v + τ)

    It also has the options of `Rounds`.

    Args:
        beta1: β₁, the decay of the first moment m.
        beta2: β₂, the decay of the second moment v.
        tau: τ, which bounds the denominator away from zero. v starts at τ².

    References:
        Reddi et al. 2021, as public code implements it.
    """

    beta1: Fraction = 0.9
    beta2: Fraction = 0.99
    tau: PositiveFloat = 0.001

    shared_defaults = FedAvg.shared_defaults | {"server_rate": 0.01}

    def start(self) -> None:
        server = self.server
        self.first_moment = server.vector()
        self.second_moment = server.vector()
        self.second_moment.set(server.apply(jit(np.full_like), server.model, self.tau**2))
        self._adam_step = partial(
            compute_adam_step, beta1=self.beta1, beta2=self.beta2, tau=self.tau
        )
        super().start()

    def update(self, mean: Vector) -> None:
        first_moment, second_moment, change = self.server.apply(
            self._adam_step, self.first_moment, self.second_moment, mean, outputs=3
        )
        self.first_moment.set(first_moment)
        self.second_moment.set(second_moment)
        self.server.move(change)

    def needs_its_rate_tuned(self, local_steps: float) -> bool:
        return True  # Adam normalises Δ, so η does not control the size of the server's step

    def refuses(self) -> dict[str, str]:
        return super().refuses() | UNSUPPORTED_SERVER_OPTIMIZER
