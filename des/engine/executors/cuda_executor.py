"""The executor for a GPU.

Each compiled sync point takes two launches: one kernel that interprets all elementwise operations
before it, and one CUDA graph with the sync point's kernels.
"""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Protocol, override

import numpy as np

from des.engine.compiler.alignment import divide_rounding_up
from des.engine.compiler.cuda.executable import CudaExecutable
from des.engine.compiler.cuda.expressions import BLOCK_SIZE, C_TYPES
from des.engine.executors.base import PlanExecutor
from des.engine.launch_table import LaunchTable, LaunchTableBuilder
from des.engine.plan import ExecutionPlan
from des.tape.tape import OPERATION_DTYPE, Opcode
from workloads.common.type_aliases import Array

_CHUNK_LENGTH = 4  # the adjacent elements to which one thread applies all operations of a launch

# The arguments of a captured graph are fixed. So this kernel also copies the argument addresses of
# the next launch to `graph_addresses`, where the graph reads them.
_ELEMENTWISE_KERNEL_SOURCE = """
struct alignas(16) Chunk { REAL at[CHUNK_LENGTH]; };

extern "C" __global__ void run_elementwise(
    Chunk* arena, const REAL* step_sizes, long long chunks_per_slot, long long chunks_per_run,
    const Operation* operations, long long operation_start, long long operation_stop,
    long long* graph_addresses, const long long* addresses,
    long long address_start, long long address_stop)
{
    if (blockIdx.x == 0)
        for (long long k = address_start + threadIdx.x; k < address_stop; k += blockDim.x)
            graph_addresses[k - address_start] = addresses[k];
    for (unsigned t = threadIdx.x; t < BLOCK_SIZE; t += blockDim.x) {
        const long long chunk = (long long)blockIdx.x * BLOCK_SIZE + t;
        if (chunk >= chunks_per_slot) break;
        Chunk* base = arena + chunk;
        const REAL step_size = step_sizes[chunk / chunks_per_run], inverse = 1 / step_size;
        for (long long k = operation_start; k < operation_stop; ++k) {
            const Operation op = operations[k];
            const REAL scale = op.opcode == OPCODE_STEP ? step_size
                : op.opcode == OPCODE_DIVIDE_BY_STEP_SIZE ? inverse : 1;
            const REAL a = op.a, b = scale * (REAL)op.b, c = op.c;
            Chunk x = {}, y = {}, z = {};
            if (op.x >= 0) x = base[op.x * chunks_per_slot];
            if (op.y >= 0) y = base[op.y * chunks_per_slot];
            if (op.z >= 0) z = base[op.z * chunks_per_slot];
            for (int i = 0; i < CHUNK_LENGTH; ++i) {
                const REAL ax = a * x.at[i], yi = y.at[i];
                if (op.opcode == OPCODE_DIVIDE_BY_SQRT) x.at[i] = ax / (b * sqrt(yi) + c);
                else
                    x.at[i] = ax + b * yi * (op.opcode == OPCODE_ADD_SQUARES ? yi : 1)
                        + c * z.at[i];
            }
            base[op.dst * chunks_per_slot] = x;
        }
    }
}
"""

# The elementwise operations before one sync point, and then its launch, if `row_count` is not 0:
# (operation_start, operation_stop, executable_index, row_count, address_start). A plain tuple is
# faster to create than a NamedTuple, and there is one for each gradient batch.
type _Task = tuple[int, ...]


def _format_operation_struct() -> str:
    """Return the C declaration of `OPERATION_DTYPE`, which has the padding of a C struct."""
    members = [
        f"{C_TYPES[dtype.name]} {name};"
        for name, (dtype, *_) in (OPERATION_DTYPE.fields or {}).items()
    ]
    return f"struct Operation {{ {' '.join(members)} }};"


@cache
def _compile_elementwise_kernel(cupy: ModuleType, dtype_name: str) -> Callable[..., None]:
    macros = {
        "REAL": C_TYPES[dtype_name],
        "CHUNK_LENGTH": _CHUNK_LENGTH,
        "BLOCK_SIZE": BLOCK_SIZE,
        **{f"OPCODE_{opcode.name}": opcode.value for opcode in Opcode},
    }
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    source = definitions + _format_operation_struct() + _ELEMENTWISE_KERNEL_SOURCE
    kernel: Callable[..., None] = cupy.RawModule(code=source).get_function("run_elementwise")
    return kernel


class _Graph(Protocol):
    """The part of `cupy.cuda.Graph` that the executor uses."""

    def launch(self) -> None: ...


