"""The interpreter of a plan's tasks, generated as LLVM IR. Several threads can run it at once.

Threads claim tasks in order from an atomic counter, and a task waits until all tasks of earlier
phases have completed. So the result does not depend on which thread runs which task, and a thread
that starts late delays no other.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from des.engine.compiler.llvm.builder import (
    FUNCTION_TYPE,
    I32,
    I64,
    POINTER,
    WORD_BYTES,
    Emitter,
    Integer,
    compile_module,
)
from des.engine.executors.llvm_partition import ELEMENTWISE_TASK_DTYPE, LAUNCH_TASK_DTYPE
from des.tape.tape import OPERATION_DTYPE, Opcode

# The loaded fields of a task or an operation.
type _Record = dict[str, ir.Value]
# Emits an operation's result from its coefficients (a, b, c) and its operands (x, y, z).
type _ExpressionEmitter = Callable[[Emitter, Sequence[ir.Value], Sequence[ir.Value]], ir.Value]

# The interpreter's parameter is a thread's context: an array of these 64-bit words.
CONTEXT_FIELDS = (
    "counters",
    "tasks",
    "task_stop",
    "arena",
    "run_count",
    "vector_length",
    "step_sizes",
    "operations",
    "launch_addresses",
    "argument_buffer",  # the only field that differs between threads
)
PADDING_WORDS = 16  # separates words that different threads write, to prevent false sharing
# Indices in the array `counters`.
CLAIMED_COUNTER = 0
COMPLETED_COUNTER = PADDING_WORDS

_FUNCTION_NAME = "run_tasks"
_BLOCK_BYTES = 4096  # of each vector: cache blocking keeps a task's operands in the L1 cache
_UNROLLED_BYTES = 64
_PREFETCH_DISTANCE_BYTES = 1024
_SPINS_BEFORE_YIELD = 20_000


class _InterpreterEmitter:
    """The generator of the interpreter's function, for one floating-point type."""

    def __init__(self, module: ir.Module, dtype_name: str) -> None:
        self._emitter = Emitter(module, _FUNCTION_NAME, dtype_name)
        self._builder = self._emitter.builder
        self._itemsize = self._emitter.itemsize
        self._width = _UNROLLED_BYTES // self._itemsize
        self._context = {
            name: self._emitter.load_word(index) for index, name in enumerate(CONTEXT_FIELDS)
        }
        self._run_stride = self._builder.mul(self._context["vector_length"], I64(self._itemsize))
        self._slot_stride = self._builder.mul(self._run_stride, self._context["run_count"])

    def emit_function(self) -> None:
        """Emit the loop that claims and runs tasks until the index `task_stop`."""
        builder = self._builder
        claim_block, run_block, exit_block = self._emitter.create_blocks(3)
        builder.branch(claim_block)
        builder.position_at_end(claim_block)
        claimed_counter = self._get_counter_pointer(CLAIMED_COUNTER)
        claimed_index = builder.atomic_rmw("add", claimed_counter, I64(1), "monotonic")
        is_in_range = builder.icmp_signed("<", claimed_index, self._context["task_stop"])
        builder.cbranch(is_in_range, run_block, exit_block)

        builder.position_at_end(run_block)
        claimed_task = self._load_record("tasks", claimed_index, ELEMENTWISE_TASK_DTYPE)
        group_size = claimed_task["group_size"]
        with builder.if_then(builder.icmp_signed(">", group_size, I64(0))):
            self._emit_spin_wait(claimed_task["dependency_count"])
            group_stop = builder.add(claimed_index, group_size)
            with self._emitter.emit_loop(group_stop, start=claimed_index) as index:
                self._emit_task(self._load_record("tasks", index, ELEMENTWISE_TASK_DTYPE))
            completed_counter = self._get_counter_pointer(COMPLETED_COUNTER)
            builder.atomic_rmw("add", completed_counter, group_size, "release")
        builder.branch(claim_block)

        builder.position_at_end(exit_block)
        self._emitter.finish_function()

    def _get_pointer(self, field: str, index: Integer = 0, stride: Integer = 0) -> ir.Value:
        """Return the pointer in the context's `field`, advanced by `index * stride` bytes."""
        pointer = self._builder.inttoptr(self._context[field], POINTER)
        return self._emitter.index_pointer(pointer, index, stride)

    def _get_counter_pointer(self, counter: int) -> ir.Value:
        pointer = self._get_pointer("counters", counter, WORD_BYTES)
        return self._builder.bitcast(pointer, I64.as_pointer())

    def _load_record(self, field: str, index: Integer, dtype: np.dtype[np.void]) -> _Record:
        """Load the element `index` of the array of `dtype` that the context's `field` points to."""
        emitter = self._emitter
        pointer = self._get_pointer(field, index, dtype.itemsize)
        return {
            name: emitter.load_scalar(emitter.offset_pointer(pointer, offset), field_dtype)
            for name, (field_dtype, offset, *_) in (dtype.fields or {}).items()
        }

    def _emit_spin_wait(self, dependency_count: ir.Value) -> None:
        """Wait until `dependency_count` tasks have completed.

        It spins, because most waits are far shorter than a sleep. A long wait yields the CPU.
        """
        builder = self._builder
        spin_count = self._emitter.create_variable(I64(0))
        check_block, spin_block, exit_block = self._emitter.create_blocks(3)
        builder.branch(check_block)
        builder.position_at_end(check_block)
        completed_counter = self._get_counter_pointer(COMPLETED_COUNTER)
        completed_count = builder.load_atomic(completed_counter, "acquire", WORD_BYTES)
        is_ready = builder.icmp_signed(">=", completed_count, dependency_count)
        builder.cbranch(is_ready, exit_block, spin_block)

        builder.position_at_end(spin_block)
        builder.store(builder.add(builder.load(spin_count), I64(1)), spin_count)
        if os.name == "posix":
            is_long = builder.icmp_signed(">", builder.load(spin_count), I64(_SPINS_BEFORE_YIELD))
            with builder.if_then(is_long):
                builder.call(self._emitter.declare_function("sched_yield", I32), [])
        builder.branch(check_block)
        builder.position_at_end(exit_block)

    def _emit_task(self, task: _Record) -> None:
        """Emit both kinds of task. `task` has the field names of `ELEMENTWISE_TASK_DTYPE`."""
        launch_task = dict(zip(LAUNCH_TASK_DTYPE.names or (), task.values(), strict=True))
        is_launch = self._builder.icmp_signed("<", launch_task["tag"], I64(0))
        with self._builder.if_else(is_launch) as (launch_branch, elementwise_branch):
            with launch_branch:
                self._emit_launch_task(launch_task)
            with elementwise_branch:
                self._emit_elementwise_task(task)

    def _emit_launch_task(self, task: _Record) -> None:
        """Copy a row of the launch table to the thread's argument buffer, and call the code."""
        emitter = self._emitter
        with emitter.emit_loop(task["address_count"]) as index:
            row = self._get_pointer("launch_addresses", task["address_start"], WORD_BYTES)
            address = emitter.load_scalar(emitter.index_pointer(row, index, WORD_BYTES), np.int64)
            # The buffer's first word is the address of the scratch memory.
            buffer = self._get_pointer("argument_buffer")
            target = emitter.index_pointer(buffer, index, WORD_BYTES, offset=WORD_BYTES)
            emitter.store_value(address, target)
        function = self._builder.inttoptr(task["function_address"], FUNCTION_TYPE.as_pointer())
        self._builder.call(function, [self._get_pointer("argument_buffer")])

    def _emit_elementwise_task(self, task: _Record) -> None:
        """For each run and each block of the task's elements, apply all of its operations."""
        emitter = self._emitter
        builder = self._builder
        block_length = _BLOCK_BYTES // self._itemsize
        element_stop = task["element_stop"]
        with (
            emitter.emit_loop(self._context["run_count"]) as run_index,
            emitter.emit_loop(element_stop, task["element_start"], block_length) as block_start,
        ):
            remaining_count = builder.sub(element_stop, block_start)
            is_partial = builder.icmp_signed("<", remaining_count, I64(block_length))
            element_count = builder.select(is_partial, remaining_count, I64(block_length))
            run_pointer = self._get_pointer("arena", run_index, self._run_stride)
            block_pointer = emitter.index_pointer(run_pointer, block_start, self._itemsize)
            step_size_pointer = self._get_pointer("step_sizes", run_index, self._itemsize)
            step_size = emitter.load_scalar(step_size_pointer, emitter.dtype)
            with emitter.emit_loop(task["operation_stop"], task["operation_start"]) as index:
                operation = self._load_record("operations", index, OPERATION_DTYPE)
                self._emit_operation(operation, block_pointer, element_count, step_size)

    def _emit_operation(
        self,
        operation: _Record,
        block_pointer: ir.Value,
        element_count: ir.Value,
        step_size: ir.Value,
    ) -> None:
        """Dispatch on the opcode and the operand count. `block_pointer` points into slot 0."""
        emitter = self._emitter
        builder = self._builder

        def has_opcode(opcode: Opcode) -> ir.Value:
            return builder.icmp_signed("==", operation["opcode"], I32(opcode.value))

        def is_omitted(operand: str) -> ir.Value:
            return builder.icmp_signed("<", operation[operand], I32(0))

        inverse = builder.fdiv(step_size.type(1), step_size)  # LLVM hoists it out of the loop
        target, *sources = (
            emitter.index_pointer(block_pointer, builder.sext(slot, I64), self._slot_stride)
            for slot in (operation["dst"], operation["x"], operation["y"], operation["z"])
        )
        a, b, c = (emitter.convert_to_dtype(operation[name]) for name in ("a", "b", "c"))
        b = builder.select(has_opcode(Opcode.STEP), builder.fmul(b, step_size), b)
        b = builder.select(has_opcode(Opcode.DIVIDE_BY_STEP_SIZE), builder.fmul(b, inverse), b)
        coefficients = [emitter.splat(coefficient, self._width) for coefficient in (a, b, c)]

        exit_block = emitter.function.append_basic_block()
        # The condition, the operand count and the expression of each specialized loop.
        cases: list[tuple[ir.Value, int, _ExpressionEmitter]] = [
            (has_opcode(Opcode.ADD_SQUARES), 2, _emit_add_squares),
            (has_opcode(Opcode.DIVIDE_BY_SQRT), 2, _emit_divide_by_sqrt),
            (is_omitted("x"), 0, _emit_linear),
            (is_omitted("y"), 1, _emit_linear),
            (is_omitted("z"), 2, _emit_linear),
        ]
        for condition, operand_count, emit_expression in cases:
            with builder.if_then(condition):
                self._emit_element_loop(
                    target, sources[:operand_count], element_count, coefficients, emit_expression
                )
                builder.branch(exit_block)
        self._emit_element_loop(target, sources, element_count, coefficients, _emit_linear)
        builder.branch(exit_block)
        builder.position_at_end(exit_block)

    def _emit_element_loop(
        self,
        target: ir.Value,
        sources: Sequence[ir.Value],
        element_count: ir.Value,
        coefficients: Sequence[ir.Value],
        emit_expression: _ExpressionEmitter,
    ) -> None:
        emitter = self._emitter
        itemsize = self._itemsize
        with emitter.emit_loop(element_count, step=self._width) as index:
            operands = [
                emitter.load_vector(emitter.index_pointer(source, index, itemsize), self._width)
                for source in sources
            ]
            # `y` and `z` usually belong to a job or a table, and are not in the cache.
            for source in sources[1:]:
                ahead = emitter.index_pointer(source, index, itemsize, _PREFETCH_DISTANCE_BYTES)
                emitter.prefetch(ahead)
            result = emit_expression(emitter, coefficients, operands)
            emitter.store_vector(result, emitter.index_pointer(target, index, itemsize))


