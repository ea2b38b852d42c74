"""The values that a plug-in reads besides its options. They are part of run ids."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import ModuleType
from typing import NamedTuple

from workloads.plugins.dependency_scan import DependencyScanner
from workloads.plugins.module_source import ModuleSource
from workloads.plugins.value_checksum import (
    CHECKSUM_PREFIX,
    UNHASHABLE_PREFIX,
    compute_shallow_checksum,
)

_MAX_QUOTED_LENGTH = 60
_MIN_SECRET_LENGTH = 4  # A shorter value, such as a flag, would match many unrelated numbers.


class _Modification(NamedTuple):
    """A recorded value before and after a plug-in changed it. None means that it was absent."""

    plugin_name: str
    before: str | None
    after: str | None


# What plug-ins have changed in this process, by qualified expression.
_modifications: dict[str, _Modification] = {}


class PluginDependencies:
    """What a plug-in reads, as of construction.

    A value that a plug-in has changed itself, such as a counter or a cache, is reported as it was
    before that change. `module` is the one that the plug-in is named in. The other arguments are
    those of `DependencyScanner`, with unqualified names in `roots`, the plug-in's first.

    Attributes:
        scan: The scan, which has the actual values.
        values: A number or a checksum for each expression, such as `args.scale`.
    """

    def __init__(
        self,
        module: ModuleType,
        roots: Mapping[str, object],
        hashed_sources: list[ModuleSource],
        strings: list[str],
    ) -> None:
        prefix = f"{module.__name__}."
        file = vars(module).get("__file__")
        self._scan_plugin: Callable[[], DependencyScanner] = partial(
            DependencyScanner,
            {prefix + name: value for name, value in roots.items()},
            hashed_sources,
            strings,
            file and os.path.dirname(file),
        )
        self._plugin_name = prefix + next(iter(roots))
        self.scan = self._scan_plugin()
        self._original_values: dict[str, str | None] = self.scan.values | {
            name: modification.before
            for name, modification in _modifications.items()
            if self.scan.values.get(name) == modification.after
            and (modification.after or modification.plugin_name == self._plugin_name)
        }
        self.values = {
            name.removeprefix(prefix): value
            for name, value in self._original_values.items()
            if value is not None
        }

    @cached_property
    def storable_values(self) -> dict[str, str]:
        """`values` as a result directory stores them."""
        return _mask_environment_numbers(self.values)

    @cached_property
    def comparable_checksum(self) -> str:
        """The SHA-256 of the values that can be hashed."""
        items = [item for item in self.values.items() if not item[1].startswith(UNHASHABLE_PREFIX)]
        return hashlib.sha256(repr(sorted(items)).encode()).hexdigest()

    def record_changes(self) -> None:
        """Attribute the changes since construction to the plug-in. Call this after it has run."""
        values = self._scan_plugin().values
        for name in _find_changed_names(self.scan.values, values):
            _modifications[name] = _Modification(
                self._plugin_name, self._original_values.get(name), values.get(name)
            )


def _mask_environment_numbers(values: Mapping[str, str]) -> dict[str, str]:
    """Replace each number that an environment variable holds by a checksum, as it may be secret."""
    secrets = set()
    for text in os.environ.values():
        if len(text) >= _MIN_SECRET_LENGTH:
            with suppress(ValueError):
                secrets.add(repr(float(text)))
                secrets.add(repr(int(text)))
    return {
        name: compute_shallow_checksum(value) if value in secrets else value
        for name, value in values.items()
    }


def describe_dependency_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Describe each value that differs between `old` and `new`, as the object of "reads"."""
    return [
        _describe_change(name, old.get(name), new.get(name))
        for name in _find_changed_names(old, new)
    ]


def _find_changed_names(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def _describe_change(name: str, old: str | None, new: str | None) -> str:
    for value in (new, old):
        if value and value.startswith(UNHASHABLE_PREFIX):
            type_name = value.removeprefix(UNHASHABLE_PREFIX).partition(" ")[0]
            return f"`{name}`, whose {type_name} cannot be compared (make it in `__init__` instead)"
    if old and new and not (old.startswith(CHECKSUM_PREFIX) or new.startswith(CHECKSUM_PREFIX)):
        return (
            f"`{name}`, which was {old[:_MAX_QUOTED_LENGTH]} and is now {new[:_MAX_QUOTED_LENGTH]}"
        )
    return f"`{name}`, which has changed"
