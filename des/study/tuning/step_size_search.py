"""The search for `step_size: auto`: bracketing on one seed, then hill climbing on all seeds.

Its requests depend only on the scores of earlier ones, so it resumes by replaying finished runs.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from des.study.tuning.ranking import TrialScore, find_grid_edge

MAX_STEP_SIZE_COUNT = 24  # per `server_rate`
_RESERVED_STEP_SIZE_COUNT = 5  # of those, for the phase with all seeds
_STEP_EXPONENTS = range(-60, 21)  # powers of √2
_RATE_EXPONENTS = range(-20, 11)  # powers of 2

# Strides, as differences of exponents.
_COARSE_STRIDE = 4
_MEDIUM_STRIDE = 2
_FINE_STRIDE = 1
_PLATEAU_STRIDE = 8

_MAX_PLATEAU_JUMPS = 3
# Scores within these relative differences are on a plateau, or are leveling off.
_PLATEAU_TOLERANCE = 0.03
_LEVELING_OFF_TOLERANCE = 0.4


class SearchPoint(NamedTuple):
    """A step size and a `server_rate`, as exponents. The rate's is 0 if it is not searched."""

    step_exponent: int
    rate_exponent: int = 0

    @property
    def step_size(self) -> float:
        return float(2.0 ** (self.step_exponent / 2))

    @property
    def server_rate(self) -> float:
        return 2.0**self.rate_exponent


# Points that can run in parallel, each with its seeds.
type SearchRequest = list[tuple[SearchPoint, range]]


