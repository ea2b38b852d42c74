"""Errors and diagnostics as records: a stable code, the key at fault, and a message.

Code and tests match on `code` and `key`. The message is for people, and may be reworded.
"""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self

_MAX_LINE_LENGTH = 200
_MAX_NAME_LENGTH = 100
_MAX_LISTED_CHOICES = 30
# Lower bounds on difflib's similarity ratio. One wrong letter in four gives 0.75.
_SIMILARITY_CUTOFF = 0.6
_TYPO_CUTOFF = 0.75


class CodedError(Exception):
    """An error that identifies its cause by a code.

    Args:
        message: The description for people, which `str(error)` returns.
        code: The cause, in snake case, such as `"unknown_key"`.
        key: The dotted scenario key, argument or flag at fault, if there is a single one. Inside
            a validator it is relative to the config that is being validated.
    """

    def __init__(self, message: str = "", *, code: str = "error", key: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.key = key

    def with_prefix(self, prefix: str, *, key: str | None = None) -> Self:
        """Return a copy whose message starts with `prefix`, with its key replaced if given."""
        error = copy.copy(self)
        error.args = (f"{prefix}: {self}",)
        error.key = key or self.key
        return error


class InputError(CodedError, ValueError):
    """A scenario, a data file or a result directory cannot be used.

    Attributes:
        code: The cause, such as `"unknown_key"`.
        key: The dotted scenario key or the argument at fault, or None.
    """


class MissingColumnError(InputError):
    """A table has no column with the name `column`."""

    def __init__(self, message: str, *, column: str = "") -> None:
        super().__init__(message, code="missing_column")
        self.column = column


class UnknownKeyError(InputError):
    """A mapping has the key `key`, which is not one of its `known_keys`."""

    def __init__(self, message: str, *, key: str = "", known_keys: Iterable[str] = ()) -> None:
        super().__init__(message, code="unknown_key", key=key)
        self.known_keys = list(known_keys)


@dataclass(frozen=True)
class Diagnostic:
    """A warning or note, with the same fields as a `CodedError`."""

    code: str
    message: str
    key: str | None = None


def get_first_line(error: BaseException) -> str:
    """Return the first line of a library's message, which a long log may follow."""
    return str(error).strip().partition("\n")[0][:_MAX_LINE_LENGTH]


def format_suggestion(name: object, choices: Iterable[object]) -> str:
    """Return the end of an error message: the choice closest to `name`, or else the choices."""
    names = [str(choice) for choice in choices]
    match = _find_closest_name(name, names, _SIMILARITY_CUTOFF)
    return f"did you mean {match!r}?" if match else format_choices(names)


def format_choices(names: Collection[str]) -> str:
    """Return the end of an error message that lists the valid `names`."""
    if not names:
        return "there are none"
    ellipsis = ", ..." if len(names) > _MAX_LISTED_CHOICES else ""
    return f"choose from {', '.join(list(names)[:_MAX_LISTED_CHOICES])}{ellipsis}"


def find_misspelled_name(name: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` from which `name` differs by no more than a typo, if any."""
    candidates = [other for other in names if abs(len(other) - len(name)) <= 1 + len(name) // 8]
    return _find_closest_name(name, candidates, _TYPO_CUTOFF)


def _find_closest_name(name: object, names: Iterable[str], cutoff: float) -> str | None:
    names_by_lowercase = {other.lower(): other for other in names}
    lowercase_name = str(name)[:_MAX_NAME_LENGTH].lower()
    matches = get_close_matches(lowercase_name, names_by_lowercase, n=1, cutoff=cutoff)
    return names_by_lowercase[matches[0]] if matches else None


def format_name_suggestion(name: str, names: Collection[str]) -> str:
    """Return the names that `name` misspells or abbreviates, or else all `names`.

    Unlike `format_suggestion`, it does not offer a merely similar name, as fedavg for fedsgd.
    """
    match = find_misspelled_name(name, names)
    matches = [match] if match else [other for other in names if name and name.lower() in other]
    return f"did you mean {' or '.join(map(repr, matches))}?" if matches else format_choices(names)
