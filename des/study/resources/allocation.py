"""Choosing the execution mode, the numbers of processes and threads, and the runs per task."""

import importlib.util
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

lazy import loky

from des.backend_name import BackendName
from des.engine.backend import ExecutionMode
from des.scenario.config.scenario_config import MAX_EVALUATIONS
from des.study.plan import PreparedConfig, RunSpec
from des.study.resources import cost_model
from des.study.resources.gpu_probe import (
    GpuUnavailableError,
    find_gpus,
    measure_throughput,
    summarize_error,
)
from workloads.common.errors import InputError
from workloads.common.memory import get_available_memory, require_memory
from workloads.common.type_aliases import Seconds

# Rough wall times on one CPU core.
_JOB_SECONDS = 5e-6
_TIMELINE_SETUP_SECONDS = 3e-3
_NUMPY_GRADIENT_OVERHEAD_SECONDS = 4e-5
_COMPILE_SECONDS = 0.5
_PROCESS_STARTUP_SECONDS = 1.5
_CUDA_STARTUP_SECONDS = 4.0
_CORE_FLOPS_PER_SECOND = 3e10

_MAX_RUNS_PER_TASK = 1000
_CACHE_BYTES = 2**19  # On a CPU, batching runs gains nothing once their models exceed the cache.
_REMOTE_TASK_BYTES = 2.2e9  # A task is split further if its Dask worker has less.

# The CPUs that Slurm, PBS, Torque, Grid Engine and LSF grant, often without enforcing the number.
_CPU_COUNT_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NCPUS",
    "PBS_NUM_PPN",
    "NSLOTS",
    "LSB_DJOB_NUMPROC",
)

_GPU_EVALUATION_BYTES = 2e8  # per run: a GPU evaluates far larger chunks than a CPU
_GPU_GRADIENT_BATCH_BYTES = 2e9  # per process
_GPU_USABLE_FRACTION = 0.8
_GPU_MIN_RUN_FRACTION = 0.25  # A run that needs no more of the free memory is always accepted.
_GPU_DATASET_COPIES = 2


@dataclass(frozen=True)
class ResourceAllocation:
    """Where and how a study's tasks run.

    Attributes:
        device_name: "cpu", the name of the GPU, or "Dask workers".
        reason: Why this backend was chosen, for `Progress.backend`.
        process_count: The maximum number of processes. With 1, tasks run in this process.
        thread_count: The threads of each process.
        task_bytes: The memory budget of one task.
        gpu_ids: The GPUs, as CUDA_VISIBLE_DEVICES names them.
        fallback_mode: The mode in which to retry a run that fails on the GPU, if any.
        min_worker_bytes: The memory that a Dask worker needs for the largest single run.
        uncompiled_indices: The sweep indices of configs that are too short to gain from compiling.
    """

    mode: ExecutionMode
    device_name: str
    reason: str
    process_count: int
    thread_count: int
    task_bytes: float
    gpu_ids: tuple[str, ...] = ()
    fallback_mode: ExecutionMode | None = None
    min_worker_bytes: float = 0
    uncompiled_indices: frozenset[int] = frozenset()

    @property
    def array_library(self) -> Literal["cupy", "numpy"]:
        return "cupy" if self.mode == "cupy" else "numpy"

    @property
    def concurrent_batch_count(self) -> int:
        """The number of mini-batches that a task holds in memory at once."""
        return self.thread_count if self.mode == "compiled" else 1

    def get_mode(self, prepared: PreparedConfig) -> ExecutionMode:
        if self.mode == "compiled" and prepared.sweep_index in self.uncompiled_indices:
            return "plain"
        return self.mode

    def get_max_runs_per_task(self, prepared: PreparedConfig) -> int:
        """Return how many step sizes of one timeline of `prepared` may share a task."""
        info = prepared.problem_info
        run_bytes = cost_model.estimate_run_bytes(prepared, self.concurrent_batch_count)
        if self.mode == "cupy":
            available_bytes = self.task_bytes - info.memory_estimate.per_thread
            run_count = available_bytes // (run_bytes + _GPU_EVALUATION_BYTES)
        else:
            fixed_bytes = cost_model.estimate_timeline_bytes(prepared, self.concurrent_batch_count)
            # A timing-only run has a size of 0, which must not be a divisor.
            memory_limit = (self.task_bytes - fixed_bytes) // (run_bytes + 1)
            cache_limit = _CACHE_BYTES // max(info.parameter_count * info.itemsize, 1)
            run_count = min(memory_limit, cache_limit)
        return int(min(max(run_count, 1), _MAX_RUNS_PER_TASK))


