"""The choice of array library and executor for an execution mode."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from des.engine.compiler.alignment import VECTOR_LENGTH_MULTIPLE, allocate_aligned, round_up
from des.engine.compiler.compiled_gradient import CompiledGradient
from des.engine.compiler.executable import Executable
from des.engine.compiler.function_jit.cache import FunctionCache
from des.engine.compiler.jit import JitBackend
from des.engine.compiler.tracer import UnsupportedOperationError
from des.engine.executors.base import PlanExecutor
from des.engine.executors.numpy_executor import NumpyExecutor
from des.engine.launch_table import LaunchTableBuilder
from workloads.common.errors import get_first_line
from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend
from workloads.models.problem import Problem, ReplicatedProblem
lazy from des.engine.compiler.cuda.device import CudaBackend
lazy from des.engine.compiler.cuda.executable import CudaExecutable
lazy from des.engine.compiler.llvm.builder import get_vector_bytes
lazy from des.engine.compiler.llvm.executable import LlvmExecutable
lazy from des.engine.executors.cuda_executor import CudaExecutor
lazy from des.engine.executors.llvm_executor import LlvmExecutor

# Eager NumPy; NumPy's arrays with LLVM-compiled code; CuPy's arrays with generated kernels.
# These strings are stored in results and checkpoints.
ExecutionMode = Literal["plain", "compiled", "cupy"]

# A gradient batch should saturate a GPU, or fit in a CPU's cache.
_GPU_BATCH_FLOPS = 4e9
_CPU_BATCH_FLOPS = 4e6
_MAX_GPU_BATCH_SIZE = 256
_MAX_CPU_BATCH_SIZE = 64
_FLOPS_PER_SLOT_ELEMENT = 8  # the estimated cost of updating one element of a job's slots
_JOBS_PER_REPLICA = 2  # with a spare job for each replica, no thread is idle

# A plan cannot be interrupted, and the samples of all its jobs are in memory at once.
_GPU_PLAN_FLOPS = 2e13
_CPU_PLAN_FLOPS = 5e10
_MAX_PLAN_SAMPLE_BYTES = 2**25
_MIN_GRADIENTS_PER_PLAN = 64  # unless their samples exceed the limit
_MIN_GRADIENTS_PER_REPLICA = 4

# A step sequence whose private slots have fewer elements is small. Each thread gets several.
_SMALL_SEQUENCE_ELEMENTS = 2**21
_SMALL_SEQUENCES_PER_THREAD = 4


class Backend:
    """The factory of arenas and executors for one execution mode.

    Attributes:
        mode: The mode in effect. "compiled" falls back to "plain" in the constructor if llvmlite
            cannot be loaded, and in `create_executor` if the gradient cannot be compiled.
        array_backend: The array operations of that mode. Its `fallback_reason` explains a fallback.
    """

    def __init__(
        self,
        mode: ExecutionMode,
        thread_count: int = 1,
        heartbeat: Callable[[], object] = lambda: None,
    ) -> None:
        self.mode = mode
        self.array_backend = ArrayBackend(np, 1, heartbeat)  # one thread, as BLAS is multithreaded
        if mode == "cupy":
            import cupy

            self.array_backend = CudaBackend(CudaExecutable, cupy, 1, heartbeat)
        elif mode == "compiled":
            try:
                get_vector_bytes()  # triggers the lazy import of llvmlite, and initializes LLVM
            except (ImportError, OSError, RuntimeError) as error:
                self.mode = "plain"
                reason = f"llvmlite cannot be loaded ({get_first_line(error)})"
                self.array_backend.fallback_reason = reason
            else:
                self.array_backend = JitBackend(LlvmExecutable, np, thread_count, heartbeat)

    def allocate_arena(self, slot_count: int, run_count: int, problem: Problem) -> Array:
        """Return zeros of shape (slots, runs, padded parameters), aligned to a cache line."""
        shape = slot_count, run_count, compute_padded_size(problem.parameter_count)
        if self.mode == "cupy":
            arena: Array = self.array_backend.xp.zeros(shape, problem.dtype)
            return arena
        memory = allocate_aligned(math.prod(shape) * problem.dtype.itemsize)
        return memory.view(problem.dtype).reshape(shape)

    def create_executor(
        self, problem: Problem, run_count: int, worker_count: int, private_slot_count: int
    ) -> PlanExecutor[Any]:
        """Compile the gradient of `problem` if the mode asks for it, and return an executor.

        If that fails in the mode "compiled", this sets `mode` to "plain".
        """
        slot_flops = _FLOPS_PER_SLOT_ELEMENT * problem.parameter_count
        job_flops = run_count * (problem.flops + slot_flops * (1 + private_slot_count))
        batch_size = min(self._choose_batch_size(problem, job_flops), worker_count)
        if self.mode == "cupy":
            cuda_table_builder = self._create_table_builder(CudaExecutable, problem, run_count)
            return CudaExecutor(batch_size, cuda_table_builder, self.array_backend.xp)
        if self.mode == "compiled":
            table_builder = self._create_table_builder(LlvmExecutable, problem, run_count)
            # A problem that is not traceable still gains from compiled updates.
            if table_builder.gradient or not problem.is_traceable:
                sequence_elements = private_slot_count * run_count * problem.parameter_count
                is_small_sequence = 0 < sequence_elements < _SMALL_SEQUENCE_ELEMENTS
                return LlvmExecutor(
                    batch_size,
                    table_builder,
                    job_flops,
                    max_thread_count=min(self.array_backend.thread_count, worker_count),
                    sequences_per_thread=_SMALL_SEQUENCES_PER_THREAD if is_small_sequence else 1,
                )
            self.mode = "plain"
        return NumpyExecutor(batch_size)

    def get_max_gradients_per_plan(self, problem: Problem, run_count: int) -> int:
        """Return the limit that bounds a plan's duration and the memory for its samples."""
        plan_flops = _GPU_PLAN_FLOPS if self.mode == "cupy" else _CPU_PLAN_FLOPS
        time_limit = max(plan_flops // (run_count * problem.flops), _MIN_GRADIENTS_PER_PLAN)
        memory_limit = _MAX_PLAN_SAMPLE_BYTES // problem.job_input_bytes
        minimum = 1
        if isinstance(problem, ReplicatedProblem):
            minimum = _MIN_GRADIENTS_PER_REPLICA * problem.replica_count
        return int(max(min(memory_limit, time_limit), minimum))

    def _choose_batch_size(self, problem: Problem, job_flops: float) -> int:
        """Return the number of jobs whose gradients are best computed together."""
        if isinstance(problem, ReplicatedProblem):
            return _JOBS_PER_REPLICA * problem.replica_count if problem.replica_count > 1 else 1
        if not problem.supports_batching:
            return 1
        is_gpu = self.mode == "cupy"
        batch_flops = _GPU_BATCH_FLOPS if is_gpu else _CPU_BATCH_FLOPS
        max_batch_size = _MAX_GPU_BATCH_SIZE if is_gpu else _MAX_CPU_BATCH_SIZE
        return int(min(max(batch_flops // job_flops, 1), max_batch_size))

    def _create_table_builder[E: Executable](
        self, executable_class: type[E], problem: Problem, run_count: int
    ) -> LaunchTableBuilder[E]:
        gradient = self._try_compile_gradient(executable_class, problem, run_count)
        return LaunchTableBuilder(gradient, FunctionCache(executable_class, problem))

    def _try_compile_gradient[E: Executable](
        self, executable_class: type[E], problem: Problem, run_count: int
    ) -> CompiledGradient[E] | None:
        """Return the compiled gradient, or None if it is not traceable or compiling fails."""
        if not problem.is_traceable:
            return None
        example_slots = self.allocate_arena(2, run_count, problem)[:, :, : problem.parameter_count]
        try:
            return CompiledGradient(executable_class, problem, example_slots)
        except UnsupportedOperationError as error:
            self.array_backend.fallback_reason = f"the gradient was not compiled: {error}"
            return None


def compute_padded_size(parameter_count: int) -> int:
    """Return the number of elements that one run's vector occupies in the arena."""
    return round_up(parameter_count, VECTOR_LENGTH_MULTIPLE)
