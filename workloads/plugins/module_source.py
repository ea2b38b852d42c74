"""Snapshots of the user's modules, which any process can import, and their checksums."""

import ast
import hashlib
import importlib
import importlib.util
import linecache
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
lazy from importlib import metadata

PLUGIN_MODULE_PREFIX = "des_plugin_"  # of the name of a plug-in file's module in `sys.modules`
IMPORT_LOCK = threading.RLock()  # guards the import system, as runs start from several threads

PROJECT_PACKAGES = ("des", "workloads")
_STDLIB_DIRECTORIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))
_IMPORTED_AT = time.time()

type ModuleSources = dict[str, ModuleSource]  # by dotted module name


@dataclass(frozen=True)
class ModuleSource(Loader):
    """The content of a module's file, which it executes instead of reading `path` again."""

    path: Path
    content: bytes

    def exec_module(self, module: ModuleType) -> None:
        # Tracebacks and `inspect` need these lines where the file differs or does not exist.
        filename = str(self.path)
        linecache.cache.pop(filename, None)
        if not os.path.isfile(filename) or self.path.read_bytes() != self.content:
            lines = importlib.util.decode_source(self.content).splitlines(keepends=True)
            linecache.cache[filename] = len(self.content), None, lines, filename
        exec(compile(self.content, filename, "exec", dont_inherit=True), vars(module))

    def is_source_of(self, module: ModuleType | None) -> bool:
        """Return whether `module` is known to have been executed from this content."""
        loader = getattr(module, "__loader__", None)
        if isinstance(loader, ModuleSource):
            return loader == self
        is_same_file = getattr(module, "__file__", None) == str(self.path)
        return is_same_file and self.path.exists() and self.path.stat().st_mtime < _IMPORTED_AT


@cache
def compile_source(source: ModuleSource) -> CodeType:
    """Return the module's code for inspection. It is empty after a syntax error."""
    return compile(_parse_source(source), source.path, "exec", dont_inherit=True)


def _parse_source(source: ModuleSource) -> ast.Module:
    with suppress(SyntaxError):  # Importing the module reports it.
        return ast.parse(source.content)
    return ast.parse("")


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


@cache
def _normalize_source(source: ModuleSource) -> str:
    return ast.unparse(_DocstringRemover().visit(_parse_source(source)))


def compute_code_checksum(sources: Iterable[ModuleSource]) -> str:
    """Return the SHA-256 of `sources`, without their comments, docstrings and formatting."""
    return hashlib.sha256(repr(list(map(_normalize_source, sources))).encode()).hexdigest()


class SourceFinder(MetaPathFinder):
    """Finds the modules in `sources`, and the namespace packages that contain them."""

    def __init__(self, sources: ModuleSources) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if source := self.sources.get(name):
            locations = [str(source.path.parent)] if source.path.stem == "__init__" else None
            loader: Any = source  # typeshed's protocol requires the removed `load_module`
            return importlib.util.spec_from_file_location(
                name, source.path, loader=loader, submodule_search_locations=locations
            )
        for other_name, other in self.sources.items():
            if other_name.startswith(f"{name}."):
                depth = other_name.count(".") - name.count(".") + (other.path.stem == "__init__")
                spec = ModuleSpec(name, None)
                spec.submodule_search_locations = [str(other.path.parents[depth - 1])]
                return spec
        return None

    @contextmanager
    def take_precedence(self) -> Iterator[None]:
        """Consult this finder before any other inside the block."""
        with IMPORT_LOCK:
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)


def read_module_source(namespace: Mapping[str, object]) -> ModuleSource | None:
    """Return the source of the module with the globals `namespace`, or None for a script."""
    loader = namespace.get("__loader__")
    if isinstance(loader, ModuleSource):
        return loader
    file = str(namespace.get("__file__"))
    if namespace.get("__name__") == "__main__" or not (
        file.endswith(".py") and os.path.isfile(file)
    ):
        return None
    return ModuleSource(Path(file), Path(file).read_bytes())


def is_user_module(name: str, file: object) -> bool:
    """Return whether the module `name` is the user's code. A notebook's module has no `file`."""
    package = name.partition(".")[0]
    if package in (*PROJECT_PACKAGES, *sys.builtin_module_names):
        return False
    if not isinstance(file, str):
        return package not in sys.stdlib_module_names and "." not in name
    return name == "__main__" or not _is_installed(file)


@cache
def _is_installed(file: str) -> bool:
    """Return whether `file` is in the standard library, or an installer put it there."""
    path = Path(file)
    if file.startswith(_STDLIB_DIRECTORIES) or {"site-packages", "dist-packages"} & {*path.parts}:
        return True
    return any(item.name in _list_installed_names(item.parent) for item in (path, *path.parents))


@cache
def _list_installed_names(directory: Path) -> set[str]:
    """Return the entries of `directory` that an installer recorded, as `pip --target` does."""
    return {
        line.partition(",")[0].partition("/")[0]
        for info_directory in directory.glob("*.dist-info")
        for line in (metadata.Distribution.at(info_directory).read_text("RECORD") or "").split("\n")
    }