class _CostEstimate:
    """The estimated totals of a set of runs."""

    def __init__(self, specs: Sequence[RunSpec]) -> None:
        # A `PreparedConfig` is not hashable, so the keys are object ids.
        configs_by_id = {id(spec.prepared_config): spec.prepared_config for spec in specs}
        self.configs = list(configs_by_id.values())
        run_counts = Counter(id(spec.prepared_config) for spec in specs)
        timelines = {(id(spec.prepared_config), spec.timeline) for spec in specs}
        timeline_counts = Counter(key for key, _ in timelines)
        self.run_count = len(specs)
        self.timeline_count = len(timelines)

        job_counts = []
        gradient_counts = []
        flops = []
        for prepared in self.configs:
            timeline_count = timeline_counts[id(prepared)]
            job_counts.append(timeline_count * cost_model.estimate_job_count(prepared))
            gradient_counts.append(timeline_count * cost_model.estimate_gradient_count(prepared))
            flops.append(run_counts[id(prepared)] * cost_model.estimate_flops(prepared))
        self.flops = sum(flops)
        # Recording a local step on the tape takes about as long as simulating a job.
        step_count = max(sum(job_counts), sum(gradient_counts))
        self.cpu_seconds: Seconds = (
            self.timeline_count * _TIMELINE_SETUP_SECONDS
            + step_count * _JOB_SECONDS
            + self.flops / _CORE_FLOPS_PER_SECOND
        )
        self.uncompiled_indices = _find_uncompiled_indices(self.configs, gradient_counts, flops)

    def estimate_max_run_bytes(self) -> float:
        return max(map(cost_model.estimate_run_bytes, self.configs), default=0)

    def estimate_max_task_bytes(self, thread_count: int) -> float:
        """Return the memory of the largest task that has a single run."""
        task_sizes = (
            cost_model.estimate_task_bytes(prepared, 1, thread_count) for prepared in self.configs
        )
        return max(task_sizes, default=0)

    def estimate_max_host_bytes(self, is_on_gpu: bool) -> float:
        """Return the main memory of the largest task that has a single run and one thread."""
        if is_on_gpu:
            return max(map(cost_model.estimate_timeline_bytes, self.configs), default=0)
        return self.estimate_max_task_bytes(thread_count=1)

    def find_cpu_only_reason(self) -> str | None:
        """Return what no GPU can run among the workloads, if anything."""
        return _get_first_reason(prepared.problem_info.cpu_only_reason for prepared in self.configs)

    def find_local_cpu_only_reason(self) -> str | None:
        """Return what the libraries on this machine cannot run on a GPU, if anything."""
        workloads = (prepared.config.workload for prepared in self.configs)
        return _get_first_reason(
            workload.get_local_cpu_only_reason() for workload in workloads if workload
        )


def get_cpu_count() -> int:
    """Return the usable CPUs, under the affinity mask and a container's or batch job's quota."""
    values = (os.environ.get(name, "") for name in _CPU_COUNT_VARIABLES)
    granted_counts = [int(value) for value in values if value.isdecimal() and int(value)]
    return min([int(loky.cpu_count()), *granted_counts])


