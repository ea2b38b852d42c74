"""A static scan of a plug-in's code that records every value of the user's that it may read.

It imports nothing, and does not follow references into installed libraries.
"""

import dataclasses
import inspect
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property, reduce
from pathlib import Path
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    LazyImportType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from workloads.plugins import bytecode, module_source, plugin_source
from workloads.plugins.bytecode import Lookup, NameLoad
from workloads.plugins.module_source import ModuleSource
from workloads.plugins.value_checksum import (
    Definition,
    Scalar,
    ValueHasher,
    get_closure_values,
    is_process_local,
)

_BUILTIN_DATA_TYPES = (Scalar, np.ndarray, list, tuple, dict, set, frozenset, Path)
_ENVIRONMENT_ACCESSORS = {"environ", "getenv", "expandvars"}
_MODULE_NAME_PATTERN = re.compile(r"\w+(\.\w+)*")
_VARIABLE_NAME_PATTERN = re.compile(r"(?a)(?:^|(?<=\$)|(?<=\$\{))_*[A-Za-z]\w*(?![ \w])")

type Namespace = Mapping[str, Any]  # the globals of a module


class ValueLocation(NamedTuple):
    """A module's name and file, and the lookups that lead from that module to a value."""

    module_name: str
    file: str
    lookups: tuple[Lookup, ...]

    def __str__(self) -> str:
        name = self.module_name
        if name.startswith(module_source.PLUGIN_MODULE_PREFIX):
            name = Path(self.file).stem
        return name + "".join(map(str, self.lookups))


