"""Every algorithm against the reference loop, with local steps, random times and crashes."""

import io
import json
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import des
from des.algorithms import BUILT_IN_ALGORITHMS
from des.simulation.simulation import Simulation
from tests.des.algorithms.reference.history import History
from tests.des.algorithms.reference.training_loop import compute_final_model
from tests.helpers import (
    DES_COMMAND,
    RANDOM_WORKERS,
    build_task,
    load_data,
    run_to_completion,
    simulate,
)

STEP_SIZES = [0.02, 0.005]
MLP = {
    "kind": "mlp",
    "hidden": 7,
    "data": "digits",
    "dtype": "float64",
    "batch_size": 96,
    "l2": 0.01,
    "partition": {"kind": "dirichlet", "alpha": 0.3},
}

# Optimizers and schedules.
MOMENTUM = {"momentum": 0.5}
NESTEROV = {"momentum": 0.5, "nesterov": True}
ADAM = {"kind": "adam", "epsilon": 1e-3}  # a tiny epsilon would amplify rounding errors
ADAMW = {"kind": "adamw", "epsilon": 1e-3}
LINEAR = {"schedule": {"kind": "linear"}}
COSINE = {"schedule": {"kind": "cosine", "warmup": 3}}
STEP_DECAY = {"schedule": {"kind": "step", "every": 3, "factor": 0.8}}

TOP_K = {"kind": "top_k", "fraction": 0.2}


def make_scenario(kind, *, scenario_optimizer=None, weights="equal", give_up_after=0, **options):
    """Return a scenario with faults for the algorithm `kind` with `options`.

    With `give_up_after="never"`, the reference loop itself decides when a barrier opens.
    """
    faults = {"failures": {"uptime": {"kind": "exponential", "mean": 40}, "downtime": 3}}
    if options.get("transport") != "ring":  # a ring does not support lost messages
        faults |= {"downlink": {"drop_probability": 0.04}, "uplink": {"drop_probability": 0.04}}
    return {
        "workers": {name: group | faults for name, group in RANDOM_WORKERS.items()},
        "server": {"handling_time": 0.05, "give_up_after": give_up_after},
        "workload": MLP | {"weights": weights},
        "optimizer": scenario_optimizer or {},
        "algorithm": {"kind": kind} | options,
        "step_size": STEP_SIZES,
        "stop": {"time": 120, "updates": 50},
        "evaluate": {"points": 1},
    }


