"""Removes directories and secrets from results, so that a report can be shared."""

import copy
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

import pandas as pd

from analysis.output.secret_masking import SecretMasker
from des import Results
from des.scenario import yaml_io

# The start of an absolute POSIX, home, drive or UNC path.
_ROOT = r"(?:~?/|[A-Za-z]:[\\/]+|\\\\+)"
# A path does not start inside a unit such as B/s, a relative path, an HTML tag or a URL.
_PATH_BOUNDARY = r"(?<![\w/\\.<~)\]])(?<!:(?=//))"
_WORD = r"[^\s/\\'\"<>,;:]+"
_DOTLESS_WORD = r"[^\s/\\'\"<>,;:.]+"
# One directory and its separator. It may contain spaces, but then no dot: a dot followed by a
# space more likely belongs to a file name that ends the path.
_DIRECTORY = rf"(?:(?:{_WORD}|{_DOTLESS_WORD}(?: {_DOTLESS_WORD})+)[/\\]+(?=[^\s'\"]))"
_PLUGIN_SUFFIX = re.compile(r"(?<=\.py):\w+$")


class Redactor:
    """Replaces absolute paths by file names, and masks secrets, in one study's results.

    Paths in the scenario are matched exactly. Others, such as those in error messages, are
    matched heuristically.
    """

    def __init__(self, results: Results) -> None:
        self._secret_masker = SecretMasker(results.settings)
        self._name_by_path = _assign_unique_names(dict.fromkeys(_iter_paths(results.settings)))
        known_paths = [*self._name_by_path, f"{results.path}/", os.path.expanduser("~/")]
        known_directories = {
            path[: separator.start()]
            for path in known_paths
            for separator in re.finditer(r"[/\\]", path)
        }
        scenario_path = rf"(?P<path>{_build_alternation(self._name_by_path)})(?![\w/\\])"
        known_prefix = rf"(?:{_build_alternation(known_directories)})[/\\]+{_DIRECTORY}*"
        other_prefix = rf"{_ROOT}{_DIRECTORY}+"
        self._pattern = re.compile(
            rf"(?:file://|{_PATH_BOUNDARY})(?:{scenario_path}|{known_prefix}|{other_prefix})"
        )

    def redact_text(self, text: str) -> str:
        """Mask secrets, replace scenario paths by their names, and remove other directories."""
        masked = self._secret_masker.mask_text(text)
        return self._pattern.sub(lambda match: self._name_by_path.get(match["path"], ""), masked)

    def redact_value(self, value: object, name: str = "") -> Any:  # noqa: ANN401 (as `value`)
        """Redact `value`, the value of the key `name`. Tuples and sets become lists."""
        return self._redact_strings(self._secret_masker.mask_option(name, value))

    def _redact_strings(self, value: object) -> object:
        if isinstance(value, Mapping):
            return {key: self._redact_strings(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return [self._redact_strings(item) for item in value]
        return self.redact_text(value) if isinstance(value, str) else value

    def redact_results(self, results: Results) -> Results:
        """Return a copy of `results` with a redacted scenario and `runs` table.

        Redacting the finished page would not work, because figures wrap and truncate their text.
        """
        redacted = copy.copy(results)
        redacted.settings = self.redact_value(results.settings)
        redacted.scenario_text = yaml_io.dump_yaml(redacted.settings)
        redacted.runs = results.runs.copy()
        for name, column in results.runs.items():
            if not pd.api.types.is_numeric_dtype(column):
                new_values = {
                    value: self.redact_value(value, str(name)) for value in column.dropna().unique()
                }
                changes = {old: new for old, new in new_values.items() if old != new}
                redacted.runs[name] = column.replace(changes)
        return redacted


def _iter_paths(value: object) -> Iterator[str]:
    """Yield the absolute paths in the raw scenario data `value`, without a plug-in's `:Name`."""
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            yield from _iter_paths(item)
    elif isinstance(value, str) and re.match(_ROOT, value):
        yield _PLUGIN_SUFFIX.sub("", value)


def _assign_unique_names(paths: Iterable[str]) -> dict[str, str]:
    """Map each of `paths`, in each quoted form, to its file name.

    Duplicate names are numbered: otherwise two cases of a varied path would merge.
    """
    name_by_path: dict[str, str] = {}
    name_counts = Counter[str]()
    for path in paths:
        name = PureWindowsPath(path).name or path  # It splits at both kinds of slash.
        name_counts[name] += 1
        unique_name = name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"
        name_by_path |= dict.fromkeys(_get_quoted_forms(path), unique_name)
    return name_by_path


def _get_quoted_forms(path: str) -> set[str]:
    """Return `path` unchanged, and escaped as by YAML's single quotes and by `repr`."""
    return {path, path.replace("'", "''"), path.replace("\\", "\\\\")}


def _build_alternation(texts: Iterable[str]) -> str:
    """Return a regular expression that matches the longest possible of the non-empty `texts`."""
    alternatives = sorted(filter(None, texts), key=len, reverse=True)
    return "|".join(map(re.escape, alternatives)) or "(?!)"  # `(?!)` never matches.