class DependencyScanner:
    """Scans `roots` on construction, following their references through the user's modules.

    Args:
        roots: The plug-in's class or function and the values that it is given, by qualified name.
        hashed_sources: The modules that the checksum of its code covers.
        strings: Its options that are strings, which may name environment variables.
        base_directory: Paths inside it are recorded as relative paths.

    Attributes:
        values: A number or a checksum for each qualified expression, such as `train.args.scale`.
        module_values: What it reads from the user's modules and classes, outside a script.
        module_names: The user's modules that it refers to, loaded or not.
        deferred_imports: Those that are imported by a function's body or a `lazy import`.
        edited_files: The files whose loaded code differs from their content.
        variable_names: The names or prefixes of the environment variables that it may read.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        hashed_sources: Collection[ModuleSource],
        strings: Iterable[str],
        base_directory: str | None,
    ) -> None:
        self.values: dict[str, str] = {}
        self.module_values: dict[ValueLocation, object] = {}
        self.module_names: set[str] = set()
        self.deferred_imports: set[str] = set()
        self.edited_files: set[Path] = set()
        self.variable_names: set[str] = set()
        self._hashed_sources = set(hashed_sources)
        self._hasher = ValueHasher(self._scan_definition, base_directory)
        self._hasher.strings.update(strings)
        self._sources: dict[object, ModuleSource | None] = {}  # by file
        self._reads_environment = False
        self._scanned_methods: set[tuple[int, int]] = set()  # ids of the function and of `self`

        for name, value in roots.items():
            self._record_value(name, value)
        if self._reads_environment:
            self.variable_names = _find_variable_names(self._hasher.strings)
            for name, text in select_variables(self.variable_names).items():
                self._record_value(f"${name}", text)

    def _record_value(self, name: str, value: object) -> None:
        if _is_flat_record(value):  # record each field, so that a message can name a changed one
            for field, item in vars(value).items():
                self._record_value(f"{name}.{field}", item)
            value = type(value)
        is_number = type(value) in (int, float, bool, type(None))
        text = repr(value) if is_number else self._hasher.compute_checksum(value)
        # One name can have several values, as in two closures of the same function.
        while self.values.setdefault(name, text) != text:
            name += "'"

    def _record_module_value(self, namespace: Namespace, path: str, value: object) -> None:
        """Add `value`, which is at the dotted `path` in a module, to `module_values`."""
        is_sent = not (isinstance(value, LazyImportType) or is_process_local(value))
        if is_sent and self._get_source(namespace):
            lookups = tuple(
                Lookup(int(key), False) if key.isdecimal() else Lookup(key, True)
                for key in path.split(".")
            )
            location = ValueLocation(namespace["__name__"], namespace["__file__"], lookups)
            self.module_values[location] = value

    def _record_member(self, owner: object, key: str, value: object) -> None:
        """Add `value` to `module_values` if `owner` is a user's module or class."""
        if isinstance(owner, type | ModuleType) and (namespace := _get_user_namespace(owner)):
            if isinstance(owner, ModuleType):
                self._record_module_value(namespace, key, value)
            elif path := _find_path(owner, namespace):
                self._record_module_value(namespace, f"{path}.{key}", value)

    def _get_source(self, namespace: Namespace) -> ModuleSource | None:
        file = namespace.get("__file__"), namespace.get("__name__")
        if file not in self._sources:
            self._sources[file] = module_source.read_module_source(namespace)
        if self._sources[file]:
            self.module_names.add(namespace["__name__"])
        return self._sources[file]

    def _scan_definition(self, definition: Definition) -> object:
        """Scan a function, class or module if it is the user's, and return what to hash for it."""
        if isinstance(definition, LazyImportType):  # Only its `repr` has the name.
            imported_name = repr(definition).split("'")[1]
            self._scan_import(imported_name)
            return imported_name
        namespace = _get_user_namespace(definition)
        if namespace is None:
            return self._scan_library_definition(definition)
        source = self._get_source(namespace)
        if isinstance(definition, FunctionType):
            return self._scan_function(definition, {})
        prefix = namespace["__name__"]
        if isinstance(definition, type):
            prefix += f".{definition.__qualname__}"
        for key, member in list(vars(definition).items()):
            is_dunder_data = key.startswith("__") and not isinstance(member, FunctionType)
            if not is_dunder_data and key != "_abc_impl" and not key.startswith("__annotate"):
                self._record_value(f"{prefix}.{key}", member)
                self._record_member(definition, key, member)
        if isinstance(definition, ModuleType):
            return definition.__name__
        if source and not _has_all_methods(definition, source):
            self.edited_files.add(source.path)
        return definition.__qualname__, self._hasher.hash_value(definition.__bases__)

    def _scan_library_definition(self, definition: type | FunctionType | ModuleType) -> object:
        """Return a library object's name, and for a function the values that it wraps."""
        self._reads_environment |= definition.__name__ in _ENVIRONMENT_ACCESSORS
        package = str(getattr(definition, "__module__", "")).partition(".")[0]
        if not isinstance(definition, FunctionType):
            return package, definition.__name__
        if wrapped := vars(definition).get("__wrapped__"):
            return self._hasher.hash_value(wrapped)
        return package, definition.__name__, self._hasher.hash_value(get_closure_values(definition))

    def _scan_import(self, name: str) -> None:
        """Record the source of a deferred import, and the module's values if it is loaded."""
        if name in self.deferred_imports:
            return
        self.deferred_imports.add(name)
        for module_name, source in plugin_source.read_imported_sources([name]).items():
            self.module_names.add(module_name)
            if source not in self._hashed_sources:
                checksum = module_source.compute_code_checksum([source])
                self._record_value(f"import {module_name}", checksum)
            if _uses_environment(module_source.compile_source(source)):
                self._record_strings(module_source.compile_source(source))
        module = sys.modules.get(name) or sys.modules.get(name.rpartition(".")[0])
        if module and _get_user_namespace(module):
            self._record_value(module.__name__, module)

    def _scan_function(self, function: FunctionType, bound_arguments: Namespace) -> object:
        """Record the values that a user's `function` loads, and return what to hash for it."""
        code = function.__code__
        namespace = function.__globals__
        local_values = get_closure_values(function) | dict(bound_arguments)
        for load in bytecode.iter_name_loads(code):
            scope = namespace if load.is_global else local_values
            if load.name in scope:
                self._record_load(f"{namespace['__name__']}.{load.name}", scope[load.name], load)
                if load.is_global:
                    self._record_module_value(namespace, load.name, scope[load.name])
        for name in bytecode.iter_absolute_imports(code, namespace.get("__package__")):
            self._scan_import(name)
        source = self._get_source(namespace)
        if source and "globals" in code.co_names and namespace["__name__"] in sys.modules:
            self._hasher.hash_value(sys.modules[namespace["__name__"]])  # This scans all of it.
        if "import_module" in code.co_names:
            for name in sorted(filter(_MODULE_NAME_PATTERN.fullmatch, _list_strings(code))):
                self._scan_import(name)
        self._record_strings(code)
        self._record_function_state(function)
        body = self._describe_body(code, source)
        return self._hasher.hash_value([body, function.__defaults__, function.__kwdefaults__])

    def _record_function_state(self, function: FunctionType) -> None:
        """Record what `function` got when it was defined, since it is pickled by name."""
        namespace = vars(sys.modules.get(function.__module__) or sys)
        function_path = _find_path(function, namespace)
        if not function_path:
            return
        names = ("__code__", "__defaults__", "__kwdefaults__", "__dict__")
        state = {name: getattr(function, name) for name in names}
        for name, value in get_closure_values(function).items():
            state[f"__closure__.{function.__code__.co_freevars.index(name)}.cell_contents"] = value
        for path, value in state.items():
            self._record_module_value(namespace, f"{function_path}.{path}", value)

    def _describe_body(self, code: CodeType, source: ModuleSource | None) -> object:
        """Return `code`, or its position if the source is hashed: bytecode depends on Python."""
        if code.co_qualname.startswith("__create_fn__"):  # `dataclasses` generated it
            return code.co_name
        if source is None or code.co_filename.startswith("<"):
            return code
        candidates = _group_code_by_name(source).get(code.co_qualname, [])
        checksums = [bytecode.compute_bytecode_checksum(candidate) for candidate in candidates]
        checksum = bytecode.compute_bytecode_checksum(code)
        if checksum not in checksums:
            self.edited_files.add(source.path)
        elif source in self._hashed_sources:
            return code.co_qualname, checksums.index(checksum)
        return code

    def _record_strings(self, code: CodeType) -> None:
        self._reads_environment |= _uses_environment(code)
        self._hasher.strings |= _list_strings(code)

    def _record_load(self, name: str, value: object, load: NameLoad) -> None:
        """Apply as many lookups of `load` to `value` as possible, and record the result."""
        for lookup in load.lookups:
            if value is sys and lookup.key == "argv":
                name, value = "sys.argv", sys.argv
                continue
            is_library_code = isinstance(value, Definition) and not _get_user_namespace(value)
            if is_library_code or isinstance(value, np.ndarray) or is_process_local(value):
                break
            try:
                member = _apply_lookup(value, lookup)
            except Exception:  # it is assigned later, or this code is never reached
                break
            if isinstance(member, BuiltinMethodType) and member.__self__ is value:
                break  # for `items.append`, record `items`
            if isinstance(value, ModuleType):
                self._record_member(value, lookup.key, member)
                name = value.__name__
            elif isinstance(value, type) and lookup.is_attribute:
                owner = next((base for base in value.__mro__ if lookup.key in vars(base)), None)
                self._record_member(owner, lookup.key, owner and vars(owner)[lookup.key])
            name = f"{name}{lookup}"
            value = member
            if isinstance(value, MethodType):
                break
        self._reads_environment |= value is os.environ
        if isinstance(value, MethodType) and self._try_scan_method(value):
            value = value.__func__
        self._record_value(name, value)

    def _try_scan_method(self, method: MethodType) -> bool:
        """Scan a user's `method` with `self` bound, so that only the attributes it loads count.

        Return False if that is not possible.
        """
        function = method.__func__
        if not (isinstance(function, FunctionType) and _get_user_namespace(function)):
            return False
        code = function.__code__
        calls_super = "__class__" in code.co_freevars  # which passes `self` on without a load
        if not code.co_argcount or calls_super:
            return False
        key = id(function), id(method.__self__)
        if key not in self._scanned_methods:
            self._scanned_methods.add(key)
            self._scan_function(function, {code.co_varnames[0]: method.__self__})
        return True


