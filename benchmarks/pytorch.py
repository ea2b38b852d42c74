"""A custom module as a `torch` workload, against the PyTorch loop at its best thread count."""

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
    find_fastest_loop,
    measure_interleaved,
    measure_loop_rate,
    measure_simulator_rate,
)

_CASES = {name: cases.BENCHMARK_CASES[name] for name in ("mlp", "cnn")} | cases.TRANSFORMER_CASES
_MEASUREMENT_SECONDS = 2.0
_REPEAT_COUNT = 5


def compare_case(name: str, cluster: cases.Cluster) -> None:
    case = _CASES[name]
    scenario = cases.build_scenario(case, cluster)
    if name not in cases.TRANSFORMER_CASES:
        scenario["workload"] |= {"kind": "torch", "model": cases.get_torch_model_reference(name)}
    loop = find_fastest_loop(case, cluster, is_study=False, loop_names=["torch"])
    loop_rates, simulator_rates = measure_interleaved(
        _REPEAT_COUNT,
        partial(measure_loop_rate, loop, _MEASUREMENT_SECONDS, case, cluster),
        partial(measure_simulator_rate, scenario, _MEASUREMENT_SECONDS),
    )
    print_row(
        name,
        *cluster,
        loop.thread_count,
        format_microseconds(loop_rates),
        format_microseconds(simulator_rates),
        format_ratios(simulator_rates, loop_rates, 2),
    )


def main() -> None:
    print_header(
        "module", "workers", "speeds", "loop threads", "loop, µs", "simulator, µs", "ratio"
    )
    for name in sys.argv[1:] or _CASES:
        for cluster in cases.CLUSTERS:
            compare_case(name, cluster)


if __name__ == "__main__":
    main()
