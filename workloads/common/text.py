"""Formatting of nouns, numbers and durations in messages and printed output."""

# Each unit is used from `min_seconds` on: (min_seconds, unit_seconds, name).
_DISPLAY_TIME_UNITS = (
    (172800, 86400, "d"),
    (7200, 3600, "h"),
    (300, 60, "min"),
    (1, 1, "s"),
    (1e-3, 1e-3, "ms"),
    (1e-9, 1e-6, "µs"),
)
# The C0 and C1 control characters and DEL, except tab and newline.
_CONTROL_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"
}


def escape_control_characters(text: str) -> str:
    r"""Return `text` with its control characters written out, as in `\x1b`.

    A terminal would execute them, and XML forbids them.
    """
    return text.translate(_CONTROL_ESCAPES)


def pluralize(noun: str, count: float) -> str:
    """Return `noun` if `count` is 1, and otherwise its regular plural."""
    return noun if count == 1 else f"{noun}s"


def format_significant(value: float, digits: int = 3) -> str:
    """Return `value` with `digits` significant digits, or in full if that needs no exponent."""
    if 10**digits - 0.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def select_time_unit(seconds: float) -> tuple[float, str]:
    """Return the length in seconds and the name of the unit that suits a duration."""
    for min_seconds, unit_seconds, name in _DISPLAY_TIME_UNITS:
        if seconds >= min_seconds:
            return unit_seconds, name
    return 1, "s"


def format_duration(seconds: float, digits: int = 3) -> str:
    """Return a finite duration in a suitable unit, such as "1.5 ms", which a scenario accepts."""
    unit_seconds, name = select_time_unit(seconds)
    return f"{format_significant(seconds / unit_seconds, digits)} {name}"
