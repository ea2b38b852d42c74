"""Builds the scenarios that a threshold search runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import des
from analysis.common import formatting
from analysis.errors import AnalysisError
from analysis.threshold.bisection import SeedCounts
from des.results import layout
from des.scenario import ranges
from workloads.common.units import UnitFamily, parse_percentage, parse_quantity

MIN_SEED_COUNT = 4
_UNSEARCHABLE_KEYS = ("seed", "replicates", "step_size", "algorithm.step_size")
_VALUE_DIGITS = 12  # Significant digits of the values in the generated scenario.


class ScenarioSweep:
    """A scenario that varies only one numeric key and, for a crossover, two algorithms.

    Args:
        scenario: The user's scenario.
        key: The dotted key to vary.
        between: The two bounds, as numbers or as quantities with units.
        algorithms: The two algorithms of a crossover, or None.

    Attributes:
        bounds: The lower and upper bound, in base units.
        unit_factor: See `SearchRange.unit_factor`.
        algorithm_labels: The labels of `algorithms`. Empty without a crossover.
        is_integer_key: Whether `key` accepts only integers.
        initial_seed_count: The number of seeds for the first values.
    """

    def __init__(
        self,
        scenario: des.Scenario,
        key: str,
        between: Sequence[float | str],
        algorithms: Sequence[str] | None,
    ) -> None:
        if key in _UNSEARCHABLE_KEYS:
            raise AnalysisError(
                f"Cannot search over {key}: use `replicates` for seeds, or `step_size: auto`.",
                code="unsearchable_key",
                key=key,
            )
        self._scenario = scenario
        self._key = key
        self._vary = dict(scenario.get_raw_value("vary") or {})
        self._vary.pop(key, None)
        if algorithms:
            self._vary["algorithm"] = _resolve_algorithm_entries(scenario, algorithms)
        if not isinstance(between, str):
            between = [self._resolve_percentage(bound) for bound in between]
        self.bounds, self._unit = _parse_bounds(between)
        self.unit_factor: float = 1
        if self._unit and self._unit.kind != "times":
            self.unit_factor = max(1 / self._unit.min_unit_factor, 1)

        scenario_at_bounds = self.build_scenario(dict.fromkeys(self.bounds, 1))
        self._require_fixed_keys(scenario_at_bounds, is_crossover=bool(algorithms))
        self.algorithm_labels = _get_crossover_labels(scenario_at_bounds) if algorithms else ()

        has_integer_bounds = all(bound.is_integer() for bound in self.bounds)
        self.is_integer_key = has_integer_bounds and not self._supports_fractions()
        replicate_count = max(point.config.replicates for point in scenario.sweep_points)
        self.initial_seed_count = max(replicate_count, MIN_SEED_COUNT)

    def _resolve_percentage(self, bound: float | str) -> float | str:
        """Return the count or the fraction for a `bound` such as 10%, and any other as it is."""
        if parse_percentage(bound) is None:
            return bound
        scenario = self._scenario.with_vary(self._vary | {self._key: [bound]})
        return scenario.sweep_points[0].config.resolve_percentage(self._key, str(bound))

    def _require_fixed_keys(self, scenario: des.Scenario, is_crossover: bool) -> None:
        """Raise `AnalysisError` if `scenario` varies more than the search needs."""
        for key in self._vary:
            if key == "algorithm" and is_crossover:
                continue
            if len({repr(point.varied_values[key]) for point in scenario.sweep_points}) > 1:
                raise AnalysisError(
                    f"The scenario also varies {key}: choose one value, with --set {key}=VALUE.",
                    code="extra_varied_key",
                    key=key,
                )

    def _supports_fractions(self) -> bool:
        """Return whether the scenario is valid with a non-integer value of the key."""
        try:
            self.build_scenario({self.bounds[0] + 0.5: 1})
        except des.InputError:
            return False
        return True

    def build_scenario(self, seed_counts: SeedCounts) -> des.Scenario:
        """Return the scenario with a named case, with its `replicates`, for each value."""
        cases = {}
        for x in sorted(seed_counts):
            if not self._unit and float(x).is_integer():
                value: float | str = int(x)
            else:
                value = ranges.format_with_unit(x, self._unit, _VALUE_DIGITS)
            cases[str(value)] = {self._key: value, "replicates": seed_counts[x]}
        return self._scenario.with_vary(self._vary | {self._key: cases})

    def estimate_run_count(self, seed_counts: SeedCounts) -> int:
        """Estimate the runs that `seed_counts` needs, including those of step-size searches."""
        points = self.build_scenario(seed_counts).sweep_points
        return sum(point.estimate_run_count() for point in points)

    def read_seed_counts(self, output_directory: Path) -> SeedCounts:
        """Return the seed counts that an earlier search requested in `output_directory`."""
        file_names = (layout.SCENARIO_FILE, layout.MANIFEST_FILE)
        if not all((output_directory / name).is_file() for name in file_names):
            return {}
        cases = (des.Results(output_directory).settings.get("vary") or {}).get(self._key)
        if not isinstance(cases, Mapping):
            return {}
        seed_counts = {
            parse_quantity(name): case.get("replicates")
            for name, case in cases.items()
            if isinstance(case, Mapping)
        }
        return {x: count for x, count in seed_counts.items() if x is not None and count}


def _parse_bounds(between: Sequence[float | str]) -> tuple[tuple[float, float], UnitFamily | None]:
    """Return the two values of `between` in ascending order, and their unit family."""
    bounds = sorted({number for number in map(parse_quantity, between) if number is not None})
    if isinstance(between, str) or len(between) != 2 or len(bounds) != 2:
        raise AnalysisError(
            f"--between must be two different numbers, got {between!r}.",
            code="invalid_value",
            key="between",
        )
    try:
        unit = ranges.get_common_unit(between)
    except ValueError as error:
        raise AnalysisError(f"--between: {error}.", code="mixed_units", key="between") from None
    return (bounds[0], bounds[1]), unit


def _get_crossover_labels(scenario: des.Scenario) -> tuple[str, ...]:
    """Return the algorithm labels of `scenario`. Raise `AnalysisError` unless there are two."""
    labels = tuple(dict.fromkeys(point.algorithm_label for point in scenario.sweep_points))
    if len(labels) != 2:
        raise AnalysisError(
            f"--crossover must be two different algorithms, got {formatting.format_list(labels)}.",
            code="invalid_value",
            key="crossover",
        )
    return labels


def _resolve_algorithm_entries(scenario: des.Scenario, names: Sequence[str]) -> list[object]:
    """Return a `vary.algorithm` entry for each of `names`: a label in `scenario`, or a built-in."""
    unvaried_entry = scenario.get_raw_value("algorithm")
    entries = {
        point.algorithm_label: point.varied_values.get("algorithm") or unvaried_entry
        for point in scenario.sweep_points
    }
    return [entries.get(name) or name for name in names]
