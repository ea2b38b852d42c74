"""The array backend that compiles functions just in time."""

from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import override

import numpy as np

from des.engine.compiler.executable import Executable
from des.engine.compiler.ir import Program
from des.engine.compiler.tracer import UnsupportedOperationError
from des.engine.compiler.verify import compile_and_verify
from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend


class JitBackend(ArrayBackend):
    """An `ArrayBackend` whose `compile_function` builds instances of `executable_class`."""

    def __init__(
        self,
        executable_class: type[Executable],
        xp: ModuleType = np,
        thread_count: int = 1,
        heartbeat: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(xp, thread_count, heartbeat)
        self._executable_class = executable_class

    @override
    def compile_function(self, function: Callable[..., None]) -> Callable[..., None]:
        """Return a wrapper that compiles `function` once for each layout of its arguments.

        A call runs eagerly if its layout cannot be compiled, or its arguments are unsafe.
        """
        executables_by_layout: dict[Hashable, Executable | None] = {}

        def call_compiled(*arguments: Array) -> None:
            layout = tuple((array.shape, array.strides, array.dtype) for array in arguments)
            if layout not in executables_by_layout:
                executables_by_layout[layout] = self._try_compile(function, arguments)
            executable = executables_by_layout[layout]
            if executable and self._is_safe_call(executable.program, arguments):
                executable(*arguments)
            else:
                function(self, *arguments)

        return call_compiled

    def _try_compile(
        self, function: Callable[..., None], arguments: Sequence[Array]
    ) -> Executable | None:
        """Return the executable of `function`, or set `fallback_reason` and return None."""
        try:
            return compile_and_verify(self._executable_class, self, function, arguments)
        except UnsupportedOperationError as error:
            self.fallback_reason = f"{function.__name__} was not compiled: {error}"
            return None

    def _is_safe_call(self, program: Program, arguments: Sequence[Array]) -> bool:
        """Return whether outputs are writable and unaliased, and row indices are within bounds.

        These do not follow from the layout, so they are checked on every call.
        """
        for index in program.output_indices:
            output = arguments[index]
            if self.is_on_host and not output.flags.writeable:
                return False
            other_arguments = (*arguments[:index], *arguments[index + 1 :])
            if any(self.xp.may_share_memory(output, other) for other in other_arguments):
                return False
        return program.has_valid_row_indices(arguments)
