"""Tracers for a function's numeric arguments, whose values may differ between calls.

Arithmetic among them is not compiled. The host repeats it for each call, with Python's operators on
the original objects, so integers stay exact and every type keeps its meaning.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple, NoReturn

import numpy as np

from des.engine.compiler.tracer import Tracer, UnsupportedOperationError

# The values of one scalar in a batch of calls. RNG keys form a uint64 array, which is faster.
type Column = Sequence[Any] | np.ndarray

_NUMBER_TYPES = (int, float, np.number, np.bool_)


class _Operation(NamedTuple):
    """A call of `function` on tracers and constants. A guard must return `expected`."""

    function: Callable[..., object]
    operands: Sequence[object]
    expected: bool | None = None


class ScalarTrace:
    """The operations on the numeric arguments of a function, in the order of execution.

    A comparison or a truth test returns the example's own `bool`, and becomes a guard: the trace is
    valid only for calls that give the same one.
    """

    def __init__(self, argument_count: int) -> None:
        self._argument_count = argument_count
        self._operations: list[_Operation] = []

    def record_operation(self, function: Callable[..., Any], *operands: object) -> Any:  # noqa: ANN401
        """Return a tracer or a `bool` for `function(*operands)`."""
        if any(isinstance(operand, Tracer) for operand in operands):
            return NotImplemented  # the vector's tracer records the operation
        examples = list(map(get_example, operands))
        try:
            if not all(isinstance(example, _NUMBER_TYPES) for example in examples):
                raise TypeError("an operand is not a number")
            result = function(*examples)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise UnsupportedOperationError(
                f"{function.__name__} of {examples} failed: {error}", code="unsupported_argument"
            ) from error
        if type(result) is bool:
            self._operations.append(_Operation(function, operands, result))
            return result
        self._operations.append(_Operation(function, operands))
        return ScalarTracer(self, self._argument_count + len(self._operations) - 1, result)

    def evaluate(self, arguments: Sequence[Column]) -> tuple[np.ndarray, list[Column]]:
        """Return the indices of the calls that pass all guards, and each tracer's column for them.

        Raises:
            ArithmeticError, TypeError, ValueError: If an operation does so for any of the calls.
        """
        columns = list(arguments)
        indices = np.arange(len(columns[0]))
        for function, operands, expected in self._operations:
            columns.append(_map_operation(function, operands, columns))
            if expected is not None:  # later operations may be undefined for the other calls
                is_passing = np.equal(columns[-1], expected)
                indices = indices[is_passing]
                selectors = is_passing.tolist()
                columns = [list(compress(column, selectors)) for column in columns]
        return indices, columns


def _map_operation(
    function: Callable[..., Any], operands: Sequence[object], columns: Sequence[Column]
) -> Column:
    """Return `function(*operands)` for each call."""
    values = [columns[x.index] if isinstance(x, ScalarTracer) else x for x in operands]
    if all(getattr(value, "dtype", None) == np.uint64 for value in values):
        column: np.ndarray = function(*values)
        return column
    iterables: list[Any] = [
        columns[x.index] if isinstance(x, ScalarTracer) else repeat(x) for x in operands
    ]
    return list(map(function, *iterables, strict=False))


def _define_operator(function: Callable[..., object]) -> Callable[..., Any]:
    return lambda self, *others: self.trace.record_operation(function, self, *others)


def _define_operator_pair(function: Callable[..., object]) -> tuple[Callable[..., Any], ...]:
    """Return the method for a binary operator, and its reflected method."""
    return (
        _define_operator(function),
        lambda self, other: self.trace.record_operation(function, other, self),
    )


class ScalarTracer:
    """A numeric argument, or the result of an operation on such. Like a number, it is immutable.

    Attributes:
        trace: The trace that records the operations on it.
        index: The index of its column: that of an argument, or one that follows those.
        example: Its value in the call that is being traced.
    """

    def __init__(self, trace: ScalarTrace, index: int, example: object) -> None:
        self.trace = trace
        self.index = index
        self.example = example

    __add__, __radd__ = _define_operator_pair(operator.add)
    __sub__, __rsub__ = _define_operator_pair(operator.sub)
    __mul__, __rmul__ = _define_operator_pair(operator.mul)
    __truediv__, __rtruediv__ = _define_operator_pair(operator.truediv)
    __floordiv__, __rfloordiv__ = _define_operator_pair(operator.floordiv)
    __mod__, __rmod__ = _define_operator_pair(operator.mod)
    __pow__, __rpow__ = _define_operator_pair(operator.pow)
    __and__, __rand__ = _define_operator_pair(operator.and_)
    __or__, __ror__ = _define_operator_pair(operator.or_)
    __xor__, __rxor__ = _define_operator_pair(operator.xor)
    __lshift__, __rlshift__ = _define_operator_pair(operator.lshift)
    __rshift__, __rrshift__ = _define_operator_pair(operator.rshift)
    __lt__ = _define_operator(operator.lt)
    __le__ = _define_operator(operator.le)
    __gt__ = _define_operator(operator.gt)
    __ge__ = _define_operator(operator.ge)
    __eq__ = _define_operator(operator.eq)
    __ne__ = _define_operator(operator.ne)
    __neg__ = _define_operator(operator.neg)
    __pos__ = _define_operator(operator.pos)
    __abs__ = _define_operator(operator.abs)
    __invert__ = _define_operator(operator.invert)
    __bool__ = _define_operator(operator.truth)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any) -> Any:  # noqa: ANN401
        if any(isinstance(operand, Tracer) for operand in inputs):
            return NotImplemented
        if method != "__call__" or kwargs or ufunc.nout != 1:
            self._reject_value_access()
        return self.trace.record_operation(ufunc, *inputs)

    def _reject_value_access(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedOperationError(
            "the value of a scalar argument is not known during tracing",
            code="traced_value_access",
        )

    __float__ = __int__ = __index__ = __round__ = __array__ = _reject_value_access
    __hash__ = __repr__ = __format__ = _reject_value_access


def get_example(value: object) -> Any:  # noqa: ANN401
    """Return the example value of a `ScalarTracer`, and any other `value` unchanged."""
    return value.example if isinstance(value, ScalarTracer) else value


def is_traced_type(value_type: type) -> bool:
    """Return whether an argument of this type is traced. Others, such as `bool`, are constants."""
    return value_type in (int, float) or issubclass(value_type, np.number)
