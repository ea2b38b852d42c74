"""`find`: searches for the value of one scenario key at which a metric crosses a threshold.

Each value is a named case with its `replicates`. The output is therefore an ordinary result
directory, and its scenario.yaml is the state from which an interrupted search resumes.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack

import des
from analysis.common.metrics import METRICS
from analysis.errors import AnalysisError
from analysis.study.study_view import StudyView
from analysis.text.threshold_text import describe_estimate
from analysis.text.warnings_text import build_warnings
from analysis.threshold import bisection
from analysis.threshold.bisection import SearchRange, SeedCounts
from analysis.threshold.criterion import ThresholdCriterion
from analysis.threshold.result import ThresholdEstimate
from analysis.threshold.sweep import ScenarioSweep
from des.backend_name import BackendName
from workloads.common.errors import format_suggestion
from workloads.common.units import parse_quantity
lazy from des.api import (
    OutputPath,
    ScenarioSource,
    describe_failures,
    drain_progress,
    load_scenario,
    run_coroutine_sync,
)
lazy from des.study.async_threads import run_in_thread

# A number in base units, or text with a unit such as `10Mbit/s` or `5%`.
Quantity = float | str

_DEFAULT_MAX_RUNS = 2000
_DEFAULT_TOLERANCE = 0.05
_MIN_TOLERANCE = 1e-6
_EXECUTION_OPTIONS = ("backend", "jobs", "scheduler")  # Passed on to `des.stream`.


class NoAnswer(AnalysisError):  # noqa: N818 (a released name)
    """The search ran, and found no crossing. The message says what it observed and what to change.

    Attributes:
        code: `"no_crossing"`, `"no_significant_crossing"`, `"target_not_reached"`,
            `"all_diverged"` or `"runs_failed"`.
    """


@dataclass(frozen=True)
class Finding:
    """The result of `find`. Values are in base units: seconds, bytes or bytes per second.

    Attributes:
        value: The estimated value of the key at the first crossing.
        low: The lower end of its 95% interval.
        high: The upper end of its 95% interval.
        is_precise: Whether both ends are as close to `value` as `within` requires.
        text: The answer and its warnings, one sentence per line.
        results: The runs of the search.
    """

    value: float
    low: float
    high: float
    is_precise: bool
    text: str
    results: des.Results


class FindOptions(TypedDict, total=False):
    """The keyword options of `find`, which documents them."""

    reach: Mapping[str, Quantity] | None
    crossover: Sequence[str] | None
    metric: str | None
    within: Quantity
    max_runs: int
    backend: BackendName
    jobs: int | None
    scheduler: Any
    replace: bool
    progress: Callable[[des.Progress], None]


def find(
    scenario: ScenarioSource,
    key: str,
    between: Sequence[Quantity],
    out: OutputPath = None,
    **options: Unpack[FindOptions],
) -> Finding:
    """Find the value of `key` at which a metric reaches a level, or two algorithms cross over.

    Calling it again with the same `out` resumes an interrupted search, and reuses its runs.

    Args:
        scenario: A path, a mapping or a `des.Scenario`. It must vary no other key.
        key: A dotted scenario key that takes a number.
        between: The two bounds of the search, which may have units. The search is on a
            logarithmic scale if both are positive.
        out: The result directory. By default `results/FILE-KEY`.
        **options: Exactly one of `reach` and `crossover`, and any of the others.

    Keyword Args:
        reach: `{METRIC: VALUE}`, to find where the metric's mean reaches that value.
        crossover: Two algorithms, to find where the lead changes: labels from the scenario, or
            built-in names.
        metric: The metric of a crossover. By default the one that `winners` uses.
        within: The relative precision, such as `"5%"` or the default 0.05.
        max_runs: The budget of runs, by default 2000. If it ends the search, the result has a
            wider interval and `is_precise` is False.
        backend: As for `des.run`.
        jobs: As for `des.run`.
        scheduler: As for `des.run`.
        replace: As for `des.run`.
        progress: A function that is called with each `des.Progress`.

    Returns:
        The estimate, its 95% interval, the answer as text, and the runs.

    Raises:
        NoAnswer: There is no significant crossing, the target is never reached, every step size
            diverges, or runs fail.
        AnalysisError: An argument is invalid, or the initial values alone exceed `max_runs`.
        des.InputError: The scenario is invalid, or `out` holds runs of another scenario.
    """
    return run_coroutine_sync(find_async(scenario, key, between, out, **options))


async def find_async(
    scenario: ScenarioSource,
    key: str,
    between: Sequence[Quantity],
    out: OutputPath = None,
    **options: Unpack[FindOptions],
) -> Finding:
    """Run `find` without blocking the event loop. A cancelled search can be resumed from `out`.

    Args:
        scenario: A path, a mapping or a `des.Scenario`. It must vary no other key.
        key: A dotted scenario key that takes a number.
        between: The two bounds of the search, which may have units.
        out: The result directory. By default `results/FILE-KEY`.
        **options: Either `reach` or `crossover`, and any of `metric`, `within`, `max_runs`,
            `backend`, `jobs`, `scheduler`, `replace` and `progress`, as for `find`.

    Returns:
        The estimate, its 95% interval, the answer as text, and the runs.

    Raises:
        NoAnswer: The search found no crossing.
        AnalysisError: An argument is invalid, or the initial values alone exceed `max_runs`.
        des.InputError: The scenario is invalid, or `out` holds runs of another scenario.
    """
    if unknown_names := options.keys() - FindOptions.__annotations__.keys():
        name = min(unknown_names)
        suggestion = format_suggestion(name, FindOptions.__annotations__)
        raise AnalysisError(
            f"Unknown option {name!r}; {suggestion}.", code="unknown_option", key=name
        )
    loaded_scenario = await run_in_thread(load_scenario, scenario)
    search = await run_in_thread(_ThresholdSearch, loaded_scenario, key, between, out, options)
    return await search.run()


class _ThresholdSearch:
    """The search loop: runs values, evaluates the criterion, and proposes further values."""

    def __init__(
        self,
        scenario: des.Scenario,
        key: str,
        between: Sequence[Quantity],
        out: OutputPath,
        options: FindOptions,
    ) -> None:
        self._options: Mapping[str, Any] = options
        self._max_runs = options.get("max_runs", _DEFAULT_MAX_RUNS)
        self._sweep = ScenarioSweep(scenario, key, between, options.get("crossover"))
        search_range = SearchRange(
            *self._sweep.bounds,
            is_integer=self._sweep.is_integer_key,
            tolerance=_parse_tolerance(options.get("within", _DEFAULT_TOLERANCE)),
            unit_factor=self._sweep.unit_factor,
        )
        metric, level = _parse_criterion(options)
        self._criterion = ThresholdCriterion(
            key, search_range, metric, level, self._sweep.algorithm_labels
        )
        default_name = re.sub(r"[^\w.-]", "_", f"{scenario.file_stem or 'find'}-{key}")
        self._output_directory = Path("results", default_name) if out is None else Path(out)
        self._seed_counts: SeedCounts = {}  # Those that have been run.

    async def run(self) -> Finding:
        estimate = await self._run_initial_points()
        while proposal := await run_in_thread(self._propose_points, estimate):
            estimate = await self._run_points(self._seed_counts | proposal)
        return await run_in_thread(self._build_finding, estimate)

    async def _run_initial_points(self) -> ThresholdEstimate:
        """Run the initial values, together with those of an earlier search in the directory."""
        values = self._criterion.search_range.get_initial_values()
        seed_counts = dict.fromkeys(values, self._sweep.initial_seed_count)
        run_count = self._sweep.estimate_run_count(seed_counts)
        if run_count > self._max_runs:
            raise AnalysisError(
                f"The initial values need about {run_count:,} runs, but --max-runs is "
                f"{self._max_runs:,}: raise it.",
                code="limit_exceeded",
                key="max_runs",
            )
        if not self._options.get("replace"):
            return await self._resume_points(seed_counts)
        with suppress(des.InputError):
            return await self._resume_points(seed_counts)
        # The directory holds a search of another scenario, so its values are dropped.
        return await self._run_points(seed_counts, replace=True)

    async def _resume_points(self, seed_counts: SeedCounts) -> ThresholdEstimate:
        earlier_counts = self._sweep.read_seed_counts(self._output_directory)
        return await self._run_points(seed_counts | earlier_counts)

    async def _run_points(
        self, seed_counts: SeedCounts, replace: bool = False
    ) -> ThresholdEstimate:
        """Run whatever the directory lacks of `seed_counts`, and return the new estimate."""
        options = self._options
        execution_options = {name: options[name] for name in _EXECUTION_OPTIONS if name in options}
        scenario = await run_in_thread(self._sweep.build_scenario, seed_counts)
        stream = des.stream(scenario, self._output_directory, replace=replace, **execution_options)
        await drain_progress(stream, options.get("progress") or (lambda _: None))
        self._seed_counts = seed_counts
        return await run_in_thread(self._evaluate_results)

    def _evaluate_results(self) -> ThresholdEstimate:
        """Evaluate the criterion on the directory's runs, and save it there for `des summary`."""
        study_view = StudyView(des.Results(self._output_directory))
        if (study_view.best_runs["stop_reason"] == "failed").any():
            failures = describe_failures(study_view.results)
            raise NoAnswer(f"No answer: {failures}", code="runs_failed")
        estimate = ThresholdEstimate(self._criterion, study_view)
        self._criterion.save(self._output_directory)
        return estimate

    def _propose_points(self, estimate: ThresholdEstimate) -> SeedCounts:
        """Return the next values to run, or nothing if they would exceed `max_runs`.

        Their cost is extrapolated from the mean number of runs per seed so far.
        """
        study_view = estimate.study_view
        search_range = self._criterion.search_range
        proposal = bisection.propose_points(estimate.sample_points, search_range)
        run_values = study_view.runs["setting"].map(study_view.settings[self._criterion.key])
        run_count = run_values.between(search_range.low, search_range.high).sum()
        runs_per_seed = run_count / sum(point.seed_count for point in estimate.sample_points)
        new_seed_count = sum(count - self._seed_counts.get(x, 0) for x, count in proposal.items())
        is_within_budget = run_count + runs_per_seed * new_seed_count <= self._max_runs
        return proposal if new_seed_count > 0 and is_within_budget else {}

    def _build_finding(self, estimate: ThresholdEstimate) -> Finding:
        """Return the result of the search. Raise `NoAnswer` if `estimate` has no crossing."""
        sentences = describe_estimate(estimate) + build_warnings(estimate.study_view)
        text = "\n".join(sentence.message for sentence in sentences)
        crossing = estimate.crossing
        if crossing is None:
            raise NoAnswer(
                f"{text}\nThe runs are in {self._output_directory}.", code=sentences[0].code
            )
        return Finding(
            value=crossing.value,
            low=crossing.low,
            high=crossing.high,
            is_precise=crossing.is_precise,
            text=text,
            results=estimate.study_view.results,
        )


