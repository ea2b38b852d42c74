"""The samples, means and minima of the distributions."""

import numpy as np
import pytest
from scipy import stats

from des.scenario.config.distributions import SampleRequest
from des.scenario.per_worker import WorkerRank
from tests.helpers import build_config, raises_error, simulate

SINGLE_WORKER = WorkerRank(0, 1)
LOGNORMAL_SIGMA = np.sqrt(np.log(1.25))  # for a mean of 2 and a standard deviation of 1


def build_distribution(compute, worker_count=1):
    workers = {"a": {"count": worker_count, "compute": compute}}
    return build_config({"workers": workers, "stop": {"time": 1}}).workers["a"].compute


def draw_samples(distribution, worker_rank=SINGLE_WORKER, size=40_000):
    return distribution.sample(SampleRequest(np.random.default_rng(0), worker_rank, 0, size))


@pytest.mark.parametrize(
    ("compute", "reference"),
    [
        ({"kind": "exponential", "mean": "2s", "shift": 1}, stats.expon(1, 2)),
        ({"kind": "uniform", "low": "500ms", "high": 2}, stats.uniform(0.5, 1.5)),
        ({"kind": "normal", "mean": 1, "std": 2}, stats.truncnorm(-0.5, np.inf, 1, 2)),
        ({"kind": "half_normal", "scale": 3}, stats.halfnorm(0, 3)),
        (
            {"kind": "lognormal", "mean": 2, "std": 1},
            stats.lognorm(LOGNORMAL_SIGMA, 0, 2 / 1.25**0.5),
        ),
        ({"kind": "gamma", "mean": 2, "std": 1}, stats.gamma(4, 0, 0.5)),
        ({"kind": "weibull", "mean": 2, "shape": 0.5}, stats.weibull_min(0.5, 0, 1)),
        ({"kind": "pareto", "mean": 3, "shape": 3}, stats.pareto(3, 0, 2)),
    ],
)
def test_distribution_matches_scipy(compute, reference):
    distribution = build_distribution(compute)
    assert stats.kstest(draw_samples(distribution), reference.cdf).pvalue > 0.001
    assert distribution.get_mean(SINGLE_WORKER) == pytest.approx(reference.mean())
    assert distribution.get_minimum(SINGLE_WORKER) == pytest.approx(reference.support()[0])


@pytest.mark.parametrize("kind", ["lognormal", "pareto"])
def test_samples_have_configured_percentiles(kind):
    distribution = build_distribution({"kind": kind, "p50": "100ms", "p99": "1s"})
    samples = draw_samples(distribution, size=400_000)
    np.testing.assert_allclose(np.percentile(samples, [50, 99]), [0.1, 1], rtol=0.03)


def test_mixture_weights_its_components():
    distribution = build_distribution(
        {"kind": "mixture", "components": [1, "5s"], "weights": [3, 1], "shift": 1}
    )
    samples = draw_samples(distribution)
    assert set(samples) == {2, 6}
    assert distribution.get_mean(SINGLE_WORKER) == 3
    assert samples.mean() == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize(
    ("compute", "expected_means"),
    [
        (["1s", 2, "3000ms"], [1, 2, 3]),
        ({"from": 1, "to": 9, "power": 0.5}, [1, 5**0.5, 3]),
        ({"kind": "exponential", "mean": [1, 2, 3], "shift": {"from": 0, "to": 2}}, [1, 3, 5]),
        ([1, {"kind": "exponential", "mean": 2}, "3s"], [1, 2, 3]),
    ],
)
def test_parameters_may_differ_per_worker(compute, expected_means):
    distribution = build_distribution(compute, worker_count=3)
    means = [draw_samples(distribution, WorkerRank(rank, 3)).mean() for rank in range(3)]
    np.testing.assert_allclose(means, expected_means, rtol=0.02)


def test_random_slowdown_is_sampled_once_per_worker_and_seed():
    slowdown = {"kind": "uniform", "low": 1, "high": 5}
    workers = {"a": {"count": 4, "compute": 1, "slowdown": slowdown}}
    first, second = (simulate(workers=workers, seed=seed, stop={"time": 50}) for seed in (1, 2))
    jobs = first.events.query("outcome == 'used'")
    assert jobs["worker"].nunique() == 4
    slowdowns = first.workers["slowdown"].to_numpy()
    np.testing.assert_allclose(jobs["arrived_at"] - jobs["sent_at"], slowdowns[jobs["worker"]])
    assert len({*slowdowns, *second.workers["slowdown"]}) == 8


class UniformIntegers:
    """A plug-in distribution of the integers from 1 to `maximum`, times `sign`."""

    def __init__(self, maximum: int = 6, sign: int = 1):
        self.maximum = maximum
        self.sign = sign

    def sample(self, rng, size):
        return self.sign * rng.integers(1, self.maximum + 1, size)


def test_plugin_distribution_takes_options_and_shift():
    distribution = build_distribution({"kind": UniformIntegers, "maximum": 3, "shift": 10})
    assert set(draw_samples(distribution)) == {11, 12, 13}


def test_plugin_distribution_with_negative_samples_is_rejected():
    with raises_error("invalid_samples", mentions="UniformIntegers.sample"):
        build_distribution({"kind": UniformIntegers, "sign": -1})
