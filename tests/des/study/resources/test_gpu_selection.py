"""When a study uses the GPU, and how it falls back to NumPy if the GPU is slow or fails."""

import asyncio
import subprocess
from collections import Counter

import numpy as np
import pytest

import des
from des.engine.compiler.cuda import device
from des.engine.executors import cuda_executor
from des.simulation.simulation import Simulation
from des.study.executors.child_process import ChildProcess
from des.study.plan import Study
from des.study.resources import allocation, gpu_probe
from tests.des.engine.fake_cupy import DEVICE_BYTES, DEVICE_NAME
from tests.helpers import DES_COMMAND, RANDOM_WORKERS, raises_error, simulate

SMALL_SCENARIO = {
    "workers": RANDOM_WORKERS,
    "workload": {"kind": "quadratic", "noise": 1},
    "step_size": [0.01, 0.03],
    "stop": {"updates": 40},
    "evaluate": {"points": 2},
}
LARGE_SCENARIO = SMALL_SCENARIO | {
    "workload": {"kind": "mlp", "data": "digits", "hidden": [2000, 2000]},
    "stop": {"updates": 10**5},
}


class FakeBenchmark:
    """Replaces `measure_throughput`, whose results on the fake CuPy would depend on the host."""

    def __init__(self):
        self.throughputs = {"cupy": 100.0, "compiled": 1.0, "plain": 1.0}
        self.call_counts = Counter()

    def __call__(self, prepared_config, run_count, mode, thread_count):
        self.call_counts[mode] += 1
        return self.throughputs[mode]


@pytest.fixture
def fake_benchmark(fake_cupy, monkeypatch):
    benchmark = FakeBenchmark()
    monkeypatch.setattr(allocation, "measure_throughput", benchmark)
    return benchmark


def describe_selected_backend(scenario, output_directory):
    """Start `scenario` with `backend="auto"`, and return the description of the backend."""

    async def get_first_progress():
        stream = des.stream(scenario, output_directory, jobs=1)
        progress = await anext(stream)
        await stream.aclose()
        return progress

    return asyncio.run(get_first_progress()).backend


def assert_selects_gpu(scenario, output_directory):
    description = describe_selected_backend(scenario, output_directory)
    assert description.startswith("CuPy")
    assert DEVICE_NAME in description


@pytest.mark.slow
def test_auto_selects_gpu_only_for_large_work_on_which_it_is_faster(
    fake_benchmark, working_directory
):
    assert describe_selected_backend(SMALL_SCENARIO, "small").startswith("NumPy")
    assert not fake_benchmark.call_counts
    assert des.run(SMALL_SCENARIO, "requested", backend="cupy").manifest["device"] == DEVICE_NAME

    assert_selects_gpu(LARGE_SCENARIO, "large")

    fake_benchmark.throughputs["cupy"] = 0.5
    fake_benchmark.call_counts.clear()
    assert describe_selected_backend(LARGE_SCENARIO, "slow").startswith("NumPy")
    assert fake_benchmark.call_counts["cupy"] > 0


@pytest.mark.parametrize("component", ["driver", "kernels"])
def test_broken_cupy_is_reported_in_one_line(fake_cupy, working_directory, component):
    def raise_error(*_):
        raise RuntimeError(f"no {component}\nand a long log")

    if component == "driver":
        fake_cupy.cuda.runtime.getDeviceCount = raise_error
    else:
        fake_cupy.ones = raise_error

    description = describe_selected_backend(LARGE_SCENARIO, "auto")
    assert description.startswith("NumPy")
    assert f"RuntimeError: no {component}" in description
    assert "long log" not in description
    with raises_error("gpu_unavailable", key="backend", mentions=f"no {component}"):
        des.run(LARGE_SCENARIO, "requested", backend="cupy")
    assert not (working_directory / "requested").exists()


@pytest.mark.slow
def test_gpu_with_incorrect_results_is_not_selected(fake_benchmark, working_directory, monkeypatch):
    faulty_source = cuda_executor._ELEMENTWISE_KERNEL_SOURCE.replace("+ c * z", "- c * z")
    monkeypatch.setattr(cuda_executor, "_ELEMENTWISE_KERNEL_SOURCE", faulty_source)
    assert describe_selected_backend(LARGE_SCENARIO, "auto").startswith("NumPy")


