"""Bytecode scans: the names that code loads, the modules that it imports, and its checksum."""

import dis
import hashlib
import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

_GLOBAL_LOAD_OPNAMES = ("LOAD_GLOBAL", "LOAD_NAME")
_CELL_LOAD_OPNAMES = ("LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF")
_CONSTANT_LOAD_OPNAMES = ("LOAD_CONST", "LOAD_SMALL_INT")
_IGNORED_OPNAMES = ("EXTENDED_ARG", "NOP")
_COMMENT_DEPENDENT_NAMES = ("__firstlineno__", "__doc__")  # which the body of a class stores


class Lookup(NamedTuple):
    """An attribute access, or a subscript with a constant key."""

    key: Any
    is_attribute: bool

    def apply_to(self, owner: Any) -> Any:  # noqa: ANN401 (any object in the user's code)
        """Return the attribute or item `key` of `owner`."""
        return getattr(owner, self.key) if self.is_attribute else owner[self.key]

    def __str__(self) -> str:
        return f".{self.key}" if self.is_attribute else f"[{self.key!r}]"


class NameLoad(NamedTuple):
    """A load of a variable and the lookups that follow it, such as `args.rates["slow"]`."""

    name: str
    is_global: bool
    lookups: tuple[Lookup, ...]


def iter_name_loads(code: CodeType) -> Iterator[NameLoad]:
    """Yield the loads in `code` and its nested functions, except those for an attribute store."""
    for code_object in iter_code_objects(code):
        instructions = _get_instructions(code_object)
        for index, instruction in enumerate(instructions[:-1]):
            # A superinstruction loads two names. Lookups apply to the last, on top of the stack.
            *earlier_names, last_name = _get_loaded_names(instruction, code_object) or [None]
            yield from (NameLoad(name, False, ()) for name in earlier_names if name)
            if last_name and instructions[index + 1].opname != "STORE_ATTR":
                is_global = instruction.opname in _GLOBAL_LOAD_OPNAMES
                yield NameLoad(last_name, is_global, tuple(_iter_lookups(instructions, index + 1)))


def iter_imports(code: CodeType) -> Iterator[str]:
    """Yield the module names that `code` may import. Relative names keep their leading dots.

    `from a import b` yields both "a" and "a.b", because `b` may be a submodule.
    """
    for code_object in filter(_has_import, iter_code_objects(code)):
        instructions = _get_instructions(code_object)
        # IMPORT_NAME follows the loads of its level and of its from-list.
        for level, from_list, instruction in zip(
            instructions, instructions[1:], instructions[2:], strict=False
        ):
            if instruction.opname == "IMPORT_NAME":
                module_name = "." * level.argval + instruction.argval
                yield module_name
                separator = "." if instruction.argval else ""
                for name in from_list.argval or ():
                    yield f"{module_name}{separator}{name}"


def iter_absolute_imports(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield the names of `iter_imports`, with the relative ones resolved against `package`."""
    for name in iter_imports(code):
        with suppress(ImportError):  # Executing the statement reports it.
            yield importlib.util.resolve_name(name, package)


def compute_bytecode_checksum(code: CodeType) -> str:
    """Return a checksum of `code` that is independent of its file, line numbers and docstrings."""
    operations: list[tuple[str, object]] = []
    for instruction in _get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval in _COMMENT_DEPENDENT_NAMES:
            operations.pop()
        else:
            operations.append((instruction.opname, _describe_argument(instruction.argval)))
    signature = code.co_varnames, code.co_argcount, code.co_kwonlyargcount
    return hashlib.sha256(
        repr((signature, code.co_exceptiontable, operations)).encode()
    ).hexdigest()


def _describe_argument(value: object) -> object:
    if isinstance(value, CodeType):
        return compute_bytecode_checksum(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return getattr(value, "__name__", value)


def _has_import(code: CodeType) -> bool:
    return dis.opmap["IMPORT_NAME"] in code.co_code[::2]


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code objects nested in it, in pre-order."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname not in _IGNORED_OPNAMES
    ]


def _get_loaded_names(instruction: dis.Instruction, code: CodeType) -> list[str | None]:
    """Return the variables that `instruction` loads, with None for a cell passed to a closure."""
    if instruction.opname in (*_GLOBAL_LOAD_OPNAMES, *_CELL_LOAD_OPNAMES):
        return [instruction.argval]
    if "LOAD_FAST" not in instruction.opname:
        return []
    names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return [None if name in code.co_cellvars + code.co_freevars else name for name in names]


def _iter_lookups(instructions: list[dis.Instruction], index: int) -> Iterator[Lookup]:
    """Yield the chain of consecutive lookups that starts at `index`."""
    while index + 1 < len(instructions):
        current, following = instructions[index : index + 2]
        if current.opname == "LOAD_ATTR":
            yield Lookup(current.argval, is_attribute=True)
            index += 1
        elif current.opname in _CONSTANT_LOAD_OPNAMES and following.argrepr == "[]":
            yield Lookup(current.argval, is_attribute=False)
            index += 2
        elif current.opname == "COPY" and following.opname == "LOAD_ATTR":  # `stats.calls += 1`
            index += 1
        else:
            return
