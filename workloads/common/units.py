"""Parsing and formatting of quantities with units: durations, sizes and bandwidths.

The base units are seconds, bytes and bytes per second.
"""

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

from workloads.common.errors import InputError
from workloads.common.type_aliases import Nanoseconds, Seconds

# Each table maps a unit's name to its factor: its size in the base unit.
TIME_UNITS = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "min": 60,
    "h": 3600,
    "d": 86400,
}
_DECIMAL_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_BINARY_PREFIXES = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_PREFIXES = {"": 1, **_DECIMAL_PREFIXES, **_BINARY_PREFIXES}
SIZE_UNITS = {f"{prefix}B": factor for prefix, factor in _PREFIXES.items()}
BANDWIDTH_UNITS = {
    f"{prefix}{unit}": factor / units_per_byte
    for prefix, factor in _PREFIXES.items()
    for unit, units_per_byte in (("B/s", 1), ("bit/s", 8), ("bps", 8))
}
# These are sizes and also, as in "a 10 Gbit link", bandwidths. Without a prefix, "8bit" is a name.
_BIT_UNITS = {f"{prefix}bit": factor / 8 for prefix, factor in _PREFIXES.items() if prefix}
_ALL_UNITS = TIME_UNITS | SIZE_UNITS | BANDWIDTH_UNITS | _BIT_UNITS
_NO_UNIT = {"": 1}  # a bare number is in the base unit

# The other spellings of each time unit, in lower case. The μ here is the Greek letter.
_TIME_SPELLINGS = {
    "ns": "nsec nsecs nanosecond nanoseconds",
    "us": "μs µsec μsec usec usecs microsecond microseconds",
    "ms": "msec msecs millisecond milliseconds",
    "s": "sec secs second seconds",
    "min": "mins minute minutes",
    "h": "hr hrs hour hours",
    "d": "day days",
}
_TIME_UNITS_BY_SPELLING = {
    spelling: unit
    for unit, spellings in _TIME_SPELLINGS.items()
    for spelling in (unit, *spellings.split())
}
_DATA_UNIT_PATTERN = re.compile(
    r"(?P<prefix>kilo|mega|giga|tera|[kmgt]i?)?(?P<stem>b|bits?|bytes?)"
    r"(?P<rate>ps|/s|/sec|/second)?",
    re.IGNORECASE | re.ASCII,
)

MIN_BANDWIDTH = 1e-3
_MAX_BANDWIDTH = 1e18
_MAX_SIZE = 1e18
MAX_SECONDS = 1e9  # 31 years; the clock counts nanoseconds in 63 bits
MAX_QUOTED_LENGTH = 60  # characters of an invalid value that an error message quotes
_MAX_QUANTITY_LENGTH = 99
_UNIT_THRESHOLD = 0.9999  # a value this close below a unit is formatted in that unit

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_QUANTITY_PATTERN = re.compile(
    rf"(?P<number>[-+]?{_NUMBER}(?:[eE][-+]?[0-9]+)?)\s*(?P<unit>[^0-9]*)"
)
_TIME_PART_PATTERN = re.compile(rf"({_NUMBER})\s*([^\W0-9]+)\s*")
# As Slurm prints an elapsed time: [days-]hours:minutes:seconds.
_CLOCK_PATTERN = re.compile(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)")


def normalize_unit(name: str) -> str:
    """Return the unit `name` as the tables of units spell it: "Mbits/sec" becomes "Mbit/s".

    An unknown or ambiguous `name` is returned without its whitespace, and is in no table.
    """
    name = "".join(name.split())
    if name in _ALL_UNITS:
        return name
    if name.lower() in _TIME_UNITS_BY_SPELLING:
        return _TIME_UNITS_BY_SPELLING[name.lower()]
    match = _DATA_UNIT_PATTERN.fullmatch(name)
    stem = match and _resolve_stem(match["prefix"] or "", match["stem"], match["rate"])
    if not (match and stem):
        return name
    prefix = (match["prefix"] or "").capitalize()
    if prefix not in _BINARY_PREFIXES:
        prefix = prefix[:1]
    return f"{prefix}{stem}/s" if match["rate"] else prefix + stem


def _resolve_stem(prefix: str, stem: str, rate: str | None) -> Literal["B", "bit"] | None:
    """Return whether a unit of these three parts counts bytes or bits, or None if it is unclear."""
    if len(stem) > 1:
        return "bit" if stem.lower().startswith("bit") else "B"
    if stem == "B":
        return None if rate == "PS" else "B"  # MBPS is also Mbps in upper case
    if rate is None:
        return "B" if prefix.islower() else None  # 14gb is bytes, but 14Gb is written for both
    # Where the prefix has lost its case, as in mb/s, the b may have too. But mbps is always bits.
    return "bit" if prefix in _PREFIXES or rate == "ps" else None


