"""A PyTorch module that is equivalent to the built-in `mlp` workload on the digits dataset."""

import torch
from torch import nn

from des.simulation.problem_factory import build_problem
from tests.helpers import RANDOM_WORKERS, build_config, load_data
from workloads.models.array_backend import ArrayBackend

SCENARIO = {
    "workers": RANDOM_WORKERS,
    "step_size": 0.05,
    "stop": {"updates": 100},
    "evaluate": {"points": 2},
}
DIGITS = {"data": "digits", "dtype": "float64", "l2": 0.01}


def build_digits_problem(workload):
    config = build_config(SCENARIO | {"workload": workload | DIGITS})
    return build_problem(config, 1, load_data(config), ArrayBackend())


class EquivalentMlp(nn.Sequential):
    """Has the layers of the built-in MLP, and its initial weights for seed 1."""

    def __init__(self, hidden: int = 5):
        super().__init__(nn.Flatten(), nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))
        initial_model = build_digits_problem({"kind": "mlp", "hidden": hidden}).initial_model
        nn.utils.vector_to_parameters(torch.tensor(initial_model), self.double().parameters())
