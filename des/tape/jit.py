"""`des.jit`, which marks a function as one that `server.apply` may defer and compile."""

from collections.abc import Callable
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, cast

_MARKER_ATTRIBUTE = "__des_jit__"


def jit[F: Callable[..., Any]](function: F) -> F:
    """Ask `server.apply` to compile `function`, for the CPU or the GPU.

    The contract is JAX's: `function` must be pure. Its result may depend only on its arguments and
    on values that stay constant during a run, such as options, and it must have no side effects.
    Its Python code may run later than the call of `server.apply`, on tracers in place of vectors
    and numbers, and any number of times. So pass every number that changes as an argument. If a
    global or an attribute that it reads changes, the run fails with an error that names it.

    The numbers keep Python's meaning, and results differ from those of a direct call only by
    rounding. A call that cannot be compiled, such as one that branches on a vector's values, runs
    as written.

    Args:
        function: A function or method, or any other callable, for `server.apply`.

    Returns:
        A marked copy of `function`. Calling it directly is the same as calling `function`.

    Raises:
        TypeError: If `function` is not callable.
    """
    if isinstance(function, staticmethod):
        return cast(F, staticmethod(jit(function.__func__)))
    marked: Callable[..., Any]
    if isinstance(function, FunctionType):
        # Unlike a wrapper, a copy costs nothing per call, and run ids see the function's own code.
        marked = FunctionType(
            function.__code__,
            function.__globals__,
            argdefs=function.__defaults__,
            closure=function.__closure__,
            kwdefaults=function.__kwdefaults__,
        )
        update_wrapper(marked, function)
        del vars(marked)["__wrapped__"]  # pickle cannot find the original under its name
    else:
        marked = partial(function)
    setattr(marked, _MARKER_ATTRIBUTE, True)
    return cast(F, marked)


def is_jitted(function: object) -> bool:
    """Return whether `function` is a result of `jit`, or a bound method or a `partial` of one."""
    if hasattr(function, _MARKER_ATTRIBUTE):
        return True
    return isinstance(function, partial) and is_jitted(function.func)
