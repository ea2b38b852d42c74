"""The runs that a study still has to execute, including those that step-size searches request."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from des.results.commit_log import open_committed_table
from des.results.schemas import Row
from des.results.store import RunRows
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.config.targets import MetricDirection
from des.scenario.search_space import estimate_search_run_count
from des.simulation.task import EvaluationKey
from des.study.plan import PreparedConfig, RunSpec, Study
from des.study.resources import cost_model
from des.study.tuning.ranking import TrialScore, TuningObjective
from des.study.tuning.step_size_search import SearchPoint, StepSizeSearch
from workloads.common.type_aliases import Seconds

_INITIAL_STEP_EXPONENT = -6  # a step size of 0.125
_INITIAL_ADAM_STEP_EXPONENT = -20  # about 0.001


class RunQueue:
    """Collects the results of runs, and advances the searches that wait for them."""

    def __init__(self, study: Study) -> None:
        self._study = study
        # The row of `runs` of each finished or failed run, with its `time_to_target`.
        self._results: dict[str, Row] = {}
        self._searches = {
            prepared.sweep_index: _SearchState(study, prepared, self._results)
            for prepared in study.prepared_configs
            if prepared.config.has_step_size_search
        }
        # Only searches need the times to the target.
        target_config = study.prepared_configs[0].config.target
        self._target = target_config.build_target() if target_config and self._searches else None
        self._times_to_target: dict[str, Seconds] = {}

    @property
    def are_searches_finished(self) -> bool:
        return all(state.is_finished for state in self._searches.values())

    def restore(self, finished_runs: RunRows, directory: Path) -> list[str]:
        """Replay the searches over the `finished_runs` in `directory`; return the missing runs."""
        self._load_times_to_target(finished_runs, directory)
        self._store_results(finished_runs)
        for state in self._searches.values():
            state.advance()
        return [run_id for run_id in self._study.runs if run_id not in finished_runs]

    def record_metrics(self, rows: Sequence[Row]) -> None:
        """Update the runs' times to the target from `rows` of the `metrics` table."""
        if not self._target:
            return
        columns = {
            name: np.array([row.get(name) for row in rows], float)
            for name in ("evaluated_at", "loss", self._target.metric)
        }
        columns["run"] = np.array([row["run"] for row in rows], object)
        for run_id, index in self._target.find_first_passages(columns).items():
            earliest_time = self._times_to_target.get(run_id, math.inf)
            self._times_to_target[run_id] = min(rows[index]["evaluated_at"], earliest_time)

    def record_runs(self, rows: RunRows) -> list[str]:
        """Record finished or failed runs, and return the ids of the runs that searches add."""
        self._store_results(rows)
        sweep_indices = dict.fromkeys(
            self._study.runs[run_id].prepared_config.sweep_index for run_id in rows
        )
        new_run_ids = []
        for sweep_index in sweep_indices:
            if sweep_index in self._searches:
                new_run_ids += self._searches[sweep_index].advance()
        return new_run_ids

    def list_remaining_runs(self, missing_run_ids: Iterable[str]) -> list[RunSpec]:
        """Return the specs of `missing_run_ids`, and placeholders for searches' future runs."""
        specs = [self._study.runs[run_id] for run_id in missing_run_ids]
        for state in self._searches.values():
            specs += _build_placeholders(state.prepared_config, state.estimate_future_run_count())
        return specs

    def estimate_future_run_count(self) -> int:
        """Estimate how many runs the searches have yet to request."""
        return sum(state.estimate_future_run_count() for state in self._searches.values())

    def estimate_future_cost(self) -> float:
        """Estimate the total cost of the runs that the searches have yet to request."""
        return sum(
            state.estimate_future_run_count() * state.run_cost for state in self._searches.values()
        )

    def get_search_limit(self, prepared: PreparedConfig) -> str | None:
        """Return the limit that the search of `prepared` has reached, if any."""
        state = self._searches.get(prepared.sweep_index)
        return state.search.reached_limit if state else None

    def find_timeline_ends(self) -> dict[str, tuple[RunSpec, EvaluationKey]]:
        """Return a run spec and the end of the longest run for each timeline with `stop.target`."""
        ends: dict[str, tuple[RunSpec, EvaluationKey]] = {}
        for run_id, row in self._results.items():
            spec = self._study.get_run_spec(run_id)
            if not spec.prepared_config.config.stops_at_target or row["stop_reason"] == "failed":
                continue
            end = (row["ended_at"], row["updates"])
            if spec.timeline in ends:
                _, previous_end = ends[spec.timeline]
                end = max(end, previous_end)
            ends[spec.timeline] = (spec, end)
        return ends

    def _store_results(self, rows: RunRows) -> None:
        for run_id, row in rows.items():
            time_to_target = self._times_to_target.get(run_id, math.inf)
            self._results[run_id] = {**row, "time_to_target": time_to_target}

    def _load_times_to_target(self, finished_runs: RunRows, directory: Path) -> None:
        if not (finished_runs and self._target):
            return
        metrics = open_committed_table(directory, "metrics", self._study.custom_metrics)
        columns = {"run", "evaluated_at", "loss", self._target.metric}
        for batch in metrics.to_batches(list(columns)):
            self.record_metrics([row for row in batch.to_pylist() if row["run"] in finished_runs])


