"""`Scenario`: a YAML file or a dict, with overrides applied and its sweep validated."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from des.scenario import search_space, yaml_io
from des.scenario.dotted_keys import apply_override, normalize_data
from des.scenario.run_id import build_identity
from des.scenario.source_map import SourceMap
from des.scenario.sweep import Sweep, SweepPoint
from des.scenario.yaml_io import KeyPath
from workloads.common.errors import InputError
from workloads.plugins.loading import track_plugin_changes


class SourceLocation(NamedTuple):
    """Where a scenario was loaded from.

    Attributes:
        name: The name that error messages start with.
        directory: The base of relative paths.
        line_numbers: The line of each key in the file.
        file_stem: The file's name without its suffix, or None for a dict.
    """

    name: str
    directory: Path
    line_numbers: dict[KeyPath, int]
    file_stem: str | None


class Scenario:
    """A validated description of everything that `des.run` simulates.

    The constructor validates every combination of the values under `vary`, which imports the
    plug-ins and reads the traces that the scenario names.

    Args:
        data: The scenario, as a mapping with the keys of a scenario file. Relative paths start at
            the current directory.
        overrides: Values by dotted key, as `--set` takes them.
        origin: Where `data` was loaded from. `Scenario.load` passes it.

    Attributes:
        sweep_points: Each combination of varied and tuned values, with its config.
        file_stem: The name of the scenario's file without its suffix, or None for a dict.

    Raises:
        InputError: The scenario or an override is invalid. The error's `key` is the key at fault.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        overrides: Mapping[str, Any] | None = None,
        *,
        origin: SourceLocation | None = None,
    ) -> None:
        origin = origin or SourceLocation("scenario", Path.cwd(), {}, None)
        if not isinstance(data, Mapping):
            message = "expected a mapping with keys such as `workers` and `stop`; see `des init`"
            raise InputError(f"{origin.name}: {message}", code="expected_mapping")
        self.file_stem = origin.file_stem
        self._source_map = SourceMap(origin.name, origin.line_numbers)
        self._data = normalize_data(data, origin.directory)
        self._apply_overrides(normalize_data(overrides or {}, Path.cwd()))
        with track_plugin_changes():
            self._sweep = Sweep(self._data, self._source_map)
            self.sweep_points = self._sweep.expand()

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> Scenario:
        """Load and validate a scenario file.

        Args:
            path: The YAML file. Relative paths in it start at its directory.
            overrides: Values by dotted key, as `--set` takes them. Relative paths in them start
                at the current directory.

        Returns:
            The validated scenario.

        Raises:
            InputError: The file is unreadable, or it or an override is invalid. The message
                gives the line.
        """
        file = Path(path)
        data, line_numbers = yaml_io.parse_yaml(yaml_io.read_yaml_text(file), str(path))
        origin = SourceLocation(str(path), file.absolute().parent, line_numbers, file.stem)
        return cls(data, overrides, origin=origin)

    def _apply_overrides(self, overrides: dict[str, Any]) -> None:
        # Overrides of `vary` go first, since the effect of the others depends on what is varied.
        for dotted_key in sorted(overrides, key=lambda key: key.partition(".")[0] != "vary"):
            try:
                self._data, key = apply_override(self._data, dotted_key, overrides[dotted_key])
            except InputError as error:
                raise error.with_prefix(f"--set {dotted_key}", key=dotted_key) from None
            self._source_map.overridden_keys.append(key)

    def get_raw_value(self, key: str) -> Any:  # noqa: ANN401 (any YAML value)
        """Return the value of the top-level `key`, before defaults and `vary` apply, or None."""
        return self._data.get(key)

    def with_vary(self, vary: Mapping[str, Any]) -> Scenario:
        """Return a copy of this scenario with its `vary` replaced."""
        line_numbers = {
            key: line_number
            for key, line_number in self._source_map.line_numbers.items()
            if key[:1] != ("vary",)
        }
        source_name = self._source_map.source_name
        origin = SourceLocation(source_name, Path.cwd(), line_numbers, self.file_stem)
        return Scenario(self._data | {"vary": vary}, origin=origin)

    def build_error(self, key: KeyPath, message: str, *, code: str = "invalid_value") -> InputError:
        """Return an error about `key`, with its file and line and the key before `message`."""
        return self._source_map.build_error(key, message, code=code)

    def to_yaml(self) -> str:
        """Serialize the scenario with its defaults filled in and its paths absolute.

        Returns:
            The text of a scenario file that describes the same runs.
        """
        data = _dump_with_defaults(self.sweep_points[0])
        data["vary"] = self._data.get("vary") or {}
        for key in search_space.find_tuned_options(self._data):
            section = str(key[0])
            data[section] = self._data[section]
        if data["vary"] and not self._is_equivalent_to(data):
            # The first point's defaults do not suit another point, such as one of another `kind`.
            # Restore the varied sections to their original form.
            for section in dict.fromkeys(str(key[0]) for key in self._sweep.varied_keys):
                del data[section]
                if section in self._data:
                    data[section] = self._data[section]
        return yaml_io.dump_yaml(data)

    def _is_equivalent_to(self, data: dict[str, Any]) -> bool:
        """Return whether `data` is a valid scenario with the same runs and labels as this one."""
        try:
            return _summarize_runs(Scenario(data)) == _summarize_runs(self)
        except InputError:
            return False


def _summarize_runs(scenario: Scenario) -> list[tuple[object, ...]]:
    """Return the values that determine the runs and the label of each sweep point."""
    return [
        (
            build_identity(point.config),
            point.config.seed,
            point.config.replicates,
            point.config.step_sizes,
            point.config.algorithm.format_label(),
            point.has_explicit_server_rate,
        )
        for point in scenario.sweep_points
    ]


def _dump_with_defaults(point: SweepPoint) -> dict[str, Any]:
    """Return the config of `point` as scenario data, with every default made explicit."""
    config = point.config
    algorithm = config.algorithm
    data = config.model_dump(mode="json")
    if not point.has_explicit_server_rate:  # an explicit rate would be excluded from the search
        data["algorithm"].pop("server_rate", None)
    if algorithm.kind in algorithm.builtin_kinds:
        data["algorithm"] |= algorithm.options
    if algorithm.optimizer:
        data["algorithm"]["optimizer"] = config.server_optimizer.model_dump(mode="json")
    return data
