"""Fixtures for the calibration tests."""

import pytest

from des.calibration import scenario_file


@pytest.fixture
def short_simulation(working_directory, monkeypatch):
    """Shorten the simulation that a calibration runs, in an empty current directory."""
    monkeypatch.setattr(scenario_file, "MIN_SIMULATED_JOBS", 0)
