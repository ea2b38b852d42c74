"""Symbolic handles on model-sized vectors, which record arithmetic on a tape and hold no values."""

import operator
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from des.tape.errors import AlgorithmError
from des.tape.tape import NO_SLOT, FunctionCall, Slot, Tape

_OPERATORS_BY_UFUNC: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
}


class Vector:
    """A model-sized vector, whose arithmetic is recorded and later executed for every step size.

    It supports `+` and `-` with another vector, and `*` and `/` with a number. The results expire
    when the algorithm's current callback returns.

    Raises:
        AlgorithmError: With the code `"vector_value_access"`, from any operation that needs the
            values or is not linear; with `"vector_expired"`, from any use of an expired vector.
    """

    __slots__ = ("_tape", "slot")

    def __init__(self, tape: Tape, slot: Slot) -> None:
        self._tape = tape
        self.slot = slot

    def _record_linear(self, a: float, other: Vector | None = None, b: float = 0.0) -> Vector:
        """Return the temporary a·self + b·other. `other` is required unless `b` is 0."""
        # `float` and `int` come first because the check for the abstract class is slow.
        if not isinstance(a, float | int | Real) or (b and not isinstance(other, Vector)):
            self._reject_value_access()
        result = allocate_temporary(self._tape)
        other_slot = NO_SLOT if other is None else other.slot
        self._tape.record_linear(result.slot, self.slot, float(a), other_slot, b)
        return result

    def __add__(self, other: Vector) -> Vector:
        return self._record_linear(1.0, other, 1.0)

    def __sub__(self, other: Vector) -> Vector:
        return self._record_linear(1.0, other, -1.0)

    def __mul__(self, factor: float) -> Vector:
        return self._record_linear(factor)

    def __truediv__(self, divisor: float) -> Vector:
        return self._record_linear(1 / divisor)

    def __neg__(self) -> Vector:
        return self._record_linear(-1.0)

    __rmul__ = __mul__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Vector:
        """Support NumPy's names for the operators above, and `numpy_scalar * vector`."""
        if ufunc not in _OPERATORS_BY_UFUNC or method != "__call__" or kwargs:
            self._reject_value_access()
        if not isinstance(inputs[0], Vector):
            if ufunc is not np.multiply:
                self._reject_value_access()
            return self._record_linear(inputs[0])
        result: Vector = _OPERATORS_BY_UFUNC[ufunc](*inputs)
        return result

    def _reject_value_access(self, *_: object, **__: object) -> NoReturn:
        raise AlgorithmError(
            "an algorithm cannot read or branch on the values of a vector: all step sizes share "
            "one timeline, and the arithmetic is deferred, or skipped in a timing-only run. Put "
            "nonlinear arithmetic in a function of arrays, and pass that to server.apply",
            code="vector_value_access",
        )

    __bool__ = __float__ = __int__ = __getitem__ = __iter__ = __array__ = _reject_value_access
    __abs__ = __pow__ = __matmul__ = __rtruediv__ = _reject_value_access
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _reject_value_access
    sum = max = min = any = all = dot = mean = _reject_value_access


class PersistentVector(Vector):
    """A mutable vector that starts at zero and never expires. Augmented assignments modify it."""

    __slots__ = ()

    def set(self, value: Vector, scale: float = 1.0) -> None:
        """Set this vector to `scale * value`.

        Args:
            value: The vector to copy.
            scale: The factor applied to `value`.

        Raises:
            AlgorithmError: If `value` has expired.
        """
        self._tape.record_linear(self.slot, value.slot, scale)

    def add(self, value: Vector, scale: float = 1.0) -> None:
        """Add `scale * value` to this vector.

        Args:
            value: The vector to add.
            scale: The factor applied to `value`.

        Raises:
            AlgorithmError: If `value` has expired.
        """
        self._tape.record_linear(self.slot, self.slot, 1.0, value.slot, scale)

    def clear(self) -> None:
        """Set this vector to zero."""
        self._tape.record_linear(self.slot)

    def __iadd__(self, value: Vector) -> PersistentVector:
        self.add(value)
        return self

    def __isub__(self, value: Vector) -> PersistentVector:
        self.add(value, -1.0)
        return self

    def __imul__(self, factor: float) -> PersistentVector:
        self.set(self, factor)
        return self

    def __itruediv__(self, divisor: float) -> PersistentVector:
        self.set(self, 1 / divisor)
        return self


class _ExpiredVector(Vector):
    """The class that a vector is given when it expires, so that valid vectors need no check."""

    __slots__ = ()

    @property
    def slot(self) -> NoReturn:  # type: ignore[override]
        raise AlgorithmError(
            "this vector has expired: it lasted only until the method that created it returned. "
            "To keep a value, create saved = server.vector() once and call saved.set(value), or "
            "use a table",
            code="vector_expired",
        )


def borrow_vector(tape: Tape, slot: Slot) -> Vector:
    """Return a vector for `slot` that expires with the current callback, and does not own it."""
    vector = Vector(tape, slot)
    tape.temporaries.append(vector)
    return vector


def allocate_temporary(tape: Tape) -> Vector:
    """Return a vector in a new slot, which is released when the current callback returns."""
    vector = Vector(tape, tape.allocate_slot())
    tape.temporaries.append(vector)  # `borrow_vector`, inlined because this runs for most jobs
    tape.defer_release(vector.slot)
    return vector


def expire_temporaries(tape: Tape) -> None:
    """Expire the vectors and release the slots in `tape.temporaries`."""
    for temporary in tape.temporaries:
        if type(temporary) is int:
            tape.release_slot(temporary)
        else:
            temporary.__class__ = _ExpiredVector
    tape.temporaries.clear()


def defer_call(function: Callable[..., Any], first: Vector, *others: object) -> Vector:
    """Record `function(first, *others)` for the engine to call later, and return its result.

    This is for the simulator's own functions. Unlike `server.apply`, it guards against no change of
    the state that `function` reads or writes.
    """
    tape = first._tape  # noqa: SLF001 (this module owns the class)
    arguments = first, *others
    is_vector = tuple(isinstance(argument, Vector) for argument in arguments)
    operands = [
        argument.slot if isinstance(argument, Vector) else argument for argument in arguments
    ]
    result = allocate_temporary(tape)
    tape.record_call(FunctionCall(function, is_vector, operands, [result.slot]))
    return result