def _split_quantity(value: object) -> tuple[float, str] | None:
    """Return the number and the normalized unit of `value`, or None if it has another form."""
    text = str(value).strip() if isinstance(value, int | float | str) else ""
    if len(text) > _MAX_QUANTITY_LENGTH:
        return None
    if match := _QUANTITY_PATTERN.fullmatch(text):
        return float(match["number"]), match["unit"] and normalize_unit(match["unit"])
    parts = _split_compound_duration(text)
    if not parts:
        return None
    largest_unit = parts[0][1]
    seconds = sum(float(number) * TIME_UNITS[unit] for number, unit in parts)
    return seconds / TIME_UNITS[largest_unit], largest_unit


def _split_compound_duration(text: str) -> list[tuple[str, str]]:
    """Return the (number, unit) parts of a time such as 1h30m or 01:30:00, or else no parts."""
    if match := _CLOCK_PATTERN.fullmatch(text):
        clock_parts = zip(match.groups(), ("d", "h", "min", "s"), strict=True)
        return [(number, unit) for number, unit in clock_parts if number]
    if _TIME_PART_PATTERN.sub("", text):
        return []
    parts = [
        (number, "min" if unit == "m" else normalize_unit(unit))
        for number, unit in _TIME_PART_PATTERN.findall(text)
    ]
    factors = [TIME_UNITS.get(unit, math.nan) for _, unit in parts]
    is_descending = all(larger > smaller for larger, smaller in pairwise(factors))
    return parts if len(parts) > 1 and is_descending else []


def _convert_to_base_unit(value: object, units: Mapping[str, float]) -> float | None:
    """Return `value` in the base unit, or None if it is not a number with one of `units`."""
    quantity = _split_quantity(value)
    if not quantity or quantity[1] not in units:
        return None
    number, unit = quantity
    if units[unit] != 1:
        number = float(f"{number * units[unit]:.15g}")  # 15 digits, so that 0.7ms equals 700us
    return number + 0.0  # turns -0.0 into 0.0


def _list_interpretations(value: object, units: Mapping[str, float]) -> list[str]:
    """Return the quantities in `units` that `value` may stand for, if its unit is ambiguous."""
    number, unit = _split_quantity(value) or (0, "")
    prefix = unit[:1].upper()
    if unit.lower() == "m" and "min" in units:
        names = ["min", "ms"]
    elif len(unit) == 1 or _DATA_UNIT_PATTERN.fullmatch(unit):
        rate = "/s" if "B/s" in units else ""
        names = [f"{prefix}B{rate}", f"{prefix}bit{rate}"]
    else:
        names = []
    return [f"{number:.15g}{name}" for name in names if name in units and unit not in _ALL_UNITS]


def _parse_non_negative(
    value: object, units: Mapping[str, float], expected: str, code: str
) -> float:
    """Return `value` in the base unit. If it is malformed, raise `code` and name `expected`."""
    number = _convert_to_base_unit(value, units)
    if number is None:
        quoted_value = repr(str(value)[:MAX_QUOTED_LENGTH])
        if interpretations := _list_interpretations(value, units):
            message = (
                f"the unit of {quoted_value} is ambiguous; write {' or '.join(interpretations)}"
            )
            raise InputError(message, code="ambiguous_unit")
        raise InputError(f"expected {expected}, not {quoted_value}", code=code)
    if not 0 <= number < math.inf:
        raise InputError(
            f"must be finite and not negative, not {str(value).strip()}", code="out_of_range"
        )
    return number


def _parse_seconds(value: object, expected: str) -> Seconds:
    seconds = _parse_non_negative(value, TIME_UNITS | _NO_UNIT, expected, "invalid_duration")
    if seconds > MAX_SECONDS:
        raise InputError(
            f"a time can be at most {MAX_SECONDS:g} s (31 years), not {value}", code="out_of_range"
        )
    return seconds


def parse_duration(value: object) -> Seconds:
    """Return a duration such as "100ms" in seconds. A bare number is in seconds."""
    return _parse_seconds(value, "a time such as 100ms (us, ms, s, min, h or d)")


def _parse_duration_or_never(value: object) -> Seconds | Literal["never"]:
    if str(value).lower() == "never":
        return "never"
    return _parse_seconds(value, "a time such as 30s, or never")


def to_nanoseconds(seconds: Seconds) -> Nanoseconds:
    """Return `seconds`, capped at `MAX_SECONDS`, rounded to nanoseconds."""
    return round(min(seconds, MAX_SECONDS) * 1e9)


