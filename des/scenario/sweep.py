"""Sweep expansion: the Cartesian product of the `vary` axes and the `{tune: [...]}` choices."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from pydantic import ValidationError

from des.algorithms import BUILT_IN_ALGORITHMS
from des.scenario import ranges, search_space
from des.scenario.config.algorithm import SharedAlgorithmOptions, get_default_shared_options
from des.scenario.config.optimizers import AdamConfig, SgdConfig
from des.scenario.config.scenario_config import MAX_RUNS, ScenarioConfig
from des.scenario.dotted_keys import (
    expand_short_form,
    format_key,
    has_named_cases,
    has_prefix,
    is_link_key,
    replace_value,
    split_key,
)
from des.scenario.key_hints import suggest_key
from des.scenario.source_map import SourceMap, convert_key_to_strings
from des.scenario.validation_errors import convert_validation_error, get_error_code
from des.scenario.yaml_io import KeyPath
from workloads.common.errors import InputError
from workloads.common.units import parse_percentage, parse_quantity
from workloads.plugins.config import build_options_model

MAX_SWEEP_POINTS = 100_000
_UNSWEEPABLE_KEYS = ("vary", "target", "tune")
_ASSUMED_STEPS_PER_EPOCH = 2  # before the data is loaded; what matters is that it is above 1
# The keys of an algorithm entry that determine the number of runs.
_RUN_COUNT_OPTIONS = ("kind", "step_size", "local_steps", "local_epochs", "local_step_size")


class KeyAssignment(NamedTuple):
    """The assignment of `value` to `key`, which the scenario defines at `source_key`."""

    key: KeyPath
    value: object
    source_key: KeyPath


@dataclass(frozen=True)
class SweepValue:
    """One element of an axis: a value of a varied key, or the name of a case."""

    value: object
    assignments: list[KeyAssignment]


@dataclass(frozen=True)
class SweepPoint:
    """One combination of varied and tuned values, with its validated config.

    Attributes:
        config: The config with those values assigned.
        varied_values: The value or the case name of each entry of `vary`.
        algorithm_label: The algorithm's label, without the options that are varied or tuned.
        tuned_values: The choice for each `{tune: [...]}`, by its column in the runs table.
        has_explicit_server_rate: Whether the scenario sets `algorithm.server_rate`.
    """

    config: ScenarioConfig
    varied_values: dict[str, Any]
    algorithm_label: str
    tuned_values: dict[str, Any]
    has_explicit_server_rate: bool

    def needs_server_rate_tuning(self, mean_local_steps: float) -> bool:
        """Return whether the algorithm needs a tuned `server_rate`, and the scenario sets none."""
        algorithm = self.config.algorithm
        is_rate_specified = (
            self.has_explicit_server_rate
            or algorithm.local_step_size
            or "server_rate" in algorithm.options
        )
        if is_rate_specified or not self.config.workload:
            return False
        return bool(algorithm.create_instance().needs_its_rate_tuned(mean_local_steps))

    def estimate_run_count(self) -> int:
        """Return the number of runs, which is a typical one under `step_size: auto`."""
        config = self.config
        if not config.has_step_size_search:
            return config.replicates * len(config.step_sizes)
        local_steps = config.algorithm.local_steps or _ASSUMED_STEPS_PER_EPOCH
        should_search_rate = self.needs_server_rate_tuning(local_steps)
        return search_space.estimate_search_run_count(config.replicates, should_search_rate)


class Sweep:
    """The axes of the unvalidated scenario `data`, and their expansion into sweep points."""

    def __init__(self, data: dict[str, Any], source_map: SourceMap) -> None:
        self._base_data = {key: value for key, value in data.items() if key != "vary"}
        self._vary = data.get("vary") or {}
        self._source_map = source_map
        self._axes = self._parse_axes(integer_ranges=set())
        self._reject_overwritten_settings()
        if integer_ranges := {name for name in self._axes if self._is_integer_range(name)}:
            self._axes = self._parse_axes(integer_ranges)

    @property
    def varied_keys(self) -> list[KeyPath]:
        """The key of each assignment on each axis, with repetitions."""
        return [
            assignment.key
            for axis in self._axes.values()
            for sweep_value in axis
            for assignment in sweep_value.assignments
        ]

    def expand(self) -> list[SweepPoint]:
        """Validate and return every sweep point. Tuned choices vary fastest, then the last axis."""
        sampled_points = self._check_limits()
        points: list[SweepPoint] = []
        for varied_values, varied_assignments in self._iter_combinations():
            for assignments, tuned_keys in self._iter_tuned_choices(varied_assignments):
                point = sampled_points.get(len(points))
                points.append(point or self._build_point(assignments, varied_values, tuned_keys))
        return _disambiguate_labels(points)

    def _check_limits(self) -> dict[int, SweepPoint]:
        """Raise if there are too many points or runs, without validating every point first.

        Returns:
            The few points that were validated to count their runs, by index.
        """
        sampled_points = {}
        point_count = 0
        run_count = 0
        run_counts: dict[str, int] = {}  # of one point, by the settings that determine it
        for varied_values, assignments in self._iter_combinations():
            data = self._apply_assignments(assignments)
            cache_key = _format_run_count_settings(data)
            if cache_key not in run_counts:
                first_choice, tuned_keys = next(self._iter_tuned_choices(assignments))
                point = self._build_point(first_choice, varied_values, tuned_keys)
                sampled_points[point_count] = point
                run_counts[cache_key] = point.estimate_run_count()
            choice_count = math.prod(map(len, self._find_candidates(data, assignments).values()))
            point_count += choice_count
            self._check_point_count(point_count)
            run_count += choice_count * run_counts[cache_key]
            if run_count > MAX_RUNS:
                message = (
                    f"the study exceeds the limit of {MAX_RUNS:,} runs, with about "
                    f"{run_counts[cache_key]:,} for each combination of varied and tuned values; "
                    "use fewer seeds, values or step sizes"
                )
                raise self._source_map.build_error(("replicates",), message, code="limit_exceeded")
        return sampled_points

    def _check_point_count(self, point_count: int) -> None:
        if point_count > MAX_SWEEP_POINTS:
            message = (
                f"varied and tuned values exceed the limit of {MAX_SWEEP_POINTS:,} combinations"
            )
            raise self._source_map.build_error(("vary",), message, code="limit_exceeded")

    def _parse_axes(self, integer_ranges: set[str]) -> dict[str, list[SweepValue]]:
        """Return the axis of each entry of `vary`, rounding those in `integer_ranges`."""
        if not isinstance(self._vary, dict):
            message = "expected a mapping from dotted keys to lists of values"
            raise self._source_map.build_error(("vary",), message, code="invalid_vary")
        axes = {name: self._parse_axis(name, name in integer_ranges) for name in self._vary}
        self._check_point_count(math.prod(map(len, axes.values())))
        return axes

    def _parse_axis(self, name: str, is_integer: bool) -> list[SweepValue]:
        spec = self._vary[name]
        source_key = ("vary", name)
        if ranges.is_range(spec):
            try:
                values = ranges.expand_range(spec, is_integer)
            except ValueError as error:
                code = get_error_code(error)
                raise self._source_map.build_error(source_key, str(error), code=code) from None
            key = split_key(name)
            return [SweepValue(value, [KeyAssignment(key, value, source_key)]) for value in values]
        if spec and isinstance(spec, list):
            key = split_key(name)
            return [
                SweepValue(value, [KeyAssignment(key, value, (*source_key, index))])
                for index, value in enumerate(spec)
            ]
        is_mapping = spec and isinstance(spec, dict)
        if is_mapping and all(isinstance(case, dict | None) for case in spec.values()):
            return [_parse_case(name, case_name, case or {}) for case_name, case in spec.items()]
        message = "expected a list, a range {from: 1, to: 9}, or named cases {near: {key: value}}"
        raise self._source_map.build_error(source_key, message, code="invalid_vary")

    def _reject_overwritten_settings(self) -> None:
        """Raise if `vary` always replaces a mapping, and so drops a setting that no value restates.

        A value such as `sync` or `5ms` looks as if it changed only the kind or the latency.
        """
        varied_keys = set(self.varied_keys)
        for name, axis in self._axes.items():
            has_cases = has_named_cases(self._vary[name])
            if has_cases and len(axis) == 1:
                continue  # `--set` has selected this case, and another may use the setting
            values_by_key = defaultdict(list)
            for sweep_value in axis:
                for key, value, _ in sweep_value.assignments:
                    values_by_key[key].append(value)
            for key, values in values_by_key.items():
                if len(values) < len(axis):
                    continue
                for setting in _list_dropped_settings(self._base_data, key, values, has_cases):
                    setting_key = (*key, setting)
                    if not any(has_prefix(varied_key, setting_key) for varied_key in varied_keys):
                        raise self._source_map.build_error(
                            setting_key,
                            f"is overwritten by vary.{name}, which replaces all of "
                            f"`{format_key(key)}`; write it in those values, or add "
                            f"`{format_key(setting_key)}: [value]` under `vary` for all of them",
                            code="overwritten_by_vary",
                        )

    def _is_integer_range(self, name: str) -> bool:
        """Return whether the axis `name` is a range of integers whose key rejects a fraction."""
        bounds = ranges.get_integer_bounds(self._vary[name])
        if not bounds:
            return False
        assignments = [
            assignment
            for other_name, axis in self._axes.items()
            if other_name != name
            for assignment in axis[0].assignments
        ]
        fraction = min(bounds) + 0.5
        assignments.append(KeyAssignment(split_key(name), fraction, ("vary", name)))
        try:
            first_choice, _ = next(self._iter_tuned_choices(assignments))
            self._build_config(first_choice)
        except InputError:
            return True
        return False

    def _iter_combinations(self) -> Iterator[tuple[dict[str, Any], list[KeyAssignment]]]:
        """Yield each combination of the axes, as its values by axis name and its assignments."""
        for combination in itertools.product(*self._axes.values()):
            varied_values = {
                name: sweep_value.value
                for name, sweep_value in zip(self._axes, combination, strict=True)
            }
            assignments = [
                assignment for sweep_value in combination for assignment in sweep_value.assignments
            ]
            yield varied_values, assignments

    def _build_point(
        self,
        assignments: list[KeyAssignment],
        varied_values: dict[str, Any],
        tuned_keys: Collection[KeyPath],
    ) -> SweepPoint:
        config = self._build_config(assignments)
        tuned_values = {}
        for key, value, source_key in assignments:
            if key not in tuned_keys:
                continue
            if config.workload is None:
                message = (
                    "`tune` selects by training results, so it requires a `workload`; "
                    f"set one value, or list the values under `vary` as `{format_key(key)}`"
                )
                raise self._source_map.build_error(source_key, message, code="workload_required")
            number = parse_quantity(value)
            if number is None:
                number = float(config.resolve_percentage(format_key(key), str(value)))
            tuned_values[search_space.get_column_name(key)] = number
        assigned_options = {
            str(key[1]) for key, _, _ in assignments if key[0] == "algorithm" and len(key) > 1
        }
        label = config.algorithm.format_label(excluded_options=assigned_options)
        entry = self._apply_assignments(assignments).get("algorithm")
        has_server_rate = isinstance(entry, dict) and entry.get("server_rate") is not None
        return SweepPoint(config, varied_values, label, tuned_values, has_server_rate)

    def _iter_tuned_choices(
        self, assignments: list[KeyAssignment]
    ) -> Iterator[tuple[list[KeyAssignment], Collection[KeyPath]]]:
        """Yield `assignments` extended by each choice of tuned values, with the tuned keys.

        Without tuned options there is exactly one choice, which is empty.
        """
        candidates = self._find_candidates(self._apply_assignments(assignments), assignments)
        source_keys = {key: _find_source_key(key, assignments) for key in candidates}
        untuned = [assignment for assignment in assignments if assignment.key not in candidates]
        for choice in itertools.product(*candidates.values()):
            tuned = [
                KeyAssignment(key, value, source_keys[key])
                for key, value in zip(candidates, choice, strict=True)
            ]
            yield untuned + tuned, candidates.keys()

    def _find_candidates(
        self, data: dict[str, Any], assignments: list[KeyAssignment]
    ) -> dict[KeyPath, list[object]]:
        """Return the distinct values of each tuned option in `data`, which has `assignments`."""
        build_error = self._source_map.build_error
        candidates = search_space.find_tuned_options(data)
        for key, values in candidates.items():
            source_key = _find_source_key(key, assignments)
            if key[-1] == "step_size":
                message = "is always tuned; write the list without `tune`"
                raise build_error(source_key, message, code="redundant_tune")
            if not (isinstance(values, list) and values and all(map(_is_tunable_value, values))):
                message = "`tune` must be a non-empty list of numbers"
                raise build_error(source_key, message, code="invalid_tune")
        if math.prod(map(len, candidates.values())) > search_space.MAX_CHOICES:
            message = f"the tuned options exceed the limit of {search_space.MAX_CHOICES:,} choices"
            raise build_error(("algorithm",), message, code="limit_exceeded")
        return {key: list(dict.fromkeys(values)) for key, values in candidates.items()}

    def _apply_assignments(self, assignments: list[KeyAssignment]) -> dict[str, Any]:
        """Return the scenario's data without `vary`, and with `assignments` applied."""
        build_error = self._source_map.build_error
        data = dict(self._base_data)
        source_keys: dict[KeyPath, KeyPath] = {}
        for key, value, source_key in _sort_by_depth(assignments):
            if key[0] in _UNSWEEPABLE_KEYS:
                message = f"`{key[0]}` cannot be varied, since it affects no run"
                raise build_error(source_key, message, code="unsweepable_key")
            first_source_key = source_keys.setdefault(key, source_key)
            if first_source_key != source_key:
                message = f"{format_key(key)} is also varied by {first_source_key[1]}"
                raise build_error(source_key, message, code="conflicting_keys")
            try:
                data = replace_value(data, key, value)
            except InputError as error:
                raise build_error(source_key, str(error), code=error.code) from None
        return data

    def _build_config(self, assignments: list[KeyAssignment]) -> ScenarioConfig:
        """Return the validated config with `assignments` applied."""
        data = self._apply_assignments(assignments)
        try:
            return ScenarioConfig.model_validate(data)
        except ValidationError as error:
            format_location = partial(self._format_location, assignments)
            raise convert_validation_error(error, format_location, suggest_key) from None

    def _format_location(self, assignments: list[KeyAssignment], key: KeyPath) -> str:
        """Return where the value at `key` is defined, which is under `vary` if it is assigned."""
        key = convert_key_to_strings(key)
        for assigned_key, _, source_key in reversed(_sort_by_depth(assignments)):
            if has_prefix(key, assigned_key):
                return self._source_map.format_location((*source_key, *key[len(assigned_key) :]))
            if self._source_map.is_implied_by(key, assigned_key):
                return self._source_map.format_location(source_key)
        return self._source_map.format_location(key)


