"""The time and peak memory of `des report` on 500 runs and 20 million events.

The targets are 30 s and 2 GB. Simulating the study takes far longer than reporting on it, so
`--keep DIR` keeps the results for the next invocation.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import pyarrow.dataset as ds

from benchmarks.harness.cases import Scenario
from benchmarks.harness.checkout import DES_COMMAND
from benchmarks.harness.measure import measure_command, measure_run_command

_ALGORITHMS = ["dude", "asgd", "delay_adaptive", {"kind": "fedbuff", "buffer": 5}]
_SLOWDOWNS = [1, 2, 4, 8, 16]
_REPLICATE_COUNT = 5
_FAST_WORKER_COUNT = 90
_SLOW_WORKER_COUNT = 10
_DURATION_MARGIN = 1.01


def build_scenario(event_count: int) -> Scenario:
    """Return a study of 100 timelines with 5 step sizes each, and about `event_count` events."""
    timeline_count = len(_ALGORITHMS) * len(_SLOWDOWNS) * _REPLICATE_COUNT
    # Workers are never idle under these algorithms, so their speeds determine the job rate.
    jobs_per_second = statistics.fmean(
        _FAST_WORKER_COUNT + _SLOW_WORKER_COUNT / slowdown for slowdown in _SLOWDOWNS
    )
    compute = {"kind": "lognormal", "mean": 1, "std": 0.2}
    return {
        "replicates": _REPLICATE_COUNT,
        "workers": {
            "fast": {"count": _FAST_WORKER_COUNT, "compute": compute},
            "slow": {"count": _SLOW_WORKER_COUNT, "compute": compute},
        },
        "workload": {"kind": "quadratic", "dim": 4, "noise": 1},
        "step_size": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1],
        "stop": {"time": _DURATION_MARGIN * event_count / timeline_count / jobs_per_second},
        "target": {"gap": 0.01},
        "vary": {"algorithm": _ALGORITHMS, "workers.slow.slowdown": _SLOWDOWNS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=20_000_000)
    parser.add_argument("--keep", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        output_directory = arguments.keep or Path(directory, "results")
        measure_run_command(build_scenario(arguments.events), output_directory=output_directory)
        usage = measure_command(*DES_COMMAND, "report", output_directory)
        run_count = ds.dataset(output_directory / "runs").count_rows()
        event_count = ds.dataset(output_directory / "events").count_rows()
    print(
        f"{run_count} runs, {event_count:,} events: "
        f"{usage.seconds:.1f} s, {usage.peak_megabytes / 1e3:.2f} GB"
    )


if __name__ == "__main__":
    main()
