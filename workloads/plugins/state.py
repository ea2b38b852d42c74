"""Reproducing a study's plug-ins in another process: their modules, values, environment and files.

That process serves a single study. It imports the modules from the study's snapshot of their
source, and then assigns each value that differs from the one in the study's process.
"""

import copy
import importlib
import io
import os
import pickle
import socket
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from workloads.common.errors import InputError, get_first_line
from workloads.plugins import bytecode, dependency_scan, module_source, plugin_source
from workloads.plugins.config import PluginConfig
from workloads.plugins.dependencies import PluginDependencies
from workloads.plugins.dependency_scan import ValueLocation
from workloads.plugins.loading import describe_failure
from workloads.plugins.module_source import ModuleSources, SourceFinder
from workloads.plugins.option_files import OptionFiles
from workloads.plugins.plugin_source import SourceFile
from workloads.plugins.value_checksum import (
    UNHASHABLE_PREFIX,
    compute_shallow_checksum,
)

# These allocate a machine's resources to a process, which therefore keeps its own values.
_PER_PROCESS_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)
_ARGV_ACCESSORS = {"argv", "parse_args", "parse_known_args"}


class PluginState:
    """The plug-ins of a study, in the study's process. Create it before any of them runs.

    Args:
        plugins: The user's plug-ins in all configs, each with its dotted key.
    """

    def __init__(self, plugins: Collection[tuple[str, PluginConfig]]) -> None:
        # The first of each set of plug-ins with the same dependencies stands for the others.
        self._plugins: dict[object, tuple[str, PluginConfig]] = {}
        self._files = OptionFiles()
        for key, plugin in plugins:
            self._plugins.setdefault(plugin.dependency_key, (key, plugin))
            for file in plugin.list_option_files():
                self._files.add(file._replace(option=f"{key}.{file.option}"))
        self._dependencies = {
            dependency_key: plugin.scan_dependencies()
            for dependency_key, (_, plugin) in self._plugins.items()
        }
        self._validate_deferred_imports()

    def get_dependencies(self, plugin: PluginConfig) -> PluginDependencies:
        return self._dependencies[plugin.dependency_key]

    def record_changes(self) -> None:
        """Record what the plug-ins changed of their own dependencies."""
        for dependency_key, (_, plugin) in self._plugins.items():
            if plugin.source_file:
                plugin.source_file.register_imports()
            self._dependencies[dependency_key].record_changes()

    def check_files(self) -> None:
        """Raise `InputError` if a file that an option names has changed."""
        self._files.check()

    def find_transfer_error(self) -> InputError | None:
        """Return why the plug-ins cannot run in another process, or None if they can."""
        return self._snapshot if isinstance(self._snapshot, InputError) else None

    def build_snapshot(self, include_files: bool) -> PluginSnapshot:
        """Return what another process needs, with `include_files` if it is on another machine.

        Raises:
            InputError: The plug-ins cannot run in another process.
        """
        if isinstance(self._snapshot, InputError):
            raise self._snapshot
        file_contents = self._files.read_contents() if include_files else {}
        return replace(self._snapshot, file_contents=file_contents)

    def _validate_deferred_imports(self) -> None:
        """Raise if an import in a function could yield the module of another plug-in file."""
        files = [plugin.source_file for _, plugin in self._plugins.values() if plugin.source_file]
        for dependency_key, (key, plugin) in self._plugins.items():
            for name in sorted(self._dependencies[dependency_key].scan.deferred_imports):
                paths = sorted({str(f.sources[name].path) for f in files if name in f.sources})
                if len(paths) > 1:
                    raise InputError(
                        f"{key}: {plugin.name} imports `{name}` while it runs, which is both "
                        f"{paths[0]} and {paths[1]}; import it at the top of the file",
                        code="ambiguous_import",
                        key=key,
                    )

    @cached_property
    def _snapshot(self) -> PluginSnapshot | InputError:
        snapshot = PluginSnapshot(copy.copy(self._files))
        values: dict[ValueLocation, object] = {}
        for dependency_key, (key, plugin) in self._plugins.items():
            dependencies = self._dependencies[dependency_key]
            if problem := _find_transfer_problem(plugin, dependencies):
                return InputError(
                    f"{key}: {plugin.name} cannot run in another process: {problem}",
                    code="plugin_not_transferable",
                    key=key,
                )
            snapshot.add_plugin(plugin, dependencies)
            values |= dependencies.scan.module_values
        snapshot.set_values(values)
        return snapshot


def _find_transfer_problem(plugin: PluginConfig, dependencies: PluginDependencies) -> str | None:
    if edited_files := dependencies.scan.edited_files:
        return f"{min(edited_files)} has changed since it was imported; reload it or restart Python"
    for name, value in dependencies.values.items():
        if value.startswith(UNHASHABLE_PREFIX):
            return f"it reads `{name}`, which cannot be pickled; create that in `__init__`"
    try:
        with open(os.devnull, "wb") as file:
            cloudpickle.dump(plugin, file)  # A script's plug-in is pickled with its globals.
    except Exception as error:
        return f"{get_first_line(error)}; create that in `__init__`, or move the plug-in to a file"
    return None


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles a lock, as a new one."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, threading.Lock):
            return _create_lock, (False,)
        if type(value) is type(threading.RLock()):
            return _create_lock, (True,)
        return super().reducer_override(value)


def _create_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _can_pickle(value: object) -> bool:
    try:
        with open(os.devnull, "wb") as file:
            _ValuePickler(file).dump(value)
    except Exception:
        return False
    return True


