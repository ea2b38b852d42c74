"""A function of vectors and scalars, compiled for one run's vectors."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, count, repeat
from operator import eq, is_
from typing import Any, NamedTuple

import numpy as np

from des.engine.compiler.executable import Executable
from des.engine.compiler.function_jit.scalar_tracer import (
    Column,
    ScalarTrace,
    ScalarTracer,
    is_traced_type,
)
from des.engine.compiler.function_jit.vector_tracer import (
    VectorTraceBuilder,
    VectorTracer,
    is_in_range,
)
from des.engine.compiler.ir import Elementwise, Program, View
from des.engine.compiler.tracer import UnsupportedOperationError, translate_tracing_errors
from des.engine.compiler.verify import compile_program, is_numerically_close, verify_executable
from des.tape.tape import FunctionCall
from workloads.models.array_backend import ArrayBackend
from workloads.models.problem import Problem

# Added to the example's numbers for `_check_numbers_match_tracers`. They fit every integer type.
_PROBE_OFFSETS = (0, 3, 101)


class CallBatch(NamedTuple):
    """The arguments of an executable for some calls.

    Attributes:
        indices: The positions of those calls among the ones that were offered.
        slots: Their vectors, indexed by [argument][call].
        scalars: Their scalars, indexed likewise.
    """

    indices: np.ndarray
    slots: np.ndarray
    scalars: list[np.ndarray]


class CompiledFunction[E: Executable]:
    """The compiled form of the calls that take the same path through a function as an example.

    They have the example's types of numbers, its other constants, and its results of comparisons.

    Attributes:
        executable: Its arguments are the input vectors, the output vectors and then the scalars.
    """

    def __init__(self, executable_class: type[E], problem: Problem, example: FunctionCall) -> None:
        """Trace, compile and verify the function of `example`.

        Raises:
            UnsupportedOperationError: If any of those steps fails.
        """
        self._example = example
        self._array_backend = problem.array_backend
        self._vector_length = problem.parameter_count
        self._dtype = problem.dtype
        self._vector_count = example.is_vector.count(True) + len(example.outputs)
        self._is_traced = [
            not is_vector and is_traced_type(type(argument))
            for argument, is_vector in zip(example.arguments, example.is_vector, strict=True)
        ]
        self._scalar_trace = ScalarTrace(len(example.arguments))
        arguments = [
            ScalarTracer(self._scalar_trace, index, value) if self._is_traced[index] else value
            for index, value in enumerate(example.arguments)
        ]
        with translate_tracing_errors(), np.errstate(all="ignore"):
            builder = self._trace_function(arguments)
            self._scalar_arguments = builder.scalar_arguments
            program = builder.build_program(self._vector_count + len(self._scalar_arguments))
            self._check_numbers_match_tracers(program)
        # Equal programs may come from different functions, so no verdict is cached with them.
        self.executable = compile_program(executable_class, program)
        with translate_tracing_errors(), np.errstate(all="ignore"):
            verify_executable(self.executable, self._matches_function)

    def build_batch(self, calls: Sequence[FunctionCall]) -> CallBatch:
        """Return the arguments for those of `calls` that this compiled form computes.

        All `calls` must have the example's function, `is_vector` and number of outputs.
        """
        *_, arguments, outputs = zip(*calls, strict=True)
        columns = list(zip(*arguments, strict=True))
        slots = [*compress(columns, self._example.is_vector), *zip(*outputs, strict=True)]
        is_matching = self._match_constants(columns)
        if not is_matching.all():
            selectors = is_matching.tolist()
            columns = [tuple(compress(column, selectors)) for column in columns]
        with np.errstate(all="ignore"):
            positions, values = self._evaluate_scalars(columns)
            scalars = [
                column.astype(argument.dtype)
                for column, argument in zip(values, self._scalar_arguments, strict=True)
            ]
        indices = np.flatnonzero(is_matching)[positions]
        return CallBatch(indices, np.array(slots, np.int64)[:, indices], scalars)

    def _match_constants(self, columns: Sequence[Sequence[object]]) -> np.ndarray:
        """Return which calls have the example's types, and its values where they are not traced."""
        is_matching = np.ones(len(columns[0]), bool)
        for index, example in enumerate(self._example.arguments):
            if self._example.is_vector[index]:
                continue
            column = columns[index]
            if set(map(type, column)) != {type(example)}:  # rare, and the mask is slower to build
                is_matching &= list(map(is_, map(type, column), repeat(type(example))))
            if not self._is_traced[index]:
                is_matching &= list(map(eq, column, repeat(example)))
        return is_matching

    def _evaluate_scalars(
        self, arguments: Sequence[Sequence[object]]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the indices of the valid calls, and the program's scalars in full precision.

        `arguments` has a column for each argument. A call is not valid if it fails a guard, its
        arithmetic raises, or a NumPy scalar is out of range.
        """
        call_count = len(arguments[0])
        dtypes = [np.promote_types(x.dtype, np.uint64) for x in self._scalar_arguments]
        inputs: list[Column] = [
            np.array(column) if type(example) is np.uint64 else column
            for column, example in zip(arguments, self._example.arguments, strict=True)
        ]
        try:
            indices, columns = self._scalar_trace.evaluate(inputs)
            scalars = [
                np.array(columns[argument.tracer.index], dtype)
                for argument, dtype in zip(self._scalar_arguments, dtypes, strict=True)
            ]
        except ArithmeticError, TypeError, ValueError:
            if call_count <= 1:
                return np.zeros(0, int), [np.zeros(0, dtype) for dtype in dtypes]
            middle = call_count // 2  # bisect, to find the calls that raise
            first_indices, first = self._evaluate_scalars([x[:middle] for x in arguments])
            second_indices, second = self._evaluate_scalars([x[middle:] for x in arguments])
            indices = np.append(first_indices, second_indices + middle)
            return indices, list(map(np.append, first, second, strict=True))
        is_valid = np.ones(len(indices), bool)
        for (tracer, dtype), values in zip(self._scalar_arguments, scalars, strict=True):
            if isinstance(tracer.example, np.number) and dtype == self._dtype:
                is_valid &= is_in_range(values, dtype)
        return indices[is_valid], [values[is_valid] for values in scalars]

    def _trace_function(self, arguments: Sequence[object]) -> VectorTraceBuilder:
        """Call the function on `arguments`, with a tracer in place of each vector's slot."""
        builder = VectorTraceBuilder(self._dtype, self._vector_count)
        output_layout = np.empty(self._vector_length, self._dtype)
        input_layout = ArrayBackend().as_read_only(output_layout)
        argument_numbers = count(1)
        tracers = [
            builder.add_argument(next(argument_numbers), input_layout) if is_vector else argument
            for argument, is_vector in zip(arguments, self._example.is_vector, strict=True)
        ]
        for result in self._call_function(tracers):
            if not isinstance(result, VectorTracer) or result.shape != output_layout.shape:
                raise UnsupportedOperationError(
                    f"the function must return vectors of shape {output_layout.shape}",
                    code="invalid_result",
                )
            builder.add_argument(next(argument_numbers), output_layout)[...] = result
        return builder

    def _check_numbers_match_tracers(self, program: Program) -> None:
        """Raise unless tracing with real numbers gives `program`, with their values inserted.

        No tracer can intercept `type(x)` or `x is y`, so these would otherwise go unnoticed.
        """
        if not any(self._is_traced):
            return
        for offset in _PROBE_OFFSETS:
            arguments = [
                value + offset if is_traced else value
                for value, is_traced in zip(self._example.arguments, self._is_traced, strict=True)
            ]
            indices, scalars = self._evaluate_scalars([[value] for value in arguments])
            if len(indices) == 0:
                continue
            expected = self._trace_function(arguments).build_program(program.argument_count)
            if self._format_program(program, scalars) != self._format_program(expected, scalars):
                raise UnsupportedOperationError(
                    "the function treats tracers and numbers differently",
                    code="traced_value_access",
                )

    def _format_program(self, program: Program, scalars: Sequence[np.ndarray]) -> list[str]:
        """Return the text of each primitive, with `scalars` in place of the scalar arguments."""

        def insert_value(operand: View | float) -> View | float:
            if isinstance(operand, View) and operand.argument > self._vector_count:
                return float(scalars[operand.argument - self._vector_count - 1][0])
            return operand

        return [
            repr(replace(primitive, operands=tuple(map(insert_value, primitive.operands))))
            if isinstance(primitive, Elementwise)
            else repr(primitive.out)
            for primitive in program.primitives
        ]

    def _call_function(self, arguments: Sequence[object]) -> tuple[Any, ...]:
        """Call the Python function on arrays or tracers, and return its results as a tuple."""
        returned = self._example.function(*arguments)
        results = returned if isinstance(returned, tuple) else (returned,)
        output_count = len(self._example.outputs)
        if len(results) != output_count:
            raise UnsupportedOperationError(
                f"the function returned {len(results)} results, but outputs={output_count}",
                code="invalid_result",
            )
        return results

    def _matches_function(self, executable: E, seed: int) -> bool:
        """Return whether `executable` matches NumPy on the host, for random input vectors."""
        rng = np.random.default_rng(seed)
        example = self._example
        array_backend = self._array_backend
        indices, _, scalars = self.build_batch([example])
        if len(indices) == 0:
            return False
        arguments = [
            rng.standard_normal(self._vector_length, self._dtype) if is_vector else argument
            for argument, is_vector in zip(example.arguments, example.is_vector, strict=True)
        ]
        inputs = [array_backend.upload(x) for x in compress(arguments, example.is_vector)]
        shape = (self._vector_length,)
        outputs = [array_backend.empty(shape, self._dtype) for _ in example.outputs]
        executable(*inputs, *outputs, *map(array_backend.upload, scalars))
        return all(
            is_numerically_close(array_backend.download(actual), expected.astype(self._dtype))
            for actual, expected in zip(outputs, self._call_function(arguments), strict=True)
        )
