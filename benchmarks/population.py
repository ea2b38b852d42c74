"""`des run` on a million phones, each of which is available for eight hours a day."""

import resource
from typing import Any

from benchmarks.harness.cases import Scenario
from benchmarks.harness.formatting import (
    print_header,
    print_row,
)
from benchmarks.harness.measure import measure_run_command

HETEROGENEOUS_PHONES = {
    "compute": {"kind": "lognormal", "mean": 8, "std": 3},
    "slowdown": {"kind": "lognormal", "mean": 1, "std": 0.3},
    "link": {"latency": {"kind": "lognormal", "mean": 0.1, "std": 0.05}, "bandwidth": "10Mbit/s"},
}
_PHONE_COUNT = 10**6
_DAILY_AVAILABILITY = {
    "period": "24h",
    "uptime": "8h",
    "offset": {"kind": "uniform", "low": 0, "high": "24h"},
}
# The worker group's keys, and the local step count.
_POPULATIONS: dict[str, tuple[dict[str, Any], int]] = {
    "constant, one step": ({"compute": 40}, 1),
    "lognormal, links, five steps": (HETEROGENEOUS_PHONES, 5),
}
_ALGORITHMS: list[dict[str, Any]] = [{"kind": "fedbuff"}, {"kind": "fedavg", "wait_for": 250}]


def build_scenario(phones: dict[str, Any], algorithm: dict[str, Any]) -> Scenario:
    """Return three simulated hours of `algorithm`. `phones` holds keys of the worker group."""
    return {
        "workers": {"phones": {"count": _PHONE_COUNT, "failures": _DAILY_AVAILABILITY, **phones}},
        "workload": {"kind": "softmax", "data": "digits", "shards": 100},
        "algorithm": {"concurrency": 300, **algorithm},
        "step_size": 0.01,
        "stop": {"time": "3h"},
    }


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    print_header("a million phones", "algorithm", "seconds", "CPU seconds", "MB")
    for name, (phones, local_step_count) in _POPULATIONS.items():
        for algorithm in _ALGORITHMS:
            scenario = build_scenario(phones, algorithm | {"local_steps": local_step_count})
            initial_cpu_seconds = _get_child_cpu_seconds()
            usage = measure_run_command(scenario)
            cpu_seconds = _get_child_cpu_seconds() - initial_cpu_seconds
            print_row(
                name,
                algorithm["kind"],
                f"{usage.seconds:.1f}",
                f"{cpu_seconds:.1f}",
                f"{usage.peak_megabytes:.0f}",
            )


if __name__ == "__main__":
    main()
