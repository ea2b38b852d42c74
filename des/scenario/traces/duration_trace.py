"""Traces of measured durations, optionally separate for each worker."""

from collections.abc import Collection
from typing import Self

import numpy as np
from pydantic import StrictBool, model_validator
lazy import pandas as pd

from des.scenario.per_worker import WorkerRank
from des.scenario.traces.trace_table import TextList, TraceTable, require_distinct_columns
from workloads.common.config_base import CoercedStr
from workloads.common.errors import InputError
from workloads.common.text import pluralize
from workloads.common.type_aliases import Array
from workloads.io import limits
lazy from des.scenario.traces.column_roles import (
    find_step_column,
    find_summed_worker_column,
    find_worker_column,
)
lazy from des.scenario.traces.dates import has_dates, is_serial_day_range
lazy from des.scenario.traces.quantities import has_duration_text
lazy from workloads.io.tabular.type_inference import get_name_with_unit

# Unix time reaches this in the year 5138 in seconds, and passed it in 1973 in milliseconds.
_MAX_TIMESTAMP_IN_SECONDS = 1e11
_MAX_LISTED_COLUMNS = 30


class DurationTrace(TraceTable):
    """A trace with one array of durations for each distinct value of the column `worker`."""

    column: CoercedStr | None = None
    """The column of times; optional if the file has only one column."""
    differences: bool = False
    """The column has timestamps, and the times are the differences between a worker's
    consecutive rows."""
    step: StrictBool | CoercedStr | None = None
    """With `differences`, a column that counts steps: a gap over k steps gives k equal times.
    `false` means that each gap is one time, whatever the other columns suggest."""
    sum_by: TextList = []
    """Groups the rows by these columns and sums their times, as for the operations of one step."""
    worker: CoercedStr | None = None
    """A column that identifies the worker. Its sorted values map to the group's workers, and each
    worker uses only its rows."""
    cycle: bool = False
    """With k distinct values in `worker`, worker i uses value i mod k, so any `count` is valid."""

    @model_validator(mode="after")
    def _validate_cycle(self) -> Self:
        if self.cycle and self.worker is None:
            message = "requires `worker`, the column that identifies the workers"
            raise InputError(message, code="ineffective_option", key="cycle")
        return self

    def load_arrays(self) -> list[Array]:
        """Return the durations of each worker in the file, in the order of their sorted names."""
        step_name = self._get_step_column_name()
        all_rows = self.load_table([self.column, step_name], [self.worker, *self.sum_by])
        if "cat" not in self.where:
            all_rows = _drop_gpu_annotation_copies(all_rows)
        column_name = self._get_time_column_name(all_rows)
        require_distinct_columns({"column": column_name, "worker": self.worker, "step": step_name})
        for name in self.sum_by:
            require_distinct_columns({"column": column_name, "sum_by": name})

        table = self.drop_missing_rows(all_rows, *filter(None, [column_name, step_name]))
        ranks = self.rank_values(table[self.worker]) if self.worker else np.zeros(len(table), int)
        if step_name:
            durations = self._compute_step_durations(table, column_name, step_name, ranks)
        else:
            is_complete = ~self._find_incomplete_rows(all_rows, column_name)
            durations = self._compute_row_durations(table, column_name, ranks, is_complete)
        arrays = [group.to_numpy() for _, group in durations.groupby(level=0)]
        if len(arrays) <= ranks.max():
            requirement = "two successive timestamps" if self.differences else "one complete sum"
            message = f"{self.path}: each worker requires at least {requirement}"
            raise InputError(message, code="too_few_rows")
        return arrays

    def _compute_row_durations(
        self, table: pd.DataFrame, column_name: str, ranks: Array, is_complete: Array
    ) -> pd.Series:
        """Return a duration for each complete row or sum, with the worker's rank as its index."""
        column = table[column_name]
        if self.differences:
            column = self._compute_differences(table, column_name, ranks)
        is_kept = is_complete & column.notna().to_numpy()
        durations = pd.Series(self.to_base_unit(column[is_kept], table.columns), ranks[is_kept])
        if not self.sum_by:
            return durations
        self._reject_sums_over_workers(table.drop(columns=column_name))
        group_keys = [self.rank_values(table[name][is_kept]) for name in self.sum_by]
        return durations.groupby([ranks[is_kept], *group_keys]).sum()

    def _compute_step_durations(
        self, table: pd.DataFrame, column_name: str, step_name: str, ranks: Array
    ) -> pd.Series:
        """Return a duration for each step, with the worker's rank as its index."""
        step_counts = self._count_steps(table[step_name], ranks)
        is_first_of_step = step_counts != 0
        gaps = self._compute_differences(
            table[is_first_of_step], column_name, ranks[is_first_of_step]
        ).dropna()
        ends_gap = step_counts > 0
        step_counts = step_counts[ends_gap]
        limits.check_limit(self.path, int(step_counts.sum()), limits.MAX_ROWS, "steps")
        mean_durations = self.to_base_unit(gaps, table.columns) / step_counts
        return pd.Series(mean_durations, ranks[ends_gap]).repeat(step_counts.astype(np.int64))

    def to_base_unit(self, column: pd.Series, all_column_names: Collection[str]) -> Array:
        """Return the values of `column` in seconds. A trace of another quantity overrides this."""
        first_value = column.head(1)
        if (
            column.dtype.kind != "m"
            and has_dates(first_value)
            and not has_duration_text(first_value)
        ):
            message = "that is a date; set `differences: true` for the gaps between dates"
            self.reject_invalid_rows(column.notna(), column, message, code="invalid_time")
        return self.to_seconds(column, all_column_names)

    def _get_step_column_name(self) -> str | None:
        if self.step is True:
            raise InputError("must be a column, or false", code="invalid_value", key="step")
        if self.step and not self.differences:
            raise InputError("requires `differences: true`", code="ineffective_option", key="step")
        if self.step and self.sum_by:
            message = "gives one time for each step; remove `sum_by`"
            raise InputError(message, code="conflicting_keys", key="step")
        return self.step or None

    def _get_time_column_name(self, table: pd.DataFrame) -> str:
        if self.column is None and table.shape[1] != 1:
            names = ", ".join(map(str, table.columns[:_MAX_LISTED_COLUMNS]))
            message = f"{self.path}: set `column` to the column of times, one of {names}"
            raise InputError(message, code="missing_key")
        return self.column or table.columns[0]

    def _count_steps(self, column: pd.Series, ranks: Array) -> Array:
        """Return the steps since each worker's previous row, or NaN for its first row."""
        steps = self.to_numbers(column)
        is_valid = np.isfinite(steps) & (steps == steps.round())
        message = "a step must be an integer"
        self.reject_invalid_rows(~is_valid, column, message, code="invalid_step")
        step_counts: Array = pd.Series(steps).groupby(ranks).diff().to_numpy()
        message = "steps must not decrease: set `worker`, or select one run with `where`"
        self.reject_invalid_rows(step_counts < 0, column, message, code="unsorted_steps")
        return step_counts

    def _compute_differences(
        self, table: pd.DataFrame, column_name: str, ranks: Array
    ) -> pd.Series:
        """Return the time since each worker's previous timestamp, or null for its first row."""
        column = table[column_name]
        timestamps = self.parse_timestamps(column)
        if timestamps.dtype.kind != "m":
            name = get_name_with_unit(column)
            timestamps = pd.Series(self.to_numbers(column), column.index, name=name)
            message = "a timestamp must be a number or a date"
            self.reject_invalid_rows(timestamps.isna(), column, message, code="invalid_time")
        differences = timestamps.groupby(ranks).diff()
        zero = differences * 0  # a float or a timedelta, like the differences
        message = "timestamps must not decrease: sort the rows, or set `worker`"
        self.reject_invalid_rows(differences < zero, column, message, code="unsorted_timestamps")
        self._validate_timestamp_unit(timestamps, table.columns)
        if self.step is None:
            self._validate_one_step_per_gap(table.drop(columns=column_name), ranks)
        return differences

    def _validate_timestamp_unit(
        self, timestamps: pd.Series, all_column_names: Collection[str]
    ) -> None:
        """Raise `InputError` if `timestamps` have no unit, and do not look like seconds."""
        if timestamps.dtype.kind == "m" or self.resolve_unit(timestamps, all_column_names):
            return
        has_days = is_serial_day_range(timestamps)
        if has_days or timestamps.min() > _MAX_TIMESTAMP_IN_SECONDS:
            likely_unit = "a spreadsheet's days" if has_days else "ms, us or ns"
            raise InputError(
                f"{self.path}: {timestamps.name} starts at {timestamps.min():.15g}, which suggests "
                f"{likely_unit}; set `unit`",
                code="ambiguous_unit",
                key="unit",
            )

    def _validate_one_step_per_gap(self, table: pd.DataFrame, ranks: Array) -> None:
        """Raise `InputError` if a column of `table` suggests that a gap is not one step."""
        if not self.worker and (name := find_worker_column(table)):
            raise InputError(
                f"{self.path}: the rows alternate between values of {name!r}; set `worker: {name}` "
                "for the gaps between each worker's rows, or `step: false` for those between all",
                code="interleaved_workers",
                key="worker",
            )
        if name := find_step_column(table, ranks, allow_repeats=bool(self.sum_by)):
            raise InputError(
                f"{self.path}: {name!r} does not rise by 1 from row to row; set `step: {name}` to "
                "divide each gap by its steps, or `step: false` if each gap is one step",
                code="ambiguous_step",
                key="step",
            )

    def _reject_sums_over_workers(self, table: pd.DataFrame) -> None:
        if not self.worker and (name := find_summed_worker_column(table, self.sum_by, self.where)):
            raise InputError(
                f"{self.path}: each sum would include several values of {name!r}; add {name} to "
                f"`sum_by`, or set `worker: {name}`. To sum over them, set "
                f'`where: {{{name}: "*"}}`',
                code="interleaved_workers",
                key="sum_by",
            )

    def _find_incomplete_rows(self, all_rows: pd.DataFrame, column_name: str) -> Array:
        """Return a mask over the non-null rows, of those whose gap or sum includes a null row.

        If that is true of most, the null rows record something else, and the mask is empty.
        """
        is_null = all_rows[column_name].isna()
        workers = all_rows[self.worker] if self.worker else np.zeros(len(all_rows))
        is_incomplete = is_null
        if self.differences:
            is_incomplete = is_null | is_null.groupby(workers, dropna=False).shift(fill_value=False)
        if self.sum_by:
            keys = [workers, *(all_rows[name] for name in self.sum_by)]
            is_incomplete = is_incomplete.groupby(keys, dropna=False).transform("any")
        mask: Array = is_incomplete[~is_null].to_numpy(bool)
        if 2 * mask.sum() >= len(mask) - self.differences:
            return np.zeros_like(mask)
        self.update_metadata(incomplete_row_count=int(mask.sum()))
        return mask

    def get_all_durations(self) -> Array:
        """Return the durations of all workers, concatenated."""
        return np.concatenate(self._arrays)

    def get_worker_durations(self, worker_rank: WorkerRank) -> Array:
        """Return the durations that the worker `worker_rank` samples from."""
        arrays = self._arrays  # pydantic's lookup of a private attribute is slow
        if self.worker is None:
            return arrays[0]
        worker_count = len(arrays)
        if worker_count != worker_rank.group_size and not self.cycle:
            raise InputError(
                f"column {self.worker!r} has {worker_count} {pluralize('worker', worker_count)}, "
                f"but the group has {worker_rank.group_size}; set count: {worker_count} or "
                "cycle: true, or filter the rows with `where`",
                code="worker_count_mismatch",
            )
        return arrays[worker_rank.rank % worker_count]


def _drop_gpu_annotation_copies(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the copies of an annotation that PyTorch's profiler adds for each GPU stream."""
    if not {"cat", "name"} <= set(table.columns):
        return table
    is_on_gpu = table["cat"].astype(str) == "gpu_user_annotation"
    return table[~(is_on_gpu & table["name"].isin(table["name"][~is_on_gpu]))]
