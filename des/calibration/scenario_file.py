"""Writing a calibrated scenario, and the Parquet file of measured times that it reads."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from des.results.atomic_write import open_atomic
from des.scenario import yaml_io
from workloads.common.errors import InputError
from workloads.common.units import MAX_SECONDS

MIN_SIMULATED_JOBS = 20_000
_MIN_JOBS_PER_WORKER = 10
_PREFERRED_JOBS_PER_WORKER = 100
_MAX_PREFERRED_JOBS = 500_000
_HEADER = """\
# A measured cluster, from `des calibrate`. Keep the file of times beside this one.
# Change `count` freely: with k measured workers, worker i has the times of the (i mod k)-th.

"""


def get_times_path(scenario_path: Path) -> Path:
    """Return the path of the measured times for the scenario at `scenario_path`."""
    return scenario_path.with_name(f"{scenario_path.stem}.times.parquet")


def validate_output_path(scenario_path: Path, log_path: Path, force: bool) -> None:
    """Raise `InputError` unless both files can be written. Only `force` allows overwriting."""
    if scenario_path.is_dir():
        message = f"{scenario_path} is a directory; set --out to a file, such as cluster.yaml"
        raise InputError(message, code="invalid_output_path", key="out")
    for path in filter(os.path.lexists, (scenario_path, get_times_path(scenario_path))):
        if path.is_dir() or path.resolve() == log_path.resolve():
            message = f"{path} is the log or a directory; choose another --out"
            raise InputError(message, code="invalid_output_path", key="out")
        if not force:
            message = f"{path} exists; choose another --out, or overwrite it with --force"
            raise InputError(message, code="file_exists", key="out")
    if not scenario_path.parent.is_dir():
        message = f"{scenario_path.parent}: no such directory; create it first"
        raise InputError(message, code="invalid_output_path", key="out")


def write_scenario_files(
    scenario_path: Path, stage_times: pd.DataFrame, throughput: float, trace_options: dict[str, Any]
) -> None:
    """Write the scenario and its times. Neither file appears until both are complete.

    `trace_options` are added to each trace that reads the workers' names.
    """
    times_path = get_times_path(scenario_path)
    # A leading ~ would be expanded to a home directory when the scenario is loaded.
    relative_path = f"./{times_path.name}" if times_path.name.startswith("~") else times_path.name
    scenario = _build_scenario(relative_path, stage_times, throughput, trace_options)
    text = _HEADER + yaml_io.dump_yaml(scenario)
    with open_atomic(scenario_path) as scenario_file, open_atomic(times_path) as times_file:
        scenario_file.write(text.encode())
        scenario_file.flush()  # a full disk must fail before `times_file` is committed
        stage_times.to_parquet(times_file, index=False)


def _build_scenario(
    times_path: str, stage_times: pd.DataFrame, throughput: float, trace_options: dict[str, Any]
) -> dict[str, Any]:
    """Return a scenario that resamples each stage of `stage_times` that takes any time."""

    def build_trace(column: str) -> dict[str, Any]:
        return {"kind": "trace", "path": times_path, "column": column}

    worker_count = stage_times["worker"].nunique()
    group = {"count": worker_count, "compute": 0}
    for stage in ("compute", "downlink", "uplink"):
        if stage_times[stage].any():
            group[stage] = build_trace(stage) | {"worker": "worker", "cycle": True, **trace_options}
    scenario: dict[str, Any] = {"workers": {"measured": group}}
    if stage_times["handling"].any():
        scenario["server"] = {"handling_time": build_trace("handling")}
    scenario["algorithm"] = "asgd"
    scenario["stop"] = {"time": _choose_stop_time(worker_count, throughput)}
    return scenario


def _choose_stop_time(worker_count: int, throughput: float) -> str:
    """Return a `stop.time` that takes only seconds to simulate.

    It covers enough jobs to keep the sampling error and the initial transient to about 1%.
    """
    job_count = max(
        MIN_SIMULATED_JOBS,
        min(_PREFERRED_JOBS_PER_WORKER * worker_count, _MAX_PREFERRED_JOBS),
        _MIN_JOBS_PER_WORKER * worker_count,
    )
    rounded_seconds = float(f"{min(job_count / throughput, MAX_SECONDS):.2g}")
    return f"{rounded_seconds:.10g}s"
