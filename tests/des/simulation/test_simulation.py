"""Saving a checkpoint, and replaying a timeline up to it."""

import io

import numpy as np

from des.simulation.simulation import ReplayMismatchError, Simulation
from tests.helpers import (
    TWO_QUADRATICS,
    build_task,
    make_constant_workers,
    raises_error,
    run_to_completion,
)


def build_simulation(**overrides):
    scenario = {
        "workers": make_constant_workers(1, 2),
        "workload": TWO_QUADRATICS,
        "step_size": 0.01,
        "stop": {"updates": 500},
    }
    return Simulation(build_task(scenario | overrides), None, lambda: None)


def save_first_checkpoint(simulation):
    """Run one segment of `simulation`, and return a checkpoint as a binary file."""
    simulation.advance(0)
    assert simulation.can_save_checkpoint
    file = io.BytesIO()
    simulation.save_checkpoint(file)
    file.seek(0)
    return file


def test_checkpoint_restores_runs_that_have_ended():
    overrides = {"step_size": [0.01, 50], "evaluate": {"every_updates": 10}}
    expected = run_to_completion(build_simulation(**overrides))
    interrupted = build_simulation(**overrides)
    resumed = build_simulation(**overrides)
    resumed.load_checkpoint(save_first_checkpoint(interrupted))
    assert interrupted._trainer.active_run_indices == [0]  # the second run has diverged
    actual = run_to_completion(resumed)
    assert actual.runs == expected.runs
    np.testing.assert_array_equal(actual.models, expected.models)


def test_replay_that_differs_from_the_checkpoint_is_rejected():
    checkpoint = save_first_checkpoint(build_simulation())
    simulation = build_simulation(workers=make_constant_workers(3, 5))
    simulation.load_checkpoint(checkpoint)
    with raises_error("replay_mismatch", error_type=ReplayMismatchError):
        simulation.advance(np.inf)