class _GraphCache:
    """The CUDA graphs of one executable, by row count. They share their scratch and `addresses`."""

    def __init__(self, executable: CudaExecutable, max_row_count: int, cupy: ModuleType) -> None:
        self._executable = executable
        self._cupy = cupy
        self._scratch = executable.allocate_scratch(max_row_count)
        self.argument_count = executable.program.argument_count
        self.addresses = cupy.zeros(max_row_count * self.argument_count, np.int64)
        self._graphs: dict[int, _Graph] = {}

    def launch_graph(self, row_count: int) -> None:
        """Launch the graph for `row_count` rows of `addresses`, capturing it on its first use."""
        if row_count not in self._graphs:
            with self._cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                self._executable.launch_kernels(self._scratch, self.addresses, row_count)
                self._graphs[row_count] = stream.end_capture()
        self._graphs[row_count].launch()


class CudaExecutor(PlanExecutor[CudaExecutable]):
    """An executor that enqueues its tasks on the current stream, and never reads results back."""

    def __init__(
        self,
        gradient_batch_size: int,
        table_builder: LaunchTableBuilder[CudaExecutable],
        cupy: ModuleType,
    ) -> None:
        super().__init__(gradient_batch_size, table_builder)
        self._cupy = cupy
        self._graph_caches_by_executable: dict[CudaExecutable, _GraphCache] = {}
        # The other attributes describe the loaded plan.
        self._tasks: list[_Task] = []
        self._kernel: Callable[..., None] | None = None
        self._grid = (0,)
        self._plan_arguments: tuple[Array | int, ...] = ()  # the kernel's first arguments
        self._addresses: Array | None = None  # those of the launch table, on the device
        self._launch_table: LaunchTable[CudaExecutable] | None = None  # keeps them valid
        self._graph_caches: list[_GraphCache] = []  # by the launch table's executable index

    @override
    def _create_tasks(
        self,
        arena: Array,
        step_sizes: Array,
        plan: ExecutionPlan,
        launch_table: LaunchTable[CudaExecutable],
    ) -> list[int]:
        # Without this, seconds of launches would queue up, ahead of the progress bar and Ctrl-C.
        self._cupy.cuda.get_current_stream().synchronize()
        sync_positions = plan.sync_positions.tolist()
        # The last task has the operations after the last sync point, and no launch.
        self._tasks = list(
            zip(
                [0, *sync_positions],
                [*sync_positions, len(plan.elementwise_operations)],
                [*launch_table.executable_indices.tolist(), 0],
                [*launch_table.row_counts.tolist(), 0],
                [*launch_table.address_starts.tolist(), 0],
                strict=True,
            )
        )
        self._kernel = _compile_elementwise_kernel(self._cupy, arena.dtype.name)
        _, run_count, vector_length = arena.shape
        chunks_per_run = vector_length // _CHUNK_LENGTH
        chunks_per_slot = run_count * chunks_per_run
        self._grid = (divide_rounding_up(chunks_per_slot, BLOCK_SIZE),)
        operations = self._cupy.asarray(plan.elementwise_operations.view(np.uint8))
        self._plan_arguments = arena, step_sizes, chunks_per_slot, chunks_per_run, operations
        self._addresses = self._cupy.asarray(launch_table.addresses)
        self._launch_table = launch_table
        self._graph_caches = [
            self._get_graph_cache(executable, run_count) for executable in launch_table.executables
        ]
        return list(range(1, len(self._tasks) + 1))

    def _get_graph_cache(self, executable: CudaExecutable, run_count: int) -> _GraphCache:
        if executable not in self._graph_caches_by_executable:
            gradient = self.table_builder.gradient
            is_gradient = gradient is not None and executable is gradient.executable
            max_row_count = self.gradient_batch_size if is_gradient else run_count
            graph_cache = _GraphCache(executable, max_row_count, self._cupy)
            self._graph_caches_by_executable[executable] = graph_cache
        return self._graph_caches_by_executable[executable]

    @override
    def _run_tasks(self, start: int, stop: int) -> None:
        assert self._kernel is not None, "no plan is loaded"
        empty_address_copy = self._addresses, self._addresses, 0, 0
        for task in self._tasks[start:stop]:
            operation_start, operation_stop, executable_index, row_count, address_start = task
            arguments = *self._plan_arguments, operation_start, operation_stop
            if row_count:
                graphs = self._graph_caches[executable_index]
                address_stop = address_start + row_count * graphs.argument_count
                address_copy = graphs.addresses, self._addresses, address_start, address_stop
                self._kernel(self._grid, (BLOCK_SIZE,), arguments + address_copy)
                graphs.launch_graph(row_count)
            elif operation_stop > operation_start:
                self._kernel(self._grid, (BLOCK_SIZE,), arguments + empty_address_copy)
