"""The counter-based generator against SplitMix64's reference outputs and statistical tests."""

import numpy as np
from scipy import stats

from workloads.common.counter_rng import derive_key, sample_integers, sample_normals

KEYS = derive_key(np.uint64(1), np.arange(2000, dtype=np.uint64))


def test_derive_key_matches_published_splitmix64_outputs():
    actual = derive_key(np.array([1234567], np.uint64), np.arange(2, dtype=np.uint64))
    assert actual.tolist() == [6457827717110365317, 3203168211198807973]


def test_integers_are_uniform():
    samples = sample_integers(KEYS, 16, np.full(len(KEYS), 7))
    assert stats.chisquare(np.bincount(samples.ravel())).pvalue > 0.001


def test_normals_are_standard_and_uncorrelated():
    samples = sample_normals(KEYS, 5)
    assert stats.kstest(samples.ravel(), "norm").pvalue > 0.001
    np.testing.assert_allclose(np.cov(samples.T), np.eye(5), atol=0.1)
