"""The criterion of a threshold search, and the signed margin by which each value meets it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.common.confidence_intervals import estimate_mean
from analysis.common.metrics import get_metric_info
from analysis.errors import AnalysisError
from analysis.stats import comparisons
from analysis.study.study_view import StudyView
from analysis.threshold.bisection import SamplePoint, SearchRange
from des.results import atomic_write, layout
from des.study.tuning.ranking import RELATIVE_TOLERANCE

# The keys in find.json, for the fields of `ThresholdCriterion` and `SearchRange` where they differ.
_STORED_NAMES = {
    "search_range": "span",
    "algorithms": "rivals",
    "is_integer": "is_whole",
    "tolerance": "within",
    "unit_factor": "per_unit",
}
_FIELD_NAMES = {stored_name: name for name, stored_name in _STORED_NAMES.items()}


@dataclass(frozen=True)
class ThresholdCriterion:
    """What a search looks for: where `metric` reaches `level`, or where two `algorithms` cross.

    Attributes:
        key: The dotted scenario key that is searched.
        search_range: The range of its values.
        metric: The metric, or None for the study's main metric.
        level: The value that the metric is to reach. None for a crossover.
        algorithms: The two labels of a crossover. Empty otherwise.
    """

    key: str
    search_range: SearchRange
    metric: str | None
    level: float | None = None
    algorithms: tuple[str, ...] = ()

    def save(self, output_directory: Path) -> None:
        """Write the criterion to find.json in `output_directory`."""
        data = asdict(self, dict_factory=lambda fields: _rename_keys(dict(fields), _STORED_NAMES))
        text = json.dumps(data, indent=2)
        atomic_write.write_atomic(output_directory / layout.THRESHOLD_SEARCH_FILE, text)

    @classmethod
    def from_study_view(cls, study_view: StudyView) -> ThresholdCriterion | None:
        """Load the criterion saved with the results. Return None if none applies to the view."""
        path = study_view.results.path / layout.THRESHOLD_SEARCH_FILE
        try:
            fields = json.loads(
                path.read_bytes(), object_hook=lambda data: _rename_keys(data, _FIELD_NAMES)
            )
            fields["search_range"] = SearchRange(**fields["search_range"])
            fields["algorithms"] = tuple(fields["algorithms"])
            criterion = cls(**fields)
        except FileNotFoundError:
            return None
        except ValueError, TypeError, KeyError:
            raise AnalysisError(f"{path} is corrupt: remove it.", code="corrupt_file") from None
        return criterion if criterion.is_applicable(study_view) else None

    def is_applicable(self, study_view: StudyView) -> bool:
        """Return whether `study_view` selects all of a sweep over only `key` and `algorithms`."""
        labels = study_view.selected_algorithms
        if self.algorithms:
            has_same_algorithms = set(labels) == set(self.algorithms)
        else:
            has_same_algorithms = len(labels) == 1
        return (
            has_same_algorithms
            and study_view.is_numeric_key(self.key)
            and len(study_view.selected_settings) == len(study_view.settings)
            and study_view.case_values[self.key].is_unique
        )

    def compute_sample_points(self, study_view: StudyView) -> list[SamplePoint]:
        """Return the margin at each value in the search range, sorted by value.

        A margin is positive where `level` is reached, or where the first of `algorithms` leads.
        """
        metric = study_view.resolve_metric(self.metric)
        if self.algorithms:
            margins = self._compute_crossover_margins(study_view, metric)
        else:
            margins = self._compute_level_margins(study_view, metric)
        table = margins.assign(x=study_view.settings[self.key]).sort_values("x")
        table["seed_count"] = study_view.best_runs.groupby("setting").size()
        table = table[table["x"].between(self.search_range.low, self.search_range.high)]
        return [SamplePoint(**row) for row in table[list(SamplePoint._fields)].to_dict("records")]

    def _compute_level_margins(self, study_view: StudyView, metric: str) -> pd.DataFrame:
        """Return the `mean`, `low` and `high` of each setting's margin over `level`."""
        assert self.level is not None
        runs = study_view.best_runs
        sign = -1 if get_metric_info(metric).higher_is_better is False else 1
        epsilon = 1e-12 * abs(self.level) + 1e-300  # A value equal to the level has reached it.
        margins = sign * (runs[metric] - self.level) + epsilon
        if metric in study_view.model_metrics:
            margins = margins.mask(runs["stop_reason"] == "diverged", -np.inf)
        table = _estimate_extended_mean(margins, runs["setting"])
        if metric == "time_to_target":
            # A run that missed the target may have reached it just after its censoring time.
            censored_margins = self.level - runs["censoring_time"] - epsilon
            max_margins = margins.mask(np.isinf(margins), censored_margins)
            table["high"] = estimate_mean(max_margins, runs["setting"])["high"]
        return table

    def _compute_crossover_margins(self, study_view: StudyView, metric: str) -> pd.DataFrame:
        """Return the `mean`, `low` and `high` of the first algorithm's lead over the second."""
        baseline = {"algorithm": self.algorithms[1]}
        if metric == "time_to_target":
            speedups = comparisons.compute_ratios(study_view, metric, baseline)
            with np.errstate(divide="ignore"):
                table = np.log(speedups[["mean", "low", "high"]])
            scale = 1.0
        else:
            pairs = comparisons.compute_paired_costs(study_view, metric, baseline)
            leads = pairs["reference_value"] - pairs["value"]
            table = _estimate_extended_mean(leads, pairs["setting"])
            scale = pairs["value"].where(np.isfinite, 0).abs().groupby(pairs["setting"]).mean()
        is_tie = table[["low", "high"]].abs().max(axis=1) <= RELATIVE_TOLERANCE * scale
        is_first_algorithm = study_view.settings["algorithm"] == self.algorithms[0]
        return table.mask(is_tie, 0.0, axis=0)[is_first_algorithm[table.index]]


def _rename_keys(data: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in data.items()}


def _estimate_extended_mean(margins: pd.Series, setting_ids: pd.Series) -> pd.DataFrame:
    """Return `estimate_mean` for `margins` that may be infinite.

    The finite end of the interval is computed with infinite margins winsorized to the extreme
    finite ones. An infinite mean is thus significant only if the winsorized mean is.
    """
    finite_margins = margins.where(np.isfinite).groupby(setting_ids)
    winsorized = margins.mask(margins == np.inf, finite_margins.transform("max"))
    winsorized = winsorized.mask(margins == -np.inf, finite_margins.transform("min"))
    table = estimate_mean(winsorized, setting_ids)
    mean = estimate_mean(margins, setting_ids)["mean"]
    table["low"] = table["low"].fillna(mean).mask(mean == -np.inf, mean)
    table["high"] = table["high"].fillna(mean).mask(mean == np.inf, mean)
    return table.where(mean.notna(), axis=0).assign(mean=mean)
