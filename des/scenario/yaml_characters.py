"""Characters that look like YAML syntax and are not, as pasting from a web page leaves them.

YAML reads a no-break space or a typographic quote as a letter. The result is another key or value,
or a syntax error on a later line.
"""

import re
import unicodedata
from bisect import bisect_right
from typing import NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.tokens import ScalarToken

from workloads.common.errors import InputError
from workloads.common.units import parse_quantity

# What ruamel raises for malformed text.
SYNTAX_ERROR_TYPES = (YAMLError, AssertionError, ValueError, OverflowError)

# The contents of character classes.
_SPACES = "\xa0\u1680\u2000-\u200a\u202f\u205f\u3000"
_INVISIBLES = "\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff"
_DASHES = "\u2010-\u2015\u2212"
_QUOTES = "\u2018-\u201f\xab\xbb"
_FULLWIDTH_PUNCTUATION = "\uff0c\uff1a\uff3b\uff3d\uff5b\uff5d"

_BLANKS_PATTERN = re.compile(f"[ \t{_SPACES}{_INVISIBLES}]+")
_INVISIBLE_PATTERN = re.compile(f"[{_INVISIBLES}]")
_DASH_PATTERN = re.compile(f"[{_DASHES}]")
_BULLET_PATTERN = re.compile(rf"[{_DASHES}\u2022](\s|$)")
_QUOTED_PATTERN = re.compile(rf"[{_QUOTES}](?!.*[{_QUOTES}].*[^{_QUOTES}]$)")
_FULLWIDTH_PATTERN = re.compile(f"[{_FULLWIDTH_PUNCTUATION}]")


class _Scalar(NamedTuple):
    """The span of a key or value in the text. A plain scalar is neither quoted nor a block."""

    start: int
    end: int
    is_plain: bool


def normalize_characters(text: str, source_name: str) -> str:
    """Return `text` with spaces for the tabs between tokens, which YAML allows and ruamel does not.

    Raises:
        InputError: Outside quotes and comments, a character only looks like a part of the syntax.
    """
    if text.isascii() and "\t" not in text:
        return text
    scalars = _scan_scalars(_BLANKS_PATTERN.sub(lambda blanks: " " * len(blanks[0]), text))
    fixes = dict(filter(None, (_find_lookalike(text, scalar) for scalar in scalars)))
    characters = list(text)
    for blanks in _BLANKS_PATTERN.finditer(text):
        start, end = blanks.span()
        unusual_blanks = blanks[0].strip(" \t")
        if blanks[0] == " " * (end - start) or _is_literal_text(text, start, end, scalars):
            continue
        if unusual_blanks:
            is_invisible = _INVISIBLE_PATTERN.match(unusual_blanks)
            fix = "delete it" if is_invisible else "replace it with an ordinary space"
            fixes[text.index(unusual_blanks, start)] = fix
        elif text[start - 1 : start] not in "\n" or text[end : end + 1] in "\n#":  # not indentation
            characters[start:end] = " " * (end - start)
    if fixes:
        raise _build_error(text, source_name, fixes)
    return "".join(characters)


def _scan_scalars(text: str) -> list[_Scalar]:
    """Return the scalars of `text`. What follows the line of a syntax error counts as quoted."""
    scalars = []
    try:
        for token in YAML(typ="safe", pure=True).scan(text):
            if isinstance(token, ScalarToken):
                scalars.append(_Scalar(token.start_mark.index, token.end_mark.index, token.plain))
    except SYNTAX_ERROR_TYPES as error:  # the parser will report it
        if key_mark := getattr(error, "context_mark", None):  # such as a key without its colon
            key_end = _find_line_end(text, key_mark.index)
            scalars.append(_Scalar(key_mark.index, key_end, is_plain=True))
        mark = getattr(error, "problem_mark", None)
        line_end = _find_line_end(text, mark.index) if mark else 0
        scalars.append(_Scalar(line_end, len(text), is_plain=False))
    return scalars


def _find_lookalike(text: str, scalar: _Scalar) -> tuple[int, str] | None:
    """Return the index of a character of `scalar` that is meant as syntax, and the fix."""
    value = text[scalar.start : scalar.end]
    if not scalar.is_plain or value.isascii():
        return None
    if _QUOTED_PATTERN.match(value):
        return scalar.start, 'use straight quotes (")'
    if _BULLET_PATTERN.match(value) and not _get_line_prefix(text, scalar.start).strip():
        return scalar.start, "replace it with a hyphen (-)"
    dash = _DASH_PATTERN.search(value)
    if dash and parse_quantity(_DASH_PATTERN.sub("-", value)) is not None:
        return scalar.start + dash.start(), "replace it with a hyphen (-)"
    punctuation = _FULLWIDTH_PATTERN.search(value)
    if punctuation and _FULLWIDTH_PATTERN.sub("", value).isascii():
        replacement = unicodedata.normalize("NFKC", punctuation[0])
        return scalar.start + punctuation.start(), f"replace it with {replacement!r} and a space"
    return None


def _is_literal_text(text: str, start: int, end: int, scalars: list[_Scalar]) -> bool:
    """Return whether the blanks from `start` to `end` are in a comment or part of a value."""
    scalar_index = bisect_right(scalars, start, key=lambda scalar: scalar.start) - 1
    scalar = scalars[scalar_index] if scalar_index >= 0 else _Scalar(0, 0, is_plain=True)
    if start >= scalar.end:
        return "#" in text[scalar.end : start].rpartition("\n")[2]
    if not scalar.is_plain:
        return True
    if "\n" in (text[start - 1], text[end : end + 1]):
        return False
    # Invisible characters, such as a joiner, belong only to words of other scripts.
    value = _BLANKS_PATTERN.sub("", text[scalar.start : scalar.end])
    return not (value.isascii() and _INVISIBLE_PATTERN.search(text, start, end))


def _find_line_end(text: str, index: int) -> int:
    return f"{text}\n".index("\n", min(index, len(text)))


def _get_line_prefix(text: str, index: int) -> str:
    return text[text.rfind("\n", 0, index) + 1 : index]


def _build_error(text: str, source_name: str, fixes: dict[int, str]) -> InputError:
    """Return the error for the first of `fixes`, which has a fix for each index into `text`."""
    index = min(fixes)
    line_number = text.count("\n", 0, index) + 1
    column = len(_get_line_prefix(text, index)) + 1
    name = unicodedata.name(text[index], "character").lower()
    message = (
        f"{source_name}, line {line_number}: the {name} (U+{ord(text[index]):04X}) "
        f"in column {column} is not YAML syntax; {fixes[index]}"
    )
    if len(fixes) > 1:
        message += f". There are {len(fixes):,} such characters"
    return InputError(message, code="lookalike_character")
