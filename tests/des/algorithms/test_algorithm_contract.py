"""Properties that every built-in algorithm must have."""

import re

import numpy as np
import pytest

import des
from des.algorithms import BUILT_IN_ALGORITHMS
from des.simulation.simulation import Simulation
from tests.helpers import (
    RANDOM_WORKERS,
    build_task,
    make_constant_workers,
    raises_error,
    run_to_completion,
    simulate,
)

pytestmark = pytest.mark.parametrize("kind", BUILT_IN_ALGORITHMS)

FAULTS = {
    "failures": {"uptime": {"kind": "exponential", "mean": 30}, "downtime": 2},
    "uplink": {"drop_probability": 0.05},
    "downlink": {"drop_probability": 0.05},
}
UNRELIABLE_WORKERS = {name: group | FAULTS for name, group in RANDOM_WORKERS.items()}
WORKER_COUNT = 5

# The options that reduce an algorithm to SGD when there is one worker.
SGD_EQUIVALENT_OPTIONS = {
    "fedbuff": {"buffer": 1},
    "ca2fl": {"buffer": 1},
    "fedasync": {"mixing": 1},
    "diloco": {"momentum": 0},
    "async_diloco": {"momentum": 0},
    "fedadam": {"beta1": 0, "tau": 1e6, "server_rate": 2e6, "beta2": 1 - 1e-12},
}


def make_algorithm(kind, **options):
    """Return an `algorithm` entry, with one SGD step per job in place of DiLoCo's 500."""
    if kind in ("diloco", "async_diloco"):
        options = {"local_steps": 1, "local_optimizer": "sgd", "server_rate": 1} | options
    return {"kind": kind} | options


def make_scenario(kind, **overrides):
    return {
        "workers": UNRELIABLE_WORKERS,
        "workload": {"kind": "quadratic", "dim": 3, "noise": 0.5},
        "step_size": 0.02,
        "algorithm": make_algorithm(kind),
        "stop": {"time": 150},
    } | overrides


def test_single_worker_reduces_to_sgd(kind):
    result = simulate(
        workers=make_constant_workers(1),
        workload={"kind": "quadratic", "centers": [0], "start": 1},
        algorithm=make_algorithm(kind, **SGD_EQUIVALENT_OPTIONS.get(kind, {})),
        step_size=0.1,
        stop={"updates": 20},
    )
    assert result.w[0] == pytest.approx(0.9**20)


@pytest.mark.slow
def test_converges_on_homogeneous_data(kind):
    workload = {"kind": "quadratic", "dim": 3, "condition": 2, "heterogeneity": 0}
    scenario = make_scenario(kind, workload=workload, step_size=0.05, stop={"updates": 800})
    result = simulate(**scenario)
    assert result.run["gap"] < 1e-3 * result.metrics["gap"][0]


@pytest.mark.slow
def test_compiled_step_size_grid_equals_separate_numpy_runs(kind):
    step_sizes = [0.01, 0.05]
    grid = simulate("compiled", **make_scenario(kind, step_size=step_sizes))
    for actual_model, step_size in zip(grid.models, step_sizes, strict=True):
        expected = simulate(**make_scenario(kind, step_size=step_size))
        np.testing.assert_allclose(actual_model, expected.w, atol=1e-13, equal_nan=False)
        assert grid.events.equals(expected.events)
    assert (grid.models[0] != grid.models[1]).all()


@pytest.mark.slow
def test_timing_is_independent_of_workload_and_evaluation(kind):
    trained = simulate(**make_scenario(kind, evaluate={"every_updates": 1}))
    timing_only = simulate(**make_scenario(kind, workload=None))
    assert trained.events.equals(timing_only.events)
    assert trained.run["tau_max"] == timing_only.run["tau_max"] > 0
    evaluated_once = simulate(**make_scenario(kind, evaluate={"points": 1}))
    assert (trained.w == evaluated_once.w).all()


@pytest.mark.slow
def test_no_worker_starves_under_crashes_and_lost_messages(kind):
    result = simulate(**make_scenario(kind, workload=None, stop={"time": 2000}))
    late_jobs = result.events.query("sent_at > 1800")
    assert result.run["stop_reason"] == "time"
    assert set(late_jobs["worker"]) == set(range(WORKER_COUNT))
    assert (late_jobs["outcome"] == "lost").any()
    assert result.metrics["version"].iloc[-1] > result.metrics["version"].iloc[-6]


def test_stalls_when_all_workers_have_departed(kind):
    workers = make_constant_workers(1, 1, leaves_at=10.5)
    result = simulate(**make_scenario(kind, workers=workers, stop={"time": 99}))
    assert result.run["stop_reason"] == "stalled"
    expected_end = pytest.approx(11) if kind == "mifa" else 10.5  # MIFA first ends its round
    assert result.run["ended_at"] == expected_end


def test_departure_stalls_only_barriers_if_server_never_gives_up(kind):
    result = simulate(
        workers=make_constant_workers(1, 2),
        incidents=[{"at": 20.5, "workers": 1, "down": True}],
        server={"give_up_after": "never"},
        algorithm=make_algorithm(kind),
        stop={"updates": 99},
    )
    listed_workers = re.findall(r"\d+", result.run["stop_detail"] or "")
    if kind in ("malenia", "ringleader") or issubclass(BUILT_IN_ALGORITHMS[kind], des.Rounds):
        assert (result.run["stop_reason"], listed_workers) == ("stalled", ["1"])
    else:
        assert (result.run["stop_reason"], listed_workers) == ("updates", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"clip": 0.5, "compress": {"kind": "top_k", "fraction": 0.4}},
        {"compress": {"kind": "quantize", "bits": 2}, "concurrency": 2},
    ],
)
def test_checkpoint_resumes_exactly_with_shared_options(kind, options, tmp_path):
    unsupported = BUILT_IN_ALGORITHMS[kind]().refuses()
    supported_options = {key: value for key, value in options.items() if key not in unsupported}
    scenario = make_scenario(
        kind,
        algorithm=make_algorithm(kind, **supported_options),
        step_size=[0.01, 0.05],
        optimizer="sgd" if "optimizer" in unsupported else "adam",
    )
    if supported_options != options:
        with raises_error("unsupported_option", key="algorithm.concurrency"):
            des.Scenario(scenario | {"algorithm": make_algorithm(kind, **options)})

    task = build_task(scenario)
    interrupted = Simulation(task, None, lambda: None)
    version = 0
    while not version:  # before the first update, a checkpoint has almost no state to restore
        version = max((row["version"] for row in interrupted.advance(0).metrics), default=0)
        assert interrupted.can_save_checkpoint
    checkpoint_path = tmp_path / "checkpoint.npz"
    with checkpoint_path.open("wb") as file:
        interrupted.save_checkpoint(file)
    resumed = Simulation(task, None, lambda: None)
    resumed.load_checkpoint(checkpoint_path)

    actual, expected = run_to_completion(resumed), simulate(**scenario)
    np.testing.assert_allclose(actual.models, expected.models, atol=1e-14, equal_nan=False)
    assert actual.events.equals(expected.events)
    np.testing.assert_allclose(actual.metrics["loss"], expected.metrics["loss"])


@pytest.mark.slow
def test_slot_count_is_bounded_in_long_run(kind):
    task = build_task(make_scenario(kind, stop={"time": 1500}))
    simulation = Simulation(task, None, lambda: None)
    run_to_completion(simulation)
    assert simulation._timeline.tape.slot_count <= 6 * WORKER_COUNT + 12
