"""The interface that the LLVM and CUDA backends implement."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from des.engine.compiler.ir import Program
from workloads.common.type_aliases import Array


class Executable(ABC):
    """A compiled `Program`. A subclass compiles the program in its constructor."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @abstractmethod
    def __call__(self, *arguments: Array) -> None:
        """Run the program. `arguments` must have the layouts for which it was traced."""


def get_address(array: Any) -> int:  # noqa: ANN401 (NumPy's and CuPy's arrays differ here)
    """Return the address of the first element of a NumPy or CuPy array."""
    address: int = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return address
