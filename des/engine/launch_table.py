"""Launch tables, which bind the compiled code at a plan's sync points to argument addresses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from des.engine.compiler.compiled_gradient import CompiledGradient
from des.engine.compiler.executable import Executable, get_address
from des.engine.compiler.function_jit.cache import FunctionCache
from des.engine.compiler.function_jit.compiled_function import CallBatch
from des.engine.plan import NO_CALL, ExecutionPlan
from des.tape.tape import FunctionCall
from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend


class LaunchTable[E: Executable]:
    """The launches of one plan, for a CPU or a GPU.

    Sync point k runs `executables[executable_indices[k]]` on `row_counts[k]` rows of `addresses`,
    which start at `address_starts[k]`. A row has the addresses of the executable's arguments, for
    one job of a gradient batch or one run of a call. A sync point without rows is not compiled, and
    the engine executes it.
    """

    def __init__(self, array_backend: ArrayBackend, arena: Array, plan: ExecutionPlan) -> None:
        self._array_backend = array_backend
        self._arena = arena
        self._plan = plan
        sync_point_count = len(plan.sync_positions)
        self.executable_indices = np.zeros(sync_point_count, np.int64)
        self.row_counts = np.zeros(sync_point_count, np.int64)
        self.address_starts = np.zeros(sync_point_count, np.int64)
        self.executables: list[E] = []
        self.addresses = np.zeros(1, np.int64)  # never empty, so that it has a valid address
        self._retained_arrays: list[Array] = []  # kept alive, since `addresses` points into them

    def add_gradient_batches(
        self, gradient: CompiledGradient[E], samples: Sequence[np.ndarray]
    ) -> None:
        """Add a launch of `gradient` for each gradient batch. `samples` has rows for all jobs."""
        plan = self._plan
        sync_indices = np.flatnonzero(plan.job_counts)
        if len(sync_indices) == 0:
            return
        columns: list[np.ndarray | int] = [
            self._get_slot_addresses(plan.jobs.source_slots),
            self._get_slot_addresses(plan.jobs.target_slots),
            *map(self._upload_rows, gradient.validate_samples(samples)),
            *map(get_address, gradient.constant_inputs),
        ]
        row_counts = plan.job_counts[sync_indices]
        self._add_launches(gradient.executable, sync_indices, row_counts, columns)

    def add_calls(self, function_cache: FunctionCache[E], calls: Sequence[object]) -> None:
        """Add a launch for each of the plan's calls that can be compiled. Markers are skipped."""
        sync_indices = np.flatnonzero(self._plan.call_indices != NO_CALL)
        planned_calls = [calls[index] for index in self._plan.call_indices[sync_indices].tolist()]
        function_calls = [call for call in planned_calls if type(call) is FunctionCall]
        function_sync_indices = sync_indices.compress(
            [type(call) is FunctionCall for call in planned_calls]
        )
        for executable, indices, batch in function_cache.iter_batches(function_calls):
            self._add_call_batch(executable, function_sync_indices[indices], batch)

    def _add_call_batch(self, executable: E, sync_indices: np.ndarray, batch: CallBatch) -> None:
        run_count = self._arena.shape[1]
        run_offsets = np.arange(run_count) * self._arena.strides[1]
        columns = [
            *(self._get_slot_addresses(slots)[:, None] + run_offsets for slots in batch.slots),
            *(self._upload_rows(scalars)[:, None] for scalars in batch.scalars),
        ]
        row_counts = np.full(len(sync_indices), run_count)
        self._add_launches(executable, sync_indices, row_counts, columns)

    def _get_slot_addresses(self, slots: np.ndarray) -> np.ndarray:
        offsets = slots.astype(np.int64) * self._arena.strides[0]
        addresses: np.ndarray = get_address(self._arena) + offsets
        return addresses

    def _upload_rows(self, array: np.ndarray) -> np.ndarray:
        """Upload `array`, and return the address of each of its rows."""
        uploaded = self._array_backend.upload(array)
        self._retained_arrays.append(uploaded)
        addresses: np.ndarray = get_address(uploaded) + np.arange(len(array)) * array.strides[0]
        return addresses

    def _add_launches(
        self,
        executable: E,
        sync_indices: np.ndarray,
        row_counts: np.ndarray,
        columns: Sequence[np.ndarray | int],
    ) -> None:
        """Add launches of `executable`. `columns` has each argument's addresses, for all rows."""
        first_rows = row_counts.cumsum() - row_counts
        self.executable_indices[sync_indices] = len(self.executables)
        self.row_counts[sync_indices] = row_counts
        self.address_starts[sync_indices] = len(self.addresses) + first_rows * len(columns)
        self.addresses = np.append(self.addresses, np.stack(np.broadcast_arrays(*columns), axis=-1))
        self.executables.append(executable)


@dataclass(frozen=True)
class LaunchTableBuilder[E: Executable]:
    """The compiled code of one problem, from which each plan's launch table is built.

    Attributes:
        gradient: The compiled gradient, or None if gradients run eagerly.
        function_cache: The compiled functions, or None if calls run eagerly.
    """

    gradient: CompiledGradient[E] | None = None
    function_cache: FunctionCache[E] | None = None

    def build_table(
        self,
        array_backend: ArrayBackend,
        arena: Array,
        plan: ExecutionPlan,
        samples: Sequence[np.ndarray],
        calls: Sequence[object],
    ) -> LaunchTable[E]:
        table: LaunchTable[E] = LaunchTable(array_backend, arena, plan)
        if self.gradient:
            table.add_gradient_batches(self.gradient, samples)
        if self.function_cache:
            table.add_calls(self.function_cache, calls)
        return table
