"""Escapes arbitrary Unicode text as LaTeX that pdflatex compiles with no extra package or font."""

import re
import unicodedata
from functools import cache

lazy from anyascii import anyascii
lazy from pylatexenc.latexencode import unicode_to_latex

_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # A row that begins with [ or * would be read as an argument of the \\ before it.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "`": "{`}",  # After ! or ?, it would form the ligature for ¡ or ¿.
    # Symbols in the display tables. pylatexenc takes some from a font that may be a bitmap.
    "–": "--",
    "±": r"$\pm$",
    "×": r"$\times$",
    "µ": r"$\mu$",
}
# The characters whose pylatexenc macros need no extra package or font encoding.
_PORTABLE_CHARACTERS = re.compile(
    "(?![«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų])[¡-žΑ-ΡΣ-Ωα-ωϑϕϵ—‘’“”†‡•…‰€™ℓ←↑→↓↔⇐⇒⇔∀∂∃∇∈∏∑−∓∘√∝∞∩∪∼≃≈≠≡≤≥≪≫⊂⊆⊕⊗]"
)


def escape_text(text: str) -> str:
    """Return ASCII LaTeX that typesets `text` literally."""
    # Consecutive hyphens are separated by {}, to prevent the ligature for a dash.
    parts = re.split("(?<=-)(?=-)", unicodedata.normalize("NFC", text))
    return "{}".join("".join(map(_escape_character, part)) for part in parts)


@cache
def _escape_character(character: str) -> str:
    """Return LaTeX for `character`, or else its ASCII transliteration, or else its code point."""
    if character in _ESCAPES or " " <= character <= "~":
        return _ESCAPES.get(character, character)
    if character.isspace():
        return " "
    if _PORTABLE_CHARACTERS.match(character):
        macro = unicode_to_latex(character, unknown_char_warning=False)
        if macro.isascii():
            return f"{{{macro}}}"
    transliteration = anyascii(character)
    if transliteration and transliteration.isprintable():
        return escape_text(transliteration)
    # Combining marks and format characters have no glyph.
    is_zero_width = unicodedata.category(character) in ("Mn", "Me", "Cf")
    return "" if is_zero_width else f"(U+{ord(character):04X})"
