"""Each algorithm's cost relative to DuDe on softmax, and how it scales with the worker count."""

import statistics
import time
from functools import partial
from typing import NamedTuple

import des
from benchmarks.harness import cases
from benchmarks.harness.formatting import (
    format_ratios,
    print_header,
    print_row,
)
from benchmarks.harness.measure import CORE_COUNT, measure_interleaved
from des.algorithms import BUILT_IN_ALGORITHMS
from des.simulation.simulation import Simulation
from des.simulation.task import Task
from des.study.plan import Study
from workloads.data import Dataset

_CASE = cases.BENCHMARK_CASES["softmax"]
_WORKER_COUNTS = (10, 100, 1000)
_WARMUP_GRADIENTS_PER_WORKER = 3
_WARMUP_SLICE_SECONDS = 0.1
_MEASUREMENT_SECONDS = 0.4


class Cost(NamedTuple):
    """Microseconds for each gradient that the server uses, and for each arrival."""

    per_gradient: float
    per_arrival: float


def _wait_for_tape(simulation: Simulation) -> None:
    """Block until the asynchronous execution of the tape has finished."""
    assert simulation._trainer
    simulation._trainer.get_models()


def start_simulation(algorithm: str, worker_count: int, dataset: Dataset | None) -> Simulation:
    """Return a compiled simulation of `algorithm` that has been warmed up."""
    scenario = cases.build_scenario(_CASE, cases.Cluster(worker_count), algorithm=algorithm)
    config = des.Scenario(scenario).sweep_points[0].config
    runs = {"run": config.step_sizes[0]}
    task = Task("timeline", config, seed=1, runs=runs, mode="compiled", thread_count=CORE_COUNT)
    simulation = Simulation(task, dataset, heartbeat=lambda: None)
    while simulation._timeline.gradient_count < _WARMUP_GRADIENTS_PER_WORKER * worker_count:
        simulation.advance(_WARMUP_SLICE_SECONDS)
    _wait_for_tape(simulation)
    return simulation


def measure_cost(simulation: Simulation) -> Cost:
    timeline = simulation._timeline
    initial_gradient_count = timeline.gradient_count
    start_time = time.perf_counter()
    event_chunks = simulation.advance(_MEASUREMENT_SECONDS).events
    _wait_for_tape(simulation)
    microseconds = 1e6 * (time.perf_counter() - start_time)
    gradient_count = timeline.gradient_count - initial_gradient_count
    arrival_count = sum((chunk["staleness"] >= 0).sum() for chunk in event_chunks)
    return Cost(microseconds / gradient_count, microseconds / arrival_count)


def _measure_gradient_cost(simulation: Simulation) -> float:
    return measure_cost(simulation).per_gradient


def compare_algorithm(algorithm: str, dude: Simulation, dataset: Dataset | None) -> None:
    """Print the row of `algorithm`. `dude` is the reference, with 10 workers."""
    simulations = [start_simulation(algorithm, count, dataset) for count in _WORKER_COUNTS]
    dude_costs, gradient_costs = measure_interleaved(
        3, partial(_measure_gradient_cost, dude), partial(_measure_gradient_cost, simulations[0])
    )
    arrival_costs = [
        statistics.median(measure_cost(simulation).per_arrival for _ in range(2))
        for simulation in simulations
    ]
    print_row(
        algorithm,
        f"{statistics.median(gradient_costs):.0f}",
        format_ratios(gradient_costs, dude_costs, 2),
        *(f"{cost:.0f}" for cost in arrival_costs),
    )


def main() -> None:
    dataset = Study(des.Scenario(cases.build_scenario(_CASE))).prepared_configs[0].dataset
    dude = start_simulation("dude", _WORKER_COUNTS[0], dataset)
    print_header("softmax", "µs/gradient", "× dude", "µs/arrival: 10 workers", "100", "1,000")
    for algorithm in BUILT_IN_ALGORITHMS:
        compare_algorithm(algorithm, dude, dataset)


if __name__ == "__main__":
    main()
