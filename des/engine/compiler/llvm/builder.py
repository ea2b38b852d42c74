"""Helpers that emit LLVM IR for loops, addresses and SIMD vectors, and JIT-compile it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from des.engine.compiler.ir import Axis, View

# A compile-time constant, or a run-time value of the type i64.
type Integer = int | ir.Value

I32 = ir.IntType(32)
I64 = ir.IntType(64)
POINTER = ir.IntType(8).as_pointer()
WORD_BYTES = 8
# The type of every emitted function. Its parameter points to an array of 64-bit words.
FUNCTION_TYPE = ir.FunctionType(ir.VoidType(), [POINTER])

_SCALAR_TYPES = {
    "u1": ir.IntType(8),
    "i4": I32,
    "i8": I64,
    "f4": ir.FloatType(),
    "f8": ir.DoubleType(),
}
_llvm_lock = threading.Lock()  # all threads share one LLVM context


@cache
def _initialize_llvm() -> str:
    """Initialize LLVM for the host, and return the CPU's features as a comma-separated list."""
    llvm.check_jit_execution()  # some systems forbid memory that is writable and executable
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features: str = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # not detectable on this platform, so LLVM assumes the baseline
        return ""
    return features


def get_vector_bytes() -> int:
    """Return the size of the host CPU's SIMD registers."""
    features = _initialize_llvm().split(",")
    if "+avx512f" in features:
        return 64
    if "+avx" in features:
        return 32
    return 16


def get_scalar_type(dtype: DTypeLike) -> ir.Type:
    return _SCALAR_TYPES[np.dtype(dtype).str[1:]]


def to_int64(value: Integer) -> ir.Value:
    return I64(value) if isinstance(value, int) else value