class _SearchState:
    """Connects the step-size search of one config to the study's runs and their results."""

    def __init__(self, study: Study, prepared: PreparedConfig, results: RunRows) -> None:
        self.prepared_config = prepared
        self.run_cost = cost_model.estimate_run_cost(prepared)
        self.is_finished = False
        self.search = StepSizeSearch(
            _get_initial_point(prepared),
            prepared.seeds,
            prepared.needs_server_rate_tuning,
            self._compute_score,
        )
        self._study = study
        self._results = results
        self._objective = _get_objective(prepared.config)
        self._requests = self.search.iter_requests()
        self._pending_run_ids: list[str] = []  # the runs of the latest request
        self._requested_run_ids: set[str] = set()

    def advance(self) -> list[str]:
        """Advance the search as far as the results allow, and return the runs it newly needs."""
        while not self.is_finished and not self._list_missing_runs():
            request = next(self._requests, [])
            self.is_finished = not request
            self._pending_run_ids = [
                run_id for point, seeds in request for run_id in self._add_runs(point, seeds)
            ]
            self._requested_run_ids.update(self._pending_run_ids)
            if missing_run_ids := self._list_missing_runs():
                return missing_run_ids
        return []

    def estimate_future_run_count(self) -> int:
        if self.is_finished:
            return 0
        expected_count = _estimate_total_run_count(self.prepared_config)
        return max(expected_count - len(self._requested_run_ids), 1)

    def _list_missing_runs(self) -> list[str]:
        return [run_id for run_id in self._pending_run_ids if run_id not in self._results]

    def _add_runs(self, point: SearchPoint, seeds: range) -> list[str]:
        """Add the runs of `point` to the study, which ignores duplicates, and return their ids."""
        prepared = self.prepared_config
        if prepared.needs_server_rate_tuning:
            prepared = self._study.derive_config(prepared, point.server_rate)
        return [self._study.add_run(prepared, seed, point.step_size) for seed in seeds]

    def _compute_score(self, point: SearchPoint, seeds: range) -> TrialScore:
        rows = [self._results[run_id] for run_id in self._add_runs(point, seeds)]
        return TrialScore.from_runs(rows, self._objective)


def list_expected_runs(study: Study) -> list[RunSpec]:
    """Return the runs with explicit step sizes, and placeholders for those of the searches."""
    specs = [
        spec for spec in study.runs.values() if not spec.prepared_config.config.has_step_size_search
    ]
    for prepared in study.prepared_configs:
        if prepared.config.has_step_size_search:
            specs += _build_placeholders(prepared, _estimate_total_run_count(prepared))
    return specs


def _get_objective(config: ScenarioConfig) -> TuningObjective:
    objective = config.tuning_objective
    if isinstance(objective, MetricDirection):
        return TuningObjective(objective.metric, is_maximized=bool(objective.highest))
    return TuningObjective(objective)


def _get_initial_point(prepared: PreparedConfig) -> SearchPoint:
    config = prepared.config
    algorithm = config.algorithm
    has_adam = config.server_optimizer.kind == "adam" or algorithm.local_optimizer.kind == "adamw"
    step_exponent = _INITIAL_ADAM_STEP_EXPONENT if has_adam else _INITIAL_STEP_EXPONENT
    if not prepared.needs_server_rate_tuning:
        return SearchPoint(step_exponent)
    server_rate = algorithm.server_rate
    if not algorithm.target.has_rounds:
        # The server applies one update per concurrent job in the time of one round trip.
        server_rate /= cost_model.get_concurrency(prepared)
    return SearchPoint(step_exponent, round(math.log2(server_rate)))


def _estimate_total_run_count(prepared: PreparedConfig) -> int:
    return estimate_search_run_count(len(prepared.seeds), prepared.needs_server_rate_tuning)


def _build_placeholders(prepared: PreparedConfig, run_count: int) -> list[RunSpec]:
    """Return specs that stand for future runs of a search in estimates, cycling over its seeds."""
    seeds = itertools.islice(itertools.cycle(prepared.seeds), run_count)
    return [RunSpec(prepared, prepared.get_timeline_id(seed), seed, "auto") for seed in seeds]
