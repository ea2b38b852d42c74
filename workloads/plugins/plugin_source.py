"""Collecting the user's modules that a plug-in imports, and loading a plug-in's file."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from workloads.plugins import bytecode
from workloads.plugins.module_source import (
    IMPORT_LOCK,
    PLUGIN_MODULE_PREFIX,
    PROJECT_PACKAGES,
    ModuleSource,
    ModuleSources,
    SourceFinder,
    compile_source,
    is_user_module,
)

# Serves the imports that a plug-in file executes after it was loaded, as in a function's body.
_deferred_import_finder = SourceFinder({})


@dataclass(frozen=True)
class SourceFile:
    """A picklable snapshot of a plug-in's file and of the modules that it imports from beside it.

    Attributes:
        main: The plug-in's file.
        package_module_name: Its dotted name, if it has relative imports and so is in a package.
        local_modules: The dotted name and the source of each other module.
    """

    main: ModuleSource
    package_module_name: str | None
    local_modules: tuple[tuple[str, ModuleSource], ...]

    @classmethod
    def read(cls, path: Path) -> SourceFile:
        """Read `path` and, transitively, its local imports. Their order determines checksums."""
        main = ModuleSource(path, path.read_bytes())
        directories = [path.parent]
        name = None
        pending = [("", main)]
        if root := _find_package_root(main):
            directories.append(root.parent)
            name = _get_module_name(path, root.parent)
            pending = [*_read_package(root.name, root), (name, main)]
        sources: ModuleSources = {}
        while pending:
            module_name, source = pending.pop()
            if module_name not in sources:
                sources[module_name] = source
                pending += _read_local_imports(source, directories)
        del sources[name or ""]
        return cls(main, name, tuple(sources.items()))

    @cached_property
    def content_checksum(self) -> str:
        """The SHA-256 of the files' bytes, which model files of result format 2 contain."""
        contents = [self.main.content, *(source.content for _, source in self.local_modules)]
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    @cached_property
    def module_key(self) -> str:
        """The key of the plug-in's module in `sys.modules`, which differs after each edit."""
        digest = hashlib.sha256(os.fsencode(self.main.path) + self.content_checksum.encode())
        return PLUGIN_MODULE_PREFIX + digest.hexdigest()[:16]

    @property
    def sources(self) -> ModuleSources:
        return {self.package_module_name or self.module_key: self.main, **dict(self.local_modules)}

    def load(self) -> ModuleType:
        """Return the plug-in's module, which is executed once for each version of the files."""
        with IMPORT_LOCK:
            if self.module_key in sys.modules:
                return sys.modules[self.module_key]
            self._unload_other_versions()
            directory = str(self.main.path.parent)
            sys.path.insert(0, directory)  # for what is not Python source, such as an extension
            try:
                with SourceFinder(self.sources).take_precedence():
                    module = importlib.import_module(self.package_module_name or self.module_key)
            finally:
                sys.path.remove(directory)
            vars(module)["__local_modules__"] = get_loaded_modules(self.sources)
            sys.modules[self.module_key] = module
            return module

    def register_imports(self) -> None:
        """Make the names of its local modules refer to them, and not to another plug-in's."""
        with IMPORT_LOCK:
            self._unload_other_versions()
            sys.modules.update(self.load().__local_modules__)
            _deferred_import_finder.sources |= self.sources
            if _deferred_import_finder not in sys.meta_path:
                sys.meta_path.append(_deferred_import_finder)

    def _unload_other_versions(self) -> None:
        """Unload all its local modules if any was edited, or loaded from another directory."""
        sources = self.sources
        sources.pop(self.module_key, None)
        loaded_modules = get_loaded_modules(sources)
        shared_names = sources.keys() & loaded_modules.keys()
        if not all(sources[name].is_source_of(loaded_modules[name]) for name in shared_names):
            for name in loaded_modules:
                del sys.modules[name]