SCENARIOS = {
    "dude": make_scenario(
        "dude",
        local_epochs=0.8,
        local_optimizer=ADAMW,
        server_rate=0.2,
        weights="samples",
        scenario_optimizer=COSINE,
    ),
    "dude, from zeros": make_scenario(
        "dude", local_steps=2, compress=TOP_K, start="zeros", wait_for=2, concurrency=3
    ),
    "sync": make_scenario(
        "sync",
        local_epochs=0.8,
        optimizer=NESTEROV,
        wait_for=3,
        weights="samples",
        scenario_optimizer=ADAM | LINEAR,
    ),
    "sync, on a ring": make_scenario(
        "sync",
        local_steps=5,
        balance_steps=True,
        local_optimizer=MOMENTUM,
        transport="ring",
        clip=0.4,
    ),
    "asgd": make_scenario(
        "asgd",
        local_steps=3,
        local_optimizer=ADAMW | {"keep_state": False},
        optimizer=STEP_DECAY,
        scenario_optimizer=MOMENTUM | LINEAR,
    ),
    "asgd, two step sizes": make_scenario(
        "asgd", local_steps=3, local_step_size=0.04, clip=0.4, scenario_optimizer=LINEAR
    ),
    "delay_adaptive": make_scenario(
        "delay_adaptive",
        local_steps=2,
        compress=TOP_K,
        clip=0.4,
        weights="samples",
        scenario_optimizer=MOMENTUM,
    ),
    "uniform": make_scenario(
        "uniform",
        local_steps=5,
        balance_steps=True,
        local_optimizer=ADAMW,
        scenario_optimizer=LINEAR,
    ),
    "shuffled": make_scenario(
        "shuffled", local_steps=2, local_optimizer=MOMENTUM, proximal=0.5, weights="samples"
    ),
    "rescaled": make_scenario("rescaled", local_epochs=0.8, balance_steps=True, server_rate=2),
    "ringmaster": make_scenario(
        "ringmaster", local_steps=2, compress=TOP_K, local_optimizer=ADAMW, threshold=3
    ),
    "rennala": make_scenario(
        "rennala",
        local_steps=3,
        local_optimizer=MOMENTUM,
        batch=2,
        weights="samples",
        scenario_optimizer=ADAM,
    ),
    "malenia": make_scenario(
        "malenia",
        local_steps=5,
        balance_steps=True,
        local_optimizer=MOMENTUM,
        threshold=1.2,
        weights="samples",
        scenario_optimizer=COSINE,
        give_up_after="never",
    ),
    "malenia, elastic": make_scenario(
        "malenia", local_steps=2, local_optimizer=ADAMW, threshold=1.2
    ),
    "ringleader": make_scenario(
        "ringleader",
        local_steps=2,
        local_optimizer=ADAMW,
        proximal=0.5,
        scenario_optimizer=LINEAR,
        give_up_after="never",
    ),
    "fedbuff": make_scenario(
        "fedbuff",
        local_epochs=0.8,
        local_optimizer=MOMENTUM | {"keep_state": False},
        buffer=3,
        staleness_exponent=0.5,
    ),
    "fedasync": make_scenario(
        "fedasync",
        local_steps=3,
        mixing=0.9,
        server_rate=0.5,
        clip=0.4,
        weights="samples",
        scenario_optimizer=LINEAR,
    ),
    "ca2fl": make_scenario(
        "ca2fl", local_steps=2, optimizer=ADAM, buffer=3, server_rate=0.5, weights="samples"
    ),
    "mifa": make_scenario(
        "mifa",
        local_steps=5,
        balance_steps=True,
        local_optimizer=ADAMW,
        concurrency=4,
        deadline=6,
        weights="samples",
    ),
    "fedavg": make_scenario(
        "fedavg",
        local_optimizer=MOMENTUM,
        concurrency=3,
        weights="samples",
        scenario_optimizer=COSINE,
    ),
    "fedavg, with momentum": make_scenario(
        "fedavg",
        local_steps=3,
        compress=TOP_K,
        server_rate=0.5,
        scenario_optimizer=NESTEROV | LINEAR,
    ),
    "fedprox": make_scenario(
        "fedprox",
        local_optimizer=ADAMW | {"keep_state": True},
        deadline=4,
        scenario_optimizer=ADAM | STEP_DECAY,
    ),
    "fedadam": make_scenario(
        "fedadam", concurrency=4, wait_for=2, weights="samples", scenario_optimizer=LINEAR
    ),
    "scaffold": make_scenario(
        "scaffold", concurrency=3, weights="samples", scenario_optimizer=COSINE
    ),
    "scaffold, with other options": make_scenario(
        "scaffold", local_steps=3, compress=TOP_K, local_optimizer=MOMENTUM, proximal=0.5, clip=0.4
    ),
    "diloco": make_scenario(
        "diloco",
        local_steps=3,
        local_optimizer=ADAMW,
        wait_for=3,
        weights="samples",
        scenario_optimizer=COSINE,
    ),
    "async_diloco": make_scenario(
        "async_diloco",
        local_epochs=0.8,
        local_optimizer=ADAMW,
        weights="samples",
        scenario_optimizer=LINEAR,
    ),
    "async_diloco, with sgd": make_scenario(
        "async_diloco", local_steps=2, local_optimizer={"kind": "sgd"}, momentum=0.5, buffer=3
    ),
    "dc_asgd": make_scenario(
        "dc_asgd", compensation=2, weights="samples", scenario_optimizer=STEP_DECAY
    ),
}
parametrize_cases = pytest.mark.parametrize("case", SCENARIOS)

# Runs the command line, and exits without any cleanup right after a checkpoint in mid-run.
EXIT_AFTER_CHECKPOINT_SCRIPT = """
import os
from des.cli import main
from des.study.executors import task_runner

def advance_then_exit(self, *arguments, advance=task_runner.TaskRunner.advance):
    update = advance(self, *arguments)
    simulation = self._simulation
    simulation._segment_event_count = 10
    if simulation._timeline.version_and_time_ns[0] >= 3:
        self._save_checkpoint(simulation)
        os._exit(9)
    return update

task_runner.TaskRunner.advance = advance_then_exit
task_runner.REPORT_SECONDS = 0
main()
"""


