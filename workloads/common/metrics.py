"""The metrics that are evaluated on a model, and the rule for when a run reaches a target."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import overload

import numpy as np

from workloads.common.type_aliases import Array

# The built-in metrics, in the order of their columns, with their directions.
IS_HIGHER_BETTER = {
    "loss": False,
    "grad_norm_sq": False,
    "gap": False,
    "test_loss": False,
    "test_accuracy": True,
}
BUILT_IN_METRICS = tuple(IS_HIGHER_BETTER)
# The built-in metrics on which a target can be set.
TARGET_METRICS = ("loss", "gap", "test_loss", "test_accuracy")
# The column of a user's metric is its name with this prefix.
CUSTOM_METRIC_PREFIX = "test_"


def is_target_metric(name: str) -> bool:
    return name in TARGET_METRICS or name.startswith(CUSTOM_METRIC_PREFIX)


def get_bound_key(is_higher_better: bool) -> str:
    """Return the key under which a scenario writes a target of this direction."""
    return "at_least" if is_higher_better else "at_most"


@dataclass(frozen=True)
class MetricTarget:
    """The condition `metric >= value` if `is_lower_bound`, and otherwise `metric <= value`."""

    metric: str
    value: float
    is_lower_bound: bool

    @overload
    def is_met(self, metric_value: float, loss: float) -> bool: ...

    @overload
    def is_met(self, metric_value: Array, loss: Array) -> Array: ...

    def is_met(self, metric_value: float | Array, loss: float | Array) -> bool | Array:
        """Return whether an evaluation, or each of an array of them, meets the target.

        It does not if `metric_value` is NaN, or if the run diverged to an infinite or NaN `loss`.
        """
        is_within_bound = (
            metric_value >= self.value if self.is_lower_bound else metric_value <= self.value
        )
        return is_within_bound & (loss < math.inf)

    def find_first_passages(self, columns: Mapping[str, Array]) -> dict[str, int]:
        """Return, by run id, the index of the earliest evaluation that meets the target.

        `columns` has `run`, `evaluated_at`, `loss` and the target's metric of rows of the `metrics`
        table, in any order, with NaN for a missing value. Runs that miss the target are omitted.
        """
        indices = np.flatnonzero(self.is_met(columns[self.metric], columns["loss"]))
        indices = indices[np.argsort(columns["evaluated_at"][indices], kind="stable")]
        first_indices: dict[str, int] = {}
        for run_id, index in zip(columns["run"][indices], indices.tolist(), strict=True):
            first_indices.setdefault(run_id, index)
        return first_indices

    def __str__(self) -> str:
        sign = "≥" if self.is_lower_bound else "≤"
        return f"{self.metric.replace('_', ' ')} {sign} {self.value:g}"
