"""Which execution mode computes a run, and the fallback to NumPy when compilation fails."""

import os
import subprocess

import numpy as np
import pandas as pd
import pytest

import des
from des.engine.compiler import verify
from des.engine.compiler.llvm import builder, elementwise
from des.simulation.simulation import Simulation
from des.study.resources import allocation
from tests.helpers import DES_COMMAND, RANDOM_WORKERS, ROOT, build_task, load_data, simulate
from workloads.models.losses import CrossEntropyLoss
from workloads.models.supervised import SupervisedProblem

SOFTMAX_SCENARIO = {
    "workers": RANDOM_WORKERS,
    "workload": {"kind": "softmax", "data": "digits", "gap": False},
    "step_size": 0.1,
    "stop": {"updates": 50},
    "evaluate": {"points": 1},
}


@pytest.fixture
def forced_compilation(monkeypatch):
    """Compile every run, however short, starting with an empty cache."""
    monkeypatch.setattr(allocation, "_COMPILE_SECONDS", 0)
    monkeypatch.setattr(verify, "_executable_cache", {})


@pytest.mark.slow
def test_computed_by_records_execution_mode(working_directory, forced_compilation):
    assert des.run(SOFTMAX_SCENARIO, "out").runs["computed_by"].tolist() == ["compiled"]
    # A finished run is not repeated for another backend.
    resumed_runs = des.run(SOFTMAX_SCENARIO, "out", backend="plain").runs
    assert resumed_runs["computed_by"].tolist() == ["compiled"]
    timing_only_runs = des.run(SOFTMAX_SCENARIO | {"workload": None}, "timing").runs
    assert timing_only_runs["computed_by"].isna().all()


@pytest.mark.slow
def test_only_workloads_that_amortize_compilation_are_compiled(working_directory):
    # Each value of l2 is a different program, whereas the slowdowns share one.
    cases = {f"l2 {k}": {"workload.l2": k / 1000, "stop.updates": 2000} for k in range(1, 9)}
    cases |= {f"slow {k}": {"workers.slow.slowdown": k, "stop.updates": 5000} for k in range(3, 6)}
    scenario = SOFTMAX_SCENARIO | {"vary": {"case": cases}, "events": False}
    runs = des.run(scenario, "out", jobs=1).runs
    modes_by_update_count = runs.groupby("updates")["computed_by"].agg(set).to_dict()
    assert modes_by_update_count == {2000: {"plain"}, 5000: {"compiled"}}


def test_plain_backend_compiles_nothing(working_directory, forced_compilation, monkeypatch):
    def raise_error(module):
        raise AssertionError("LLVM was invoked")

    monkeypatch.setattr(builder, "_create_execution_engine", raise_error)
    run = des.run(SOFTMAX_SCENARIO, "plain", backend="plain").runs.iloc[0]
    assert run["computed_by"] == "plain"
    assert run["stop_reason"] == "updates"
    assert pd.isna(run["fallback_reason"])
    with pytest.raises(des.RunError, match="LLVM was invoked"):
        des.run(SOFTMAX_SCENARIO, "auto")


def test_miscompiled_gradient_falls_back_to_numpy(
    working_directory, forced_compilation, monkeypatch
):
    # This is correct at the initial model, where all weights are zero, and nowhere else.
    def emit_incorrect_exp(emitter, x):
        scaled = emitter.builder.fmul(x, emitter.splat(1.2, x.type.count))
        return emitter.call_intrinsic("exp", scaled)

    monkeypatch.setitem(elementwise.UFUNC_EMITTERS, "exp", emit_incorrect_exp)
    with pytest.warns(RuntimeWarning) as warnings:
        run = des.run(SOFTMAX_SCENARIO, "out").runs.iloc[0]
    assert any(run["fallback_reason"] in str(warning.message) for warning in warnings)
    assert None in verify._executable_cache.values()  # which marks a failed verification
    assert run["computed_by"] == "plain"
    assert run["loss"] == pytest.approx(simulate(**SOFTMAX_SCENARIO).run["loss"], rel=1e-6)


def test_cached_executable_is_verified_only_once(forced_compilation, monkeypatch):
    comparison_count = 0

    def count_comparison(actual, expected):
        nonlocal comparison_count
        comparison_count += 1
        return True

    monkeypatch.setattr(verify, "is_numerically_close", count_comparison)
    simulate("compiled", **SOFTMAX_SCENARIO)
    first_run_count = comparison_count
    simulate("compiled", **SOFTMAX_SCENARIO, seed=2)
    assert comparison_count == first_run_count > 0


def test_gradient_with_unsupported_ufunc_falls_back_to_numpy(
    working_directory, forced_compilation, monkeypatch
):
    def compute_gradient_with_power(self, logits, labels, classes):
        weights = np.e ** (logits - logits.max(axis=2, keepdims=True))
        return weights / weights.sum(axis=2, keepdims=True) - np.equal(labels, classes)

    expected_loss = simulate(**SOFTMAX_SCENARIO).run["loss"]
    monkeypatch.setattr(CrossEntropyLoss, "compute_gradient", compute_gradient_with_power)
    with pytest.warns(RuntimeWarning, match="power"):
        run = des.run(SOFTMAX_SCENARIO, "out").runs.iloc[0]
    assert run["computed_by"] == "plain"
    assert run["loss"] == pytest.approx(expected_loss, rel=1e-5)


@pytest.mark.parametrize(
    ("corrupt_rows", "error_type"),
    [(lambda rows: rows + 10**9, IndexError), (lambda rows: rows[:, 1:], TypeError)],
    ids=["out_of_bounds", "different_shape"],
)
def test_invalid_samples_never_reach_compiled_code(monkeypatch, corrupt_rows, error_type):
    sample_inputs = SupervisedProblem.sample_inputs

    def sample_invalid_inputs(problem, workers, keys):
        (rows,) = sample_inputs(problem, workers, keys)
        return (corrupt_rows(rows),)

    task = build_task(SOFTMAX_SCENARIO, "compiled")
    simulation = Simulation(task, load_data(task.config), lambda: None)
    monkeypatch.setattr(SupervisedProblem, "sample_inputs", sample_invalid_inputs)
    with pytest.raises(error_type) as caught:
        simulation.advance(np.inf)
    assert caught.traceback[-1].name == "validate_samples"


@pytest.mark.slow
def test_broken_llvmlite_falls_back_to_numpy_with_a_note(working_directory):
    (working_directory / "broken" / "llvmlite").mkdir(parents=True)
    (working_directory / "broken" / "llvmlite" / "__init__.py").write_text(
        "raise OSError('no such library')"
    )
    scenario = des.Scenario(SOFTMAX_SCENARIO | {"stop": {"updates": 15000}})
    (working_directory / "s.yaml").write_text(scenario.to_yaml())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["broken", str(ROOT)])}
    process = subprocess.run(
        [*DES_COMMAND, "run", "s.yaml"], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    run = des.Results("results/s").runs.iloc[0]
    assert run["computed_by"] == "plain"
    assert run["updates"] == 15000
    assert "llvmlite" in run["fallback_reason"]
    assert "no such library" in run["fallback_reason"]
    assert run["fallback_reason"] in process.stderr
