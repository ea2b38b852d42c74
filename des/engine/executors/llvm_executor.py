"""The executor that runs a plan in machine code, on one or more threads and without the GIL."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import override

import numpy as np

from des.engine.compiler.alignment import allocate_aligned
from des.engine.compiler.llvm.executable import LlvmExecutable
from des.engine.executors.base import PlanExecutor
from des.engine.executors.llvm_interpreter import (
    CLAIMED_COUNTER,
    COMPLETED_COUNTER,
    CONTEXT_FIELDS,
    PADDING_WORDS,
    compile_interpreter,
)
from des.engine.executors.llvm_partition import partition_plan
from des.engine.launch_table import LaunchTable, LaunchTableBuilder
from des.engine.plan import ExecutionPlan
from workloads.common.type_aliases import Array

_MIN_PARALLEL_GRADIENT_FLOPS = 2e5  # a smaller job costs less than passing it to another thread
_MIN_THREAD_START_FLOPS = 2e7  # less work does not amortize starting the threads
_MIN_ELEMENTS_PER_THREAD = 2048
_BENCHMARK_TASK_COUNT = 256  # for each of the two alternatives
_BENCHMARK_TIME_FRACTION = 0.02  # the maximum fraction of wall-clock time spent in benchmarks
_TASK_STOP_FIELD = CONTEXT_FIELDS.index("task_stop")


class LlvmExecutor(PlanExecutor[LlvmExecutable]):
    """An executor that passes tasks to the compiled interpreter.

    Background threads work on the tasks while the simulation continues. The calling thread, which
    has the index 0, joins them in `synchronize`.
    """

    def __init__(
        self,
        eager_batch_size: int,
        table_builder: LaunchTableBuilder[LlvmExecutable],
        job_flops: float,
        max_thread_count: int,
        sequences_per_thread: int,
    ) -> None:
        """Choose the number of threads and the size of a gradient batch.

        Args:
            eager_batch_size: The batch size if the gradient is not compiled.
            table_builder: The compiled code.
            job_flops: The estimated cost of one job, for all runs.
            max_thread_count: The number of threads that may be used.
            sequences_per_thread: The local step sequences of a batch, per thread. With several,
                the load is balanced: a thread that starts late claims fewer.
        """
        is_compiled = table_builder.gradient is not None
        can_use_threads = is_compiled and job_flops >= _MIN_PARALLEL_GRADIENT_FLOPS
        self._thread_count = max_thread_count if can_use_threads else 1
        if self._thread_count > 1:
            batch_size = self._thread_count * sequences_per_thread
        else:
            batch_size = 1 if is_compiled else eager_batch_size
        super().__init__(batch_size, table_builder)
        self._job_flops = job_flops
        self._counters = np.zeros(COMPLETED_COUNTER + 1, np.int64)
        self._scratch_by_thread: list[np.ndarray] = []
        self._background_threads: list[threading.Thread] = []
        self._is_caller_participating = False  # in the tasks that were started last
        self._is_parallel_faster = True
        self._next_benchmark_time = -math.inf
        # The other attributes describe the loaded plan.
        self._interpreter: Callable[[int], None] | None = None
        self._has_step_sequences = False
        self._contexts = np.empty((0, len(CONTEXT_FIELDS)), np.int64)  # one row for each thread
        self._context_addresses: list[int] = []
        self._retained_objects: tuple[object, ...] = ()  # kept alive, as contexts point into them

    @override
    def _create_tasks(
        self,
        arena: Array,
        step_sizes: Array,
        plan: ExecutionPlan,
        launch_table: LaunchTable[LlvmExecutable],
    ) -> list[int]:
        _, self._interpreter = compile_interpreter(arena.dtype.name)
        _, run_count, vector_length = arena.shape
        slice_count = max(1, min(self._thread_count, vector_length // _MIN_ELEMENTS_PER_THREAD))
        tasks, task_stops = partition_plan(
            plan, launch_table, vector_length, slice_count, self.gradient_batch_size
        )
        self._has_step_sequences = bool((tasks["group_size"] != 1).any())

        arrays = {
            "counters": self._counters,
            "tasks": tasks,
            "arena": arena,
            "step_sizes": step_sizes,
            "operations": plan.elementwise_operations,
            "launch_addresses": launch_table.addresses,
        }
        shared_fields = {name: array.ctypes.data for name, array in arrays.items()}
        shared_fields |= {"task_stop": 0, "run_count": run_count, "vector_length": vector_length}
        argument_buffers = self._allocate_argument_buffers(launch_table.executables)
        contexts = [
            shared_fields | {"argument_buffer": buffer.ctypes.data} for buffer in argument_buffers
        ]
        self._contexts = np.array(
            [[context[name] for name in CONTEXT_FIELDS] for context in contexts], np.int64
        )
        self._context_addresses = [context.ctypes.data for context in self._contexts]
        self._retained_objects = arrays, argument_buffers, launch_table
        stops: list[int] = task_stops.tolist()
        return stops

    def _allocate_argument_buffers(self, executables: Sequence[LlvmExecutable]) -> list[np.ndarray]:
        """Return, for each thread, the array that it passes to an executable.

        It starts with the address of the thread's scratch memory. The interpreter copies a row of
        the launch table behind that.
        """
        if not executables:
            return [np.zeros(0, np.int64)] * self._thread_count
        programs = [executable.program for executable in executables]
        scratch_bytes = max(program.scratch_bytes for program in programs)
        if not self._scratch_by_thread or len(self._scratch_by_thread[0]) < scratch_bytes:
            self._scratch_by_thread = [
                allocate_aligned(scratch_bytes) for _ in range(self._thread_count)
            ]
        zeros = [0] * (max(program.argument_count for program in programs) + PADDING_WORDS)
        return [np.array([scratch.ctypes.data, *zeros]) for scratch in self._scratch_by_thread]

    @override
    def _run_tasks(self, start: int, stop: int) -> None:
        task_count = stop - start
        if self._thread_count == 1 or task_count * self._job_flops <= _MIN_THREAD_START_FLOPS:
            self._start_threads(start, stop, background_count=0, is_caller_participating=True)
        elif self._has_step_sequences:
            # A sequence stays in one core's cache, and a benchmark must not stop inside one.
            self._dispatch_tasks(start, stop, is_parallel=True)
        else:
            has_enough_tasks = task_count > 3 * _BENCHMARK_TASK_COUNT
            if has_enough_tasks and time.perf_counter() > self._next_benchmark_time:
                start = self._benchmark_parallelism(start)
            self._dispatch_tasks(start, stop, self._is_parallel_faster)

    def _benchmark_parallelism(self, start: int) -> int:
        """Time one thread against all on the tasks from `start` on. Return the next task's index.

        Moving a vector between distant cores can cost more than the gradient of a small mini-batch,
        and a virtual machine's cores migrate. The choice has no effect on the results.
        """
        durations = {}
        for is_parallel in (self._is_parallel_faster, not self._is_parallel_faster):
            start_time = time.perf_counter()
            self._dispatch_tasks(start, start + _BENCHMARK_TASK_COUNT, is_parallel)
            self.synchronize()
            durations[is_parallel] = time.perf_counter() - start_time
            start += _BENCHMARK_TASK_COUNT
        self._is_parallel_faster = durations[True] <= durations[False]
        interval = sum(durations.values()) / _BENCHMARK_TIME_FRACTION
        self._next_benchmark_time = time.perf_counter() + interval
        return start

    def _dispatch_tasks(self, start: int, stop: int, is_parallel: bool) -> None:
        """Start the tasks on all threads, or else on a single background thread."""
        background_count = self._thread_count - 1 if is_parallel else 1
        self._start_threads(start, stop, background_count, is_caller_participating=is_parallel)

    def _start_threads(
        self, start: int, stop: int, background_count: int, is_caller_participating: bool
    ) -> None:
        self._counters[CLAIMED_COUNTER] = self._counters[COMPLETED_COUNTER] = start
        self._contexts[:, _TASK_STOP_FIELD] = stop
        self._is_caller_participating = is_caller_participating
        # Each thread refers to `self`, which keeps the memory alive even if the run is abandoned.
        self._background_threads = [
            threading.Thread(target=self._run_interpreter, args=(thread_index,), daemon=False)
            for thread_index in range(1, 1 + background_count)
        ]
        for thread in self._background_threads:
            thread.start()

    def _run_interpreter(self, thread_index: int) -> None:
        assert self._interpreter is not None, "no plan is loaded"
        self._interpreter(self._context_addresses[thread_index])

    @override
    def synchronize(self) -> None:
        if self._is_caller_participating:
            self._run_interpreter(0)
        for thread in self._background_threads:
            thread.join()
        self._background_threads = []
        self._is_caller_participating = False
