"""Estimating the memory of a task, and rejecting runs that exceed the available memory."""

import tracemalloc

import numpy as np
import pytest

import des
from des.study.plan import Study
from des.study.resources import allocation, cost_model
from tests.helpers import make_constant_workers, raises_error, simulate
from workloads.common import memory

IMAGE_DATA = {"kind": "npz", "path": "images.npz"}
LONG_DATA = {"kind": "npz", "path": "long.npz"}
MANY_WORKERS = {"all": {"count": 1000, "compute": 1}}
CONVOLUTION_SOURCE = """
from torch import nn

def build_model():
    return nn.Sequential(nn.Conv2d(1, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 784, 5))
"""


@pytest.fixture
def data_files(working_directory):
    """Write the files of `IMAGE_DATA` and `LONG_DATA`."""
    rng = np.random.default_rng(0)
    np.savez("images.npz", x=rng.random((50, 28, 28), "f"), y=np.arange(50) % 5)
    np.savez("long.npz", x=rng.random((60_000, 2), "f"), y=np.arange(60_000) % 2)


def build_scenario(workload, **overrides):
    return {
        "workers": make_constant_workers(1, 1),
        "algorithm": "asgd",
        "workload": workload,
        "stop": {"updates": 1},
        "evaluate": {"points": 1},
        "step_size": 0.1,
        **overrides,
    }


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak_bytes


@pytest.mark.parametrize(
    "scenario",
    [
        build_scenario({"kind": "quadratic", "dim": 150_000}, workers=MANY_WORKERS),
        build_scenario({"kind": "mlp", "data": IMAGE_DATA, "hidden": [100_000]}),
        build_scenario({"kind": "cnn", "data": IMAGE_DATA, "batch_size": 10_000}),
    ],
    ids=["many workers", "large model", "large batch"],
)
def test_oversized_run_is_rejected_before_allocating(data_files, monkeypatch, scenario):
    monkeypatch.setattr(allocation, "get_available_memory", lambda: 0.8e9)

    def assert_rejected():
        with raises_error("out_of_memory", mentions="0.8 GB"):
            des.run(scenario, "out")

    assert measure_peak_bytes(assert_rejected) < 50e6


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        build_scenario({"kind": "quadratic", "dim": 3000}, workers=MANY_WORKERS),
        build_scenario({"kind": "cnn", "data": IMAGE_DATA, "batch_size": 500}),
        build_scenario(
            {"kind": "mlp", "data": LONG_DATA, "batch_size": 20_000}, step_size=[0.1, 0.2]
        ),
        build_scenario(
            {"kind": "logistic", "data": LONG_DATA, "gap": False},
            step_size=list(np.arange(1, 51) / 99),
        ),
    ],
    ids=["many workers", "convolution", "large batch", "many step sizes"],
)
def test_peak_memory_is_within_a_factor_of_two_of_the_estimate(data_files, scenario):
    [prepared] = Study(des.Scenario(scenario)).prepared_configs
    task_bytes = cost_model.estimate_task_bytes(prepared, len(prepared.config.step_sizes))
    expected = task_bytes - cost_model.PROCESS_BYTES
    actual = measure_peak_bytes(lambda: simulate(**scenario))
    assert 0.5 < actual / expected < 2


def test_only_missing_runs_need_memory(working_directory, monkeypatch):
    scenario = build_scenario({"kind": "quadratic"}, vary={"workload.dim": [500_000]})
    des.run(scenario, "out")
    monkeypatch.setattr(allocation, "get_available_memory", lambda: 220e6)
    assert len(des.run(scenario | {"vary": {"workload.dim": [500_000, 5]}}, "out").runs) == 2
    with raises_error("out_of_memory"):
        des.run(scenario, "other")


def test_estimate_includes_the_activations_of_a_torch_module(
    data_files, working_directory, monkeypatch
):
    pytest.importorskip("torch")
    (working_directory / "net.py").write_text(CONVOLUTION_SOURCE)

    def estimate_bytes(batch_size):
        workload = {
            "kind": "torch",
            "model": "net.py:build_model",
            "data": IMAGE_DATA,
            "batch_size": batch_size,
        }
        [prepared] = Study(des.Scenario(build_scenario(workload))).prepared_configs
        return cost_model.estimate_task_bytes(prepared)

    activation_bytes_per_row = 4 * 784 * 4  # channels × pixels × bytes of a float32
    assert estimate_bytes(300) - estimate_bytes(100) > 200 * activation_bytes_per_row
    monkeypatch.setattr(memory, "get_available_memory", lambda: 1e9)
    with raises_error("out_of_memory", mentions="60,000"):
        estimate_bytes(60_000)