def select_variables(names: Collection[str]) -> dict[str, str]:
    """Return the environment variables in `names`, where a name that ends in `_` is a prefix."""
    prefixes = tuple(name for name in names if name.endswith("_"))
    return {
        name: text
        for name, text in sorted(os.environ.items())
        if name in names or name.startswith(prefixes)
    }


def find_import_time_variables(source: ModuleSource) -> set[str]:
    """Return the names of the environment variables that executing `source` may read."""
    code = module_source.compile_source(source)
    return _find_variable_names(_list_strings(code)) if _uses_environment(code) else set()


def _find_variable_names(strings: Iterable[str]) -> set[str]:
    return {name for text in strings for name in _VARIABLE_NAME_PATTERN.findall(text)}


def _uses_environment(code: CodeType) -> bool:
    return any(
        _ENVIRONMENT_ACCESSORS & {*item.co_names} for item in bytecode.iter_code_objects(code)
    )


def _list_strings(code: CodeType) -> set[str]:
    """Return the string constants of `code`, including those in tuples, but no docstring."""
    strings = set()
    for item in bytecode.iter_code_objects(code):
        first_index = 1 if item.co_flags & inspect.CO_HAS_DOCSTRING else 0
        for constant in item.co_consts[first_index:]:
            items = constant if isinstance(constant, tuple | frozenset) else [constant]
            strings |= {text for text in items if isinstance(text, str)}
    return strings


