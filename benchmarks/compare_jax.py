"""The simulator against the JAX loop, and the fraction of its time that the timeline takes."""

import sys
from functools import partial

from benchmarks.harness import cases
from benchmarks.harness.formatting import (
    format_microseconds,
    format_ratios,
    print_header,
    print_row,
)
from benchmarks.harness.measure import (
    CORE_COUNT,
    LoopConfig,
    measure_interleaved,
    measure_loop_rate,
    measure_simulator_rate,
)

_MEASUREMENT_SECONDS = 1.5
_REPEAT_COUNT = 3


def compare_case(name: str, is_study: bool) -> None:
    """Print the row of the case `name`. A study's loop uses one process or one for each core."""
    case = cases.BENCHMARK_CASES[name]
    scenario = cases.build_study(case) if is_study else cases.build_scenario(case)
    run_count = cases.STUDY_STEP_SIZE_COUNT if is_study else 1
    process_counts = {1, CORE_COUNT} if is_study else {1}

    def measure_jax_rate(process_count: int) -> float:
        loop = LoopConfig("jax", process_count=process_count)
        return measure_loop_rate(loop, _MEASUREMENT_SECONDS, case, cases.DEFAULT_CLUSTER, run_count)

    jax_rates, simulator_rates = measure_interleaved(
        _REPEAT_COUNT,
        partial(measure_jax_rate, max(process_counts, key=measure_jax_rate)),
        partial(measure_simulator_rate, scenario, _MEASUREMENT_SECONDS, backend="numpy"),
    )
    print_row(
        f"{name}, a study" if is_study else f"{name}, one run",
        format_microseconds(jax_rates, 2),
        format_microseconds(simulator_rates, 2),
        format_ratios(simulator_rates, jax_rates, 2),
    )


def run_timeline_fraction_benchmark() -> None:
    training = cases.build_scenario(cases.BENCHMARK_CASES["logistic"])
    timing_only = {key: training[key] for key in ("workers", "stop")}
    training_rates, timeline_rates = measure_interleaved(
        _REPEAT_COUNT,
        partial(measure_simulator_rate, training, _MEASUREMENT_SECONDS),
        partial(measure_simulator_rate, timing_only, _MEASUREMENT_SECONDS),
    )
    microseconds = format_microseconds(timeline_rates)
    fraction = format_ratios(training_rates, timeline_rates, 2)
    print(f"\nThe timeline alone takes {microseconds} µs, or {fraction} of a logistic run.")


def main() -> None:
    print_header("against JAX", "JAX, µs", "simulator, µs", "ratio")
    for name in sys.argv[1:] or ["logistic", "softmax", "mlp"]:
        compare_case(name, is_study=False)
        compare_case(name, is_study=True)
    run_timeline_fraction_benchmark()


if __name__ == "__main__":
    main()