def _list_dropped_settings(
    data: dict[str, Any], key: KeyPath, values: list[object], has_cases: bool
) -> list[str]:
    """Return the non-default settings at `key` of `data` that none of its new `values` has."""
    base: Any = data
    for name in key:
        base = base.get(name) if isinstance(base, dict) else None
    entries = [expand_short_form(value, key) for value in values if value is not None]
    if base is None or not entries:
        return []
    base = expand_short_form(base, key)
    kind = str(base.get("kind", "sgd"))  # only an optimizer may omit it
    has_same_kind = any(entry.get("kind", "sgd") == kind for entry in entries)
    if key == ("algorithm",):
        # With named cases, a result directory's scenario.yaml has its first kind's shared defaults.
        defaults = _get_algorithm_defaults(kind, has_same_kind, include_shared_defaults=has_cases)
    elif key == ("optimizer",):
        optimizer = AdamConfig(kind="adam") if kind == "adam" else SgdConfig()
        defaults = optimizer.model_dump(include=None if has_same_kind else {"schedule"})
    elif is_link_key(key):
        defaults = {"latency": 0, "bandwidth": None, "drop_probability": 0}
    else:
        return []
    return [
        name
        for name, default in defaults.items()
        if not _is_default(base.get(name), default) and not any(name in entry for entry in entries)
    ]