def get_loaded_modules(names: Iterable[str]) -> dict[str, ModuleType]:
    """Return the entries of `sys.modules` that are in the top-level packages of `names`."""
    packages = {name.partition(".")[0] for name in names}
    modules = sys.modules.copy()
    return {name: module for name, module in modules.items() if name.partition(".")[0] in packages}


def _find_package_root(main: ModuleSource) -> Path | None:
    """Return the top-level package's directory, or None if `main` has no relative import."""
    imports = bytecode.iter_imports(compile_source(main))
    level = max((len(name) - len(name.lstrip(".")) for name in imports), default=0)
    if not level:
        return None
    root = main.path.parents[level - 1]
    while (root.parent / "__init__.py").is_file():
        root = root.parent
    if root.name in (*PROJECT_PACKAGES, *sys.stdlib_module_names) or "." in root.name:
        raise ImportError(
            f"it has a relative import, but {root.name!r} cannot be the name of its package; "
            "rename that directory"
        )
    return root


def _get_module_name(path: Path, directory: Path) -> str:
    return ".".join(path.relative_to(directory).with_suffix("").parts).removesuffix(".__init__")


def _read_package(name: str, location: Path) -> list[tuple[str, ModuleSource]]:
    """Return the module `name` if `location` is its file, and else all modules in the directory."""
    if not location.is_dir():
        return [(name, ModuleSource(location, location.read_bytes()))]
    return [
        (_get_module_name(path, location.parent), ModuleSource(path, path.read_bytes()))
        for path in sorted(location.glob("**/*.py"))
        if not any(part.startswith(".") for part in path.relative_to(location).parts)
        and is_user_module(name, str(path))
    ]


def _read_local_imports(
    source: ModuleSource, directories: list[Path]
) -> Iterator[tuple[str, ModuleSource]]:
    """Yield the modules and packages in `directories` that `source` imports."""
    imports = bytecode.iter_imports(compile_source(source))
    for name in sorted({name.partition(".")[0] for name in imports} - {""}):
        locations = [directory / f"{name}{end}" for directory in directories for end in (".py", "")]
        location = next(filter(_is_importable, locations), None)
        if location and is_user_module(name, str(location)):
            yield from _read_package(name, location)


def _is_importable(location: Path) -> bool:
    """Return whether Python would import from `location` if its parent led `sys.path`."""
    if not location.is_dir():
        return location.suffix == ".py" and location.is_file()
    if (location / "__init__.py").is_file():
        return True
    spec = _find_top_level_spec(location.name)  # A regular package precedes a namespace package.
    return not (spec and spec.origin) or is_user_module(spec.name, spec.origin)


def _find_top_level_spec(name: str) -> ModuleSpec | None:
    with suppress(ValueError):  # The module is loaded, and has no spec.
        return importlib.util.find_spec(name)
    return None


def read_imported_sources(names: Iterable[str]) -> ModuleSources:
    """Return the user's packages that importing `names` would load, transitively."""
    sources: ModuleSources = {}
    visited_names: set[str] = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        if name in visited_names:
            continue
        visited_names.add(name)
        parent_name = name.rpartition(".")[0]
        if parent_name:
            pending.append(parent_name)
        top_level_name = name.partition(".")[0]
        if top_level_name not in sources:
            sources = _read_top_level_package(top_level_name) | sources
        if source := sources.get(name):
            package = name if source.path.stem == "__init__" else parent_name
            pending += bytecode.iter_absolute_imports(compile_source(source), package)
    return dict(sorted(sources.items()))


def _read_top_level_package(name: str) -> ModuleSources:
    spec = None if name == "__main__" else _find_top_level_spec(name)
    locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    sources: ModuleSources = {}
    for location in locations:
        is_source = os.path.isdir(location) or (
            location.endswith(".py") and os.path.isfile(location)
        )
        if is_source and is_user_module(name, location):
            sources |= _read_package(name, Path(location))
    return sources
