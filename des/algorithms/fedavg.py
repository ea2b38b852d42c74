"""FedAvg: federated averaging."""

from des.algorithms.common.rounds import Rounds
from des.algorithms.common.unsupported_options import UNSUPPORTED_LOCAL_STEP_SIZE


class FedAvg(Rounds):
    """Rounds in which each worker trains for an epoch, followed by w ← w − r·mean(Δ).

    Its options are those of `Rounds`.

    References:
        McMahan et al. 2017, as public code implements it.
    """

    published_with_samples = True
    shared_defaults = {"local_epochs": 1, "local_optimizer": {"keep_state": False}}

    def refuses(self) -> dict[str, str]:
        return super().refuses() | UNSUPPORTED_LOCAL_STEP_SIZE
