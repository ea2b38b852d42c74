"""The cost of Adam, clipping, compression and a plug-in, relative to a study of default DuDe."""

import sys
from collections.abc import Sequence
from functools import partial

from benchmarks.harness import cases
from benchmarks.harness.formatting import (
    format_microseconds,
    format_ratios,
    print_header,
    print_row,
)
from benchmarks.harness.measure import measure_interleaved, measure_simulator_rate

_MEASUREMENT_SECONDS = 0.75
OPTIONS: dict[str, cases.Scenario] = {
    "adam": {"optimizer": "adam", "step_size": cases.build_step_sizes(1e-5)},
    "clip": {"algorithm": {"kind": "dude", "clip": 1}},
    "quantize": {"algorithm": {"kind": "dude", "compress": {"kind": "quantize", "bits": 8}}},
    "top_k": {"algorithm": {"kind": "dude", "compress": {"kind": "top_k", "fraction": 0.1}}},
    "plugin": {"algorithm": f"{cases.SCENARIO_DIRECTORY}/clipped_dude.py:ClippedDuDe"},
}


def compare_options(case_names: Sequence[str], backend: str) -> None:
    """Print a table with a row for each of `case_names`, and a column for each option."""
    measure_rate = partial(measure_simulator_rate, seconds=_MEASUREMENT_SECONDS, backend=backend)
    print_header("a study", "default dude, µs", *OPTIONS)
    for name in case_names:
        study = cases.build_study(cases.BENCHMARK_CASES[name])
        default_rates, *rates_by_option = measure_interleaved(
            3,
            partial(measure_rate, study),
            *(partial(measure_rate, study | overrides) for overrides in OPTIONS.values()),
        )
        slowdowns = [format_ratios(default_rates, rates, 2) for rates in rates_by_option]
        print_row(name, format_microseconds(default_rates), *slowdowns)


if __name__ == "__main__":
    compare_options(sys.argv[1:] or ["logistic", "softmax", "mlp"], backend="numpy")
