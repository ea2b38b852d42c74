"""Checks of failure traces that depend on the other groups, or on the length of the run."""

import math
from collections.abc import Mapping
from pathlib import Path

from des.scenario.config.cluster import WorkerGroupConfig
from des.scenario.traces.failure_trace import FailureTrace
from des.scenario.validation_errors import wrap_nested_error
from workloads.common.errors import InputError
from workloads.common.type_aliases import Seconds


def validate_failure_traces(
    groups: Mapping[str, WorkerGroupConfig], stop_time: Seconds | None, stop_updates: int | None
) -> None:
    """Raise `InputError` if the unit or the start of a failure trace of `groups` is ambiguous."""
    traces = {
        f"workers.{name}.failures": group.failures
        for name, group in groups.items()
        if isinstance(group.failures, FailureTrace)
    }
    if not traces:
        return
    min_run_time, max_run_time = _estimate_run_time(groups, stop_time, stop_updates)
    for key, trace in traces.items():
        try:
            trace.validate_time_unit(stop_time or math.inf, min_run_time, max_run_time)
        except ValueError as error:
            raise wrap_nested_error(error, key) from None
    _validate_start_dates(traces)


def _estimate_run_time(
    groups: Mapping[str, WorkerGroupConfig], stop_time: Seconds | None, stop_updates: int | None
) -> tuple[Seconds, Seconds]:
    """Return a low and a high estimate of a run's length. `stop_updates` counts only computing."""
    if not stop_updates:
        return stop_time or 0, stop_time or math.inf
    step_times = [
        group.compute.get_mean(rank) * group.slowdown.get_mean(rank)
        for group in groups.values()
        for rank in group.get_representative_ranks()
    ]
    worker_count = sum(group.count for group in groups.values())
    asynchronous_time = stop_updates * min(step_times) / worker_count
    synchronous_time = stop_updates * max(step_times)
    min_run_time = min(asynchronous_time, stop_time or math.inf)
    return min_run_time, stop_time or synchronous_time or math.inf


def _validate_start_dates(traces: Mapping[str, FailureTrace]) -> None:
    """Raise `InputError` if `where` makes the dates of one file count from different starts."""
    starts_by_path: dict[Path, dict[str, Seconds]] = {}
    for key, trace in traces.items():
        if trace.metadata.start_timestamp is not None:
            starts_by_path.setdefault(trace.path, {})[key] = trace.metadata.start_timestamp
    for path, starts in starts_by_path.items():
        first_key = min(starts, key=starts.__getitem__)
        last_key = max(starts, key=starts.__getitem__)
        difference = starts[last_key] - starts[first_key]
        if difference and not any("offset" in traces[key].model_fields_set for key in starts):
            offsets = ", ".join(
                f"{key}.offset to {starts[last_key] - start:.12g}s"
                for key, start in starts.items()
                if start < starts[last_key]
            )
            raise InputError(
                f"the dates of {path.name} count from each group's earliest row, and those differ; "
                f"to start all groups at the same date, set {offsets}",
                code="unaligned_traces",
                key=f"{first_key}.offset",
            )
