"""The stochastic bisection, on synthetic margins."""

import math

import numpy as np
import pytest
from scipy.special import stdtrit

from analysis.threshold.bisection import SamplePoint, SearchRange, find_brackets, propose_points

MAX_RUN_COUNT = 2000
MAX_SEED_COUNT = 4096
WIDE_RANGE = SearchRange(1, 1000, is_integer=False, tolerance=0.05)


def make_sample_point(x, margins):
    count = len(margins)
    mean = margins.mean()
    half_width = stdtrit(count - 1, 0.975) * margins.std(ddof=1) / math.sqrt(count)
    return SamplePoint(x, count, mean, mean - half_width, mean + half_width)


def run_bisection(sample_margins, search_range):
    """Return the first bracket and the run count. `sample_margins(x, seed_count)` is an array."""
    seed_counts = {}
    proposal = dict.fromkeys(search_range.get_initial_values(), 4)
    while proposal and sum((seed_counts | proposal).values()) <= MAX_RUN_COUNT:
        seed_counts |= proposal
        points = [
            make_sample_point(x, sample_margins(x, count))
            for x, count in sorted(seed_counts.items())
        ]
        proposal = propose_points(points, search_range)
    return find_brackets(points, search_range)[0], sum(seed_counts.values())


def make_noisy_margins(curve, shared_weight, rng):
    """Return a random root, and a sampler of `curve(x / root)` plus reproducible noise.

    The fraction `shared_weight` of a seed's noise is equal at all values.
    """
    root = 10 ** rng.uniform(0.3, 2.7)
    shared_noise = rng.normal(size=MAX_SEED_COUNT)
    noise_by_value = {}

    def sample_margins(x, seed_count):
        value_noise = noise_by_value.setdefault(x, rng.normal(size=MAX_SEED_COUNT))
        noise = shared_weight * shared_noise + (1 - shared_weight) * value_noise
        return curve(x / root) + 0.1 * noise[:seed_count]

    return root, sample_margins


@pytest.mark.slow
@pytest.mark.parametrize("shared_weight", [0, 0.9], ids=["independent noise", "shared noise"])
@pytest.mark.parametrize(
    "curve",
    [np.log, lambda ratio: 1 - ratio**-3.0, lambda ratio: 1 - ratio],
    ids=["logarithmic", "saturating", "linear"],
)
def test_bracket_covers_the_root_in_95_of_100_trials(curve, shared_weight):
    is_covered = []
    is_precise = []
    for seed in range(100):
        root, sample_margins = make_noisy_margins(curve, shared_weight, np.random.default_rng(seed))
        bracket, _ = run_bisection(sample_margins, WIDE_RANGE)
        is_covered.append(bracket.left.x <= root <= bracket.right.x)
        is_precise.append(bracket.is_precise)
    assert is_covered.count(True) >= 95
    assert is_precise.count(True) >= 95


@pytest.mark.parametrize("low", [0, 1e-3])
@pytest.mark.parametrize("tolerance", [0.05, 0.001])
def test_discontinuity_is_found_without_more_seeds(low, tolerance):
    root = 3.21
    bracket, run_count = run_bisection(
        lambda x, seed_count: np.full(seed_count, 1e6 if x > root else -1),
        SearchRange(low, 1e3, is_integer=False, tolerance=tolerance),
    )
    factor = 1 + 2 * tolerance
    assert root / factor < bracket.left.x < root < bracket.right.x < root * factor
    assert run_count < 250


def test_plateau_lies_inside_the_bracket():
    def sample_margins(x, seed_count):
        return np.full(seed_count, np.sign(x - np.clip(x, 20, 40)), dtype=float)

    bracket, run_count = run_bisection(sample_margins, WIDE_RANGE)
    assert 18 < bracket.left.x < 20
    assert 40 < bracket.right.x < 43
    assert not bracket.is_precise
    assert run_count < 150
