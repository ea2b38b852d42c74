"""Whole commands: start-up time, default evaluation, large worker counts, and peak memory."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.baselines import numpy_loop, numpy_script
from benchmarks.harness import cases
from benchmarks.harness.checkout import DES_COMMAND
from benchmarks.harness.formatting import (
    format_microseconds,
    format_ratios,
    format_spread,
    print_header,
    print_row,
)
from benchmarks.harness.measure import (
    measure_command,
    measure_interleaved,
    measure_run_command,
    measure_simulator_rate,
)
from workloads.data.readers import download

_TINY_RUN = {"workers": cases.build_workers(), "step_size": 0.01, "stop": {"updates": 100}}
TINY_SCENARIOS = {
    "quadratic": _TINY_RUN | {"workload": {"kind": "quadratic"}},
    "mlp": _TINY_RUN | {"workload": {"kind": "mlp", "data": "digits"}},
    "softmax": _TINY_RUN | {"workload": {"kind": "softmax", "data": "digits"}},
}

_STARTUP_REPEAT_COUNT = 5
_EVALUATED_UPDATE_COUNT = 20_000
# The model, the worker count and the update count.
_MEMORY_CASES = (("logistic", 10, 200_000), ("logistic", 10, 2_000_000), ("mlp", 1000, 3000))
_BUDGET_MODELS_PER_WORKER = 3
_BUDGET_BASE_BYTES = 400e6
_SPARSE_ROW_COUNT = 20_000
_SPARSE_COLUMN_COUNT = 50_000
_NONZEROS_PER_ROW = 50


def run_startup_benchmark() -> None:
    measurements = {"des --help": partial(measure_command, *DES_COMMAND, "--help")}
    for kind, scenario in TINY_SCENARIOS.items():
        measurements[f"a tiny {kind}"] = partial(measure_run_command, scenario)
    print_header("command", "seconds")
    for name, measure in measurements.items():
        print_row(name, format_spread([measure().seconds for _ in range(_STARTUP_REPEAT_COUNT)], 2))


def _compare_with_script(name: str, update_count: int) -> None:
    """Print the times of `numpy_script` and of `des run` for the case `name`."""
    data_directory = download.fetch_dataset("fashion-mnist")
    script = (sys.executable, "-m", numpy_script.__name__, data_directory, name, update_count)
    scenario = cases.build_scenario(
        cases.BENCHMARK_CASES[name], stop={"updates": update_count}, evaluate={}
    )
    script_seconds, simulator_seconds = measure_interleaved(
        3, lambda: measure_command(*script).seconds, lambda: measure_run_command(scenario).seconds
    )
    print_row(
        name,
        f"{update_count:,}",
        format_spread(script_seconds),
        format_spread(simulator_seconds),
        format_ratios(script_seconds, simulator_seconds),
    )


def run_evaluation_benchmark() -> None:
    print_header("50 evaluations", "updates", "loop, s", "des run, s", "ratio")
    for name in ("softmax", "mlp"):
        _compare_with_script(name, _EVALUATED_UPDATE_COUNT)


def run_worker_scaling_benchmark() -> None:
    print_header("µs/update", "100 workers", "1,000", "ratio")
    for name in ("logistic", "softmax", "mlp"):
        case = cases.BENCHMARK_CASES[name]
        scenarios = [cases.build_scenario(case, cases.Cluster(count)) for count in (100, 1000)]
        small_rates, large_rates = measure_interleaved(
            3, *(partial(measure_simulator_rate, scenario, 2) for scenario in scenarios)
        )
        print_row(
            name,
            format_microseconds(small_rates),
            format_microseconds(large_rates),
            format_ratios(small_rates, large_rates, 2),
        )


def _write_sparse_libsvm(path: Path) -> None:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(_SPARSE_ROW_COUNT):
            columns = (
                np.sort(rng.choice(_SPARSE_COLUMN_COUNT, _NONZEROS_PER_ROW, replace=False)) + 1
            )
            label = int(columns.mean() > _SPARSE_COLUMN_COUNT / 2)
            print(label, *(f"{column}:1" for column in columns), file=file)


def _compute_budget_megabytes(kind: str, worker_count: int) -> float:
    """Return the memory budget, which allows one byte for each input value."""
    x, _ = cases.load_training_arrays(kind)
    model_bytes = np.dtype(np.float32).itemsize * numpy_loop.PARAMETER_COUNTS[kind]
    worker_bytes = _BUDGET_MODELS_PER_WORKER * worker_count * model_bytes
    return (x.size + worker_bytes + _BUDGET_BASE_BYTES) / 1e6


def run_memory_benchmark() -> None:
    print_header("peak memory", "MB", "budget: the data, 3 models per worker and 400 MB")
    for kind, worker_count, update_count in _MEMORY_CASES:
        scenario = cases.build_scenario(
            cases.BENCHMARK_CASES[kind], cases.Cluster(worker_count), stop={"updates": update_count}
        )
        print_row(
            f"{kind}, {worker_count:,} workers, {update_count:,} updates",
            f"{measure_run_command(scenario).peak_megabytes:.0f}",
            f"{_compute_budget_megabytes(kind, worker_count):.0f}",
        )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "sparse.svm")
        _write_sparse_libsvm(path)
        sparse_scenario = {
            "workers": cases.build_workers(),
            "workload": {"kind": "logistic", "data": {"kind": "libsvm", "path": path}},
            "step_size": 0.1,
            "stop": {"updates": 2000},
        }
        usage = measure_run_command(sparse_scenario)
    shape = f"{_SPARSE_ROW_COUNT:,} × {_SPARSE_COLUMN_COUNT:,}"
    print_row(f"sparse, {shape}", f"{usage.peak_megabytes:.0f}", "")


_PARTS = {
    "start_up": run_startup_benchmark,
    "evaluation": run_evaluation_benchmark,
    "many_workers": run_worker_scaling_benchmark,
    "memory": run_memory_benchmark,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=_PARTS, help="default: all")
    for name in parser.parse_args().parts or _PARTS:
        _PARTS[name]()


if __name__ == "__main__":
    main()
