"""Maximum likelihood fits of a scenario's distributions to measured times, for `des fit`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats
from scipy.stats.distributions import rv_continuous, rv_frozen

from workloads.common.type_aliases import Array

PERCENTILES = (0.5, 0.9, 0.99)
_MAX_SAMPLE_COUNT = 20_000
# A shifted fit is tried if the estimated shift exceeds this fraction of the median.
_MIN_RELATIVE_SHIFT = 0.1
# The penalty on the KS distance for the extra parameter of a shifted fit, times √n.
_SHIFT_PENALTY = 0.3
# With the mean this many standard deviations above 0, truncating a normal changes nothing.
_NEGLIGIBLE_TRUNCATION_Z_SCORE = 6
# The quantiles that bound a 99% confidence interval.
_CONFIDENCE_BOUNDS = (0.005, 0.995)
# A fitted tail percentile may lie outside its confidence interval by this factor.
_TAIL_TOLERANCE = 1.1
# A fit is poor if its KS distance exceeds the critical value by more than the tolerance.
_KS_TOLERANCE = 0.05
_KS_CRITICAL_VALUE = 1.36  # at the 5% level, times √n

# A fitted SciPy distribution, and the options of the equivalent distribution in a scenario.
type _FittedDistribution = tuple[rv_frozen, dict[str, float]]


class DistributionFit(NamedTuple):
    """A distribution that was fitted to measured times.

    Attributes:
        kind: Its `kind` in a scenario.
        options: Its parameters in a scenario.
        ks_distance: The Kolmogorov-Smirnov distance from the measurements.
        percentiles: Its quantiles at `PERCENTILES`.
    """

    kind: str
    options: dict[str, float]
    ks_distance: float
    percentiles: Array


def _fit_with_mean_and_std(family: rv_continuous, times: Array) -> _FittedDistribution:
    """Fit `family`, which a scenario parameterizes by its mean and standard deviation."""
    distribution = family(*family.fit(times, floc=0))
    return distribution, {"mean": distribution.mean(), "std": distribution.std()}


def _fit_exponential(times: Array) -> _FittedDistribution:
    return stats.expon(scale=times.mean()), {"mean": times.mean()}


def _fit_uniform(times: Array) -> _FittedDistribution:
    return stats.uniform(times.min(), np.ptp(times)), {"low": times.min(), "high": times.max()}


def _fit_truncated_normal(times: Array) -> _FittedDistribution:
    """Fit a scenario's `normal`, whose options are the moments before its truncation at 0."""
    scale = times.std()  # the optimization works in this unit
    mean = times.mean() / scale
    mean_square = np.mean((times / scale) ** 2)

    def compute_negative_log_likelihood(parameters: Array) -> float:
        mu, log_sigma = parameters
        sigma = np.exp(log_sigma)
        quadratic_term = (mean_square - 2 * mu * mean + mu**2) / (2 * sigma**2)
        return float(log_sigma + quadratic_term + special.log_ndtr(mu / sigma))

    estimate = [mean, 0]  # mu and log(sigma)
    if mean < _NEGLIGIBLE_TRUNCATION_Z_SCORE:
        bounds = [(1e-3, None), (-5, 5)]
        estimate = optimize.minimize(compute_negative_log_likelihood, estimate, bounds=bounds).x
    mu = estimate[0] * scale
    sigma = np.exp(estimate[1]) * scale
    return stats.truncnorm(-mu / sigma, np.inf, mu, sigma), {"mean": mu, "std": sigma}


def _fit_weibull(times: Array) -> _FittedDistribution:
    distribution = stats.weibull_min(*stats.weibull_min.fit(times, floc=0))
    return distribution, {"mean": distribution.mean(), "shape": distribution.args[0]}


def _fit_pareto(times: Array) -> _FittedDistribution:
    distribution = stats.pareto(*stats.pareto.fit(times, floc=0))
    return distribution, {"p50": distribution.ppf(0.5), "p99": distribution.ppf(0.99)}