def allocate_resources(
    specs: Sequence[RunSpec], backend: BackendName, max_process_count: int | None, is_remote: bool
) -> ResourceAllocation:
    """Choose the resources for the runs `specs`. Under `backend="auto"` this may benchmark a GPU.

    Raises:
        InputError: The runs cannot use `backend`, need too much memory, or evaluate too often.
    """
    cost = _CostEstimate(specs)
    if backend == "cupy" and (cpu_only_reason := cost.find_cpu_only_reason()):
        raise InputError(
            f"--backend cupy cannot run {cpu_only_reason}; use --backend auto",
            code="unsupported_on_gpu",
            key="backend",
        )
    for prepared in cost.configs:
        _validate_evaluation_count(prepared)
    should_compile = backend != "plain" and len(cost.uncompiled_indices) < len(cost.configs)
    cpu_mode: ExecutionMode = "compiled" if should_compile else "plain"

    if is_remote:
        return ResourceAllocation(
            mode="cupy" if backend == "cupy" else cpu_mode,
            device_name="Dask workers",
            reason="on a Dask cluster",
            process_count=1,
            thread_count=1,
            task_bytes=_REMOTE_TASK_BYTES,
            min_worker_bytes=cost.estimate_max_host_bytes(is_on_gpu=backend == "cupy"),
            uncompiled_indices=cost.uncompiled_indices,
        )
    if backend == "cupy":
        try:
            return _allocate_gpus(cost, max_process_count)
        except GpuUnavailableError as error:
            raise InputError(f"--backend cupy: {error}", code=error.code, key="backend") from None

    reason = _find_reason_to_skip_gpu(cost, backend, max_process_count or get_cpu_count())
    if reason is None:
        try:
            return _allocate_gpus_if_faster(cost, cpu_mode, max_process_count)
        except GpuUnavailableError as error:
            reason = str(error)
    return _allocate_cpus(cost, cpu_mode, max_process_count, reason)


def _validate_evaluation_count(prepared: PreparedConfig) -> None:
    interval = prepared.config.evaluate.every
    if interval and cost_model.estimate_evaluation_count(prepared) > MAX_EVALUATIONS:
        raise InputError(
            f"evaluate.every: {interval:g} s gives more than the limit of {MAX_EVALUATIONS:,} "
            "evaluations per run",
            code="limit_exceeded",
            key="evaluate.every",
        )


def _find_uncompiled_indices(
    configs: list[PreparedConfig], gradient_counts: list[float], flops: list[float]
) -> frozenset[int]:
    """Return the sweep indices of the `configs` for which compiling costs more than it saves.

    Code is compiled once per workload, so the savings of all configs that share it add up.
    """
    keys = [_get_compilation_key(prepared) for prepared in configs]
    saved_seconds: dict[str, Seconds] = defaultdict(float)
    for key, gradient_count, config_flops in zip(keys, gradient_counts, flops, strict=True):
        overhead_seconds = gradient_count * _NUMPY_GRADIENT_OVERHEAD_SECONDS
        saved_seconds[key] += overhead_seconds + config_flops / _CORE_FLOPS_PER_SECOND
    return frozenset(
        prepared.sweep_index
        for prepared, key in zip(configs, keys, strict=True)
        if saved_seconds[key] <= _COMPILE_SECONDS
    )


def _get_compilation_key(prepared: PreparedConfig) -> str:
    """Return a key that is equal for configs whose workloads compile to the same code."""
    workload = prepared.config.workload
    return repr(workload and workload.model_dump(exclude={"partition", "weights", "shards"}))


def _find_reason_to_skip_gpu(
    cost: _CostEstimate, backend: BackendName, cpu_count: int
) -> str | None:
    if backend == "numpy":
        return "as requested"
    if backend == "plain":
        return "as requested, without compilation"
    if not cost.flops:
        return "there is no arithmetic to do"
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed"
    if cost.cpu_seconds / cpu_count < _CUDA_STARTUP_SECONDS:
        return "the work is too small to gain from a GPU"
    return None


def _allocate_gpus_if_faster(
    cost: _CostEstimate, cpu_mode: ExecutionMode, max_process_count: int | None
) -> ResourceAllocation:
    """Benchmark the costliest config on both devices, and raise unless the GPU is faster."""
    gpu_allocation = _allocate_gpus(cost, max_process_count)
    prepared = max(cost.configs, key=cost_model.estimate_flops)
    try:
        gpu_throughput = _measure_total_throughput(prepared, gpu_allocation)
    except Exception as error:
        raise GpuUnavailableError(
            f"a short run failed on the GPU ({summarize_error(error)})", code="gpu_unavailable"
        ) from None
    try:
        cpu_allocation = _allocate_cpus(cost, cpu_mode, max_process_count, reason="")
        cpu_throughput = _measure_total_throughput(prepared, cpu_allocation)
    except Exception:  # There is too little memory, or an error that the run itself will report.
        return gpu_allocation
    if gpu_throughput <= cpu_throughput:
        raise GpuUnavailableError("a short run was slower on the GPU", code="gpu_slower")
    return replace(gpu_allocation, fallback_mode=cpu_mode)


