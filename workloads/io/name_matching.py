"""Normalizing, sorting, matching and quoting the names of columns, classes and sites."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from workloads.common.errors import InputError, MissingColumnError, format_suggestion
from workloads.io import limits
from workloads.io.letter_case import find_ambiguous_variants, is_case_significant

_NUMBER_PATTERN = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]*)?")
# Terminal colour codes, control characters other than whitespace, and zero-width characters.
_INVISIBLE_PATTERN = re.compile(
    r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\xad\u200b\u200e\u200f\u2060\ufeff]"
)
_SORT_KEY_DIGITS = 40
_MAX_QUOTED_LENGTH = 40
_MAX_LISTED_NAMES = 10
_MIN_ALPHABET_SIZE = 10  # with this many different letters, a column holds characters


def normalize_name(name: str) -> str:
    """Return `name` case-folded, in Unicode form NFKC, and with its whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def normalize_spellings(values: list[str], counts: np.ndarray, location: str) -> list[str]:
    """Replace each of `values` with its most frequent variant, as among "Male", "male", "male.".

    More than `MAX_CATEGORIES` values are ids, and are not merged.

    Raises:
        InputError: If two variants differ in case where that may be significant, or only in
            invisible characters.
    """
    if len(values) > limits.MAX_CATEGORIES:
        return values
    groups = _group_variants([values[index] for index in np.argsort(-counts, kind="stable")])
    if pair := find_ambiguous_variants(groups, values) or _find_invisible_variants(values):
        raise InputError(
            f"{location}: {quote_value(pair[0])} and {quote_value(pair[1])} could be one value or "
            "two; if one, spell them identically, and if two, set `exact_text: true`",
            code="ambiguous_spelling",
        )
    canonical_spellings = {value: group[0] for group in groups for value in group}
    return [canonical_spellings.get(value, value) for value in values]


def _group_variants(values: list[str]) -> list[list[str]]:
    """Return the groups of several `values` that differ only in case, spacing or a final period.

    Each group is in the order of `values`. The letters of an alphabet are not grouped.
    """
    letters = {value.lower() for value in values if len(value) == 1 and value.isalpha()}
    is_alphabet = len(letters) >= _MIN_ALPHABET_SIZE
    groups = defaultdict(list)
    for value in values:
        is_character = len(value) == 1 and (is_alphabet or not value.isalpha())
        groups[value if is_character else normalize_name(value).removesuffix(".")].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _find_invisible_variants(values: list[str]) -> tuple[str, str] | None:
    """Return two of `values` that look the same, if there are any."""
    for value in filter(_INVISIBLE_PATTERN.search, values):
        if (visible := _INVISIBLE_PATTERN.sub("", value)) in values:
            return visible, value
    return None


def format_name(value: object) -> str:
    """Return a label or site as a string. The float 1.0 becomes "1"."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts "node2" before "node10". Ties are broken by `name` itself."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(_SORT_KEY_DIGITS), name) + "\0" + name


def encode_categories(values: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each value's int32 index among the sorted distinct `values`, and their names.

    Strings are in natural sort order.
    """
    codes: np.ndarray
    if values.dtype.kind == "O":  # hashing strings is much faster than the sort in `np.unique`
        codes_by_value = {value: code for code, value in enumerate(set(values))}
        codes = np.fromiter(map(codes_by_value.get, values), np.int32, len(values))
        categories = np.array(list(codes_by_value), object)
    else:
        categories, codes = np.unique(values, return_inverse=True)
    if values.dtype.kind in "OU":
        sort_keys = [get_natural_sort_key(name) for name in categories.tolist()]
        order = np.argsort(np.array(sort_keys, object))
        categories = categories[order]
        codes = np.argsort(order)[codes]
    return codes.astype(np.int32), tuple(map(format_name, categories.tolist()))


def find_name_indices(
    requested_names: Iterable[str],
    names: Sequence[str],
    message_prefix: str,
    *,
    code: str = "unknown_name",
    key: str | None = None,
) -> list[int]:
    """Return the index in `names` of each of `requested_names`.

    Each must have exactly one match according to `find_matching_names`.

    Raises:
        InputError: With `code` and `key`, if a name has no match. The message starts with
            `message_prefix`, such as "data.npz: no array".
    """

    def make_error(name: str, suggestion: str) -> InputError:
        return InputError(f"{message_prefix} {name!r}; {suggestion}", code=code, key=key)

    return _match_names(requested_names, names, find_matching_names, make_error)


def find_column_indices(
    requested_names: Iterable[str], column_names: Sequence[str], path: object
) -> list[int]:
    """Return the index of each requested column. Without an exact match, case is ignored.

    Raises:
        MissingColumnError: If the table in `path` has no such column.
    """

    def make_error(name: str, suggestion: str) -> InputError:
        return MissingColumnError(f"{path}: no column {name!r}; {suggestion}", column=name)

    return _match_names(requested_names, column_names, _find_normalized_matches, make_error)


def find_matching_names(name: str, names: Collection[str]) -> list[str]:
    """Return the items of `names` that `name` refers to: itself if present, or else its variants.

    "+1" finds "1" and "dog" finds "Dog", but "aB3x" does not find "Ab3X".
    """
    if name in names:
        return [name]
    matches = _find_normalized_matches(name, names)
    return [match for match in matches if not is_case_significant(name, match)]


def _find_normalized_matches(name: str, names: Collection[str]) -> list[str]:
    match_key = _get_match_key(name)
    return [candidate for candidate in names if _get_match_key(candidate) == match_key]


def _match_names(
    requested_names: Iterable[str],
    names: Sequence[str],
    find_matches: Callable[[str, Sequence[str]], list[str]],
    make_error: Callable[[str, str], InputError],
) -> list[int]:
    indices_by_name = {name: index for index, name in enumerate(names)}
    indices = []
    for name in requested_names:
        if name in indices_by_name:
            indices.append(indices_by_name[name])
            continue
        matches = find_matches(name, names)
        if len(matches) != 1:
            raise make_error(name, format_suggestion(name, matches or names))
        indices.append(indices_by_name[matches[0]])
    return indices


def _get_match_key(name: str) -> str | float:
    """Return the value of a numeric `name`, and otherwise its normalized form."""
    return float(name) if _NUMBER_PATTERN.fullmatch(name.strip()) else normalize_name(name)


def quote_value(value: object) -> str:
    """Return `value` quoted and truncated for an error message."""
    text = format_name(value)
    if len(text) > _MAX_QUOTED_LENGTH:
        text = text[: _MAX_QUOTED_LENGTH - len("...")] + "..."
    return repr(text)


def format_name_list(names: Sequence[str]) -> str:
    """Return the first few `names`, quoted and comma-separated, for an error message."""
    ellipsis = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(map(quote_value, names[:_MAX_LISTED_NAMES])) + ellipsis
