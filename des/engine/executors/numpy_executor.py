"""The executor that runs a plan's elementwise operations with eager NumPy."""

from typing import override

import numpy as np

from des.engine.compiler.executable import Executable
from des.engine.executors.base import PlanExecutor
from des.engine.launch_table import LaunchTable, LaunchTableBuilder
from des.engine.plan import ExecutionPlan
from des.tape.tape import NO_SLOT, Opcode, Slot
from workloads.common.type_aliases import Array

_OPERATION_FIELDS = ["opcode", "dst", "x", "y", "z", "a", "b", "c"]
type _Operation = tuple[int, Slot, Slot, Slot, Slot, float, float, float]

# Plain integers, because the loop over operations compares them faster than enum members.
_STEP = Opcode.STEP.value
_DIVIDE_BY_STEP_SIZE = Opcode.DIVIDE_BY_STEP_SIZE.value
_ADD_SQUARES = Opcode.ADD_SQUARES.value
_DIVIDE_BY_SQRT = Opcode.DIVIDE_BY_SQRT.value


class NumpyExecutor(PlanExecutor[Executable]):
    """An executor with one task per operation. It compiles nothing, so it suits short runs."""

    def __init__(self, gradient_batch_size: int) -> None:
        super().__init__(gradient_batch_size, LaunchTableBuilder())
        self._arena: Array = np.empty(0)
        self._step_size_column: Array = np.empty(0)
        self._operations: list[_Operation] = []

    @override
    def _create_tasks(
        self,
        arena: Array,
        step_sizes: Array,
        plan: ExecutionPlan,
        launch_table: LaunchTable[Executable],
    ) -> list[int]:
        self._arena = arena
        self._step_size_column = step_sizes[:, None]
        self._operations = plan.elementwise_operations[_OPERATION_FIELDS].tolist()
        return [*plan.sync_positions.tolist(), len(self._operations)]

    @override
    def _run_tasks(self, start: int, stop: int) -> None:
        arena = self._arena
        step_sizes = self._step_size_column
        for opcode, dst, x, y, z, a, b, c in self._operations[start:stop]:
            if x == NO_SLOT:
                result = 0
            elif a == 1:
                result = arena[x]  # a view, so the next term must not be added in place
            else:
                result = arena[x] * a
            if opcode == _ADD_SQUARES:
                result = result + arena[y] * b * arena[y]
            elif opcode == _DIVIDE_BY_SQRT:
                result = result / (np.sqrt(arena[y]) * b + c)
            elif opcode == _DIVIDE_BY_STEP_SIZE:
                result = result + arena[y] * (b / step_sizes)
            elif y != NO_SLOT:
                result = result + arena[y] * (step_sizes * b if opcode == _STEP else b)
            if z != NO_SLOT:
                result += arena[z] * c
            arena[dst] = result
