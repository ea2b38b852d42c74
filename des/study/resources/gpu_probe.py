"""Detecting a GPU, verifying that it computes correctly, and benchmarking a config."""

from typing import NamedTuple

import numpy as np

from des.engine.backend import ExecutionMode
from des.engine.compiler.cuda import device
from des.engine.compiler.verify import is_numerically_close
from des.scenario.config.scenario_config import ScenarioConfig
from des.simulation.simulation import Simulation
from des.simulation.task import Task
from des.study.plan import PreparedConfig
from workloads.common.errors import CodedError, get_first_line
from workloads.common.type_aliases import Array

_BENCHMARK_SECONDS = 0.4
_BENCHMARK_STEP_SIZE = 1e-6  # so small that no run diverges and is timed on NaNs
_SELF_TEST_SCENARIO = {
    "workers": {"all": {"count": 3, "compute": [1, 1.3, 4]}},
    "workload": {"kind": "quadratic", "dim": 2000, "noise": 1},
    "step_size": [0.1, 0.3],
    "stop": {"updates": 30},
    "evaluate": {"points": 1},
}


class GpuUnavailableError(CodedError):
    """A study cannot run on the GPU."""


class GpuInfo(NamedTuple):
    """The number of visible GPUs, and the name and free memory of the first."""

    device_count: int
    name: str
    free_bytes: int


def find_gpus() -> GpuInfo:
    """Return the visible GPUs, after checking that the first reproduces a short run of NumPy's.

    Raises:
        GpuUnavailableError: CuPy is not installed, finds no GPU, or fails the check.
    """
    try:
        gpus = GpuInfo(*device.probe_gpu())
        if not is_numerically_close(_run_self_test("cupy"), _run_self_test("plain")):
            raise RuntimeError("a short run gave other numbers than NumPy")
    except ModuleNotFoundError:
        raise GpuUnavailableError(
            "CuPy is not installed; install the extra cuda12 or cuda13", code="missing_dependency"
        ) from None
    except Exception as error:
        raise GpuUnavailableError(
            f"CuPy cannot use a GPU ({summarize_error(error)})", code="gpu_unavailable"
        ) from None
    return gpus


def summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {get_first_line(error)}"


def measure_throughput(
    prepared: PreparedConfig, max_run_count: int, mode: ExecutionMode, thread_count: int
) -> float:
    """Return the gradients per second of one process, in a short task of `prepared`."""
    config = prepared.config
    run_ids = [str(step_size) for step_size in config.step_sizes[:max_run_count]]
    task = Task(
        "", config, config.seed, dict.fromkeys(run_ids, _BENCHMARK_STEP_SIZE), mode, thread_count
    )
    # The simulation is not bound to a name, so that its arrays are freed before the release below.
    throughput_per_run = Simulation(task, prepared.dataset, lambda: None).measure_throughput(
        _BENCHMARK_SECONDS
    )
    if mode == "cupy":
        device.release_memory()  # Child processes may need it next.
    return len(task.runs) * throughput_per_run


def _run_self_test(mode: ExecutionMode) -> Array:
    """Return the final models of `_SELF_TEST_SCENARIO` in `mode`."""
    config = ScenarioConfig.model_validate(_SELF_TEST_SCENARIO)
    task = Task("", config, 1, {"short": 0.1, "long": 0.3}, mode)
    result = Simulation(task, None, lambda: None).advance(np.inf).result
    assert result
    return np.array(list(result.models.values()))
