"""A program compiled to one function of machine code."""

import ctypes
import threading
from typing import override

from llvmlite import ir

from des.engine.compiler.alignment import allocate_aligned
from des.engine.compiler.executable import Executable
from des.engine.compiler.ir import (
    DotGeneral,
    FusedElementwise,
    FusedPrimitive,
    Gather,
    Program,
    RandomNormal,
    RandomUniform,
    Reduce,
    TopKMask,
    fuse_elementwise,
)
from des.engine.compiler.llvm.builder import Emitter, compile_module
from des.engine.compiler.llvm.elementwise import emit_elementwise, emit_gather, emit_reduction
from des.engine.compiler.llvm.matmul import emit_matmul
from des.engine.compiler.llvm.random import emit_random_normal, emit_random_uniform
from des.engine.compiler.llvm.top_k import emit_top_k_mask
from workloads.common.type_aliases import Array

_FUNCTION_NAME = "main"


class LlvmExecutable(Executable):
    """A program in machine code. Several threads may call it at once.

    Attributes:
        address: The address of a C function, whose parameter is an array of addresses: that of the
            scratch memory, and then those of the program's arguments.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        emitter = Emitter(ir.Module(), _FUNCTION_NAME, program.dtype)
        for primitive in fuse_elementwise(program.primitives):
            _emit_primitive(emitter, primitive)
        emitter.finish_function()
        self._execution_engine, self.address = compile_module(emitter.module, _FUNCTION_NAME)
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)  # releases the GIL
        self._thread_state = threading.local()

    @override
    def __call__(self, *arguments: Array) -> None:
        if not hasattr(self._thread_state, "scratch"):
            self._thread_state.scratch = allocate_aligned(self.program.scratch_bytes)
        addresses = [array.ctypes.data for array in (self._thread_state.scratch, *arguments)]
        self._function((ctypes.c_int64 * len(addresses))(*addresses))


def _emit_primitive(emitter: Emitter, primitive: FusedPrimitive) -> None:
    match primitive:
        case FusedElementwise():
            emit_elementwise(emitter, primitive)
        case Reduce():
            emit_reduction(emitter, primitive)
        case Gather():
            emit_gather(emitter, primitive)
        case DotGeneral():
            emit_matmul(emitter, primitive)
        case TopKMask():
            emit_top_k_mask(emitter, primitive)
        case RandomUniform():
            emit_random_uniform(emitter, primitive)
        case RandomNormal():
            emit_random_normal(emitter, primitive)
