"""The coverage of the confidence interval of `des find`, on thresholds with a closed form."""

import argparse
import statistics
import tempfile
from typing import Any, NamedTuple

import analysis
from benchmarks.harness.cases import Scenario
from benchmarks.harness.formatting import (
    print_header,
    print_row,
)

_BASE_SCENARIO: Scenario = {
    "workers": {"all": {"count": 4, "compute": {"kind": "exponential", "mean": 1}}},
    "algorithm": "asgd",
    "stop": {"time": 300},
    "events": False,
}
_MEAN_MAX_COMPUTE = sum(1 / k for k in range(1, 5))  # of the four workers: a harmonic number
_SEED_STRIDE = 10_000  # so that trials share no seeds


class ThresholdCase(NamedTuple):
    """The arguments of `analysis.find`, and the exact threshold."""

    scenario: Scenario
    key: str
    search_range: tuple[float | str, float | str]
    find_options: dict[str, Any]
    expected_threshold: float


CASES = {
    # A job is 1 s of computation and two messages: 4 / (1 + 2 × 10 MB / bandwidth) = 2.
    "the bandwidth for a throughput": ThresholdCase(
        _BASE_SCENARIO | {"server": {"message_size": "10MB"}},
        "workers.all.link.bandwidth",
        ("1MB/s", "3GB/s"),
        {"reach": {"throughput": 2}},
        2e7,
    ),
    # 4 / (_MEAN_MAX_COMPUTE + 2 × latency) = 1.
    "the latency for a throughput of `sync`": ThresholdCase(
        _BASE_SCENARIO | {"algorithm": "sync"},
        "workers.all.link.latency",
        (0, 5),
        {"reach": {"throughput": 1}},
        (4 - _MEAN_MAX_COMPUTE) / 2,
    ),
    # Waiting for three of four shortens a round of r seconds by 1 s on average, and the throughputs
    # are equal where 4 / r = 3 / (r − 1), at r = _MEAN_MAX_COMPUTE + 2 × latency = 4.
    "the crossover of waiting for all and for three": ThresholdCase(
        _BASE_SCENARIO
        | {"vary": {"algorithm": ["sync", {"kind": "sync", "wait_for": 3, "label": "3"}]}},
        "workers.all.link.latency",
        (0.01, 30),
        {"crossover": ("sync", "3"), "max_runs": 200},
        (4 - _MEAN_MAX_COMPUTE) / 2,
    ),
}


def measure_coverage(name: str, trial_count: int) -> None:
    """Print how many of `trial_count` searches cover the threshold of the case `name`."""
    case = CASES[name]
    covered_count = 0
    precise_count = 0
    run_counts = []
    for trial_index in range(trial_count):
        scenario = case.scenario | {"seed": 1 + _SEED_STRIDE * trial_index}
        with tempfile.TemporaryDirectory() as directory:
            estimate = analysis.find(
                scenario,
                case.key,
                case.search_range,
                f"{directory}/results",
                jobs=1,
                **case.find_options,
            )
            run_counts.append(len(estimate.results.runs))
        if estimate.low <= case.expected_threshold <= estimate.high:
            covered_count += 1
        if estimate.is_precise:
            precise_count += 1
    median_run_count = statistics.median(run_counts)
    print_row(name, f"{covered_count} of {trial_count}", precise_count, f"{median_run_count:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trial_count = parser.parse_args().trials
    print_header("threshold", "covered", "within 5%", "median runs")
    for name in CASES:
        measure_coverage(name, trial_count)


if __name__ == "__main__":
    main()
