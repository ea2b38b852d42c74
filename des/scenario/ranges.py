"""Ranges under `vary`, such as `{from: 1ms, to: 1s, points: 4, spacing: log}`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from workloads.common.errors import InputError, format_suggestion
from workloads.common.type_aliases import Array
from workloads.common.units import UnitFamily, get_unit_family, parse_percentage, parse_quantity

MAX_POINTS = 10_000
_DEFAULT_POINT_COUNT = 5
_MIN_SIGNIFICANT_DIGITS = 4
_RANGE_KEYS = ("from", "to", "points", "spacing")


def is_range(axis: object) -> bool:
    """Return whether the `vary` entry `axis` is a range.

    Named cases may also be called `from` and `to`, but their values are mappings or null.
    """
    if not isinstance(axis, Mapping) or not axis.keys() & {"from", "to"}:
        return False
    return not all(isinstance(value, Mapping | None) for value in axis.values())


def get_integer_bounds(axis: Any) -> list[float] | None:  # noqa: ANN401 (any YAML value)
    """Return the endpoints of `axis` if it is a range between whole numbers, such as 1 and 1e3."""
    bounds = [axis["from"], axis["to"]] if is_range(axis) else []
    are_integers = all(isinstance(bound, int | float) and bound % 1 == 0 for bound in bounds)
    return bounds if bounds and are_integers else None


def get_raw_values(axis: Mapping[str, Any] | list[Any] | None) -> list[Any]:
    """Return the values or the case names of the valid `vary` entry `axis`."""
    if isinstance(axis, Mapping) and is_range(axis):
        return expand_range(axis)
    return list(axis or ())


def expand_range(spec: Mapping[str, Any], is_integer: bool = False) -> list[object]:
    """Return the distinct values of the range `spec`, as a scenario would list them.

    If `is_integer`, all points are rounded to integers. Otherwise the endpoints are returned
    unchanged, and interior points with about four significant digits, in the endpoints' unit.
    """
    unknown_keys = [key for key in spec if key not in _RANGE_KEYS]
    if unknown_keys:
        suggestion = format_suggestion(unknown_keys[0], _RANGE_KEYS)
        message = f"unknown key {unknown_keys[0]!r} in a range; {suggestion}"
        raise InputError(message, code="unknown_key")
    endpoints = [spec.get("from"), spec.get("to")]
    first, last = map(parse_percentage, endpoints)
    if first is not None and last is not None:
        percents = expand_range({**spec, "from": first, "to": last})
        return [f"{percent:.12g}%" for percent in percents]
    first, last = map(parse_quantity, endpoints)
    if first is None or last is None or first == last:
        message = "a range requires `from` and `to`, as two different numbers or percentages"
        raise InputError(message, code="invalid_range")
    unit = get_common_unit(endpoints)
    point_count = spec.get("points", _DEFAULT_POINT_COUNT)
    points = _compute_points(first, last, point_count, spec.get("spacing", "linear"))
    if is_integer:
        return list(dict.fromkeys(map(round, points.tolist())))
    digit_count = _count_significant_digits(points)
    interior_values = [
        format_with_unit(point, unit, digit_count) for point in points[1:-1].tolist()
    ]
    values = [endpoints[0], *interior_values, endpoints[1]]
    values_by_quantity = {parse_quantity(value): value for value in values}
    return list(values_by_quantity.values())


def _compute_points(first: float, last: float, point_count: object, spacing: object) -> Array:
    if type(point_count) is not int or not 2 <= point_count <= MAX_POINTS:
        message = f"`points` must be an integer from 2 to {MAX_POINTS:,}"
        raise InputError(message, code="invalid_point_count")
    if spacing == "linear":
        return np.linspace(first, last, point_count)
    if spacing == "log" and min(first, last) > 0:
        return np.geomspace(first, last, point_count)
    message = "`spacing` must be linear, or log if `from` and `to` are both positive"
    raise InputError(message, code="invalid_spacing")


def _count_significant_digits(points: Array) -> int:
    """Return how many digits to round `points` to, so that close neighbors stay distinct."""
    max_value_to_step_ratio = np.abs(points[1:] / np.diff(points)).max()
    return _MIN_SIGNIFICANT_DIGITS + max(0, int(np.log10(max_value_to_step_ratio)) - 1)


def get_common_unit(values: Iterable[object]) -> UnitFamily | None:
    """Return the widest unit family among `values`, or None if none of them has a unit.

    Raises:
        InputError: The values have different dimensions, such as a time and a size.
    """
    units = [unit for unit in map(get_unit_family, values) if unit]
    kinds = sorted({unit.kind for unit in units})
    if len(kinds) > 1:
        raise InputError(f"mixes {' and '.join(kinds)}", code="incompatible_units")
    return max(units, key=lambda unit: len(unit.unit_names), default=None)


def format_with_unit(number: float, unit: UnitFamily | None, digit_count: int) -> float | str:
    """Return `number` as a scenario value with `digit_count` significant digits, in `unit`."""
    if unit:
        return unit.format_quantity(number, digit_count).replace(" ", "")
    return float(f"{number:.{digit_count}g}")