@cache
def _group_code_by_name(source: ModuleSource) -> dict[str, list[CodeType]]:
    groups: dict[str, list[CodeType]] = {}
    for code in bytecode.iter_code_objects(module_source.compile_source(source)):
        groups.setdefault(code.co_qualname, []).append(code)
    return groups


def _has_all_methods(definition: type, source: ModuleSource) -> bool:
    """Return whether `source` defines the class without a public method that `definition` lacks."""
    method_names = [
        {item.co_name for item in body.co_consts if isinstance(item, CodeType)}
        for body in _group_code_by_name(source).get(definition.__qualname__, [])
    ]
    return not method_names or any(
        all(name in vars(definition) or not name[0].isalpha() for name in names)
        for names in method_names
    )


def _find_path(definition: type | FunctionType, namespace: Namespace) -> str | None:
    """Return the dotted path from `namespace` to `definition`, through any decorators, or None."""
    path = definition.__qualname__
    first_name, *names = path.split(".")
    with suppress(KeyError, AttributeError, TypeError):
        value = reduce(getattr, names, namespace[first_name])
        while value is not definition:
            name = "__func__" if isinstance(value, MethodType) else "__wrapped__"
            value = value.__func__ if isinstance(value, MethodType) else vars(value)[name]
            path += f".{name}"
        return path
    return None


def _get_user_namespace(definition: Definition) -> Namespace | None:
    """Return the globals of the module that is or contains `definition`, if that is the user's."""
    if isinstance(definition, LazyImportType):
        return None
    if isinstance(definition, FunctionType):
        namespace = definition.__globals__
    elif isinstance(definition, ModuleType):
        namespace = vars(definition)
    else:
        module = sys.modules.get(definition.__module__)
        namespace = vars(module) if module else {"__name__": definition.__module__}
    name = namespace.get("__name__")
    # A namespace package has a search path but no file.
    file = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    return namespace if name and module_source.is_user_module(name, file) else None


def _apply_lookup(owner: Any, lookup: Lookup) -> object:  # noqa: ANN401 (any object in the user's code)
    """Apply `lookup` without side effects. A user's property is returned as a bound method."""
    if isinstance(owner, ModuleType):  # `getattr` would execute a lazy import.
        return vars(owner)[lookup.key]
    if not lookup.is_attribute:
        has_default = isinstance(owner, dict) and hasattr(owner, "__missing__")
        return lookup.apply_to(owner.copy() if has_default else owner)
    descriptor = inspect.getattr_static(type(owner), lookup.key, None)
    if isinstance(descriptor, property | cached_property):
        getter = descriptor.fget if isinstance(descriptor, property) else descriptor.func
        if isinstance(getter, FunctionType) and _get_user_namespace(getter):
            return MethodType(getter, owner)
    return lookup.apply_to(owner)


def _is_flat_record(value: object) -> bool:
    """Return whether `value` is a dataclass instance or a namespace with only built-in data."""
    is_record = (
        dataclasses.is_dataclass(value)
        or type(value).__module__ == "argparse"
        or isinstance(value, SimpleNamespace)
    )
    if not is_record or not hasattr(value, "__dict__") or isinstance(value, type):
        return False
    return all(isinstance(item, _BUILTIN_DATA_TYPES) for item in vars(value).values())
