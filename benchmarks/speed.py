"""The simulator against the fastest hand-written loop: one run, and 8 step sizes × 2 seeds."""

import argparse
import statistics
import time
from functools import partial

import numpy as np

from benchmarks.baselines.numpy_loop import get_lenet
from benchmarks.harness import cases
from benchmarks.harness.formatting import (
    format_microseconds,
    format_ratios,
    print_header,
    print_row,
)
from benchmarks.harness.measure import (
    find_fastest_loop,
    measure_interleaved,
    measure_loop_rate,
    measure_simulator_rate,
)
lazy from benchmarks.baselines.appfl_simulator import compare_with_appfl

# The floating-point operations of one example's matrix products, forward and backward.
_FLOPS_PER_EXAMPLE = {
    "logistic": 4 * 123,
    "softmax": 4 * 784 * 10,
    "mlp": 4 * 784 * 128 + 6 * 128 * 10,
    "cnn": get_lenet().flops,
}
_PEAK_MATRIX_SIZE = 2000
_PEAK_REPEAT_COUNT = 8


def measure_peak_flops() -> float:
    """Return the best FLOP/s of BLAS on a large float32 matrix product, using every core."""
    matrix = np.ones((_PEAK_MATRIX_SIZE, _PEAK_MATRIX_SIZE), np.float32)
    durations = []
    for _ in range(_PEAK_REPEAT_COUNT):
        start_time = time.perf_counter()
        matrix @ matrix
        durations.append(time.perf_counter() - start_time)
    return 2 * _PEAK_MATRIX_SIZE**3 / min(durations)


def compare_case(
    name: str,
    cluster: cases.Cluster,
    is_study: bool,
    arguments: argparse.Namespace,
    peak_flops: float,
) -> None:
    """Print the time of an update in the simulator and in the fastest loop."""
    case = cases.BENCHMARK_CASES[name]
    scenario = cases.build_study(case, cluster) if is_study else cases.build_scenario(case, cluster)
    loop = find_fastest_loop(case, cluster, is_study)
    loop_rates, simulator_rates = measure_interleaved(
        arguments.repeats,
        partial(measure_loop_rate, loop, arguments.seconds, case, cluster),
        partial(measure_simulator_rate, scenario, arguments.seconds, backend="numpy"),
    )
    flops_per_update = _FLOPS_PER_EXAMPLE[case.kind] * case.batch_size
    achieved_flops = flops_per_update * statistics.median(simulator_rates)
    print_row(
        name,
        *cluster,
        f"{loop.name}, {loop.thread_count}",
        format_microseconds(loop_rates),
        format_microseconds(simulator_rates),
        format_ratios(simulator_rates, loop_rates),
        f"{peak_flops / achieved_flops:.1f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(cases.BENCHMARK_CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="duration of each measurement")
    parser.add_argument("--only", choices=["run", "study"])
    parser.add_argument("--peer", action="store_true", help="also APPFL, which must be installed")
    arguments = parser.parse_args()
    peak_flops = measure_peak_flops()
    print(f"The lower bound is the matrix products at BLAS's peak, {peak_flops / 1e9:.0f} GFLOP/s.")
    columns = ["workers", "speeds", "best loop, threads", "loop, µs", "simulator, µs", "ratio"]
    for scope in [arguments.only] if arguments.only else ["run", "study"]:
        print_header(f"one {scope}", *columns, "× lower bound")
        for name in arguments.models:
            for cluster in cases.CLUSTERS:
                compare_case(name, cluster, scope == "study", arguments, peak_flops)
    if arguments.peer:
        compare_with_appfl(arguments.repeats, arguments.seconds)


if __name__ == "__main__":
    main()
