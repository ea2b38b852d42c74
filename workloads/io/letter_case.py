"""Deciding whether strings that differ in letter case are one value or several."""

import re
import unicodedata
from collections.abc import Collection

_TOKEN_PATTERN = re.compile(r"[^\W_]+")
# Units in which case is significant: mW and MW, Gb and GB.
_UNIT_PATTERN = re.compile(r"(?i)[\d. ]*([mp](w|wh|j|v|ah|hz|pa)|[kmgt]i?b)(/s|ps)?")
# Part of a mixed-case token that is a word and not an id: No, Ab1, ResNet, iPhone, macOS.
_WORD_PATTERN = re.compile(r"^\d*[A-Z][a-z]+\d*$|^[A-Z][a-z]{2}|[a-z]{3}|[^\x00-\x7f]")
# A column holds ids if at least this many of its values, and this fraction of them, are ids.
_MIN_ID_COUNT = 5
_MIN_ID_FRACTION = 0.25


def find_ambiguous_variants(
    groups: list[list[str]], values: Collection[str]
) -> tuple[str, str] | None:
    """Return two spellings in one of `groups` that may be different values of the column."""
    if not groups:
        return None
    id_count = sum(map(_is_mixed_case_id, values))
    is_id_column = id_count >= max(_MIN_ID_COUNT, _MIN_ID_FRACTION * len(values))
    for group in groups:
        # Irregular spellings come first, so that two of them are compared with each other.
        first, *others = sorted(group, key=_has_regular_case)
        for other in others:
            if (
                any(map(_is_letter_code, (first, other)))
                or is_case_significant(first, other)
                or (is_id_column and _differ_in_case(first, other))
            ):
                return first, other
    return None


def is_case_significant(first: str, second: str) -> bool:
    """Return whether two spellings with one normalized form may be different units or ids.

    They are one word if at most one has irregular case, as with "iPhone" and "iphone".
    """
    pair = (first, second)
    return _differ_in_case(first, second) and (
        any(map(_UNIT_PATTERN.fullmatch, pair))
        or any(map(_is_mixed_case_id, pair))
        or not any(map(_has_regular_case, pair))
    )


def _differ_in_case(first: str, second: str) -> bool:
    first_cases = [character.isupper() for character in first if character.isalpha()]
    return first_cases != [character.isupper() for character in second if character.isalpha()]


def _is_letter_code(value: str) -> bool:
    """Return whether `value` is a single letter that normalization changes, such as "M"."""
    return len(value) == 1 and unicodedata.normalize("NFKC", value).casefold() != value


def _has_regular_case(value: str) -> bool:
    """Return whether each token of `value` is lowercase, uppercase or capitalized."""
    return all(
        token in (token.lower(), token.upper(), token.capitalize())
        for token in _TOKEN_PATTERN.findall(value)
    )


def _is_mixed_case_id(value: str) -> bool:
    """Return whether `value` has a token of both cases that is no word, such as "aB3x" or "pH"."""
    return any(
        token not in (token.lower(), token.upper()) and not _WORD_PATTERN.search(token)
        for token in _TOKEN_PATTERN.findall(value)
    )