@dataclass
class PluginSnapshot:
    """The picklable form of a `PluginState`. Unpickling it runs none of the user's code.

    Attributes:
        files: The files that options name.
        file_contents: The contents of those that are sent.
        source_files: The plug-ins that are named by their file.
        sources: The user's modules that any plug-in may import.
        library_checksums: The checksum of each installed module that defines a plug-in.
        variable_names: The names or prefixes of the environment variables that they may read.
        variables: The values of those that are set.
        argv: `sys.argv`, if they may read it.
        value_checksums: The checksum of each value that they read from a module.
        pickled_values: Those that can be pickled, in one pickle, which preserves shared references.
    """

    files: OptionFiles
    file_contents: dict[str, dict[str, bytes]] = field(default_factory=dict)
    source_files: list[SourceFile] = field(default_factory=list)
    sources: ModuleSources = field(default_factory=dict)
    library_checksums: dict[str, str | None] = field(default_factory=dict)
    variable_names: set[str] = field(default_factory=set)
    variables: dict[str, str] = field(default_factory=dict)
    argv: list[str] | None = None
    value_checksums: dict[ValueLocation, str] = field(default_factory=dict)
    pickled_values: bytes = b""
    _is_restored: bool = False

    def add_plugin(self, plugin: PluginConfig, dependencies: PluginDependencies) -> None:
        """Add the modules and the environment that `plugin` needs."""
        scan = dependencies.scan
        sources: ModuleSources = {}
        if plugin.source_file:
            plugin.source_file.register_imports()
            self.source_files.append(plugin.source_file)
            sources = plugin.source_file.sources
        sources = plugin_source.read_imported_sources([*scan.module_names, *sources]) | sources
        self.sources |= sources
        module_name = getattr(plugin.target, "__module__", "")
        if sys.modules.get(module_name) and module_name not in sources:
            self.library_checksums[module_name] = _compute_module_checksum(module_name)

        names = scan.variable_names.union(
            *map(dependency_scan.find_import_time_variables, sources.values())
        )
        self.variable_names |= names
        self.variables |= dependency_scan.select_variables(names)
        module_code = map(module_source.compile_source, sources.values())
        code_objects = (item for code in module_code for item in bytecode.iter_code_objects(code))
        reads_argv = any(name.startswith("sys.argv") for name in scan.values)
        if reads_argv or any(_ARGV_ACCESSORS & {*code.co_names} for code in code_objects):
            self.argv = sys.argv.copy()

    def set_values(self, values: Mapping[ValueLocation, object]) -> None:
        self.value_checksums = {key: compute_shallow_checksum(item) for key, item in values.items()}
        buffer = io.BytesIO()
        _ValuePickler(buffer).dump({key: item for key, item in values.items() if _can_pickle(item)})
        self.pickled_values = buffer.getvalue()

    @contextmanager
    def activate(self, scratch_directory: str | None = None) -> Iterator[None]:
        """Make this process match the study's, on the first call, and check the options' files.

        Args:
            scratch_directory: Where to write the files that were sent, if any were.

        Raises:
            InputError: A file, a value or a library differs here, and cannot be replaced.
        """
        if not self._is_restored:
            if scratch_directory:
                self.files.relocate(self.file_contents, Path(scratch_directory))
            self._restore_environment()
            self._restore_values(self._import_modules())
            self._is_restored = True
            self.pickled_values = b""  # These may be large.
            self.file_contents = {}
        self.files.check()
        yield

    def _restore_environment(self) -> None:
        for name in dependency_scan.select_variables(self.variable_names) | self.variables:
            if name in _PER_PROCESS_VARIABLES:
                continue
            if name in self.variables:
                os.environ[name] = self.variables[name]
            else:
                del os.environ[name]
        if self.argv is not None:
            sys.argv[:] = self.argv

    def _import_modules(self) -> dict[str, ModuleType]:
        """Import the plug-ins' files, and return the modules that this loads, by file."""
        sys.meta_path.insert(0, SourceFinder(self.sources))
        modules = {}
        for source_file in self.source_files:
            for module in source_file.load().__local_modules__.values():
                modules[module.__file__] = module
        for name, checksum in self.library_checksums.items():
            if checksum and _compute_module_checksum(name) != checksum:
                raise InputError(
                    f"the module {name} on {socket.gethostname()} differs from the study's; "
                    "install the same version there",
                    code="plugin_library_differs",
                )
        return modules

    def _restore_values(self, modules_by_file: Mapping[str, ModuleType]) -> None:
        # All modules are imported first, so that none of them sees a value that is assigned here.
        modules = {
            location: modules_by_file.get(location.file)
            or importlib.import_module(location.module_name)
            for location in self.value_checksums
        }
        values: dict[ValueLocation, object] | None = None
        for location, checksum in self.value_checksums.items():
            *lookups, last = location.lookups
            owner: Any = modules[location]
            try:
                for lookup in lookups:
                    owner = lookup.apply_to(owner)
                if _has_value(owner, last.key, checksum):
                    continue
                values = values or pickle.loads(self.pickled_values)
                setattr(owner, last.key, values[location])
            except Exception as error:
                raise InputError(
                    f"`{location}` differs in another process, and cannot be sent there "
                    f"({describe_failure(error)}); create it in `__init__`, or use one process",
                    code="plugin_not_transferable",
                ) from error


def _compute_module_checksum(name: str) -> str | None:
    source = module_source.read_module_source(vars(importlib.import_module(name)))
    return module_source.compute_code_checksum([source]) if source else None


def _has_value(owner: object, name: str, checksum: str) -> bool:
    """Return whether the attribute `name` of `owner` itself has a value with `checksum`."""
    if isinstance(owner, type | ModuleType):  # `getattr` would bind a method, or find a base's.
        return name in vars(owner) and compute_shallow_checksum(vars(owner)[name]) == checksum
    return compute_shallow_checksum(getattr(owner, name)) == checksum
