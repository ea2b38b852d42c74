"""FedAsync: asynchronous federated optimization."""

from typing import Annotated

from pydantic import Field

from des.algorithms.common.unsupported_options import UNSUPPORTED_LOCAL_STEP_SIZE
from des.server.algorithm import Algorithm
from des.server.job import Job
from workloads.common.config_base import NonNegativeFloat, PositiveFloat


class FedAsync(Algorithm):
    """Interpolates towards each arriving local model x. η is the size of the local steps.

        w ← (1 − a)w + ax,  a = min(1, weight · mixing · (1 + δ)^−staleness_exponent)

    Args:
        mixing: The value of a for a job with a staleness of 0 and a weight of 1.
        staleness_exponent: The exponent of the polynomial decay of a with staleness.

    References:
        Xie, Koyejo and Gupta 2019.
    """

    keeps_models = True
    vectors_per_worker = 1

    def __init__(
        self,
        mixing: Annotated[PositiveFloat, Field(le=1)] = 0.5,
        staleness_exponent: NonNegativeFloat = 0.0,
    ) -> None:
        self.mixing = mixing
        self.staleness_exponent = staleness_exponent

    def start(self) -> None:
        self.mixed_model = self.server.vector()
        self.server.send_all()

    def on_arrival(self, job: Job) -> None:
        staleness_factor = (1 + job.staleness) ** -self.staleness_exponent
        fraction = min(job.weight * self.mixing * staleness_factor, 1.0)
        self.mixed_model.set(self.server.model, 1 - fraction)
        self.mixed_model.add(job.local_model, fraction)
        self.server.update(self.mixed_model)
        self.server.send(job.worker)

    def refuses(self) -> dict[str, str]:
        return UNSUPPORTED_LOCAL_STEP_SIZE | {
            "optimizer": "its server interpolates between models, and takes no gradient step"
        }
