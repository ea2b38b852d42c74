"""The smoothness constant L that a problem gives to the theory."""

import numpy as np
import pytest

from des.simulation.problem_factory import build_problem
from tests.helpers import build_config, load_data, make_constant_workers
from workloads.models.array_backend import ArrayBackend


def test_smoothness_of_logistic_regression_equals_max_hessian_eigenvalue_at_zero():
    config = build_config(
        {
            "workers": make_constant_workers(1),
            "workload": {"kind": "logistic", "data": {"kind": "digits", "positive": 0}, "l2": 0.5},
            "step_size": 1,
            "stop": {"time": 1},
        }
    )
    problem = build_problem(config, 1, load_data(config), ArrayBackend())
    compute_gradient = problem.compute_exact_gradient
    epsilon = 1e-6
    hessian = [  # by central differences
        (compute_gradient(offset) - compute_gradient(-offset)) / (2 * epsilon)
        for offset in epsilon * np.eye(problem.parameter_count)
    ]
    expected = np.linalg.eigvalsh(hessian)[-1]
    assert problem.compute_theory_constants().smoothness == pytest.approx(expected, rel=1e-6)
