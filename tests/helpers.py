"""Helpers that build small scenarios, run them in memory, and check errors and results."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import des
from des.results import schemas
from des.simulation.simulation import Simulation
from des.simulation.task import Task
from des.study.task_factory import resolve_step_size

ROOT = Path(__file__).parents[1]
DES_COMMAND = [sys.executable, "-P", "-c", "from des.cli import main; main()"]
TABLES = ("runs", "metrics", "events", "workers", "worker_metrics", "shards")
TWO_QUADRATICS = {"kind": "quadratic", "curvatures": [2, 4], "centers": [4, -3], "start": 5}
RANDOM_WORKERS = {
    "fast": {
        "count": 3,
        "compute": {"kind": "lognormal", "mean": 1, "std": 0.5},
        "link": {"kind": "exponential", "mean": 0.1},
    },
    "slow": {"count": 2, "compute": {"kind": "exponential", "mean": 1}, "slowdown": 4},
}
_SORT_COLUMNS = ("timeline", "run", "sequence", "worker", "evaluated_at", "version", "label")

_datasets = {}


@contextmanager
def raises_error(code, *, key=None, mentions=(), error_type=des.InputError):
    """Assert that the block raises `error_type` with `code`, and with `key` if one is given.

    `mentions` lists data that the message must contain, such as a line number or a value.
    """
    with pytest.raises(error_type) as caught:
        yield caught
    error = caught.value
    assert error.code == code, f"expected the code {code!r}, got {error.code!r}: {error}"
    assert key in (None, error.key), f"expected the key {key!r}, got {error.key!r}: {error}"
    for text in [mentions] if isinstance(mentions, str) else mentions:
        assert text in str(error), f"expected {text!r} in: {error}"


def make_constant_workers(*compute_times, **options):
    """Return a `workers` mapping with one group, whose workers have constant `compute_times`."""
    return {"all": {"count": len(compute_times), "compute": list(compute_times), **options}}


def _read_sorted_table(directory, name):
    table = pd.read_parquet(Path(directory) / name)
    table = table.sort_values([key for key in _SORT_COLUMNS if key in table], ignore_index=True)
    return table.drop(columns="computed_by", errors="ignore")


def assert_same_results(first, second):
    """Assert that two result directories have equal events and workers, and close numbers."""
    tolerances = {"rtol": 1e-4, "atol": 1e-6}
    for name in TABLES:
        tables = [_read_sorted_table(directory, name) for directory in (first, second)]
        assert len(tables[0]) or name not in ("runs", "metrics", "workers")
        options = {"check_exact": True} if name in ("events", "workers") else tolerances
        pd.testing.assert_frame_equal(*tables, **options)
    model_paths = [sorted(Path(directory).glob("models/*.npy")) for directory in (first, second)]
    assert len(model_paths[0]) == _read_sorted_table(first, "runs")["loss"].count()
    for first_path, second_path in zip(*model_paths, strict=True):
        np.testing.assert_allclose(np.load(first_path), np.load(second_path), **tolerances)


def build_config(scenario):
    """Return the validated config of the first sweep point of `scenario`."""
    return des.Scenario(scenario).sweep_points[0].config


def load_data(config):
    """Return the dataset of the workload of `config`, cached across tests, or None."""
    if config.workload is None:
        return None
    key = config.workload.get_dataset_key()
    if key not in _datasets:
        _datasets[key] = config.workload.load_dataset()
    return _datasets[key]


@dataclass
class SimulationResult:
    """The tables and final models of one timeline. `run` and `w` are the first run's."""

    runs: list
    models: np.ndarray
    metrics: pd.DataFrame
    events: pd.DataFrame
    workers: pd.DataFrame

    @property
    def run(self):
        return self.runs[0]

    @property
    def w(self):
        return self.models[0]


def build_task(scenario, mode="plain", threads=1):
    """Return the task that runs every step size of `scenario` on its first seed."""
    config = build_config(scenario)
    runs = {f"run{index}": resolve_step_size(step) for index, step in enumerate(config.step_sizes)}
    return Task("timeline", config, config.seed, runs, mode, threads)


def simulate(mode="plain", threads=1, **scenario):
    """Run `scenario` in memory, without a result directory, and return a `SimulationResult`."""
    task = build_task(scenario, mode, threads)
    return run_to_completion(Simulation(task, load_data(task.config), lambda: None))


def run_to_completion(simulation):
    """Run `simulation` to its end, assert that no run fell back, and return its result."""
    update = simulation.advance(np.inf)
    result = update.result
    assert not any(run.get("fallback_reason") for run in result.runs.values())
    return SimulationResult(
        list(result.runs.values()),
        np.array(list(result.models.values())),
        pd.DataFrame(update.metrics),
        schemas.build_events_table([("timeline", 0, np.concatenate(update.events))]).to_pandas(),
        pd.DataFrame(result.tables["workers"]),
    )
