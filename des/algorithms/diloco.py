"""DiLoCo: distributed low-communication training."""

from dataclasses import dataclass

from des.algorithms.common.rounds import Rounds
from des.algorithms.common.unsupported_options import (
    UNSUPPORTED_LOCAL_STEP_SIZE,
    UNSUPPORTED_SERVER_OPTIMIZER,
)
from des.tape.vectors import Vector
from workloads.common.config_base import Fraction


@dataclass(eq=False)
class DiLoCo(Rounds):
    """Rounds of hundreds of local AdamW steps, each followed by a Nesterov step on G = mean(Δ).

        m ← βm + G;  w ← w − r·(G + βm)

    It also has the options of `Rounds`.

    Args:
        momentum: β.

    References:
        Douillard et al. 2023, with the rule and the constants of OpenDiLoCo.
    """

    momentum: Fraction = 0.9

    shared_defaults = {
        "local_steps": 500,
        "local_optimizer": {"kind": "adamw", "beta2": 0.95, "weight_decay": 0.1},
        "server_rate": 0.7,
    }

    def start(self) -> None:
        self.velocity = self.server.vector()  # m
        super().start()

    def update(self, mean: Vector) -> None:
        self.velocity.set(self.momentum * self.velocity + mean)
        self.server.move(mean + self.momentum * self.velocity)

    def refuses(self) -> dict[str, str]:
        return super().refuses() | UNSUPPORTED_LOCAL_STEP_SIZE | UNSUPPORTED_SERVER_OPTIMIZER
