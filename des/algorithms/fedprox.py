"""FedProx: federated averaging with a proximal term."""

from des.algorithms.fedavg import FedAvg


class FedProx(FedAvg):
    """FedAvg that adds μ(y − w) to each local gradient, which keeps the local model y near w.

    μ is the shared option `proximal`. It also has the options of `Rounds`.

    References:
        Li et al. 2020, as public code implements it.
    """

    shared_defaults = FedAvg.shared_defaults | {"proximal": 0.1}