def _get_algorithm_defaults(
    kind: str, include_options: bool, include_shared_defaults: bool
) -> dict[str, Any]:
    """Return the defaults of the shared options, optionally with those of the built-in `kind`."""
    shared_options = SharedAlgorithmOptions()
    defaults: dict[str, Any] = {"step_size": None}
    algorithm_class: type | None = BUILT_IN_ALGORITHMS.get(kind)
    if algorithm_class:
        if include_shared_defaults:
            shared_options = get_default_shared_options(algorithm_class)
        if include_options:
            fields = build_options_model(algorithm_class).model_fields.values()
            defaults |= {str(field.alias): field.default for field in fields}
    return shared_options.model_dump(mode="json") | defaults


def _is_default(value: object, default: object) -> bool:
    short_form = default.get("kind") if isinstance(default, dict) else None
    return value in (None, default, short_form)


def _is_tunable_value(value: object) -> bool:
    return parse_quantity(value) is not None or parse_percentage(value) is not None


def _format_run_count_settings(data: dict[str, Any]) -> str:
    """Return the settings of the unvalidated point `data` that determine its number of runs."""
    entry = data.get("algorithm")
    if isinstance(entry, dict):
        entry = [*map(entry.get, _RUN_COUNT_OPTIONS), entry.get("server_rate") is None]
    return repr([data.get("replicates"), data.get("step_size"), not data.get("workload"), entry])


