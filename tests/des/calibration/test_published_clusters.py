"""The prediction errors that docs/validation.md reports for published measurements."""

import runpy

import numpy as np
import pytest

from tests.helpers import ROOT

# Importing the package `benchmarks` would change environment variables.
BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/accuracy/published_clusters.py"))


def test_ring_errors_without_fitted_parameters():
    assert BENCHMARK["compute_ring_errors"]() == pytest.approx(
        [-0.209, -0.103, -0.016, -0.067], abs=1e-3
    )


def test_parameter_server_errors_when_fitted_at_one_and_eight_workers():
    errors = BENCHMARK["compute_server_errors"]()
    measured_rates = np.array(list(BENCHMARK["SERVER_UPDATE_RATES"].values()))
    # With constant times, throughput is exactly linear in the workers until the server saturates.
    expected_rates = np.minimum(measured_rates[:, :1] * np.arange(2, 8), measured_rates[:, -1:])
    assert errors == pytest.approx(expected_rates / measured_rates[:, 1:-1] - 1, abs=1e-6)
    assert abs(errors).mean() < 0.0515
    assert abs(errors[4:]).mean() < 0.0795