def _measure_total_throughput(prepared: PreparedConfig, resources: ResourceAllocation) -> float:
    run_count = resources.get_max_runs_per_task(prepared)
    throughput = measure_throughput(prepared, run_count, resources.mode, resources.thread_count)
    return resources.process_count * throughput


def _allocate_gpus(cost: _CostEstimate, max_process_count: int | None) -> ResourceAllocation:
    """Return an allocation with one process per GPU by default, or raise `GpuUnavailableError`."""
    if cpu_only_reason := cost.find_cpu_only_reason() or cost.find_local_cpu_only_reason():
        raise GpuUnavailableError(
            f"the GPU cannot run {cpu_only_reason}", code="unsupported_on_gpu"
        )
    gpus = find_gpus()
    process_count = max(1, min(max_process_count or gpus.device_count, cost.timeline_count))
    processes_per_gpu = math.ceil(process_count / gpus.device_count)
    datasets = (prepared.dataset for prepared in cost.configs)
    dataset_bytes = max((dataset.train.x.nbytes for dataset in datasets if dataset), default=0)
    task_bytes = (
        _GPU_USABLE_FRACTION * gpus.free_bytes / processes_per_gpu
        - _GPU_DATASET_COPIES * dataset_bytes
        - _GPU_GRADIENT_BATCH_BYTES
    )
    run_bytes = cost.estimate_max_run_bytes()
    if run_bytes > max(task_bytes, _GPU_MIN_RUN_FRACTION * gpus.free_bytes):
        raise GpuUnavailableError(
            f"one run needs {run_bytes / 1e9:.1f} GB, more than the GPU has free",
            code="out_of_memory",
        )
    return ResourceAllocation(
        mode="cupy",
        device_name=gpus.name,
        reason=f"on {gpus.name}",
        process_count=process_count,
        thread_count=1,
        task_bytes=task_bytes,
        gpu_ids=_list_gpu_ids(gpus.device_count),
    )


def _list_gpu_ids(device_count: int) -> tuple[str, ...]:
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return tuple(visible_devices.split(",")[:device_count])
    return tuple(str(index) for index in range(device_count))


def _allocate_cpus(
    cost: _CostEstimate, mode: ExecutionMode, max_process_count: int | None, reason: str
) -> ResourceAllocation:
    """Return as many processes as are useful and fit in memory, with the other CPUs as threads."""
    free_bytes = get_available_memory()
    required_bytes = cost.estimate_max_task_bytes(thread_count=1)
    advice = "use fewer workers, a smaller model or a smaller `batch_size`"
    require_memory(required_bytes, free_bytes, "a run", advice)

    if max_process_count is None:
        is_worth_processes = cost.cpu_seconds > _PROCESS_STARTUP_SECONDS
        max_process_count = get_cpu_count() if is_worth_processes else 1
    memory_limit = free_bytes // max(required_bytes, 1)
    process_count = int(max(1, min(max_process_count, cost.run_count, memory_limit)))
    task_bytes = free_bytes / process_count

    thread_count = max(1, get_cpu_count() // process_count) if os.name == "posix" else 1
    if mode == "compiled":  # Each thread then holds a mini-batch.
        while thread_count > 1 and cost.estimate_max_task_bytes(thread_count) > task_bytes:
            thread_count -= 1
    return ResourceAllocation(
        mode=mode,
        device_name="cpu",
        reason=reason,
        process_count=process_count,
        thread_count=thread_count,
        task_bytes=task_bytes,
        uncompiled_indices=cost.uncompiled_indices,
    )


def _get_first_reason(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)
