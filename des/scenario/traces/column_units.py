"""Units that a column's name states, as in `duration_ms` or `Bandwidth (Mbit/s)`."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from workloads.common.errors import InputError
from workloads.common.units import BANDWIDTH_UNITS, TIME_UNITS, normalize_unit

# Spellings that occur in names, besides those that `normalize_unit` knows.
_TIME_UNITS_BY_WORD = {"nanos": "ns", "micros": "us", "µs": "us", "millis": "ms", "m": "min"}
# These have other meanings, as in `min_latency` or `second_pass`, except at the end of a name.
_SUFFIX_ONLY_SPELLINGS = ("s", "m", "min", "h", "d", "second", "minute", "hour", "day")
# Even at the end these may be a minimum or a label, as in `rtt_min` or `worker_d`.
_AMBIGUOUS_SUFFIXES = ("m", "min", "h", "d")
_TIME_NOUNS = ("time", "timestamp", "duration", "elapsed", "runtime", "uptime", "downtime")
_WORD_BOUNDARY_PATTERN = re.compile(
    r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?:(?<=time)|(?<=duration)|(?<=latency))(?=[mun]s\b)"
)
_BRACKETED_PATTERN = re.compile(r"[(\[]\s*(\w+)\s*[)\]]")
_RATE_PATTERN = re.compile(
    r"(?i)(?<![a-z])(per[_ ]?|(its?|iters|steps|batches|samples|examples|images|tokens|[kmg]b)/)"
    r"(s|sec|second|min|minute|hour)(?![a-z])"
)
_BANDWIDTH_UNIT_PATTERN = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[KMGT]))"
    r"(?P<prefix>(?i:[kmgt]i?|kilo|mega|giga)?)(?P<stem>(?i:bits?|bytes?|b))"
    r"(?P<rate>(?i:(?:/|[_ ]?per[_ ]?|_)(?:s|sec|second)|ps|s))?(?![A-Za-z])"
)
# Names write kB and KiB interchangeably.
_BANDWIDTH_TOLERANCE = 0.1


class _NamedUnit(NamedTuple):
    """A time unit in a column's name. `is_certain` is false if it may mean something else."""

    unit: str
    is_certain: bool


def split_words(column_name: object) -> list[str]:
    """Return the lowercase words of a name such as `train/globalStep`."""
    return [word.lower() for word in _WORD_BOUNDARY_PATTERN.split(str(column_name)) if word]


def resolve_time_unit(
    column_name: str, unit: str | None, all_column_names: Iterable[object] = ()
) -> str | None:
    """Return the unit of the numbers in a column: `unit`, or else the one in `column_name`.

    Args:
        column_name: The name of the column.
        unit: The key of `TIME_UNITS` that the user set, or None.
        all_column_names: The table's columns. Beside `time_max`, `time_min` is not in minutes.

    Returns:
        A key of `TIME_UNITS`, or None if neither `unit` nor the name gives one.

    Raises:
        InputError: The name contradicts `unit`, or it is ambiguous and `unit` is None.
    """
    if unit is None and _RATE_PATTERN.search(column_name):
        raise InputError(
            f"the name of column {column_name!r} suggests a rate; select a column of times, or "
            "set `unit` if it is one",
            code="ambiguous_unit",
            key="unit",
        )
    named_unit = _find_time_unit(column_name, all_column_names)
    if named_unit is None:
        return unit
    if not named_unit.is_certain and unit is None:
        raise InputError(
            f"the name of column {column_name!r} may or may not mean the unit {named_unit.unit}; "
            "set `unit`",
            code="ambiguous_unit",
            key="unit",
        )
    if unit and named_unit.is_certain and _get_time_unit(unit) != named_unit.unit:
        raise _make_conflict_error(column_name, named_unit.unit, unit)
    return unit or named_unit.unit


def _get_time_unit(word: str) -> str | None:
    unit = _TIME_UNITS_BY_WORD.get(word) or normalize_unit(word)
    return unit if unit in TIME_UNITS else None


def _find_time_unit(column_name: str, all_column_names: Iterable[object]) -> _NamedUnit | None:
    words = split_words(column_name)
    bracketed_words = [word.lower() for word in _BRACKETED_PATTERN.findall(column_name)]
    candidates = []
    for index, word in enumerate(words):
        unit = _get_time_unit(word)
        if unit is None or words[index - 1 : index] in (["per"], ["of"]):
            continue
        is_suffix = index == len(words) - 1 or words[index + 1] == "per" or word in bracketed_words
        if word in _SUFFIX_ONLY_SPELLINGS and not is_suffix:
            continue
        if len(word) == 1 and len(words) == 1:  # a variable, such as d for duration
            continue
        if word == "us":  # it may be a region, as in `us_east` or `eu_to_us`
            is_certain = is_suffix and words[index - 1] not in ("to", "from")
        elif word in _AMBIGUOUS_SUFFIXES:
            is_certain = word != "m" and (
                word in bracketed_words or _is_unit_of_time_noun(words, all_column_names)
            )
        else:
            is_certain = True
        candidates.append(_NamedUnit(unit, is_certain))
    certain_units = {candidate.unit for candidate in candidates if candidate.is_certain}
    if len(certain_units) == 1:
        return _NamedUnit(certain_units.pop(), is_certain=True)
    return candidates[-1]._replace(is_certain=False) if candidates else None


def _is_unit_of_time_noun(words: list[str], all_column_names: Iterable[object]) -> bool:
    """Return whether the last of `words` is the unit of the others, as in `duration_h`."""
    *stem, suffix = words
    if stem[-1:] == ["in"]:
        return True
    if suffix == "min":  # `step_time_min` is more often a minimum
        has_maximum = any(split_words(name) == [*stem, "max"] for name in all_column_names)
        return len(stem) == 1 and stem[0] in _TIME_NOUNS and not has_maximum
    return stem[-1] in _TIME_NOUNS


def _find_bandwidth_unit(column_name: str) -> str | None:
    """Return the key of `BANDWIDTH_UNITS` in `column_name`, or None if there is no certain one."""
    for match in _BANDWIDTH_UNIT_PATTERN.finditer(column_name):
        prefix, stem, rate = match["prefix"], match["stem"], match["rate"] or ""
        is_size = not rate and not (prefix and stem.lower().startswith("bit"))
        is_initials = not prefix and len(stem) == 1 and rate.lower() in ("s", "_s")
        unit = normalize_unit(prefix + stem + (rate if rate.lower() == "ps" else "/s"))
        if unit in BANDWIDTH_UNITS and not (is_size or is_initials):
            return unit
    return None


def resolve_bandwidth_unit(column_name: str, unit: str | None) -> str | None:
    """Return the key of `BANDWIDTH_UNITS` that is `unit`, or else in `column_name`, or None.

    Raises:
        InputError: The name contradicts `unit`.
    """
    named_unit = _find_bandwidth_unit(column_name)
    if unit and named_unit:
        factors = BANDWIDTH_UNITS[unit], BANDWIDTH_UNITS[named_unit]
        if not math.isclose(*factors, rel_tol=_BANDWIDTH_TOLERANCE):
            raise _make_conflict_error(column_name, named_unit, unit)
    return unit or named_unit


def _make_conflict_error(column_name: str, named_unit: str, unit: str) -> InputError:
    return InputError(
        f"the name of column {column_name!r} gives the unit {named_unit}, but `unit` is {unit}; "
        "remove `unit`, or rename the column if its name is wrong",
        code="conflicting_unit",
        key="unit",
    )
