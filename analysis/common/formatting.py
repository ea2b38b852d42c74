"""Human-readable formatting of numbers, quantities and lists.

Every number formatter has the signature `(value, digits)`, so that any can be a metric's
`MetricInfo.format_value`.
"""

import math
from collections.abc import Iterable

from workloads.common import text
from workloads.common.type_aliases import Seconds
from workloads.common.units import UnitFamily

MISSING_TEXT = "–"
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
# Makes a size that would round to 1,000 of one unit use the next unit.
_ROUNDING_FACTOR = 1.0005


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits. It may be NaN or infinite."""
    if math.isnan(value):
        return MISSING_TEXT
    if math.isinf(value):
        return "∞"
    return text.format_significant(value, digits)


def format_precise(value: float, digits: int = 4) -> str:
    """Format `value` like `format_number`, with one more digit by default."""
    return format_number(value, digits)


def format_percent(value: float, digits: int = 3) -> str:
    """Format the fraction `value` as a percentage with one decimal. `digits` is ignored."""
    return MISSING_TEXT if math.isnan(value) else f"{100 * value:.1f}%"


def format_duration(seconds: Seconds, digits: int = 3) -> str:
    """Format `seconds` with a suitable unit. Infinity means that a target was not reached."""
    if math.isnan(seconds):
        return MISSING_TEXT
    if math.isinf(seconds):
        return "not reached"
    return text.format_duration(seconds, digits)


def format_bytes(byte_count: float, digits: int = 3) -> str:
    """Format `byte_count` with a decimal (SI) prefix."""
    if not math.isfinite(byte_count):
        return MISSING_TEXT
    exponent = int(math.log10(max(byte_count, 1) * _ROUNDING_FACTOR))
    unit_index = min(exponent // 3, len(_BYTE_UNITS) - 1)
    return f"{format_number(byte_count / 1000**unit_index, digits)} {_BYTE_UNITS[unit_index]}"


def format_varied_value(value: object, unit: UnitFamily | None = None, digits: int = 10) -> str:
    """Format a value of a varied key, by default with enough digits to distinguish close values."""
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return MISSING_TEXT
    if unit and math.isfinite(value):
        return unit.format_quantity(value, digits)
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:.10g}"


def format_count(count: float, noun: str) -> str:
    """Format `count` followed by `noun`, such as `1 run` or `1,200 runs`."""
    return f"{count:,.0f} {text.pluralize(noun, count)}"


def format_range(low: str, high: str) -> str:
    """Join two formatted values as `LOW to HIGH`, or return one of them if they are equal."""
    return low if low == high else f"{low} to {high}"


def format_list(items: Iterable[str], max_items: int = 6, conjunction: str = "and") -> str:
    """Join `items` as `a, b and c`. A list longer than `max_items` ends with `N more`."""
    names = list(items)
    if len(names) > max_items:
        names[max_items - 1 :] = [f"{len(names) - max_items + 1} more"]
    if len(names) <= 1:
        return "".join(names)
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"
