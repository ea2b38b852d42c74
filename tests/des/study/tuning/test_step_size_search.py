"""The search algorithm, on synthetic objective functions."""

import math
from typing import NamedTuple

import numpy as np
import pytest

from des.study.tuning.ranking import TrialScore
from des.study.tuning.step_size_search import MAX_STEP_SIZE_COUNT, SearchPoint, StepSizeSearch

SEEDS = range(4)


class SearchResult(NamedTuple):
    best: SearchPoint
    all_seed_points: list  # the points that ran with all seeds
    runs: set  # pairs of a point and a seed
    reached_limit: str | None


def run_search(compute_loss, compute_time=None, should_search_rate=False):
    """Minimize `compute_time(point)`, or `compute_loss(point)` if that is not given."""

    def compute_score(point, seeds=SEEDS):
        loss = compute_loss(point)
        cost = compute_time(point) if compute_time else loss
        missed_count = 1 if compute_time and cost == math.inf else 0
        return TrialScore(0, cost, missed_count, loss, 0)

    search = StepSizeSearch(SearchPoint(-6), SEEDS, should_search_rate, compute_score)
    trials = [trial for request in search.iter_requests() for trial in request]
    all_seed_points = [point for point, seeds in trials if seeds == SEEDS]
    return SearchResult(
        best=min(all_seed_points, key=lambda point: (compute_score(point), point)),
        all_seed_points=all_seed_points,
        runs={(point, seed) for point, seeds in trials for seed in seeds},
        reached_limit=search.reached_limit,
    )


@pytest.mark.parametrize("seed", range(40))
def test_finds_the_minimum_of_a_unimodal_loss(seed):
    rng = np.random.default_rng(seed)
    optimum = int(rng.integers(-50, 18))
    max_stable_offset = int(rng.integers(1, 6))
    left_slope, right_slope = rng.uniform(0.02, 1, 2)

    def compute_loss(point):
        offset = point.step_exponent - optimum
        if offset > max_stable_offset:
            return math.inf
        return 1 + abs(offset) * (left_slope if offset < 0 else right_slope)

    result = run_search(compute_loss)
    assert (result.best.step_exponent, result.reached_limit) == (optimum, None)
    assert {optimum - 1, optimum + 1} <= {point.step_exponent for point in result.all_seed_points}
    grid_run_count = 16 * len(SEEDS)
    assert len(result.runs) < 0.6 * grid_run_count


def test_follows_the_loss_until_a_step_size_reaches_the_target():
    def compute_time(point):
        return 50 - point.step_exponent if 7 <= point.step_exponent <= 9 else math.inf

    result = run_search(lambda point: 1 + abs(point.step_exponent - 7), compute_time)
    assert result.best.step_exponent == 9


def test_escapes_a_plateau_of_too_large_step_sizes():
    def compute_loss(point):
        if point.step_exponent > -16:
            return 2.3 - 1e-3 * (point.step_exponent % 3)
        return 0.5 + abs(point.step_exponent + 21) / 10

    assert run_search(compute_loss).best.step_exponent == -21


def test_tie_ends_the_search():
    result = run_search(lambda point: 1.0)
    assert result.reached_limit is None
    assert len(result.all_seed_points) == 3
    assert len(result.runs) <= 14


# These texts are data: result directories store them in the column `search_limit`.
@pytest.mark.parametrize(
    ("compute_loss", "expected_limit"),
    [
        (lambda point: 100 - point.step_exponent, "the largest step, 2^10"),
        (lambda point: 100 + point.step_exponent, "the smallest step, 2^-30"),
        (lambda point: math.inf, "the smallest step, 2^-30"),
    ],
)
def test_reports_the_limit_that_it_reaches(compute_loss, expected_limit):
    result = run_search(compute_loss)
    assert result.reached_limit == expected_limit
    assert len({point for point, _ in result.runs}) <= MAX_STEP_SIZE_COUNT


def test_optimizes_coupled_step_size_and_server_rate():
    def compute_loss(point):
        effective_exponent = point.step_exponent + 2 * point.rate_exponent
        return 1 + abs(effective_exponent + 4) + abs(point.rate_exponent - 5) / 4

    assert run_search(compute_loss, should_search_rate=True).best == SearchPoint(-14, 5)
