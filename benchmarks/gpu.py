"""The CuPy backend against the PyTorch loop on the same GPU, and the cost of options there."""

import sys
import time
from functools import partial

from benchmarks.harness import cases
from benchmarks.harness.formatting import (
    format_microseconds,
    format_ratios,
    print_header,
    print_row,
)
from benchmarks.harness.measure import (
    LoopConfig,
    measure_interleaved,
    measure_loop_rate,
    measure_run_command,
    measure_simulator_rate,
)
from benchmarks.options import compare_options
from des.study.resources.gpu_probe import GpuUnavailableError, find_gpus

_MEASUREMENT_SECONDS = 0.75
_CASE_NAMES = ("mlp", "cnn")


def _compare_case(name: str, cluster: cases.Cluster) -> None:
    case = cases.BENCHMARK_CASES[name]
    measure_cupy_rate = partial(
        measure_simulator_rate, seconds=_MEASUREMENT_SECONDS, backend="cupy"
    )
    loop_rates, run_rates, study_rates = measure_interleaved(
        3,
        partial(
            measure_loop_rate, LoopConfig("torch"), _MEASUREMENT_SECONDS, case, cluster, "cuda"
        ),
        partial(measure_cupy_rate, cases.build_scenario(case, cluster)),
        partial(measure_cupy_rate, cases.build_study(case, cluster)),
    )
    for label, simulator_rates in (("one run", run_rates), ("a study", study_rates)):
        print_row(
            f"{name}, {label}",
            *cluster,
            format_microseconds(loop_rates),
            format_microseconds(simulator_rates),
            format_ratios(simulator_rates, loop_rates, 0),
        )


def compare_with_loop() -> None:
    print_header("GPU", "workers", "speeds", "PyTorch loop, µs", "simulator, µs", "ratio")
    for name in _CASE_NAMES:
        for cluster in cases.CLUSTERS:
            _compare_case(name, cluster)


def run_commands_benchmark() -> None:
    print_header("20,000 updates, 50 evaluations", "--backend cupy, s", "--backend auto, s")
    for name in _CASE_NAMES:
        scenario = cases.build_scenario(
            cases.BENCHMARK_CASES[name], stop={"updates": 20_000}, evaluate={"points": 50}
        )
        # This warm-up fills CuPy's kernel cache on disk.
        measure_run_command(scenario | {"stop": {"updates": 1}}, "--backend", "cupy")
        usages = [
            measure_run_command(scenario, "--backend", backend) for backend in ("cupy", "auto")
        ]
        print_row(name, *(f"{usage.seconds:.1f}" for usage in usages))


_PARTS = {
    "against_the_loop": compare_with_loop,
    "options": partial(compare_options, ["mlp"], backend="cupy"),
    "commands": run_commands_benchmark,
}


def main() -> None:
    start_time = time.perf_counter()
    try:
        gpus = find_gpus()
    except GpuUnavailableError as error:
        sys.exit(str(error))
    print(f"On {gpus.name}, probed in {time.perf_counter() - start_time:.1f} s.")
    for name in sys.argv[1:] or _PARTS:
        _PARTS[name]()


if __name__ == "__main__":
    main()