def _parse_case(axis_name: str, case_name: str, case: dict[str, object]) -> SweepValue:
    assignments = [
        KeyAssignment(split_key(dotted_key), value, ("vary", axis_name, case_name, dotted_key))
        for dotted_key, value in case.items()
    ]
    return SweepValue(case_name, assignments)


def _sort_by_depth(assignments: list[KeyAssignment]) -> list[KeyAssignment]:
    """Sort `assignments` so that `a` precedes `a.b`, which it would otherwise overwrite."""
    return sorted(assignments, key=lambda assignment: len(assignment.key))


def _find_source_key(key: KeyPath, assignments: list[KeyAssignment]) -> KeyPath:
    """Return where the scenario defines `key`: in the deepest assignment above it, or at `key`."""
    ancestors = [assignment for assignment in assignments if has_prefix(key, assignment.key)]
    if not ancestors:
        return key
    deepest = max(ancestors, key=lambda assignment: len(assignment.key))
    return (*deepest.source_key, *key[len(deepest.key) :])


def _disambiguate_labels(points: list[SweepPoint]) -> list[SweepPoint]:
    """Append the names of the tuned options to a label that several algorithm entries share."""
    entry_ids_by_label: defaultdict[str, set[int]] = defaultdict(set)
    for point in points:
        entry_ids_by_label[point.algorithm_label].add(id(point.varied_values.get("algorithm")))

    def disambiguate_label(point: SweepPoint) -> SweepPoint:
        if not point.tuned_values or len(entry_ids_by_label[point.algorithm_label]) == 1:
            return point
        names = [column.removeprefix(search_space.COLUMN_PREFIX) for column in point.tuned_values]
        label = f"{point.algorithm_label} with tuned {', '.join(names)}"
        return replace(point, algorithm_label=label)

    return [disambiguate_label(point) for point in points]