@cache
def compute_reference_models(case):
    """Return the reference loop's final model for each of `STEP_SIZES`."""
    history = History(SCENARIOS[case])
    models = np.array([compute_final_model(history, step_size) for step_size in STEP_SIZES])
    # The scenario must have several updates, lost jobs, unequal shards and progress.
    assert len(history.update_times) >= 4
    assert (history.events["outcome"] == "lost").any()
    assert history.shard_sizes.max() > 2 * history.shard_sizes.min()
    assert np.abs(models - history.initial_model).max(axis=1).min() > 1e-3
    return models


def assert_matches_reference(models, case, run_count=None):
    expected = compute_reference_models(case)[:run_count]
    np.testing.assert_allclose(models, expected, rtol=0, atol=1e-10, equal_nan=False)


def test_scenarios_cover_every_built_in_algorithm():
    kinds = {scenario["algorithm"]["kind"] for scenario in SCENARIOS.values()}
    assert kinds == set(BUILT_IN_ALGORITHMS)


@pytest.mark.slow
@parametrize_cases
@pytest.mark.parametrize("run_count", [1, 2])
@pytest.mark.parametrize("mode", ["plain", "compiled"])
def test_cpu_run_matches_reference(case, run_count, mode):
    result = simulate(mode, **SCENARIOS[case] | {"step_size": STEP_SIZES[:run_count]})
    assert result.run["computed_by"] == mode
    assert_matches_reference(result.models, case, run_count)


@pytest.mark.slow
@parametrize_cases
def test_multithreaded_run_matches_reference(case, executor_threads, monkeypatch):
    monkeypatch.setattr("des.engine.executors.llvm_executor._MIN_PARALLEL_GRADIENT_FLOPS", 0)
    monkeypatch.setattr("des.engine.executors.llvm_executor._MIN_ELEMENTS_PER_THREAD", 100)
    assert_matches_reference(simulate("compiled", 2, **SCENARIOS[case]).models, case)
    assert len(executor_threads) > 1


@pytest.mark.slow
@parametrize_cases
def test_cupy_run_matches_reference(cupy, case):
    result = simulate("cupy", **SCENARIOS[case])
    assert result.run["computed_by"] == "cupy"
    assert_matches_reference(result.models, case)


@pytest.mark.slow
@parametrize_cases
def test_run_resumed_from_checkpoint_matches_reference(case):
    task = build_task(SCENARIOS[case], "compiled")
    interrupted = Simulation(task, load_data(task.config), lambda: None)
    while interrupted._timeline.version_and_time_ns[0] < 2:
        interrupted._segment_event_count = 10  # otherwise it adapts to the machine's speed
        interrupted.advance(0)
    assert interrupted.can_save_checkpoint
    checkpoint = io.BytesIO()
    interrupted.save_checkpoint(checkpoint)

    resumed = Simulation(task, load_data(task.config), lambda: None)
    resumed.load_checkpoint(io.BytesIO(checkpoint.getvalue()))
    assert_matches_reference(run_to_completion(resumed).models, case)


@pytest.mark.slow
def test_run_resumed_after_process_exit_matches_reference(working_directory):
    (working_directory / "scenario.yaml").write_text(json.dumps(SCENARIOS["diloco"]))
    arguments = ["run", "scenario.yaml", "--out", "out", "--jobs", "1"]
    process = subprocess.run([sys.executable, "-P", "-c", EXIT_AFTER_CHECKPOINT_SCRIPT, *arguments])
    assert process.returncode == 9
    assert any(working_directory.glob("out/state/*.npz"))

    subprocess.run([*DES_COMMAND, *arguments], check=True)
    run_ids = des.Results("out").runs.set_index("step_size")["run"]
    models = [np.load(f"out/models/{run_ids[step_size]}.npy") for step_size in STEP_SIZES]
    assert_matches_reference(models, "diloco")
