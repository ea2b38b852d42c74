"""The implementation of `server.apply`, which decides when a user's function is called."""

from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType
from typing import Any, NoReturn

import numpy as np

from des.tape.errors import AlgorithmError
from des.tape.function_state import FunctionState
from des.tape.jit import is_jitted, jit
from des.tape.tape import MAX_STATE_CHECKS, FunctionCall, Tape
from des.tape.vectors import Vector, allocate_temporary

# Immutable, so a deferred call needs no copy of an argument of these types.
_SCALAR_TYPES = {int, float, bool, str, NoneType} | {
    np.dtype(code).type for code in "?efd" + np.typecodes["AllInteger"]
}

type _Function = Callable[..., Any]


class FunctionApplier:
    """Calls functions on vectors, with the result that a direct call would give at that moment.

    By default the tape is executed up to the call, and the function is called immediately. A jitted
    function is deferred instead, unless it has a mutable argument or reads a library's object. The
    variables that it reads must then never change.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        # For each jitted function: the callable to record, or None if it cannot be deferred, and
        # the check that its variables are unchanged, or None if it reads none.
        self._jitted: dict[_Function, tuple[_Function | None, Callable[[], None] | None]] = {}

    def apply_function(
        self, function: _Function, arguments: Sequence[object], output_count: int
    ) -> list[Vector]:
        """Return the `output_count` results of `function(*arguments)`, as temporaries."""
        tape = self._tape
        results = [allocate_temporary(tape) for _ in range(output_count)]
        deferred: _Function | None
        try:
            deferred, check_state = self._jitted[function]
        except KeyError, TypeError:  # it may be unhashable
            deferred, check_state = self._register_function(function)
        if check_state:
            check_state()

        is_vector = []
        operands: list[object] = []
        for argument in arguments:
            if isinstance(argument, Vector):
                is_vector.append(True)
                operands.append(argument.slot)
            else:
                is_vector.append(False)
                operands.append(argument)
                if type(argument) not in _SCALAR_TYPES:
                    deferred = None
        output_slots = [result.slot for result in results]
        if deferred:
            tape.record_call(FunctionCall(deferred, tuple(is_vector), operands, output_slots))
        elif tape.execute_call:
            checked = _ImmediateCall(tape, function, operands)
            tape.execute_call(FunctionCall(checked, tuple(is_vector), operands, output_slots))
        return results

    def _register_function(
        self, function: _Function
    ) -> tuple[_Function | None, Callable[[], None] | None]:
        """Return the entry of `_jitted` for a new `function`, and store it if that is jitted."""
        if not is_jitted(function):
            return None, None
        if len(self._jitted) >= MAX_STATE_CHECKS:  # an algorithm may create a closure for each call
            self._jitted.popitem()  # the oldest are the most likely to be reused
        state = FunctionState(function) if self._tape.is_recording else None
        if state is None or state.reaches_library_object:
            self._jitted[function] = None, None
        elif state.variables:
            check_state = partial(_check_unchanged, state)
            self._tape.state_checks.append(check_state)
            self._jitted[function] = jit(partial(_call_jitted, function, state)), check_state
        else:
            self._jitted[function] = function, None
        return self._jitted[function]


class _ImmediateCall:
    """Calls `function` for each run, and raises if it writes state or acts on the server."""

    def __init__(self, tape: Tape, function: _Function, constants: Sequence[object]) -> None:
        self._tape = tape
        self._function = function
        self._constants = constants
        self._state: FunctionState | None = None  # captured once the tape has been executed

    def __call__(self, *arguments: object) -> object:
        self._state = self._state or FunctionState(self._function, self._constants)
        position = self._tape.position
        try:
            return self._function(*arguments)
        finally:
            if name := self._state.find_write():
                raise create_write_error(name)
            if self._tape.position != position:
                raise create_write_error("self.server")


def create_write_error(name: str) -> AlgorithmError:
    """Return the error for a function that has modified the variable `name`."""
    return AlgorithmError(
        f"a function passed to server.apply modifies {name}. It is called once for each step "
        "size, and not at all when a run is replayed, so it cannot keep state. Keep vectors in a "
        "server.vector() or a table, pass them as arguments, and return their new values with "
        "`outputs`; update counters and draw random numbers outside the function",
        code="apply_writes_state",
        key=name,
    )


def _call_jitted(function: _Function, state: FunctionState, *arguments: object) -> object:
    _check_unchanged(state)
    result = function(*arguments)
    if name := state.find_write():
        _raise_state_changed(name)
    return result


def _check_unchanged(state: FunctionState) -> None:
    if name := state.find_change():
        _raise_state_changed(name)


def _raise_state_changed(name: str) -> NoReturn:
    raise AlgorithmError(
        f"{name} has changed, but a function under des.jit uses it. Such a function must be pure: "
        "it must modify nothing, and every value that changes must be an argument of server.apply",
        code="jit_state_changed",
        key=name,
    )
