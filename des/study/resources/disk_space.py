"""Estimating whether the results of a study's missing runs fit on its disk."""

import math
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from rich.filesize import decimal

from des.results import schemas
from des.simulation.problem_factory import build_problem
from des.simulation.timeline import Timeline
from des.study.plan import PreparedConfig, RunSpec
from des.study.resources import cost_model
from workloads.common.errors import Diagnostic
from workloads.models.array_backend import ArrayBackend

# Sizes on disk.
_EVENT_ROW_BYTES = 45
_METRIC_ROW_BYTES = 60
_EMPTY_DIRECTORY_BYTES = 50_000

# The size of an event log is extrapolated from this many simulated events, in this many configs.
_BASE_SAMPLE_EVENT_COUNT = 2**15
_SAMPLE_EVENTS_PER_BUSY_WORKER = 20
_MAX_SAMPLE_EVENT_COUNT = 2**20
_MAX_SAMPLED_CONFIG_COUNT = 8


def get_free_disk_bytes(path: Path) -> float:
    """Return the free space of the file system of `path`, which need not exist yet."""
    path = path.absolute()
    existing_path = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    return shutil.disk_usage(existing_path).free


class DiskEstimate:
    """The disk space for the runs `specs`, without the event logs of `logged_timelines`."""

    def __init__(self, specs: Sequence[RunSpec], logged_timelines: Collection[str] = ()) -> None:
        # All three mappings are keyed by sweep index.
        self._configs = {spec.prepared_config.sweep_index: spec.prepared_config for spec in specs}
        self._run_counts = Counter(spec.prepared_config.sweep_index for spec in specs)
        unlogged_timelines = {
            spec.timeline: spec.prepared_config
            for spec in specs
            if spec.timeline not in logged_timelines
        }
        self._log_counts = Counter(
            prepared.sweep_index
            for prepared in unlogged_timelines.values()
            if prepared.config.events
        )
        self._model_bytes = 0
        for index, prepared in self._configs.items():
            info = prepared.problem_info
            self._model_bytes += self._run_counts[index] * info.parameter_count * info.itemsize

    @property
    def max_bytes(self) -> float:
        """The total size if no worker ever waits and no run stops early."""
        evaluation_count = sum(
            self._run_counts[index] * cost_model.estimate_evaluation_count(prepared)
            for index, prepared in self._configs.items()
        )
        metric_bytes = _METRIC_ROW_BYTES * evaluation_count
        log_bytes = sum(map(self._estimate_max_log_bytes, self._log_counts))
        return _EMPTY_DIRECTORY_BYTES + self._model_bytes + metric_bytes + log_bytes

    def find_shortage(self, directory: Path, free_bytes: float) -> Diagnostic | None:
        """Return a diagnostic if the final models and event logs exceed `free_bytes`."""
        free_space = f"the disk of {directory} has {decimal(int(free_bytes))} free"
        if self._model_bytes > free_bytes:
            return Diagnostic(
                "models_exceed_disk",
                f"the final models need {decimal(self._model_bytes)}, and {free_space}; "
                "request fewer runs, or choose another --out",
                "out",
            )
        bytes_for_logs = free_bytes - self._model_bytes
        log_bytes = self._estimate_log_bytes(bytes_for_logs)
        if log_bytes > bytes_for_logs:
            return Diagnostic(
                "events_exceed_disk",
                f"the event log needs about {decimal(int(log_bytes))}, and {free_space}; "
                "set `events: false`, or choose another --out",
                "events",
            )
        return None

    def _estimate_max_log_bytes(self, sweep_index: int) -> float:
        """Return an upper bound on the size of the event logs of one config."""
        job_count = cost_model.estimate_job_count(self._configs[sweep_index])
        return self._log_counts[sweep_index] * job_count * _EVENT_ROW_BYTES

    def _estimate_log_bytes(self, available_bytes: float) -> float:
        """Return an upper bound on the logs' size if it is within `available_bytes`.

        Otherwise scale the bound by measuring some configs, since it is far too high where workers
        wait. Timelines with `stop.target` are not counted, because they may end at any time.
        """
        bounds = {
            index: self._estimate_max_log_bytes(index)
            for index in self._log_counts
            if not self._configs[index].config.stops_at_target
        }
        total_bound = sum(bounds.values())
        if total_bound <= available_bytes:
            return total_bound
        indices_by_size = sorted(bounds, key=bounds.__getitem__, reverse=True)
        stride = math.ceil(len(indices_by_size) / _MAX_SAMPLED_CONFIG_COUNT)
        sampled_indices = indices_by_size[::stride]
        measured_bytes = sum(
            min(self._log_counts[index] * _measure_log_bytes(self._configs[index]), bounds[index])
            for index in sampled_indices
        )
        return total_bound * measured_bytes / sum(bounds[index] for index in sampled_indices)


def _measure_log_bytes(prepared: PreparedConfig) -> float:
    """Extrapolate the size of one timeline's event log from a simulation of its beginning."""
    config = prepared.config
    warmup_event_count = _SAMPLE_EVENTS_PER_BUSY_WORKER * cost_model.get_concurrency(prepared)
    try:
        problem = None
        if config.workload:
            problem = build_problem(config, config.seed, prepared.dataset, ArrayBackend())
        timeline = Timeline(config, config.seed, problem, should_record_tape=False)
        timeline.advance(
            min(_BASE_SAMPLE_EVENT_COUNT + warmup_event_count, _MAX_SAMPLE_EVENT_COUNT)
        )
    except Exception:  # The run itself will report the error, and write no log.
        return 0
    record_arrays = timeline.drain_job_records(should_flush=True)
    if not (record_arrays and timeline.progress):
        return math.inf
    table = schemas.build_events_table([("", 0, records) for records in record_arrays])
    return len(schemas.encode_parquet(table)) / timeline.progress
