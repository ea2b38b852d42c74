"""`Results`: a result directory as pandas DataFrames."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import pandas as pd
lazy import pyarrow as pa

from des.results import layout
from des.results.commit_log import (
    build_altered_error,
    open_committed_table,
    read_commit_log,
    read_runs,
)
from des.results.manifest import read_manifest
from des.scenario import yaml_io
from workloads.common.errors import InputError
lazy from des.results import migration, schemas
lazy from workloads.torch import serialization

_MIN_CHUNK_ROW_COUNT = 2**17


class Results:
    """The tables and models in a result directory.

    Each table is read on first access and then cached; if its files cannot be read, the access
    raises `InputError`. The tables hold the rows of finished runs. Reading modifies no file, works
    while the study runs, and executes no plug-in code, except in `load_model`. docs/results.md
    describes the columns.

    Args:
        path: A directory that `des.run` or `des run` wrote, in this or an earlier release.

    Attributes:
        path: The absolute path of the directory.
        manifest: manifest.json as a dict. `manifest["complete"]` tells whether all runs finished.
        tuned: The names of the columns of `runs` that hold tuned options.
        own_metrics: The names of the columns of `metrics` and `runs` that hold custom metrics.

    Raises:
        InputError: `path` is not a result directory, has a newer format, or lacks a Parquet part.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        manifest = read_manifest(self.path)
        if manifest is None:
            raise InputError(
                f"{path} is not a result directory: it has no {layout.MANIFEST_FILE} written by "
                "`des run`",
                code="not_a_result_directory",
            )
        self.manifest: dict[str, Any] = manifest
        self.tuned: list[str] = manifest.get("tuned", [])
        self.own_metrics: list[str] = manifest.get("own_metrics", [])
        # This raises if a part is missing, which would otherwise silently change every analysis.
        read_commit_log(self.path)

    def __repr__(self) -> str:
        return f"Results({str(self.path)!r})"

    @property
    def varied_columns(self) -> dict[str, str]:
        """The column of `runs` for each varied key but `algorithm`.

        It is the key itself, or `vary.KEY` if `runs` has another column of that name.
        """
        study_columns = [*self.tuned, *self.own_metrics]
        return schemas.assign_varied_columns(self.manifest["varied"], study_columns)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row per run: its configuration, stop reason and final metrics."""
        runs, log = read_runs(self.path)
        stored_columns = migration.get_stored_varied_columns(log, self.manifest)
        return migration.migrate_runs(runs, stored_columns, self.varied_columns).to_pandas()

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """One row per evaluation of each run."""
        return self._read_table("metrics")

    @cached_property
    def events(self) -> pd.DataFrame:
        """One row per job of each timeline: its timestamps, staleness and outcome."""
        return self._read_table("events")

    @cached_property
    def workers(self) -> pd.DataFrame:
        """One row per worker of each timeline: its job counts, time breakdown and cost."""
        return self._read_table("workers")

    @cached_property
    def worker_metrics(self) -> pd.DataFrame:
        """One row per worker of each run: the final model's metrics on that worker's data."""
        return self._read_table("worker_metrics")

    @cached_property
    def shards(self) -> pd.DataFrame:
        """One row per timeline, worker and label: the worker's training rows with that label."""
        return self._read_table("shards")

    @cached_property
    def scenario_text(self) -> str:
        """The text of scenario.yaml: the scenario with its defaults filled in."""
        try:
            return (self.path / layout.SCENARIO_FILE).read_text(encoding="utf-8")
        except UnicodeDecodeError:
            raise build_altered_error(self.path, f"{layout.SCENARIO_FILE} is not UTF-8") from None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of scenario.yaml as a dict."""
        data, _ = yaml_io.parse_yaml(self.scenario_text, str(self.path / layout.SCENARIO_FILE))
        return data if isinstance(data, dict) else {}

    def pieces(self, name: str, columns: list[str]) -> Iterator[pd.DataFrame]:
        """Read a table in chunks, so that it need not fit in memory.

        Args:
            name: The name of any table but `runs`, such as `"events"`.
            columns: The columns to read. One that an earlier result format lacks is null.

        Yields:
            Consecutive chunks of rows. There is always at least one, and the last may be empty.

        Raises:
            InputError: The table's files cannot be read.
        """
        with self._convert_read_errors(name):
            dataset = open_committed_table(self.path, name, self.own_metrics)
            batches = []
            row_count = 0
            for batch in dataset.to_batches(columns, batch_readahead=1, fragment_readahead=1):
                batches.append(batch)
                row_count += len(batch)
                if row_count >= _MIN_CHUNK_ROW_COUNT:
                    yield pa.Table.from_batches(batches).to_pandas()
                    batches = []
                    row_count = 0
            selected_schema = dataset.schema.empty_table().select(columns).schema
            yield pa.Table.from_batches(batches, selected_schema).to_pandas()

    # The module is `Any` because PyTorch is an optional dependency.
    def load_model(self, run: str, into: Any = None) -> Any:  # noqa: ANN401
        """Load the final PyTorch module of a run with a `torch` workload.

        Args:
            run: The run's id, a value of the column `runs["run"]`.
            into: A `torch.nn.Module` to load the state into. By default the module is built by
                executing the scenario's model code.

        Returns:
            The module with all its parameters and buffers, on the CPU and in eval mode.

        Raises:
            InputError: The run is unknown, failed, diverged or saved no module; one of its files
                is damaged; or the module does not match the saved state.
        """
        stop_reasons = dict(zip(self.runs["run"], self.runs["stop_reason"], strict=True))
        if not isinstance(run, str) or run not in stop_reasons:
            raise InputError(
                f"{self.path} has no run {run!r}; pass one value of the column `runs.run`",
                code="unknown_run",
                key="run",
            )
        if stop_reasons[run] in ("failed", "diverged"):
            raise InputError(
                f"run {run} {stop_reasons[run]}, so it has no model to load",
                code="run_has_no_model",
                key="run",
            )
        if not (self.path / layout.get_module_state_path(run)).is_file():
            raise InputError(
                f"run {run} saved no module: that requires a `torch` workload and a release after "
                f"0.1.0. Its weights are in {self.path / layout.get_weights_path(run)}",
                code="module_not_saved",
                key="run",
            )
        return serialization.load_module(self.path / layout.MODELS_DIRECTORY, run, into)

    def _read_table(self, table_name: str) -> pd.DataFrame:
        """Read a partitioned table. The subclass in `analysis` overrides this to merge several."""
        with self._convert_read_errors(table_name):
            dataset = open_committed_table(self.path, table_name, self.own_metrics)
            return dataset.to_table().to_pandas()

    @contextmanager
    def _convert_read_errors(self, table_name: str) -> Iterator[None]:
        """Convert I/O and Arrow errors in the block into an `InputError` that names the table."""
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise InputError(
                f"cannot read the table {self.path / table_name}: {error}", code="unreadable_table"
            ) from None
