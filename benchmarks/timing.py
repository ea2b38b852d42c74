"""Timing-only runs, with the event log written, against a bare SimPy loop."""

import random
import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import simpy

from benchmarks.harness import cases
from benchmarks.harness.formatting import (
    format_microseconds,
    format_ratios,
    print_header,
    print_row,
)
from benchmarks.harness.measure import (
    measure_interleaved,
    measure_iterator_rate,
    measure_run_command,
    measure_simulator_rate,
)

_WORKER_COUNT = 100
_REGIONAL_WORKER_COUNT = 1000
_MEASUREMENT_SECONDS = 1.5
_REPEAT_COUNT = 5
_SIMULATED_SECONDS_PER_YIELD = 50
_UNLIMITED_SERVER = {"message_size": "10MB"}
_FAILURES = {"uptime": {"kind": "exponential", "mean": 300}, "downtime": 10}
_SAMPLED_BANDWIDTH = {"kind": "lognormal", "mean": "20Mbit/s", "std": "10Mbit/s"}


def run_bare_loop() -> Iterator[tuple[float, None]]:
    """Yield the expected job count of processes that take one timeout a job and record nothing."""
    env = simpy.Environment()

    def run_worker() -> Iterator[simpy.Event]:
        while True:
            yield env.timeout(random.lognormvariate(-0.02, 0.2))  # the mean is 1 s

    for _ in range(_WORKER_COUNT):
        env.process(run_worker())
    while True:
        env.run(env.now + _SIMULATED_SECONDS_PER_YIELD)
        yield _WORKER_COUNT * env.now, None


def build_scenario(worker_count: int, *shared_links: str) -> cases.Scenario:
    """Return a timing-only scenario of identical workers.

    `shared_links` names the server's bandwidth limits, "ingress" or "egress". With any of them,
    workers also fail.
    """
    group = cases.build_workers()["all"] | {"count": worker_count, "slowdown": 1}
    if shared_links:
        group["failures"] = _FAILURES
    return {
        "workers": {"all": group},
        "server": _UNLIMITED_SERVER | dict.fromkeys(shared_links, "10Gbit/s"),
        "stop": {"updates": cases.UNREACHED_UPDATE_COUNT},
    }


def build_regional_scenario(
    region_gbits: Sequence[int],
    worker_bandwidth: dict[str, str] | None = None,
    has_server_limits: bool = True,
) -> cases.Scenario:
    """Return 1,000 workers with failures, split evenly over regions of `region_gbits` Gbit/s."""
    scenario = build_scenario(_REGIONAL_WORKER_COUNT, "ingress", "egress")
    if not has_server_limits:
        scenario["server"] = _UNLIMITED_SERVER
    group = scenario["workers"]["all"]
    group["link"] = {"latency": group["link"], "bandwidth": worker_bandwidth}
    if not region_gbits:
        return scenario
    boundaries = np.linspace(0, _REGIONAL_WORKER_COUNT, len(region_gbits) + 1).round()
    worker_counts = np.diff(boundaries).astype(int).tolist()
    workers = {}
    regions = {}
    for index, gbits in enumerate(region_gbits):
        name = f"region{index}"
        workers[name] = group | {"count": worker_counts[index], "region": name}
        regions[name] = {"latency": "50ms", "bandwidth": f"{gbits}Gbit/s"}
    return scenario | {"workers": workers, "regions": regions}


def compare_with_bare_loop() -> None:
    scenarios = {
        "timing only": build_scenario(_WORKER_COUNT),
        "shared ingress, failures": build_scenario(_WORKER_COUNT, "ingress"),
        "shared ingress and egress, failures": build_scenario(_WORKER_COUNT, "ingress", "egress"),
    }
    measurements = {"bare SimPy loop": lambda: measure_iterator_rate(run_bare_loop(), 1)}
    for name, scenario in scenarios.items():
        measurements[name] = partial(measure_simulator_rate, scenario, _MEASUREMENT_SECONDS)
    all_rates = measure_interleaved(_REPEAT_COUNT, *measurements.values())
    bare_rates, timing_only_rates, *_ = all_rates
    print_header("100 workers", "jobs/s", "× the bare loop's time", "× timing only")
    for name, rates in zip(measurements, all_rates, strict=True):
        print_row(
            name,
            f"{statistics.median(rates):,.0f}",
            format_ratios(bare_rates, rates),
            format_ratios(timing_only_rates, rates),
        )


def compare_regions() -> None:
    print_header("1,000 workers, three regions", "µs/job", "× no regions")
    for bandwidth, suffix in ((None, ""), (_SAMPLED_BANDWIDTH, ", per-worker bandwidths")):
        scenarios = {
            "no regions": build_regional_scenario((), bandwidth),
            "all regions saturated": build_regional_scenario(
                (2, 3, 5), bandwidth, has_server_limits=False
            ),
            "one region and the server saturated": build_regional_scenario((2, 6, 8), bandwidth),
            "the server saturated": build_regional_scenario((8, 8, 8), bandwidth),
        }
        measurements = [
            partial(measure_simulator_rate, scenario, _MEASUREMENT_SECONDS)
            for scenario in scenarios.values()
        ]
        all_rates = measure_interleaved(_REPEAT_COUNT, *measurements)
        for name, rates in zip(scenarios, all_rates, strict=True):
            print_row(
                name + suffix, format_microseconds(rates), format_ratios(all_rates[0], rates, 2)
            )


def run_large_cluster_benchmark() -> None:
    # DuDe's first update takes one job from every worker, and each later update takes one job.
    usage = measure_run_command(build_scenario(100_000) | {"stop": {"updates": 900_001}})
    summary = f"{usage.seconds:.1f} s, {usage.peak_megabytes:.0f} MB"
    print(f"\n100,000 workers and a million jobs: {summary}")


if __name__ == "__main__":
    compare_with_bare_loop()
    compare_regions()
    run_large_cluster_benchmark()
