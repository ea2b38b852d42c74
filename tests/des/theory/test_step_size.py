"""`step_size: theory`."""

import numpy as np
import pytest

from tests.helpers import TWO_QUADRATICS, make_constant_workers, simulate


def test_theory_step_size_matches_worked_example():
    def compute_step_size(workload):
        return simulate(
            workers=make_constant_workers(1, 2),
            workload=workload,
            step_size="theory",
            stop={"updates": 1000},
        ).run["step_size"]

    # L = 4, τ = 5, n = 2, T = 1000, and Δ = F(5) − F(−2/3) = 3/2 · (17/3)².
    assert compute_step_size(TWO_QUADRATICS) == 1 / (64 * 4 * 5)
    expected = np.sqrt(2 * 1.5 * (17 / 3) ** 2 / (4 * 100**2 * 5 * 1000)) / 2
    assert compute_step_size(TWO_QUADRATICS | {"noise": 100}) == pytest.approx(expected)