def _emit_linear(
    emitter: Emitter, coefficients: Sequence[ir.Value], operands: Sequence[ir.Value]
) -> ir.Value:
    """Return a·x + b·y + c·z, with as many terms as there are `operands`."""
    if not operands:
        return emitter.splat(0, coefficients[0].type.count)
    total = emitter.builder.fmul(coefficients[0], operands[0])
    for coefficient, operand in zip(coefficients[1:], operands[1:], strict=False):
        total = emitter.emit_multiply_add(coefficient, operand, total)
    return total


def _emit_add_squares(
    emitter: Emitter, coefficients: Sequence[ir.Value], operands: Sequence[ir.Value]
) -> ir.Value:
    """Return a·x + b·y²."""
    a, b, _ = coefficients
    x, y = operands
    return emitter.emit_multiply_add(emitter.builder.fmul(b, y), y, emitter.builder.fmul(a, x))


def _emit_divide_by_sqrt(
    emitter: Emitter, coefficients: Sequence[ir.Value], operands: Sequence[ir.Value]
) -> ir.Value:
    """Return a·x / (b·√y + c)."""
    a, b, c = coefficients
    x, y = operands
    numerator = emitter.builder.fmul(a, x)
    denominator = emitter.emit_multiply_add(b, emitter.call_intrinsic("sqrt", y), c)
    return emitter.builder.fdiv(numerator, denominator)


@cache
def compile_interpreter(dtype_name: str) -> tuple[llvm.ExecutionEngine, Callable[[int], None]]:
    """Return the engine that owns the machine code, and a function of a context's address."""
    module = ir.Module()
    _InterpreterEmitter(module, dtype_name).emit_function()
    execution_engine, address = compile_module(module, _FUNCTION_NAME)
    return execution_engine, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
