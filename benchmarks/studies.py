"""The speed-up from a second process, and the fixed overhead of a timeline."""

import tempfile
import time
from functools import partial
from pathlib import Path

import pandas as pd

import des
from benchmarks.harness import cases
from benchmarks.harness.formatting import (
    format_ratios,
    format_spread,
)
from benchmarks.harness.measure import measure_interleaved, measure_run_command

SMALL_RUNS: cases.Scenario = {
    "replicates": 100,
    "workers": cases.build_workers(),
    "workload": {"kind": "softmax", "data": "digits", "gap": False},
    "step_size": 0.01,
    "stop": {"updates": 10_000},
    "evaluate": {"points": 10},
}
TINY_TIMELINES: cases.Scenario = SMALL_RUNS | {
    "replicates": 1000,
    "workload": {"kind": "quadratic"},
    "stop": {"updates": 10},
}
_TABLE_NAMES = ("runs", "metrics", "events", "workers", "worker_metrics", "shards")


def _measure_study(scenario: cases.Scenario, process_count: int) -> float:
    return measure_run_command(scenario, "--jobs", process_count, "--quiet").seconds


def run_parallel_speedup_benchmark() -> None:
    serial_seconds, parallel_seconds = measure_interleaved(
        3, partial(_measure_study, SMALL_RUNS, 1), partial(_measure_study, SMALL_RUNS, 2)
    )
    print(
        f"{SMALL_RUNS['replicates']} small runs: {format_spread(serial_seconds)} s in one process, "
        f"{format_spread(parallel_seconds)} s in two"
    )
    print(f"Speed-up with two processes: {format_ratios(serial_seconds, parallel_seconds, 2)}")


def run_timeline_overhead_benchmark() -> None:
    timeline_count = TINY_TIMELINES["replicates"]
    for process_count in (1, 2):
        milliseconds = 1e3 * _measure_study(TINY_TIMELINES, process_count) / timeline_count
        print(
            f"{timeline_count:,} tiny timelines, --jobs {process_count}: "
            f"{milliseconds:.1f} ms each, including start-up"
        )
    with tempfile.TemporaryDirectory() as output_directory:
        des.run(TINY_TIMELINES, output_directory)
        start_time = time.perf_counter()
        for table_name in _TABLE_NAMES:
            pd.read_parquet(Path(output_directory, table_name))
        print(f"Reading all their tables takes {time.perf_counter() - start_time:.2f} s")


if __name__ == "__main__":
    run_parallel_speedup_benchmark()
    run_timeline_overhead_benchmark()