class StepSizeSearch:
    """A local search for the step size, and optionally the `server_rate`, with the lowest score.

    Args:
        initial_point: Where to start.
        seeds: All seeds. The first phase uses only the first of them.
        should_search_rate: Whether to search `server_rate` too.
        get_score: Returns the score of a point over some seeds, once their runs have finished.

    Attributes:
        reached_limit: After the search, the limit that stopped it at an edge, if any. This text is
            stored in the column `search_limit`.
    """

    def __init__(
        self,
        initial_point: SearchPoint,
        seeds: range,
        should_search_rate: bool,
        get_score: Callable[[SearchPoint, range], TrialScore],
    ) -> None:
        self.reached_limit: str | None = None
        self._initial_point = initial_point
        self._seeds = seeds
        self._should_search_rate = should_search_rate
        self._get_score = get_score
        # The scores of each phase, by its seeds. With a single seed, both phases share one entry.
        self._scores: dict[range, dict[SearchPoint, TrialScore]] = {seeds[:1]: {}, seeds: {}}

    def iter_requests(self) -> Iterator[SearchRequest]:
        """Yield the requests in order. The runs of each must finish before the next is taken."""
        first_seed = self._seeds[:1]
        yield from self._evaluate(_shift_step(self._initial_point, -_COARSE_STRIDE, 0), first_seed)
        yield from self._expand_bracket(first_seed)
        yield from self._escape_plateau(first_seed)
        yield from self._bisect_bracket(first_seed)
        if self._should_search_rate:
            yield from self._climb_rates(first_seed, _MEDIUM_STRIDE)
        best = self._get_best_point(first_seed)
        if self._scores[first_seed][best].failed_count:  # Then every step size has failed.
            return

        all_seeds = self._seeds
        neighbors = self._select_new_points(
            _shift_step(best, -_FINE_STRIDE, _FINE_STRIDE), all_seeds
        )
        yield from self._evaluate([best, *neighbors], all_seeds)
        yield from self._climb_steps(all_seeds, _FINE_STRIDE)
        if self._should_search_rate:
            yield from self._climb_rates(all_seeds, _FINE_STRIDE)
        self.reached_limit = self._describe_reached_limit()

    def _evaluate(self, points: Iterable[SearchPoint], seeds: range) -> Iterator[SearchRequest]:
        """Request those of `points` that have no score for `seeds`, and record their scores."""
        scores = self._scores[seeds]
        new_points = [point for point in points if point not in scores]
        if new_points:
            yield [(point, seeds) for point in new_points]
            scores |= {point: self._get_score(point, seeds) for point in new_points}

    def _get_best_point(self, seeds: range) -> SearchPoint:
        scores = self._scores[seeds]
        return min(scores, key=lambda point: (scores[point], point))

    def _select_new_points(
        self, points: Iterable[SearchPoint], seeds: range, reserved_count: int = 0
    ) -> list[SearchPoint]:
        """Return those of `points` that have no score for `seeds` and are within the budget.

        The budget is `MAX_STEP_SIZE_COUNT - reserved_count` distinct step sizes per rate, over both
        phases.
        """
        budget = MAX_STEP_SIZE_COUNT - reserved_count
        known_points = {point for scores in self._scores.values() for point in scores}
        selected = []
        for point in dict.fromkeys(points):
            if point in self._scores[seeds]:
                continue
            same_rate = [
                known for known in known_points if known.rate_exponent == point.rate_exponent
            ]
            if point in known_points or len(same_rate) < budget:
                known_points.add(point)
                selected.append(point)
        return selected

    def _get_bracket(self, seeds: range) -> tuple[SearchPoint, list[SearchPoint]]:
        """Return the best point, and the nearest scored point on each side, the better first."""
        scores = self._scores[seeds]
        best = self._get_best_point(seeds)
        lower = max((point for point in scores if point < best), default=None)
        upper = min((point for point in scores if point > best), default=None)
        neighbors = [point for point in (lower, upper) if point is not None]
        return best, sorted(neighbors, key=scores.__getitem__)

    def _expand_bracket(self, seeds: range) -> Iterator[SearchRequest]:
        """Step outward until the best point has a neighbor on each side, or ties with one."""
        scores = self._scores[seeds]
        has_probed_inward = False
        while True:
            best, neighbors = self._get_bracket(seeds)
            inner = neighbors[0]
            is_bracketed = len(neighbors) == 2
            if is_bracketed or scores[best].is_close(scores[inner]) or scores[best].failed_count:
                return
            direction = 1 if best > inner else -1
            offset = direction * _COARSE_STRIDE
            is_leveling_off = scores[best].has_marginal_gain(scores[inner], _LEVELING_OFF_TOLERANCE)
            if is_leveling_off and not has_probed_inward:
                # The optimum may lie in between, and a step size beyond it may make a long run.
                offset = -direction * _MEDIUM_STRIDE
                has_probed_inward = True
            points = self._select_new_points(
                _shift_step(best, offset), seeds, _RESERVED_STEP_SIZE_COUNT
            )
            if not points:
                return
            yield from self._evaluate(points, seeds)

    def _escape_plateau(self, seeds: range) -> Iterator[SearchRequest]:
        """Jump to much smaller step sizes while the smallest scores almost as well as the best.

        Step sizes that are far too large may all score alike, as when all ReLU units die.
        """
        scores = self._scores[seeds]
        for _ in range(_MAX_PLATEAU_JUMPS):
            smallest = min(scores)
            best_score = scores[self._get_best_point(seeds)]
            is_on_plateau = scores[smallest].is_close(best_score, _PLATEAU_TOLERANCE)
            if not is_on_plateau or scores[smallest].is_close(best_score):
                return
            points = self._select_new_points(
                _shift_step(smallest, -_PLATEAU_STRIDE), seeds, _RESERVED_STEP_SIZE_COUNT
            )
            yield from self._evaluate(points, seeds)
            yield from self._expand_bracket(seeds)

    def _bisect_bracket(self, seeds: range) -> Iterator[SearchRequest]:
        """Narrow the bracket to `_MEDIUM_STRIDE` on each side of the best point.

        It takes one side at a time, since an improvement there makes the other side unnecessary.
        """
        scores = self._scores[seeds]
        while True:
            best, neighbors = self._get_bracket(seeds)
            distant = [
                point
                for point in neighbors
                if abs(point.step_exponent - best.step_exponent) > _MEDIUM_STRIDE
            ]
            if not distant or scores[best].is_close(scores[neighbors[0]]):
                return
            if scores[best].failed_count:
                return
            offset = _MEDIUM_STRIDE if distant[0] > best else -_MEDIUM_STRIDE
            points = self._select_new_points(
                _shift_step(best, offset), seeds, _RESERVED_STEP_SIZE_COUNT
            )
            if not points:
                return
            yield from self._evaluate(points, seeds)

    def _climb_steps(self, seeds: range, stride: int) -> Iterator[SearchRequest]:
        """Hill-climb until the best point has a neighbor at `stride` on each side, or a tie."""
        scores = self._scores[seeds]
        reserved_count = 0 if stride == _FINE_STRIDE else _RESERVED_STEP_SIZE_COUNT
        while True:
            best = self._get_best_point(seeds)
            neighbors = _shift_step(best, -stride, stride)
            is_tied = any(
                scores[best].is_close(scores[point])
                for point in neighbors
                if point in scores and point != best
            )
            points = self._select_new_points(neighbors, seeds, reserved_count)
            if is_tied or not points or scores[best].failed_count:
                return
            yield from self._evaluate(points, seeds)

    def _climb_rates(self, seeds: range, stride: int) -> Iterator[SearchRequest]:
        """Hill-climb over `server_rate`, retuning the step size, until the gain is marginal."""
        scores = self._scores[seeds]
        previous_best = None
        while True:
            best = self._get_best_point(seeds)
            if previous_best is not None and (
                best == previous_best or scores[best].has_marginal_gain(scores[previous_best])
            ):
                return
            previous_best = best
            candidates = []
            for offset in (-stride, stride):
                rate_exponent = best.rate_exponent + offset
                if rate_exponent in _RATE_EXPONENTS:
                    # If the rate is multiplied by k, the best step size is divided by 1 to k.
                    center = SearchPoint(best.step_exponent, rate_exponent)
                    candidates += _shift_step(center, 0, -offset, -2 * offset)
            yield from self._evaluate(self._select_new_points(candidates, seeds), seeds)
            yield from self._climb_steps(seeds, stride)

    def _describe_reached_limit(self) -> str | None:
        best = self._get_best_point(self._seeds)
        scores_at_best_rate = {
            float(point.step_exponent): score
            for point, score in self._scores[self._seeds].items()
            if point.rate_exponent == best.rate_exponent
        }
        if len(scores_at_best_rate) == 1 or find_grid_edge(scores_at_best_rate, best.step_exponent):
            if best.step_exponent == _STEP_EXPONENTS[0]:
                return "the smallest step, 2^-30"
            if best.step_exponent == _STEP_EXPONENTS[-1]:
                return "the largest step, 2^10"
            return f"{MAX_STEP_SIZE_COUNT} steps"
        is_at_rate_limit = best.rate_exponent in (_RATE_EXPONENTS[0], _RATE_EXPONENTS[-1])
        if self._should_search_rate and is_at_rate_limit:
            return f"a server_rate of 2^{best.rate_exponent}"
        return None


def _shift_step(point: SearchPoint, *offsets: int) -> list[SearchPoint]:
    """Return the distinct points at `offsets` from the step exponent of `point`, within bounds."""
    exponents = (
        min(max(point.step_exponent + offset, _STEP_EXPONENTS[0]), _STEP_EXPONENTS[-1])
        for offset in offsets
    )
    return [SearchPoint(exponent, point.rate_exponent) for exponent in dict.fromkeys(exponents)]
