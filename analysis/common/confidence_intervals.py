"""Grouped means with Student's t confidence intervals."""

import numpy as np
import pandas as pd
lazy from scipy.special import stdtrit

from workloads.common.type_aliases import Array

CONFIDENCE_LEVEL = 0.95


def compute_means(values: pd.DataFrame, groups: pd.Series) -> pd.DataFrame:
    """Return the mean of each column of `values` in each of `groups`.

    Unlike in pandas, no value is skipped: one NaN or infinity propagates to the mean.
    """
    index, group_indices, sizes = _index_groups(groups)
    columns = values.to_numpy(float, na_value=np.nan).T
    means = [np.bincount(group_indices, column) / sizes for column in columns]
    return pd.DataFrame(np.transpose(means), index, values.columns)


def estimate_mean(values: pd.Series, groups: pd.Series) -> pd.DataFrame:
    """Return the `mean` of `values` in each of `groups`, and its interval from `low` to `high`.

    The interval is NaN for a group that has a single value or a non-finite one.
    """
    index, group_indices, sizes = _index_groups(groups)
    samples = values.to_numpy(float, na_value=np.nan)
    mean = np.bincount(group_indices, samples) / sizes
    with np.errstate(invalid="ignore", over="ignore"):
        variance = np.bincount(group_indices, (samples - mean[group_indices]) ** 2) / (sizes - 1)
        margin = _compute_t_quantile(sizes) * np.sqrt(variance / sizes)
    return pd.DataFrame({"mean": mean, "low": mean - margin, "high": mean + margin}, index)


def rename_interval_columns(interval: pd.DataFrame, name: str) -> pd.DataFrame:
    """Rename the columns `mean`, `low` and `high` to `NAME`, `NAME_low` and `NAME_high`."""
    return interval.rename(columns={"mean": name, "low": f"{name}_low", "high": f"{name}_high"})


def _index_groups(groups: pd.Series) -> tuple[pd.Index, Array, Array]:
    """Return the sorted group ids, each row's index into them, and the size of each group."""
    ids, indices, sizes = np.unique(groups.to_numpy(), return_inverse=True, return_counts=True)
    return pd.Index(ids, name=groups.name), indices, sizes


def _compute_t_quantile(sample_sizes: Array) -> Array | float:
    """Return the two-sided critical value of Student's t for each of `sample_sizes`."""
    if not (sample_sizes > 1).any():
        return np.nan  # Single-seed studies avoid the slow import of SciPy.
    return np.asarray(stdtrit(sample_sizes - 1, (1 + CONFIDENCE_LEVEL) / 2))
