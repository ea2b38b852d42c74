"""The LLVM executor's use of threads, which must not change any result."""

from types import SimpleNamespace

import numpy as np
import pytest

from des.engine.executors import llvm_executor
from des.engine.executors.llvm_executor import LlvmExecutor
from tests.helpers import RANDOM_WORKERS, simulate

MLP_SCENARIO = {
    "workers": RANDOM_WORKERS,
    "workload": {"kind": "mlp", "data": "digits", "hidden": 96},
    "stop": {"updates": 300},
}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dude", "sync", "ringleader", {"kind": "asgd", "clip": 1}])
def test_models_are_identical_for_any_thread_count(algorithm, executor_threads, monkeypatch):
    monkeypatch.setattr(llvm_executor, "_MIN_ELEMENTS_PER_THREAD", 1000)
    scenario = MLP_SCENARIO | {
        "algorithm": algorithm,
        "step_size": [0.01, 0.1],
        "evaluate": {"points": 2},
    }
    serial = simulate("compiled", 1, **scenario)
    assert len(executor_threads) == 1
    parallel = simulate("compiled", 3, **scenario)
    assert len(executor_threads) >= 3
    assert serial.run["loss"] < serial.metrics["loss"][0]
    assert (serial.models == parallel.models).all()
    np.testing.assert_allclose(serial.metrics["loss"], parallel.metrics["loss"], rtol=1e-6)


@pytest.mark.parametrize("is_parallel_faster", [True, False])
def test_benchmark_selects_faster_of_parallel_and_serial(
    is_parallel_faster, executor_threads, monkeypatch
):
    benchmark_task_count = 7
    fake_time = 0.0
    dispatches = []  # of (task count, is_parallel)
    dispatch_tasks = LlvmExecutor._dispatch_tasks

    def dispatch_with_fake_duration(self, start, stop, is_parallel):
        nonlocal fake_time
        fake_time += 1 if is_parallel == is_parallel_faster else 2
        dispatches.append((stop - start, is_parallel))
        dispatch_tasks(self, start, stop, is_parallel)

    monkeypatch.setattr(llvm_executor, "time", SimpleNamespace(perf_counter=lambda: fake_time))
    monkeypatch.setattr(llvm_executor, "_BENCHMARK_TASK_COUNT", benchmark_task_count)
    monkeypatch.setattr(LlvmExecutor, "_dispatch_tasks", dispatch_with_fake_duration)
    scenario = MLP_SCENARIO | {"step_size": 0.01, "evaluate": {"points": 4}}
    actual = simulate("compiled", 3, **scenario)

    # The benchmark times the serial alternative last.
    benchmark_end = dispatches.index((benchmark_task_count, False)) + 1
    assert {is_parallel for _, is_parallel in dispatches[benchmark_end:]} == {is_parallel_faster}
    assert (actual.models == simulate("compiled", 1, **scenario).models).all()