def _parse_criterion(options: FindOptions) -> tuple[str | None, float | None]:
    """Return the metric and the level that `options` specify. A crossover has no level."""
    reach = options.get("reach")
    metric = options.get("metric")
    has_one_mode = bool(reach) != bool(options.get("crossover"))
    if not has_one_mode or (reach and (metric or len(reach) > 1)):
        raise AnalysisError(
            "Pass either one --reach METRIC=VALUE, or --crossover A B with an optional --metric.",
            code="invalid_criterion",
        )
    level = None
    if reach:
        [(metric, raw_level)] = reach.items()
        level = _parse_number(raw_level)
        if level is None:
            raise AnalysisError(
                f"--reach {metric} must be a number, got {raw_level!r}.",
                code="invalid_value",
                key="reach",
            )
    if metric and metric not in METRICS and not metric.startswith("test_"):
        raise AnalysisError(
            f"Unknown metric {metric!r}; {format_suggestion(metric, METRICS)}.",
            code="unknown_metric",
            key="reach" if reach else "metric",
        )
    return metric, level


def _parse_number(raw_value: Quantity) -> float | None:
    """Parse a number, a quantity with a unit, or a percentage. Return None if it is invalid."""
    text = str(raw_value).strip()
    number = parse_quantity(text.removesuffix("%"))
    if number is not None and text.endswith("%"):
        return number / 100
    return number


def _parse_tolerance(raw_value: Quantity) -> float:
    tolerance = _parse_number(raw_value)
    if tolerance is None or not _MIN_TOLERANCE <= tolerance < 1:
        raise AnalysisError(
            f"--within must be a fraction from {_MIN_TOLERANCE:g} to below 1, such as 5% or 0.05; "
            f"got {raw_value!r}.",
            code="invalid_value",
            key="within",
        )
    return tolerance