def parse_size(value: object) -> float:
    """Return a size such as "14GB" in bytes. A bare number is in bytes."""
    expected = "a size such as 14GB (B, kB, MB, GB, KiB, MiB or GiB)"
    return _parse_non_negative(value, SIZE_UNITS | _BIT_UNITS | _NO_UNIT, expected, "invalid_size")


def parse_bandwidth(value: object, min_bandwidth: float = MIN_BANDWIDTH) -> float:
    """Return a bandwidth such as "1Gbit/s" in bytes per second. The unit is required."""
    expected = "a bandwidth with its unit, such as 1Gbit/s or 50MB/s"
    units = BANDWIDTH_UNITS | _BIT_UNITS
    bandwidth = _parse_non_negative(value, units, expected, "invalid_bandwidth")
    if not min_bandwidth <= bandwidth <= _MAX_BANDWIDTH:
        raise InputError(
            f"a bandwidth must be between 0.001 B/s and 1e18 B/s, not {value}", code="out_of_range"
        )
    return bandwidth


def parse_quantity(value: object) -> float | None:
    """Return a number as a float, and the text of a finite quantity in its base unit.

    Return None for any other `value`.
    """
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    number = _convert_to_base_unit(value, _ALL_UNITS | _NO_UNIT)
    return number if number is not None and math.isfinite(number) else None


def parse_number(text: str) -> float | None:
    """Return the number in `text`, or None unless it is a number without a unit."""
    return _convert_to_base_unit(text, _NO_UNIT)


def parse_percentage(value: object) -> float | None:
    """Return the number before the % of a text such as "80%", or None for any other `value`."""
    number, unit = _split_quantity(value) or (0, "")
    return number if unit == "%" and math.isfinite(number) else None


class UnitFamily(NamedTuple):
    """Related units, such as B, kB and MB, for formatting a value as a scenario would write it."""

    kind: Literal["times", "sizes", "bandwidths"]
    unit_names: tuple[str, ...]  # in ascending order

    @property
    def min_unit_factor(self) -> float:
        """The size of the smallest unit, in the base unit."""
        return _ALL_UNITS[self.unit_names[0]]

    def format_quantity(self, number: float, digits: int = 10) -> str:
        """Format `number`, given in the base unit, to `digits` significant digits with a unit."""
        unit = self._select_unit(number)
        rounded = float(f"{number / _ALL_UNITS[unit]:.{digits}g}")
        return f"{rounded:.12g} {unit}"

    def _select_unit(self, number: float) -> str:
        """Return the largest unit that does not exceed `number`, or else the smallest."""
        for unit in reversed(self.unit_names):
            if abs(number) >= _ALL_UNITS[unit] * _UNIT_THRESHOLD:
                return unit
        return "s" if self.kind == "times" and number == 0 else self.unit_names[0]


def get_unit_family(value: object) -> UnitFamily | None:
    """Return the family of the unit in `value`, or None if it is not a quantity with a unit."""
    _, unit = _split_quantity(value) or (0, "")
    if unit not in _ALL_UNITS:
        return None
    if unit in TIME_UNITS:
        # Units above a second are used only up to the given one, so 90s is not shown as 1.5 min.
        max_factor = max(TIME_UNITS[unit], 1)
        names = [name for name, factor in TIME_UNITS.items() if factor <= max_factor]
        return UnitFamily("times", tuple(name for name in names if name != "µs"))
    is_binary = unit.startswith(tuple(_BINARY_PREFIXES))
    prefixes = ("", *_BINARY_PREFIXES) if is_binary else ("", "k", "M", "G", "T")
    stem = unit.lstrip("kKMGTi")
    names = [prefix + stem for prefix in prefixes if prefix + stem in _ALL_UNITS]
    return UnitFamily("sizes" if unit in SIZE_UNITS else "bandwidths", tuple(names))


def _make_json_schema(title: str) -> WithJsonSchema:
    return WithJsonSchema({"type": ["number", "string"], "title": title})


Duration = Annotated[float, BeforeValidator(parse_duration), _make_json_schema("time")]
PositiveDuration = Annotated[
    float, Field(ge=1e-9), BeforeValidator(parse_duration), _make_json_schema("time")
]
DurationOrNever = Annotated[
    float | Literal["never"], BeforeValidator(_parse_duration_or_never), _make_json_schema("time")
]
ByteSize = Annotated[
    float, Field(le=_MAX_SIZE), BeforeValidator(parse_size), _make_json_schema("size")
]
Bandwidth = Annotated[
    float,
    BeforeValidator(lambda value: parse_bandwidth(value)),  # hides `min_bandwidth` from pydantic
    PlainSerializer(lambda bandwidth: f"{bandwidth!r}B/s"),
    _make_json_schema("bandwidth"),
]
