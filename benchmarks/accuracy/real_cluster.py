"""Calibrates on a real cluster of 4 workers, and predicts it with 8 and 12.

Run it on an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import des
from benchmarks.accuracy.real_cluster_server import record_job_log
from benchmarks.harness.checkout import DES_COMMAND
from benchmarks.harness.formatting import (
    print_header,
    print_row,
)

_CALIBRATION_WORKER_COUNT = 4  # the simulator sees only this cluster's log
_WORKER_COUNTS = [_CALIBRATION_WORKER_COUNT, 8, 12]
_TOLERANCE = 0.05


class JobStatistics(NamedTuple):
    jobs_per_second: float
    median_round_trip_ms: float


def summarize_jobs(jobs: pd.DataFrame) -> JobStatistics:
    seconds = jobs["handled_at"].max() - jobs["sent_at"].min()
    round_trip_seconds = jobs["handled_at"] - jobs["sent_at"]
    return JobStatistics(len(jobs) / seconds, 1000 * round_trip_seconds.median())


def predict_statistics(log_path: Path) -> dict[int, JobStatistics]:
    """Return the predictions by worker count, from `des calibrate` on `log_path` and `des run`."""
    scenario_path = log_path.with_suffix(".yaml")
    output_directory = log_path.with_name("results")
    sweep = f"vary={{workers.measured.count: {_WORKER_COUNTS}}}"
    for arguments in (
        ["calibrate", str(log_path), "--out", str(scenario_path)],
        ["run", str(scenario_path), "--set", sweep, "--out", str(output_directory), "--quiet"],
    ):
        subprocess.run([*DES_COMMAND, *arguments], check=True, stdout=subprocess.DEVNULL)
    events = des.Results(output_directory).events.dropna(subset="handled_at")
    return {
        jobs["worker"].nunique(): summarize_jobs(jobs) for _, jobs in events.groupby("timeline")
    }


def run_trial(trial_index: int, seconds: float, directory: Path) -> float:
    """Print a row for each worker count, and return the largest out-of-sample relative error."""
    predictions: dict[int, JobStatistics] = {}
    max_error = 0.0
    for worker_count in _WORKER_COUNTS:
        log_path = directory / f"{worker_count}.csv"
        record_job_log(worker_count, seconds, log_path)
        is_calibration = worker_count == _CALIBRATION_WORKER_COUNT
        if is_calibration:
            predictions = predict_statistics(log_path)
        measurements = summarize_jobs(pd.read_csv(log_path))
        cells = []
        for measured, predicted in zip(measurements, predictions[worker_count], strict=True):
            error = predicted / measured - 1
            cells += [f"{measured:.1f}", f"{predicted:.1f}", f"{error:+.1%}"]
            if not is_calibration:
                max_error = max(max_error, abs(error))
        print_row(trial_index + 1, worker_count, *cells, f"{os.getloadavg()[0]:.1f}")
    return max_error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=30, help="duration of each real run")
    arguments = parser.parse_args()
    comparison = ("simulated", "error")
    print_header("repeat", "workers", "jobs/s", *comparison, "round trip, ms", *comparison, "load")
    max_error = 0.0
    for trial_index in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as directory:
            max_error = max(max_error, run_trial(trial_index, arguments.seconds, Path(directory)))
    print(f"\nThe largest prediction error is {max_error:.1%}; the tolerance is {_TOLERANCE:.0%}.")
    sys.exit(1 if max_error > _TOLERANCE else 0)


if __name__ == "__main__":
    main()
