"""The result of a threshold search, computed from its runs."""

import math
from dataclasses import dataclass

from analysis.study.study_view import StudyView
from analysis.threshold.bisection import Bracket, find_brackets
from analysis.threshold.criterion import ThresholdCriterion


@dataclass(frozen=True)
class Crossing:
    """The estimated key `value` at which the margin changes sign, between `low` and `high`."""

    value: float
    low: float
    high: float
    is_precise: bool


class ThresholdEstimate:
    """A criterion evaluated on the runs of a study.

    Attributes:
        criterion: The criterion.
        study_view: The runs.
        metric: The criterion's metric, with the default resolved.
        sample_points: The margins, sorted by key value.
        brackets: All significant sign changes of the margin.
        crossing: The estimate from the first bracket, or None if there is no bracket.
    """

    def __init__(self, criterion: ThresholdCriterion, study_view: StudyView) -> None:
        self.criterion = criterion
        self.study_view = study_view
        self.metric = study_view.resolve_metric(criterion.metric)
        self.sample_points = criterion.compute_sample_points(study_view)
        self.brackets = find_brackets(self.sample_points, criterion.search_range)
        self.crossing = self._build_crossing(self.brackets[0]) if self.brackets else None

    def _build_crossing(self, bracket: Bracket) -> Crossing:
        value = bracket.value
        if self.criterion.search_range.is_integer:
            # Round toward the side on which the level is reached; for a crossover, round up.
            is_reached_below = bracket.left.sign > 0 and not self.criterion.algorithms
            value = math.floor(value) if is_reached_below else math.ceil(value)
        return Crossing(value, bracket.left.x, bracket.right.x, bracket.is_precise)
