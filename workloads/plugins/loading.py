"""Importing the class or function that a `kind` names, and scanning what it depends on."""

import importlib
import inspect
import sys
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from workloads.common.errors import InputError, format_suggestion
from workloads.plugins import module_source
from workloads.plugins.dependencies import PluginDependencies
from workloads.plugins.module_source import ModuleSource
from workloads.plugins.plugin_source import SourceFile

# The class or function that a `kind` names.
type PluginTarget = Callable[..., Any]


def describe_failure(error: BaseException) -> str:
    """Return the type and message of `error`, and the last user frame of its traceback."""
    project_root = Path(__file__).parents[2]
    library_prefixes = (
        f"{project_root / 'des'}/",
        f"{project_root / 'workloads'}/",
        sys.prefix,
        sys.base_prefix,
        "<",  # frozen modules and generated code
    )
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(library_prefixes)]
    message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    if not user_frames:
        return message
    return f"{message} ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})"


class ResolvedPlugin(NamedTuple):
    """The class or function that a `kind` names, with its source file and what it reads."""

    target: PluginTarget
    source: SourceFile | None = None  # None if it is built in or imported by module name
    checksum: str | None = None  # None if it is built in, or defined in a script or a notebook
    dependencies: PluginDependencies | None = None  # None if it is built in


# By `kind`, the plug-ins that the enclosing `track_plugin_changes` block has imported.
_imported_plugins: ContextVar[dict[str, ResolvedPlugin]] = ContextVar("imported_plugins")


@contextmanager
def track_plugin_changes() -> Iterator[None]:
    """Import each plug-in once in the block, and attribute changes of its dependencies to it.

    Validating a scenario calls its plug-ins, which may fill a cache or increment a counter.
    """
    plugins: dict[str, ResolvedPlugin] = {}
    try:
        with _imported_plugins.set(plugins):
            yield
    finally:
        for plugin in plugins.values():
            assert plugin.dependencies
            plugin.dependencies.record_changes()


def resolve_plugin(kind: str) -> ResolvedPlugin:
    """Return the plug-in that `kind` names, importing it unless the enclosing block already has."""
    plugins = _imported_plugins.get({})
    if kind not in plugins:
        plugins[kind] = _import_plugin(kind)
    return plugins[kind]


def _import_plugin(kind: str) -> ResolvedPlugin:
    """Import the class or function that `kind` names as `file.py:Name` or `module:Name`."""
    location, _, name = kind.rpartition(":")
    try:
        source = SourceFile.read(Path(location).absolute()) if location.endswith(".py") else None
        module = source.load() if source else importlib.import_module(location)
        if source:
            source.register_imports()
        target = getattr(module, name, None)  # This may execute a lazy import.
    except (Exception, SystemExit) as error:
        raise InputError(
            f"cannot load {location}: {describe_failure(error)}",
            code="plugin_import_failed",
            key="kind",
        ) from error
    if not callable(target):
        callable_names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(
            f"{location} does not define {name}; {format_suggestion(name, callable_names)}",
            code="plugin_not_found",
            key="kind",
        )
    hashed_sources = _list_hashed_sources(target, source)
    checksum = module_source.compute_code_checksum(hashed_sources) if hashed_sources else None
    return ResolvedPlugin(target, source, checksum, scan_dependencies(kind, target, source, {}))


def _list_hashed_sources(target: PluginTarget, source: SourceFile | None) -> list[ModuleSource]:
    """Return the modules that count as the plug-in's code.

    A script does not, as it also contains the scenario, which may be extended.
    """
    if source:
        return list(source.sources.values())
    module = sys.modules.get(getattr(target, "__module__", ""))
    source_of_module = module_source.read_module_source(vars(module)) if module else None
    return [source_of_module] if source_of_module else []


def scan_dependencies(
    kind: str, target: PluginTarget, source: SourceFile | None, options: Mapping[str, object]
) -> PluginDependencies:
    """Scan `target`, the defaults of its parameters, and the objects among `options`."""
    location, _, name = kind.rpartition(":")
    module = source.load() if source else sys.modules.get(location) or ModuleType(location)
    # Annotations are irrelevant here, and may name what exists only under TYPE_CHECKING.
    parameters = inspect.signature(target, annotation_format=Format.STRING).parameters
    objects = {
        key: item.default for key, item in parameters.items() if item.default is not item.empty
    }
    objects |= {key: value for key, value in options.items() if not isinstance(value, str)}
    roots = {name: target} | {f"{name}({key})": value for key, value in objects.items()}
    strings = [value for value in options.values() if isinstance(value, str)]
    return PluginDependencies(module, roots, _list_hashed_sources(target, source), strings)