def test_pooled_memory_of_earlier_study_counts_as_free(
    fake_cupy, fake_benchmark, working_directory
):
    fake_cupy.pooled_bytes = DEVICE_BYTES - 10**6
    assert_selects_gpu(LARGE_SCENARIO, "auto")


@pytest.mark.parametrize("update_count", [3, 10**9])
def test_benchmark_measures_throughput_without_evaluating(cupy, monkeypatch, update_count):
    monkeypatch.setattr(gpu_probe, "_BENCHMARK_SECONDS", 0.02)
    monkeypatch.setattr("workloads.models.quadratic.QuadraticProblem.evaluate", None)
    scenario = des.Scenario(SMALL_SCENARIO | {"stop": {"updates": update_count}})
    (prepared_config,) = Study(scenario).prepared_configs
    for mode in ("cupy", "plain"):
        assert 0 < gpu_probe.measure_throughput(prepared_config, 2, mode, 1) < np.inf


KERNEL_FAULT_PLUGIN = """
import cupy

import des


def trigger_kernel_fault(gradient):
    module = cupy.RawModule(code='extern "C" __global__ void f() { __trap(); }')
    module.get_function("f")((1,), (1,), ())
    return gradient


class KernelFault(des.Algorithm):
    def on_arrival(self, job):
        self.server.step(self.server.apply(trigger_kernel_fault, job.gradient))
        self.server.send(job.worker)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("process_count", [1, 2])
def test_runs_after_kernel_fault_get_new_process(gpu, working_directory, process_count):
    (working_directory / "fault.py").write_text(KERNEL_FAULT_PLUGIN)
    scenario = SMALL_SCENARIO | {
        "step_size": 0.01,
        "replicates": 2,
        "vary": {"algorithm": ["fault.py:KernelFault", "asgd", "dude"]},
    }
    (working_directory / "s.yaml").write_text(des.Scenario(scenario).to_yaml())
    options = ["--backend", "cupy", "--jobs", str(process_count)]
    process = subprocess.run([*DES_COMMAND, "run", "s.yaml", *options])
    runs = des.Results("results/s").runs
    assert process.returncode == 1
    assert runs["stop_reason"].tolist() == ["failed"] * 2 + ["updates"] * 4
    assert runs["computed_by"][2:].tolist() == ["cupy"] * 4


DEVICE_ERROR_MESSAGE = "out of device memory"


def advance_only_on_cpu(simulation, wall_seconds, advance=Simulation.advance):
    is_self_test = not simulation.task.timeline_id
    if simulation.task.mode == "cupy" and not is_self_test:
        raise MemoryError(DEVICE_ERROR_MESSAGE)
    return advance(simulation, wall_seconds)


@pytest.mark.slow
@pytest.mark.parametrize(("is_corrupted", "expected_spawn_count"), [(False, 0), (True, 1)])
def test_auto_retries_gpu_failure_with_numpy(
    fake_benchmark, working_directory, monkeypatch, is_corrupted, expected_spawn_count
):
    started_children = []
    start = ChildProcess._start

    def record_start(child):
        started_children.append(child)
        start(child)

    monkeypatch.setattr(ChildProcess, "_start", record_start)
    monkeypatch.setattr(allocation, "_CUDA_STARTUP_SECONDS", 0)
    monkeypatch.setattr(device, "is_context_corrupted", lambda: is_corrupted)
    monkeypatch.setattr(Simulation, "advance", advance_only_on_cpu)
    scenario = SMALL_SCENARIO | {"algorithm": "asgd", "step_size": 0.01}
    with pytest.warns(RuntimeWarning, match=f"GPU.*{DEVICE_ERROR_MESSAGE}"):
        run = des.run(scenario, "auto").runs.iloc[0]
    assert run["computed_by"] == "plain"
    assert len(started_children) == expected_spawn_count
    assert run["loss"] == pytest.approx(simulate(**scenario).run["loss"])
    with pytest.raises(des.RunError, match=DEVICE_ERROR_MESSAGE):
        des.run(scenario, "requested", backend="cupy")
