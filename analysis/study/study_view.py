"""`StudyView`, the input of every table, figure and sentence.

A *case* is one value of every varied key except the algorithm, and a *setting* is one algorithm in
one case. Internal tables refer to both by integer ids, in a column or index called `case` or
`setting`. `StudyView.add_key_columns` restores the varied keys last, so that a key cannot collide
with an internal column.
"""

import copy
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd

from analysis.common import formatting
from analysis.common.metrics import METRICS, get_metric_info
from analysis.errors import AnalysisError
from analysis.study import utilization
from analysis.study.multi_results import ResultsSource, get_requested_runs, open_results
from analysis.study.objective import AnalysisOptions, ComparisonObjective
from analysis.study.run_metrics import compute_run_metrics
from analysis.study.step_selection import assign_candidate_ids, rank_candidates
from des.results.schemas import get_varied_column
from des.scenario import ranges
from des.study.tuning.ranking import TuningObjective
from workloads.common.type_aliases import Array
from workloads.common.units import UnitFamily, get_unit_family, parse_quantity

_TO_TARGET_METRICS = ("time_to_target", "cost_to_target")
# Metrics that grow with the length of a run.
_CUMULATIVE_METRICS = ("cost", "bytes", "updates")


class StudyView(ComparisonObjective):
    """The runs of a study, ranked under one objective, with a selection of settings to report.

    The tables cover all settings, because a baseline may be outside the selection.

    Attributes:
        varied_keys: The varied keys other than `algorithm`.
        tuned_columns: The `tuned.OPTION` columns.
        is_complete: Whether every planned run has finished.
        settings: The varied keys and `algorithm`, indexed by setting id.
        case_by_setting: The case id, indexed by setting id.
        selected_settings: The ids of the settings to report.
        utilization_totals: See `utilization.compute_totals`.
        runs: A row for each run, with every metric and its `case`, `setting` and `candidate`.
        candidates: See `step_selection.rank_candidates`.
        best_runs: The runs of each setting's best candidate, sorted by setting and seed.
    """

    def __init__(self, source: ResultsSource, **options: Unpack[AnalysisOptions]) -> None:
        results = open_results(source)
        raw_runs = get_requested_runs(results)
        where = options.pop("where", None)
        tune = options.pop("tune", None)
        super().__init__(results, raw_runs, options, tune)
        self.varied_keys = list(results.varied_columns)
        self.tuned_columns = results.tuned
        self.is_complete = bool(results.manifest.get("complete", True))
        self._vary: Mapping[str, Any] = results.settings.get("vary") or {}
        self._unit_cache: dict[str, UnitFamily | None] = {}

        columns_by_key = results.varied_columns | {"algorithm": "algorithm"}
        key_values = pd.DataFrame({key: raw_runs[column] for key, column in columns_by_key.items()})
        setting_ids = self._assign_group_ids(key_values, list(columns_by_key))
        case_ids = self._assign_group_ids(key_values, self.varied_keys)
        _, first_rows = np.unique(setting_ids, return_index=True)
        self.settings = key_values.iloc[first_rows].reset_index(drop=True)
        self.case_by_setting = pd.Series(case_ids[first_rows])
        self.selected_settings = self._match_settings(where or {})

        self.utilization_totals = utilization.compute_totals(results)
        self.runs = compute_run_metrics(
            results, raw_runs, case_ids, self.target, self.utilization_totals
        )
        self.runs["setting"] = setting_ids
        self.runs["candidate"] = assign_candidate_ids(self.runs, self.tuned_columns)
        objective = TuningObjective(self.tuning_metric, self.is_higher_better(self.tuning_metric))
        self.candidates = rank_candidates(self.runs, self.tuned_columns, objective)
        is_best = self.runs["candidate"].map(self.candidates["best"])
        self.best_runs = self.runs[is_best].sort_values(["setting", "seed"], ignore_index=True)

    def _assign_group_ids(self, runs: pd.DataFrame, keys: list[str]) -> Array:
        """Return an id for each run's values of `keys`, numbered in display order."""
        if not keys:
            return np.zeros(len(runs), dtype=int)
        sort_keys = [_compute_sort_keys(runs[key], self._vary.get(key) or []) for key in keys]
        return np.asarray(runs.groupby(sort_keys, dropna=False).ngroup())

    @property
    def best_candidates(self) -> pd.DataFrame:
        """The best candidate of each setting, indexed by setting id."""
        return self.candidates[self.candidates["best"]].set_index("setting")

    @property
    def has_multiple_candidates(self) -> bool:
        """Whether any setting has more than one candidate."""
        return len(self.candidates) > len(self.settings)

    # Metrics

    @property
    def main_metric(self) -> str:
        """The default metric for comparing settings."""
        if self.is_timing_only:
            return "throughput"
        return "time_to_target" if self.target else self.resolve_loss_metric(self.tuning_metric)

    @property
    def curve_metric(self) -> str:
        """The default metric of learning curves: not `gap` if most evaluations lack it."""
        metric = self.target.metric if self.target else self.resolve_loss_metric(self.tuning_metric)
        evaluations = self.results.metrics
        if metric == "gap" and evaluations["gap"].count() < len(evaluations) / 2:
            return "loss"
        return metric

    @property
    def final_metrics(self) -> list[str]:
        """The model metrics whose final values the summary shows."""
        metrics = {"loss", "gap", "test_accuracy", *self.results.own_metrics, self.tuning_metric}
        if self.target:
            metrics.add(self.target.metric)
        return [name for name in self.model_metrics if name in metrics and self.has_metric(name)]

    def has_metric(self, metric: str) -> bool:
        """Return whether any run has a value of `metric`."""
        return bool(self.runs[metric].notna().any())

    def resolve_metric(self, metric: str | None) -> str:
        """Return `main_metric` for None; otherwise validate that `metric` can rank the runs."""
        if metric is None:
            return self.main_metric
        if metric in _TO_TARGET_METRICS:
            self.require_target()
        available = list(filter(self.has_metric, [*METRICS, *self.results.own_metrics]))
        if metric not in available:
            raise AnalysisError(
                f"The runs have no metric {metric!r}. Choose from: {', '.join(available)}.",
                code="unmeasured_metric",
                key="metric",
            )
        self._require_final_values(metric)
        return metric

    def resolve_loss_metric(self, metric: str) -> str:
        """Return `gap` instead of `loss` if every run with a loss has one, and otherwise `metric`.

        A large optimal loss would hide the differences between runs within the relative tolerance.
        """
        has_gap = self.runs["gap"].notna() | self.runs["loss"].isna()
        return "gap" if metric == "loss" and has_gap.all() and self.has_metric("gap") else metric

    def get_metric_title(self, metric: str) -> str:
        """Return the display name of `metric`, which for `time_to_target` includes the target."""
        if metric == "time_to_target":
            return f"time to {self.target}"
        return get_metric_info(metric).title

    def is_step_size_dependent(self, metric: str) -> bool:
        """Return whether the step size can affect `metric`. It never affects the timing of jobs."""
        if self.stops_at_target and metric in _CUMULATIVE_METRICS:
            return True
        return metric in self.model_metrics or metric in _TO_TARGET_METRICS

    # Varied keys

    def is_numeric_key(self, key: str) -> bool:
        return key in self.varied_keys and pd.api.types.is_numeric_dtype(self.settings[key])

    def get_unit(self, key: str) -> UnitFamily | None:
        """Return the unit family in which the scenario gives the values of the varied `key`."""
        if not self.is_numeric_key(key):
            return None
        raw_values = ranges.get_raw_values(self._vary.get(key))
        units = [unit for unit in map(get_unit_family, raw_values) if unit]
        return max(units, key=lambda unit: len(unit.unit_names), default=None)

    def format_key_value(self, key: str, value: object, digits: int = 10) -> str:
        """Format a `value` of the varied `key`, with its unit."""
        if key not in self._unit_cache:
            self._unit_cache[key] = self.get_unit(key)
        return formatting.format_varied_value(value, self._unit_cache[key], digits)

    def resolve_key_value(self, key: str, raw_value: object) -> object:
        """Return the value of `key` that matches `raw_value`, which may be text such as `40ms`."""
        if key not in self.settings:
            raise AnalysisError(
                f"{key!r} is not varied in this study. Choose from: {', '.join(self.settings)}.",
                code="key_not_varied",
                key=key,
            )
        values = self.settings[key].unique()
        for value in values:
            if _is_matching_value(value, raw_value):
                return value
        choices = ", ".join(self.format_key_value(key, value) for value in values)
        raise AnalysisError(
            f"No run has {key} = {raw_value}. Choose from: {choices}.",
            code="unknown_value",
            key=key,
        )

    # Selection

    def _match_settings(self, where: Mapping[str, Any]) -> pd.Index:
        """Return the ids of the settings that match every key of `where`."""
        is_match = pd.Series(True, index=self.settings.index)
        for key, condition in where.items():
            raw_values = condition if pd.api.types.is_list_like(condition) else [condition]
            values = [self.resolve_key_value(key, raw_value) for raw_value in raw_values]
            is_match &= self.settings[key].isin(values) if values else False
        if not is_match.any():
            raise AnalysisError(
                f"No finished run matches where={dict(where)}.",
                code="no_matching_runs",
                key="where",
            )
        return self.settings.index[is_match]

    def select_settings(self, setting_ids: Iterable[int]) -> Self:
        """Return a shallow copy whose selection is restricted to `setting_ids`."""
        subset = copy.copy(self)
        subset.selected_settings = self.selected_settings[self.selected_settings.isin(setting_ids)]
        return subset

    def select_cases(self, *case_ids: int) -> Self:
        """Return a shallow copy whose selection is restricted to `case_ids`."""
        return self.select_settings(self.settings.index[self.case_by_setting.isin(case_ids)])

    def select_along_keys(self, *keys: str) -> Self:
        """Return a shallow copy with all keys but `keys` fixed at their first selected value."""
        other_values = self.settings[[key for key in self.varied_keys if key not in keys]]
        is_match = (other_values == other_values.loc[self.selected_settings[0]]).all(axis=1)
        return self.select_settings(other_values.index[is_match])

    @property
    def selected_cases(self) -> list[int]:
        return list(self.case_by_setting[self.selected_settings].unique())

    @property
    def selected_algorithms(self) -> list[str]:
        return list(self.settings["algorithm"][self.selected_settings].unique())

    @property
    def has_multiple_algorithms(self) -> bool:
        """Whether more than one algorithm is selected."""
        return len(self.selected_algorithms) > 1

    @property
    def selected_runs(self) -> pd.DataFrame:
        """The rows of `runs` for the selected settings."""
        return self.runs[self.runs["setting"].isin(self.selected_settings)]

    @property
    def selected_best_runs(self) -> pd.DataFrame:
        """The rows of `best_runs` for the selected settings."""
        return self.best_runs[self.best_runs["setting"].isin(self.selected_settings)]

    @property
    def selected_best_candidates(self) -> pd.DataFrame:
        """The rows of `best_candidates` for the selected settings."""
        return self.filter_selected(self.best_candidates)

    def get_selected_values(self, key: str) -> pd.Series:
        """Return the value of the varied `key` in each selected setting."""
        return self.settings.loc[self.selected_settings, key]

    def filter_selected(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the selected rows of `table`, which is indexed by `case` or by setting id."""
        ids = self.selected_cases if table.index.name == "case" else self.selected_settings
        return table[table.index.isin(ids)]

    # From ids to names

    @cached_property
    def case_values(self) -> pd.DataFrame:
        """The varied keys, indexed by case id."""
        by_case = self.settings[self.varied_keys].groupby(self.case_by_setting)
        return by_case.head(1).reset_index(drop=True)

    def get_algorithm(self, setting_id: int) -> str:
        """Return the algorithm label of a setting."""
        return str(self.settings.at[setting_id, "algorithm"])

    def format_case_name(self, case_id: int, excluded_keys: Collection[str] = ()) -> str:
        """Format a case as `KEY = VALUE, ...`. The result is empty if no key remains."""
        return ", ".join(
            f"{key} = {self.format_key_value(key, self.case_values.at[case_id, key])}"
            for key in self.varied_keys
            if key not in excluded_keys
        )

    def format_setting_name(self, setting_id: int) -> str:
        """Format a setting as `ALGORITHM (CASE)`, or as `ALGORITHM` if no key is varied."""
        algorithm = self.get_algorithm(setting_id)
        case_name = self.format_case_name(self.case_by_setting[setting_id])
        return f"{algorithm} ({case_name})" if case_name else algorithm

    def add_key_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the selected rows of `table`, with leading key columns instead of its index.

        A key that has the name of a column of `table` becomes `vary.KEY`.
        """
        table = self.filter_selected(table)
        key_values = self.case_values if table.index.name == "case" else self.settings
        key_columns = key_values.loc[table.index].rename(
            columns=lambda key: get_varied_column(key, table.columns)
        )
        return pd.concat([key_columns.reset_index(drop=True), table.reset_index(drop=True)], axis=1)


def _is_matching_value(value: str | float, raw_value: object) -> bool:
    """Return whether the user's `raw_value` denotes `value`, a value of a varied key."""
    if isinstance(value, str):
        return value == raw_value or value == formatting.format_varied_value(raw_value)
    number = parse_quantity(str(raw_value))
    return number is not None and bool(np.isclose(value, number, rtol=1e-9, atol=0))


def _compute_sort_keys(column: pd.Series, raw_values: Iterable[object]) -> pd.Series:
    """Return sort keys for `column`: numbers sort by value, text in the order of `raw_values`."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    names = [_get_entry_name(raw_value) for raw_value in raw_values]

    def get_sort_key(label: str) -> tuple[int, str]:
        # A generated label such as `fedbuff(buffer=2)` sorts by its kind.
        name = label if label in names else label.partition("(")[0]
        index = names.index(name) if name in names else len(names)
        return index, label

    labels = sorted(column.dropna().unique(), key=get_sort_key)
    return column.map({label: rank for rank, label in enumerate(labels)})


def _get_entry_name(raw_value: object) -> str:
    """Return the name of an entry of `vary`: its label, its kind, or the value itself."""
    if isinstance(raw_value, Mapping):
        return str(raw_value.get("label") or raw_value.get("kind"))
    return str(raw_value)
