"""Checksums of arbitrary values that, unlike pickled bytes, are the same in every process.

Result directories store them, so the text that is hashed must not change.
"""

import copyreg
import hashlib
import io
import os
import random
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from types import CodeType, FunctionType, LazyImportType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from workloads.plugins.bytecode import compute_bytecode_checksum
from workloads.plugins.module_source import PLUGIN_MODULE_PREFIX, is_user_module

# These are plain unions, not `type` statements, because `isinstance` needs them.
Scalar = int | float | complex | str | bytes | np.generic | None
Definition = type | FunctionType | ModuleType | LazyImportType

CHECKSUM_PREFIX = "#"
UNHASHABLE_PREFIX = "?"

_CYCLE_PLACEHOLDER = "a cycle"
_PICKLE_PROTOCOL = 4
_CHECKSUM_LENGTH = 12
_SINK_MODULE_PATTERN = re.compile(
    r"(logging|loguru|structlog|tqdm|rich|matplotlib|tensorboardX?|torch\.utils\.tensorboard"
    r"|_?thread(ing)?|_?queue|multiprocessing\.synchronize|filelock)(\.|$)"
)


class _UnhashableValueError(Exception):
    """A value cannot be hashed. The message is the name of its type."""


def is_sink(value: object) -> bool:
    """Return whether `value` is a logger, progress bar, lock or output file, which is no input."""
    if isinstance(value, io.IOBase):
        return value.closed or value.writable()
    value_type = type(value)
    if value_type.__module__ == "_csv" and value_type.__name__ == "writer":
        return True
    return any(_SINK_MODULE_PATTERN.match(str(base.__module__)) for base in value_type.__mro__)


def _compute_text_checksum(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:_CHECKSUM_LENGTH]


def get_closure_values(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            values[name] = cell.cell_contents
    return values


def compute_shallow_checksum(value: object) -> str:
    """Return the checksum of `value`, without the members and globals of the code that it holds."""

    def describe_definition(definition: Definition) -> object:
        name = getattr(definition, "__qualname__", getattr(definition, "__name__", None))
        names = [str(item) for item in (getattr(definition, "__module__", None), name)]
        names = [item for item in names if not item.startswith(PLUGIN_MODULE_PREFIX)]
        if not isinstance(definition, FunctionType):
            return names
        defaults = definition.__defaults__, definition.__kwdefaults__
        parts = [definition.__code__, defaults, get_closure_values(definition)]
        return names, hasher.hash_value(parts)

    hasher = ValueHasher(describe_definition, None)
    return hasher.compute_checksum(value)


class ValueHasher:
    """Hashes values recursively, with memoization.

    Args:
        describe_definition: Returns what to hash for a function, class or module.
        base_directory: Paths inside it are hashed as relative paths, so that it can be moved.

    Attributes:
        strings: The strings that it has hashed.
    """

    def __init__(
        self, describe_definition: Callable[[Definition], object], base_directory: str | None
    ) -> None:
        self.strings: set[str] = set()
        self._describe_definition = describe_definition
        self._base_directory = base_directory
        # Each entry keeps its value alive, so that no other object can reuse the id.
        self._memo: dict[int, tuple[object, str]] = {}

    def compute_checksum(self, value: object) -> str:
        """Return `CHECKSUM_PREFIX` and a checksum, or `UNHASHABLE_PREFIX` and a type's name."""
        try:
            return CHECKSUM_PREFIX + _compute_text_checksum(self.hash_value(value))
        except Exception as error:
            type_name = error if isinstance(error, _UnhashableValueError) else type(value).__name__
            # The random suffix makes it differ from every other checksum.
            return f"{UNHASHABLE_PREFIX}{type_name} {uuid.uuid4().hex[:8]}"

    def hash_value(self, value: object) -> str:
        """Return the `repr` of a scalar or path, and a checksum of any other `value`."""
        if isinstance(value, PurePath) or type(value) is str:
            self.strings.add(str(value))
            return repr(self._make_relative(str(value)))
        if isinstance(value, Scalar):
            return repr(value)
        if id(value) not in self._memo:
            self._memo[id(value)] = value, _CYCLE_PLACEHOLDER
            try:
                text = repr(self._describe_value(value))
            except BaseException:
                del self._memo[id(value)]
                raise
            self._memo[id(value)] = value, _compute_text_checksum(text)
        return self._memo[id(value)][1]

    def _make_relative(self, text: str) -> str:
        directory = self._base_directory
        if directory and (text + os.sep).startswith(directory + os.sep):
            return text.replace(directory, ".", 1)
        return text

    def _hash_items(self, values: Iterable[object]) -> list[str]:
        return [self.hash_value(value) for value in values]

    def _describe_value(self, value: object) -> object:
        """Return the structure whose `repr` is hashed for a non-scalar `value`."""
        # Types are compared exactly, because a subclass may have more state.
        if type(value) is list or type(value) is tuple:
            return self._hash_items(value)
        if type(value) is set or type(value) is frozenset:
            return sorted(self._hash_items(value))
        if type(value) is dict or type(value) is MappingProxyType:
            return self._hash_items(value), self._hash_items(value.values())
        if isinstance(value, Definition):
            return self._describe_definition(value)
        if type(value) is CodeType:
            return compute_bytecode_checksum(value)
        if is_process_local(value):
            return type(value).__name__
        if description := _describe_array(value):
            return description
        return self._hash_items(_unwrap_callable(value) or _reduce_value(value))


def _describe_array(value: Any) -> tuple[object, ...] | None:  # noqa: ANN401 (torch is optional)
    """Return the shape, dtype and content hash of an array or tensor, and None for other values."""
    torch = sys.modules.get("torch")
    if torch and torch.is_tensor(value):
        elements = value.detach().to_dense().resolve_conj().cpu().contiguous().reshape(-1)
        tensor_bytes = elements.view(torch.uint8).numpy()
        return value.shape, value.dtype, value.requires_grad, _describe_array(tensor_bytes)
    if type(value) not in (np.ndarray, np.memmap) or value.dtype.hasobject:
        return None
    array_bytes = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return value.shape, value.dtype, hashlib.sha256(array_bytes.data).hexdigest()


def is_process_local(value: object) -> bool:
    """Return whether each process has its own `value`, which is neither hashed nor sent.

    A plug-in reaches a global generator through a bound method, as with `from random import gauss`.
    """
    generators = [getattr(method, "__self__", None) for method in (random.seed, np.random.rand)]
    is_singleton = any(value is item for item in (os.environ, *generators))
    return is_singleton or type(value) is object or is_sink(value)


def _unwrap_callable(value: object) -> list[object]:
    """Return what a method, descriptor or decorator calls, without state such as a cache."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    module_name = type(value).__module__
    if is_user_module(module_name, getattr(sys.modules.get(module_name), "__file__", None)):
        return []  # The attributes of a user's decorator may affect its result.
    attributes = getattr(value, "__dict__", {})
    return [attributes["__wrapped__"]] if "__wrapped__" in attributes else []


def _reduce_value(value: object) -> list[object]:
    """Return the components from which pickle would reconstruct `value`."""
    try:
        reducer: Callable[[Any], Any] | None = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:
        raise _UnhashableValueError(type(value).__name__) from None
    if isinstance(reduced, str):  # the name of a global
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
