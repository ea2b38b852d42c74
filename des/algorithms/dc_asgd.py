"""DC-ASGD: asynchronous SGD with delay compensation."""

from des.server.algorithm import Algorithm
from des.server.job import Job
from des.tape.jit import jit
from workloads.common.config_base import NonNegativeFloat
from workloads.common.type_aliases import Array

_LOCAL_TRAINING_OPTIONS = (
    "local_steps",
    "local_epochs",
    "local_optimizer",
    "local_step_size",
    "proximal",
    "balance_steps",
)


@jit
def apply_delay_compensation(
    gradient: Array, model: Array, sent_model: Array, compensation: float
) -> Array:
    """Return a first-order estimate of the gradient at `model`, from that at `sent_model`."""
    estimate: Array = gradient + compensation * gradient * gradient * (model - sent_model)
    return estimate


class DcAsgd(Algorithm):
    """Delay-compensated ASGD, which approximates the Hessian's diagonal by λg².

        w ← w − η(g + λ·g·g·(w − w_sent)), elementwise

    Args:
        compensation: λ.

    References:
        Zheng et al. 2017, as public code implements it.
    """

    keeps_models = True
    vectors_per_worker = 1

    def __init__(self, compensation: NonNegativeFloat = 0.04) -> None:
        self.compensation = compensation

    def on_arrival(self, job: Job) -> None:
        server = self.server
        direction = server.apply(
            apply_delay_compensation, job.gradient, server.model, job.model, self.compensation
        )
        server.step(direction)
        server.send(job.worker)

    def refuses(self) -> dict[str, str]:
        reason = "its delay compensation requires one unmodified gradient per job"
        return dict.fromkeys(_LOCAL_TRAINING_OPTIONS, reason)
