"""Stochastic bisection: proposes the next values to run, and their seed counts.

A point is *significant* if the confidence interval of its margin excludes 0. The reported interval
lies between two significant points of opposite sign, so it contains a zero crossing whatever the
shape of the curve. Interpolation only guides where to sample next.

A proposal depends on nothing but the points, so that an interrupted search resumes identically.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

INITIAL_POINT_COUNT = 5
# New points go this fraction of the tolerance from the estimate, so that they stay within the
# tolerance when the estimate moves slightly.
_TOLERANCE_FRACTION = 0.85
# A point this many interval half-widths from the crossing is likely to be significant.
_SIGNIFICANT_HALF_WIDTHS = 1.5
# The smallest tolerance, as a fraction of a range that includes 0.
_MIN_RANGE_FRACTION = 1e-6
# The estimate stays strictly inside its bracket, between these fractions of it.
_ESTIMATE_LIMITS = (0.001, 0.999)

# Thresholds in multiples of the probe distance (see `Bracket._compute_probe_distance`):
_MIN_ENDPOINT_GAP = 1.5  # A closer endpoint is not worth replacing.
_MAX_EXISTING_OFFSET = 0.7  # An inner point this far out makes a new one on its side redundant.
_BISECTION_GAP = 6  # For a farther endpoint, the gap is also bisected.

# When seeds are added:
_QUADRUPLING_DISTANCE = 3  # They are quadrupled above this probe distance, in tolerances.
_MAX_GAP_FRACTION = 0.8  # A point goes at most this fraction of the way to an endpoint.
_REUSE_FRACTION = 0.15  # An existing point is reused within this fraction of the offset.

# The number of seeds, by value of the key.
type SeedCounts = dict[float, int]


class SamplePoint(NamedTuple):
    """The mean margin over the threshold at the key value `x`, with its confidence interval."""

    x: float
    seed_count: int
    mean: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """The sign of the margin if that is significant, and otherwise 0."""
        if self.low > 0:
            return 1
        return -1 if self.high < 0 else 0

    @property
    def is_noisy(self) -> bool:
        """Whether the point is not significant, but may become so with more seeds."""
        return not self.sign and math.isfinite(self.mean) and self.high - self.low > 0


@dataclass(frozen=True)
class SearchRange:
    """The range of key values. Its coordinates are logarithmic if it is positive.

    Attributes:
        low: The lower bound, in base units.
        high: The upper bound, in base units.
        is_integer: Whether the key accepts only integers.
        tolerance: The required precision, relative to the estimate.
        unit_factor: Display units per base unit, such as 8 for bits, in which values are rounded.
    """

    low: float
    high: float
    is_integer: bool
    tolerance: float
    unit_factor: float = 1

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0

    @property
    def significant_digits(self) -> int:
        """The digits needed to resolve a tenth of the tolerance, and a tenth of the range."""
        relative_width = (self.high - self.low) / max(abs(self.low), abs(self.high))
        return 2 + math.ceil(-math.log10(min(self.tolerance, relative_width)))

    def to_coordinate(self, x: float) -> float:
        return math.log(x) if self.is_logarithmic else x

    def from_coordinate(self, coordinate: float) -> float:
        return math.exp(coordinate) if self.is_logarithmic else coordinate

    def interpolate(self, start: float, end: float, fraction: float = 0.5) -> float:
        """Return the value at `fraction` of the way from `start` to `end`, in coordinates."""
        origin = self.to_coordinate(start)
        return self.from_coordinate(origin + fraction * (self.to_coordinate(end) - origin))

    def round_value(self, x: float) -> float:
        """Round `x` to an integer, or to `significant_digits` in display units."""
        if self.is_integer:
            return round(x)
        return float(f"{x * self.unit_factor:.{self.significant_digits}g}") / self.unit_factor

    def get_initial_values(self) -> list[float]:
        """Return up to `INITIAL_POINT_COUNT` evenly spaced values, including both bounds."""
        values = {self.low, self.high}
        for index in range(1, INITIAL_POINT_COUNT - 1):
            fraction = index / (INITIAL_POINT_COUNT - 1)
            x = self.round_value(self.interpolate(self.low, self.high, fraction))
            if self.low < x < self.high:
                values.add(x)
        return sorted(values)


class Bracket:
    """Two significant points of opposite sign, with only non-significant points between them.

    Attributes:
        left: The lower endpoint.
        right: The upper endpoint.
        inner_points: The points between the endpoints.
        value: The estimate of the crossing.
    """

    def __init__(self, points: Sequence[SamplePoint], search_range: SearchRange) -> None:
        self._points = points
        self._range = search_range
        self.left, *self.inner_points, self.right = points
        self._seed_count = max(point.seed_count for point in points)
        # The most precise points: those with the highest seed count and a finite mean.
        self._precise_points = [
            point
            for point in points
            if point.seed_count == self._seed_count and math.isfinite(point.mean)
        ]
        width = search_range.to_coordinate(self.right.x) - search_range.to_coordinate(self.left.x)
        self._slope = (self.right.mean - self.left.mean) / width
        self.value = self._estimate_crossing()
        self._tolerance = max(search_range.tolerance * abs(self.value), self._get_min_tolerance())

    def _estimate_crossing(self) -> float:
        """Return the root of a line with the endpoints' slope through the most precise points."""
        search_range = self._range
        inner = [point for point in self._precise_points if point in self.inner_points]
        points = inner or self._precise_points
        if not points or not math.isfinite(self._slope) or self._slope == 0:
            return search_range.interpolate(self.left.x, self.right.x)
        root = fmean(
            search_range.to_coordinate(point.x) - point.mean / self._slope for point in points
        )
        min_root, max_root = (
            search_range.to_coordinate(search_range.interpolate(self.left.x, self.right.x, limit))
            for limit in _ESTIMATE_LIMITS
        )
        return search_range.from_coordinate(min(max(root, min_root), max_root))

    def _get_min_tolerance(self) -> float:
        """Return an absolute tolerance for where the relative one is unattainable."""
        if self._range.is_integer:
            # Adjacent integers are precise, as are two with one non-significant integer between.
            return 1.5 if self.inner_points else 1
        if self._range.is_logarithmic:
            return 0.0
        return _MIN_RANGE_FRACTION * (self._range.high - self._range.low)  # The crossing may be 0.

    @property
    def _distant_endpoints(self) -> list[SamplePoint]:
        """The endpoints that are farther from the estimate than the tolerance."""
        endpoints = (self.left, self.right)
        return [point for point in endpoints if abs(point.x - self.value) > self._tolerance]

    @property
    def is_precise(self) -> bool:
        """Whether both endpoints are within the tolerance of the estimate."""
        return not self._distant_endpoints

    def propose_points(self) -> SeedCounts:
        """Return the values to run next, or nothing if the bracket cannot be improved."""
        if self.is_precise:
            # Confirm an endpoint with fewer seeds, which may have been significant by chance.
            return {
                endpoint.x: self._seed_count
                for endpoint in (self.left, self.right)
                if endpoint.seed_count < self._seed_count
            }
        return (
            self._propose_closer_points()
            or self._propose_more_seeds()
            or self._propose_plateau_edges()
        )

    def _compute_probe_distance(self, seed_count: int) -> float:
        """Return how far from the estimate a point with `seed_count` is likely to be significant.

        The result is at least `_TOLERANCE_FRACTION` of the tolerance: closer points are not needed.
        """
        widths = [point.high - point.low for point in self._precise_points]
        finite_widths = [width for width in widths if math.isfinite(width)]
        half_width = fmean(finite_widths or [0]) / 2 * math.sqrt(self._seed_count / seed_count)
        uncertainty = half_width / abs(self._slope or 1)
        if self._range.is_logarithmic:
            uncertainty *= self.value  # From coordinates to key values.
        distance = 0 if math.isnan(uncertainty) else _SIGNIFICANT_HALF_WIDTHS * uncertainty
        return max(_TOLERANCE_FRACTION * self._tolerance, distance)

    def _shift_toward(self, endpoint: SamplePoint, distance: float) -> float:
        """Return the value at `distance` from the estimate, in the direction of `endpoint`."""
        return self.value + math.copysign(distance, endpoint.x - self.value)

    def _propose_closer_points(self) -> SeedCounts:
        """Propose points that may replace the distant endpoints, at the current seed count."""
        distance = self._compute_probe_distance(self._seed_count)
        values = []
        for endpoint in self._distant_endpoints:
            gap = abs(endpoint.x - self.value)
            direction = math.copysign(1, endpoint.x - self.value)
            is_improvement = gap > _MIN_ENDPOINT_GAP * distance or distance < self._tolerance
            is_untried = all(
                direction * (point.x - self.value) < _MAX_EXISTING_OFFSET * distance
                for point in self.inner_points
                if point.seed_count == self._seed_count
            )
            if is_improvement and is_untried:
                values.append(self._shift_toward(endpoint, distance))
            # False position alone converges slowly on a strongly curved function.
            if gap > _BISECTION_GAP * distance and not self.inner_points:
                values.append(self._range.interpolate(self.value, endpoint.x))
        return self._filter_new_points(values, self._seed_count)

    def _propose_more_seeds(self) -> SeedCounts:
        """Propose points with a higher seed count, if noise is what limits the precision."""
        has_plateau = any(
            not point.is_noisy
            for point in self.inner_points
            if point.seed_count == self._seed_count
        )
        has_noise = any(point.high > point.low for point in self._precise_points)
        if has_plateau or not has_noise:
            return {}
        current_distance = self._compute_probe_distance(self._seed_count)
        growth_factor = 4 if current_distance > _QUADRUPLING_DISTANCE * self._tolerance else 2
        seed_count = self._seed_count * growth_factor
        distance = self._compute_probe_distance(seed_count)
        values = []
        for endpoint in self._distant_endpoints:
            offset = min(distance, _MAX_GAP_FRACTION * abs(endpoint.x - self.value))
            value = self._shift_toward(endpoint, offset)
            # Adding seeds to a nearby point reuses its runs.
            nearby_values = [
                point.x
                for point in self.inner_points
                if abs(point.x - value) < _REUSE_FRACTION * offset
            ]
            values.append(nearby_values[0] if nearby_values else value)
        return self._filter_new_points(values, seed_count)

    def _propose_plateau_edges(self) -> SeedCounts:
        """Bisect the gap next to each endpoint: on a plateau at 0, only those can shrink."""
        values = [
            self._range.interpolate(lower.x, upper.x)
            for lower, upper in (self._points[:2], self._points[-2:])
            if upper.x - lower.x > self._tolerance
        ]
        return self._filter_new_points(values, self._seed_count)

    def _filter_new_points(self, values: list[float], seed_count: int) -> SeedCounts:
        """Round `values`, and keep those inside the bracket that have fewer than `seed_count`."""
        if self._range.is_integer:
            values = [min(max(value, self.left.x + 1), self.right.x - 1) for value in values]
        current_counts = {point.x: point.seed_count for point in self._points}
        return {
            x: seed_count
            for x in map(self._range.round_value, values)
            if self.left.x < x < self.right.x and current_counts.get(x, 0) < seed_count
        }


def find_brackets(points: Sequence[SamplePoint], search_range: SearchRange) -> list[Bracket]:
    """Return a bracket for each significant sign change in `points`, which are sorted by `x`."""
    significant_indices = [index for index, point in enumerate(points) if point.sign]
    return [
        Bracket(points[left : right + 1], search_range)
        for left, right in pairwise(significant_indices)
        if points[left].sign != points[right].sign
    ]


def propose_points(points: Sequence[SamplePoint], search_range: SearchRange) -> SeedCounts:
    """Return the values to run next, to narrow the first bracket or else to find one.

    The result is empty once the first crossing is precise, or if more runs would not help.
    """
    brackets = find_brackets(points, search_range)
    if brackets:
        return brackets[0].propose_points()
    return {point.x: 2 * point.seed_count for point in points if point.is_noisy}
