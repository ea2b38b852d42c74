"""Ranking step sizes and tuned options over their seeds, for both the search and the analysis."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

ABNORMAL_STOP_REASONS = ("diverged", "stalled", "failed")
# Backends agree only up to rounding, so a smaller relative difference is a tie.
RELATIVE_TOLERANCE = 1e-6
GAP_TOLERANCE = 1e-24  # the rounding error of a `gap` that is really 0
_MARGINAL_GAIN = 0.01


class TuningObjective(NamedTuple):
    """What to optimize: `time_to_target`, or the final value of a metric."""

    metric: str
    is_maximized: bool = False


class TrialScore(NamedTuple):
    """The score of one choice of hyperparameters over its seeds.

    Scores compare as tuples and the lowest is best, so the order of the fields is the ranking.
    Callers break a tie in favor of the smaller step size.

    Attributes:
        failed_count: The runs that raised an error.
        cost: The mean of the objective, negated if it is maximized.
        missed_count: The runs that missed the target, if the objective is `time_to_target`.
        loss: The mean final loss.
        diverged_count: The runs that diverged.
    """

    failed_count: int
    cost: float
    missed_count: int
    loss: float
    diverged_count: int

    @classmethod
    def from_runs(cls, runs: Iterable[Mapping[str, Any]], objective: TuningObjective) -> TrialScore:
        """Score rows of the `runs` table, each with a `time_to_target` that is +inf for a miss."""
        rows = list(runs)
        stop_reasons = [row["stop_reason"] for row in rows]
        losses = [_get_final_cost(row, TuningObjective("loss")) for row in rows]
        if objective.metric == "time_to_target":
            costs = [_replace_missing(row["time_to_target"]) for row in rows]
            missed_count = costs.count(math.inf)
        else:
            costs = [_get_final_cost(row, objective) for row in rows]
            missed_count = 0
        return cls(
            failed_count=stop_reasons.count("failed"),
            cost=sum(costs) / len(rows),
            missed_count=missed_count,
            loss=sum(losses) / len(rows),
            diverged_count=stop_reasons.count("diverged"),
        )

    def is_close(self, other: TrialScore, tolerance: float = RELATIVE_TOLERANCE) -> bool:
        """Return whether the scores tie within the relative `tolerance`. Infinite losses do not."""
        return (
            math.isclose(self.cost, other.cost, rel_tol=tolerance, abs_tol=GAP_TOLERANCE)
            and math.isclose(self.loss, other.loss, rel_tol=tolerance, abs_tol=GAP_TOLERANCE)
            and self.missed_count == other.missed_count
            and math.isfinite(self.loss)
        )

    def has_marginal_gain(self, other: TrialScore, tolerance: float = _MARGINAL_GAIN) -> bool:
        """Return whether the costs, or the losses if the costs are equal, are within `tolerance`.

        This detects diminishing returns, such as those of ever smaller steps at higher rates.
        """
        if self.cost != other.cost:
            return self._replace(loss=0).is_close(other._replace(loss=0), tolerance)
        return self.is_close(other, tolerance)


def _get_final_cost(row: Mapping[str, Any], objective: TuningObjective) -> float:
    """Return the final value of the objective in `row`, signed so that lower is better."""
    if row["stop_reason"] == "diverged":
        return math.inf
    if objective.metric == "loss":
        # The gap ranks as the loss does, but a large optimal loss cannot hide its differences.
        gap = _replace_missing(row.get("gap"))
        if math.isfinite(gap):
            return gap
    value = _replace_missing(row.get(objective.metric))
    return -value if objective.is_maximized and value < math.inf else value


def _replace_missing(value: float | None) -> float:
    """Return `value`, with +inf in place of None and NaN."""
    return math.inf if value is None or math.isnan(value) else value


def find_grid_edge(
    scores: Mapping[float, TrialScore], best: float
) -> Literal["smallest", "largest"] | None:
    """Return which end of the grid `scores` the value `best` is at, if the optimum may lie beyond.

    The result is None if `best` is the only value, is interior, or ties with its neighbor.
    """
    values = sorted(scores)
    if len(values) < 2 or values[0] < best < values[-1]:
        return None
    is_smallest = best == values[0]
    neighbor = values[1] if is_smallest else values[-2]
    if scores[best].is_close(scores[neighbor]):
        return None
    return "smallest" if is_smallest else "largest"