_FIT_FUNCTIONS: dict[str, Callable[[Array], _FittedDistribution]] = {
    "exponential": _fit_exponential,
    "lognormal": partial(_fit_with_mean_and_std, stats.lognorm),
    "gamma": partial(_fit_with_mean_and_std, stats.gamma),
    "weibull": _fit_weibull,
    "pareto": _fit_pareto,
    "normal": _fit_truncated_normal,
    "uniform": _fit_uniform,
}
_SHIFTABLE_KINDS = ("exponential", "lognormal", "gamma", "weibull")


def fit_distributions(times: Array) -> list[DistributionFit]:
    """Return the fit of each kind of distribution to `times`, closest first.

    Zeros are excluded from the estimation, but count in the KS distance.
    """
    if np.ptp(times) == 0:
        percentiles = np.full(len(PERCENTILES), times[0])
        return [DistributionFit("constant", {"value": times[0]}, 0.0, percentiles)]
    if len(times) > _MAX_SAMPLE_COUNT:
        times = np.quantile(times, np.linspace(0, 1, _MAX_SAMPLE_COUNT), method="nearest")
    positive_times = times[times > 0]
    minimum = positive_times.min()
    median = np.median(positive_times)
    # Estimate a lower bound, such as a link's propagation delay, just below the minimum.
    shift = minimum - (median - minimum) / len(positive_times)
    fits = [_fit_distribution(kind, times, 0.0) for kind in _FIT_FUNCTIONS]
    if _MIN_RELATIVE_SHIFT * median < shift < minimum:
        fits += [_fit_distribution(kind, times, shift) for kind in _SHIFTABLE_KINDS]

    def compute_penalized_distance(fit: DistributionFit) -> float:
        penalty = _SHIFT_PENALTY / len(times) ** 0.5 if "shift" in fit.options else 0.0
        return fit.ks_distance + penalty

    return sorted((fit for fit in fits if fit is not None), key=compute_penalized_distance)


def _fit_distribution(kind: str, times: Array, shift: float) -> DistributionFit | None:
    """Return the fit of `kind` to `times` with a fixed `shift`, or None if the fit fails."""
    with warnings.catch_warnings(action="ignore"):
        try:
            distribution, options = _FIT_FUNCTIONS[kind](times[times > 0] - shift)
        except ValueError, RuntimeError:  # SciPy did not converge, or rejected the data
            return None
        ks_distance = stats.kstest(times - shift, distribution.cdf).statistic
    if shift:
        options["shift"] = shift
    if not np.isfinite([ks_distance, *options.values()]).all():
        return None
    return DistributionFit(kind, options, float(ks_distance), distribution.ppf(PERCENTILES) + shift)


def get_rejection_reason(fit: DistributionFit, times: Array) -> str | None:
    """Return why resampling `times` is preferable to `fit`, or None if the fit is adequate.

    The tail is checked first, since it determines how long a barrier waits.
    """
    tail_percentiles = list(zip(PERCENTILES, fit.percentiles, strict=True))[1:]
    for probability, fitted_value in reversed(tail_percentiles):
        low, high = _compute_quantile_interval(times, probability)
        if not low / _TAIL_TOLERANCE <= fitted_value <= high * _TAIL_TOLERANCE:
            ratio = fitted_value / max(np.quantile(times, probability), 1e-12)
            return f"The closest fit has {ratio:.2g} times the measured p{probability * 100:g}"
    if fit.ks_distance > _KS_TOLERANCE + _KS_CRITICAL_VALUE / len(times) ** 0.5:
        return "No distribution fits well"
    return None


def _compute_quantile_interval(times: Array, probability: float) -> tuple[float, float]:
    """Return a confidence interval for the quantile at `probability`, from order statistics."""
    order_statistics = np.append(np.sort(times), np.inf)
    low_rank, high_rank = stats.binom.ppf(_CONFIDENCE_BOUNDS, len(times), probability).astype(int)
    return order_statistics[max(low_rank - 1, 0)], order_statistics[high_rank]