class Emitter:
    """A builder of one function of `FUNCTION_TYPE`. Pointer offsets and strides are in bytes.

    Attributes:
        builder: The underlying `IRBuilder`.
        dtype: The floating-point type of the function's arithmetic.
        itemsize: The size of `dtype` in bytes.
        simd_width: The number of elements of `dtype` in a SIMD register.
    """

    def __init__(self, module: ir.Module, name: str, dtype: DTypeLike) -> None:
        self.module = module
        self.dtype = np.dtype(dtype)
        self.itemsize = self.dtype.itemsize
        self.simd_width = get_vector_bytes() // self.itemsize
        self.function = ir.Function(module, FUNCTION_TYPE, name)
        # The entry block has only the `alloca` instructions, so it is terminated last.
        self._entry_block = self.function.append_basic_block()
        self._body_block = self.function.append_basic_block()
        self.builder = ir.IRBuilder(self._body_block)

    def finish_function(self) -> None:
        self.builder.ret_void()
        ir.IRBuilder(self._entry_block).branch(self._body_block)

    def create_blocks(self, count: int) -> list[ir.Block]:
        return [self.function.append_basic_block() for _ in range(count)]

    def load_word(self, index: int) -> ir.Value:
        """Load the word at `index` of the array that the function's parameter points to."""
        pointer = self.offset_pointer(self.function.args[0], WORD_BYTES * index)
        return self.load_scalar(pointer, np.int64)

    def load_view_pointer(self, view: View) -> ir.Value:
        """Return the pointer to the first element of `view`."""
        argument_pointer = self.builder.inttoptr(self.load_word(view.argument), POINTER)
        return self.offset_pointer(argument_pointer, view.offset)

    def offset_pointer(self, pointer: ir.Value, offset: Integer) -> ir.Value:
        """Return `pointer + offset`."""
        return pointer if offset == 0 else self.builder.gep(pointer, [to_int64(offset)])

    def index_pointer(
        self, pointer: ir.Value, index: Integer, stride: Integer, offset: int = 0
    ) -> ir.Value:
        """Return `pointer + index * stride + offset`, with constants folded."""
        if isinstance(index, int) and isinstance(stride, int):
            return self.offset_pointer(pointer, offset + index * stride)
        if stride != 0:
            product = self.builder.mul(to_int64(index), to_int64(stride))
            pointer = self.builder.gep(pointer, [product])
        return self.offset_pointer(pointer, offset)

    def advance_pointers(
        self, pointers: Sequence[ir.Value], axis: Axis, index: Integer
    ) -> list[ir.Value]:
        """Return `pointers`, each advanced by `index` times its stride along `axis`."""
        return [
            self.index_pointer(pointer, index, stride)
            for pointer, stride in zip(pointers, axis.strides, strict=True)
        ]

    def load_scalar(self, pointer: ir.Value, dtype: DTypeLike) -> ir.Value:
        return self._load_value(pointer, get_scalar_type(dtype))

    def load_vector(
        self,
        pointer: ir.Value,
        width: int,
        stride: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> ir.Value:
        """Load `width` elements, `stride` bytes apart: by default contiguous, of `self.dtype`."""
        element_dtype = self.dtype if dtype is None else np.dtype(dtype)
        vector_type = ir.VectorType(get_scalar_type(element_dtype), width)
        if stride == 0:
            return self.splat(self.load_scalar(pointer, element_dtype), width)
        if stride is None or stride == element_dtype.itemsize or width == 1:
            return self._load_value(pointer, vector_type)
        vector = ir.Constant(vector_type, ir.Undefined)
        for i in range(width):
            element = self.load_scalar(self.offset_pointer(pointer, i * stride), element_dtype)
            vector = self.builder.insert_element(vector, element, I32(i))
        return vector

    def _load_value(self, pointer: ir.Value, value_type: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.bitcast(pointer, value_type.as_pointer()), align=1)

    def store_value(self, value: ir.Value, pointer: ir.Value) -> None:
        """Store a scalar or a contiguous vector of any type, without assuming any alignment."""
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def store_vector(self, vector: ir.Value, pointer: ir.Value, stride: int | None = None) -> None:
        """Store the elements of `vector`, `stride` bytes apart: by default contiguously."""
        if stride is None or stride == self.itemsize:
            self.store_value(vector, pointer)
            return
        for i in range(vector.type.count):
            element = self.builder.extract_element(vector, I32(i))
            self.store_value(element, self.offset_pointer(pointer, i * stride))

    def splat(self, value: float | ir.Value, width: int) -> ir.Value:
        """Return a vector of `width` copies of `value`. A constant is rounded to `self.dtype`."""
        if isinstance(value, int | float):
            vector_type = ir.VectorType(get_scalar_type(self.dtype), width)
            return vector_type([float(np.array(value, self.dtype))] * width)
        undefined = ir.VectorType(value.type, 1)(ir.Undefined)
        return self.shuffle(self.builder.insert_element(undefined, value, I32(0)), [0] * width)

    def shuffle(self, vector: ir.Value, indices: Sequence[int]) -> ir.Value:
        """Return the elements of `vector` at `indices`. An index past its end selects zero."""
        mask = ir.VectorType(I32, len(indices))(list(indices))
        return self.builder.shuffle_vector(vector, vector.type(None), mask)

    def pad_vector(self, vector: ir.Value, width: int) -> ir.Value:
        """Return `vector`, extended with zeros to `width` elements."""
        count = vector.type.count
        if count == width:
            return vector
        return self.shuffle(vector, [min(i, count) for i in range(width)])

    def convert_to_dtype(self, value: ir.Value) -> ir.Value:
        """Convert a scalar or a vector of unsigned integers or floats to `self.dtype`."""
        source_type = getattr(value.type, "element", value.type)
        target_type = get_scalar_type(self.dtype)
        if source_type == target_type:
            return value
        if isinstance(value.type, ir.VectorType):
            target_type = ir.VectorType(target_type, value.type.count)
        if isinstance(source_type, ir.IntType):
            return self.builder.uitofp(value, target_type)
        if self.dtype == np.float64:
            return self.builder.fpext(value, target_type)
        return self.builder.fptrunc(value, target_type)

    def declare_function(
        self, name: str, return_type: ir.Type, *parameter_types: ir.Type
    ) -> ir.Function:
        """Return the external function `name`, which is declared on its first use."""
        if name in self.module.globals:
            return self.module.globals[name]
        return ir.Function(self.module, ir.FunctionType(return_type, parameter_types), name)

    def call_intrinsic(self, name: str, *vectors: ir.Value) -> ir.Value:
        """Call the intrinsic `llvm.{name}`, whose operands and result have one vector type."""
        vector_type = vectors[0].type
        mangled_name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
        parameter_types = [vector_type] * len(vectors)
        function = self.declare_function(mangled_name, vector_type, *parameter_types)
        return self.builder.call(function, vectors)

    def emit_multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        """Return `a * b + c`, fused if the CPU supports it."""
        return self.call_intrinsic("fmuladd", a, b, c)

    def prefetch(self, pointer: ir.Value) -> None:
        """Emit a prefetch hint, which is harmless at any address."""
        function = self.declare_function("llvm.prefetch.p0", ir.VoidType(), POINTER, I32, I32, I32)
        for_reading, max_locality, data_cache = I32(0), I32(3), I32(1)
        self.builder.call(function, [pointer, for_reading, max_locality, data_cache])

    def create_variable(self, initial_value: ir.Value) -> ir.Value:
        """Return the pointer to a mutable stack variable, which LLVM promotes to a register."""
        variable = ir.IRBuilder(self._entry_block).alloca(initial_value.type)
        self.builder.store(initial_value, variable)
        return variable

    @contextmanager
    def emit_loop(self, stop: Integer, start: Integer = 0, step: int = 1) -> Iterator[Integer]:
        """Emit `for index in range(start, stop, step)` around the block, and yield `index`."""
        if isinstance(stop, int) and isinstance(start, int) and start < stop <= start + step:
            yield start  # a single iteration needs no loop
            return
        builder = self.builder
        preheader = builder.block
        header, body, exit_block = self.create_blocks(3)
        builder.branch(header)
        builder.position_at_end(header)
        index = builder.phi(I64)
        index.add_incoming(to_int64(start), preheader)
        builder.cbranch(builder.icmp_signed("<", index, to_int64(stop)), body, exit_block)
        builder.position_at_end(body)
        yield index
        index.add_incoming(builder.add(index, I64(step)), builder.block)
        builder.branch(header)
        builder.position_at_end(exit_block)

    @contextmanager
    def emit_loop_nest(
        self, axes: Sequence[Axis], pointers: Sequence[ir.Value]
    ) -> Iterator[list[ir.Value]]:
        """Emit one loop for each of `axes`, and yield `pointers` at the current indices."""
        with ExitStack() as stack:
            current_pointers = list(pointers)
            for axis in axes:
                index = stack.enter_context(self.emit_loop(axis.length))
                current_pointers = self.advance_pointers(current_pointers, axis, index)
            yield current_pointers

    def iter_chunks(self, length: int, chunk_length: int) -> Iterator[tuple[Integer, int]]:
        """Strip-mine `range(length)`, and yield the start and the length of a chunk.

        It yields at most twice: inside a loop over the full chunks, and then for the remainder.
        """
        remainder = length % chunk_length
        full_chunks_length = length - remainder
        if full_chunks_length:
            with self.emit_loop(full_chunks_length, step=chunk_length) as start:
                yield start, chunk_length
        if remainder:
            yield full_chunks_length, remainder


def compile_module(module: ir.Module, function_name: str) -> tuple[llvm.ExecutionEngine, int]:
    """Return an execution engine and the function's address, which is valid while it lives."""
    with _llvm_lock:
        engine = _create_execution_engine(module)
        return engine, engine.get_function_address(function_name)


def _create_execution_engine(module: ir.Module) -> llvm.ExecutionEngine:
    features = _initialize_llvm()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=2, jit=True)
    module.triple = llvm.get_process_triple()
    parsed_module = llvm.parse_assembly(str(module))
    parsed_module.verify()
    # The IR is already tiled and vectorized, so a few passes suffice.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    pass_builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    passes.run(parsed_module, pass_builder)
    engine = llvm.create_mcjit_compiler(parsed_module, machine)
    engine.finalize_object()
    return engine
