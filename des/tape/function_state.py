"""Detects changes of the Python state that a function for `server.apply` can reach.

The search starts at the function and its arguments. It follows closures, defaults, containers, and
the globals and attributes that the user's code names. It does not enter the code of libraries.
"""

import dis
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    LazyImportType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    *("des", "workloads", "numpy", "scipy", "pandas", "sklearn", "torch", "cupy", "jax", "numba")
}
_CONSTANT_TYPES = (
    *(int, float, str, NoneType, range, slice, Enum, LazyImportType, MemberDescriptorType),
    *(np.generic, np.dtype, np.ufunc, type(np.sum)),
)
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
# The attributes that hold what a callable or a descriptor calls.
_WRAPPED_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    partial: ("func", "args"),
}


class _Variable(NamedTuple):
    """A mutable location: `key` in `owner`, or the contents of `owner` if `key` is None."""

    name: str
    owner: object
    key: str | None
    read: Callable[[], object]
    is_same: Callable[[Any, Any], bool] = operator.is_


# The values that functions have written, by id(owner) and key. A global outlives its failed run, so
# a function that sets it only once would otherwise pass on a retry, with the other run's value.
_written_values: dict[tuple[int, str | None], tuple[_Variable, object]] = {}


class FunctionState:
    """The variables that `function` and its constant `arguments` can reach, with their values now.

    Attributes:
        variables: The variables, each under its shortest name.
        reaches_library_object: Whether it reaches an object whose state is not all in `variables`,
            such as the server.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[object] = ()) -> None:
        roots = [("self", function), *((f"argument {i}", x) for i, x in enumerate(arguments, 1))]
        self._names = {"__call__"}
        name_count = 0
        while name_count < len(self._names):  # a function that is found late may name more
            name_count = len(self._names)
            self.variables: list[_Variable] = []
            self.reaches_library_object = False
            self._queue: deque[tuple[str, Any]] = deque(roots)
            visited = {}  # the values are kept, so that their ids stay unique
            while self._queue:
                name, value = self._queue.popleft()
                if not isinstance(value, _CONSTANT_TYPES) and id(value) not in visited:
                    visited[id(value)] = value
                    self._visit_value(name, value)
        self._values = [variable.read() for variable in self.variables]

    def find_change(self) -> str | None:
        """Return the name of a variable that has changed since the constructor ran, or None."""
        for variable, value in zip(self.variables, self._values, strict=True):
            if not variable.is_same(variable.read(), value):
                return variable.name
        return None

    def find_write(self) -> str | None:
        """Return the name of a variable that a call has written, now or in an earlier run."""
        written_name = None
        for variable, value in zip(self.variables, self._values, strict=True):
            location = id(variable.owner), variable.key
            current = variable.read()
            if not variable.is_same(current, value):
                written_name = written_name or variable.name
                if not isinstance(variable.owner, _GENERATOR_TYPES):  # a retry draws again
                    _written_values[location] = variable, current
            elif location in _written_values and variable.is_same(
                current, _written_values[location][1]
            ):
                written_name = written_name or variable.name
        return written_name

    def _visit_value(self, name: str, value: Any) -> None:  # noqa: ANN401 (any object)
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif type(value) in _WRAPPED_ATTRIBUTES:
            self._queue += [(name, getattr(value, key)) for key in _WRAPPED_ATTRIBUTES[type(value)]]
            self._queue += getattr(value, "keywords", {}).items()
        elif isinstance(value, (np.ndarray, *_GENERATOR_TYPES)):
            serialize = partial(pickle.dumps, value)
            self.variables.append(_Variable(name, value, None, serialize, operator.eq))
        elif isinstance(value, dict | list | deque | set | tuple):
            if not isinstance(value, tuple):
                read = partial(_list_items, value)
                self.variables.append(_Variable(name, value, None, read, _has_same_items))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            self._queue += [
                (f"{name}[{key!r}]", x) for key, x in items if not isinstance(x, _CONSTANT_TYPES)
            ]
        elif isinstance(value, type):
            for base in value.__mro__:
                if not _is_library(base.__module__):
                    self._add_bindings(f"{base.__name__}.", base, vars(base), self._names)
        elif isinstance(value, ModuleType) and _is_library(value.__name__):
            self._queue += [  # these lead to global generators, as in `np.random.normal`
                (value.__name__, member)
                for member in map(vars(value).get, self._names)
                if isinstance(member, ModuleType | MethodType | BuiltinMethodType)
            ]
        else:
            self._visit_instance(name, value)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add_binding(_Variable(name, cell, None, partial(_read_cell, cell)))
        namespace = function.__globals__
        if not _is_library(namespace.get("__name__")):
            names, global_names = _collect_names(code)
            self._names |= names
            self._add_bindings("", namespace, namespace, global_names)
            parameter_names = reversed(code.co_varnames[: code.co_argcount])
            self._queue += zip(parameter_names, reversed(function.__defaults__ or ()), strict=False)
            self._queue += (function.__kwdefaults__ or {}).items()
            attributes = vars(function)
            self._add_bindings(f"{function.__name__}.", function, attributes, names & {*attributes})

    def _visit_instance(self, name: str, instance: object) -> None:
        cls = type(instance)
        if _is_library(cls.__module__) and cls not in (ModuleType, SimpleNamespace):
            self.reaches_library_object = True
        namespace = getattr(instance, "__dict__", {})
        for key in sorted(self._names):
            descriptor = getattr(cls, key, None)
            if isinstance(descriptor, MemberDescriptorType):  # one of `__slots__`
                read = partial(getattr, instance, key, None)
                self._add_binding(_Variable(f"{name}.{key}", instance, key, read))
            elif key in namespace or not isinstance(descriptor, cached_property):
                self._add_bindings(f"{name}.", instance, namespace, [key])
        self._queue.append((name, cls))

    def _add_bindings(
        self, prefix: str, owner: object, namespace: Mapping[str, object], keys: Iterable[str]
    ) -> None:
        for key in sorted(keys):
            self._add_binding(_Variable(prefix + key, owner, key, partial(namespace.get, key)))

    def _add_binding(self, variable: _Variable) -> None:
        value = variable.read()
        if not isinstance(value, ModuleType | LazyImportType):  # an import is constant
            self.variables.append(variable)
        self._queue.append((variable.name, value))


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARY_PACKAGES


@lru_cache(256)
def _collect_names(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the names and strings in `code` and in nested code, and the globals among them."""
    names = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
    global_names = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested_names, nested_global_names = _collect_names(constant)
            names |= nested_names
            global_names |= nested_global_names
    return names, global_names


def _read_cell(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the cell is empty
        return None


def _list_items(container: Iterable[object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _has_same_items(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second, strict=True))
