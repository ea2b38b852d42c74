"""How long it takes to find which of three algorithms reaches a target loss first.

This checkout uses `step_size: auto` and `stop.target`; the other checkout uses a grid.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

import analysis
from benchmarks.harness.cases import ROOT, Scenario
from benchmarks.harness.checkout import Checkout
from benchmarks.harness.formatting import (
    format_ratios,
    format_spread,
    print_header,
    print_row,
)
from benchmarks.harness.measure import measure_interleaved

_COMPUTE = {"kind": "lognormal", "mean": 0.1, "std": 0.03}
BASE_SCENARIO: Scenario = {
    "replicates": 4,
    "workers": {
        "fast": {"count": 8, "compute": _COMPUTE},
        "slow": {"count": 2, "compute": _COMPUTE, "slowdown": 4},
    },
    "workload": {
        "kind": "softmax",
        "data": "fashion-mnist",
        "partition": {"kind": "dirichlet", "alpha": 1},
    },
    "tune": "time_to_target",
    "vary": {"algorithm": ["dude", "asgd", "sync"]},
}
_STEP_SIZE_GRID = [2.0**exponent for exponent in range(-10, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the checkout that runs the grid")
    parser.add_argument("--loss", type=float, default=0.5)
    parser.add_argument(
        "--time",
        type=float,
        default=700,
        help="stop.time; keep it within 3 times the slowest algorithm's time to target",
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    scenario = BASE_SCENARIO | {"target": {"loss": arguments.loss}}
    grid_scenario = scenario | {"stop": {"time": arguments.time}, "step_size": _STEP_SIZE_GRID}
    auto_scenario = scenario | {"stop": {"time": arguments.time, "target": True}}
    tables: dict[str, pd.DataFrame] = {}  # the latest `time_to_target` table of each method

    def measure_method(method: str, checkout: Checkout, method_scenario: Scenario) -> float:
        with tempfile.TemporaryDirectory() as directory:
            output_directory = Path(directory, "results")
            seconds = checkout.measure_run_command(method_scenario, output_directory)
            tables[method] = analysis.time_to_target(output_directory).set_index("algorithm")
        return seconds

    with Checkout(arguments.checkout) as other, Checkout(ROOT) as current:
        grid_seconds, auto_seconds = measure_interleaved(
            arguments.repeats,
            partial(measure_method, "grid", other, grid_scenario),
            partial(measure_method, "auto", current, auto_scenario),
        )
    print_header("grid, s", "`auto`, s", "ratio")
    print_row(
        format_spread(grid_seconds),
        format_spread(auto_seconds),
        format_ratios(grid_seconds, auto_seconds),
    )
    print_header("algorithm", "grid: step size", "time", "`auto`: step size", "time")
    for algorithm in tables["auto"].index:
        cells = [
            f"{tables[method].loc[algorithm, column]:.3g}"
            for method in ("grid", "auto")
            for column in ("step_size", "time_to_target")
        ]
        print_row(algorithm, *cells)


if __name__ == "__main__":
    main()
