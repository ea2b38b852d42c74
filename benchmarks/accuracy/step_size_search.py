"""`step_size: auto` against a grid of sixteen powers of two, on diverse scenarios: `[SEED ...]`."""

import sys
import tempfile
from typing import Any

import pandas as pd

import analysis
import des
from benchmarks.harness.cases import Scenario
from benchmarks.harness.formatting import print_header, print_row

_WORKERS = {
    "fast": {"count": 6, "compute": {"kind": "lognormal", "mean": 0.1, "std": 0.03}},
    "slow": {"count": 2, "compute": {"kind": "lognormal", "mean": 0.5, "std": 0.15}},
}
_NON_IID_DIGITS = {"data": "digits", "partition": {"kind": "dirichlet", "alpha": 0.3}}
_SOFTMAX = {"kind": "softmax", "l2": 0.01, **_NON_IID_DIGITS}
_MLP = {"kind": "mlp", "hidden": [32], **_NON_IID_DIGITS}
_GRID_SIZE = 16
_SERVER_RATE_GRID = {"tune": [2.0**exponent for exponent in range(-8, 5)]}


def _build_quadratic(scale: float) -> dict[str, Any]:
    """Return a quadratic workload whose curvatures and noise are proportional to `scale`."""
    return {
        "kind": "quadratic",
        "curvatures": [scale * (1 + worker % 3) for worker in range(8)],
        "centers": [worker - 3.0 for worker in range(8)],
        "start": 9,
        "noise": scale,
    }


# The exponent of the grid's smallest step size, chosen so that the optimum is inside the grid, and
# the scenario's keys.
CASES: dict[str, tuple[int, Scenario]] = {
    "softmax, `dude`": (-11, {"workload": _SOFTMAX}),
    "softmax, `sync`, to a gap": (
        -11,
        {"workload": _SOFTMAX, "algorithm": "sync", "target": {"gap": 0.05}},
    ),
    "softmax, batches of 1, `asgd`": (
        -14,
        {"workload": _SOFTMAX | {"batch_size": 1}, "algorithm": "asgd"},
    ),
    "MLP, `asgd`": (-11, {"workload": _MLP, "algorithm": "asgd"}),
    "MLP, `fedbuff`, to an accuracy": (
        -11,
        {"workload": _MLP, "algorithm": "fedbuff", "target": {"test_accuracy": 0.9}},
    ),
    "MLP, Adam, `dude`": (-17, {"workload": _MLP, "optimizer": "adam"}),
    "noisy quadratic × 1,000": (-24, {"workload": _build_quadratic(1000)}),
    "noisy quadratic ÷ 1,000": (-5, {"workload": _build_quadratic(0.001)}),
    "softmax, `dude`, 20 local steps": (
        -13,
        {"workload": _SOFTMAX, "algorithm": {"kind": "dude", "local_steps": 20}},
    ),
    "MLP, `fedadam`": (
        -11,
        {"workload": _MLP | {"weights": "samples"}, "algorithm": {"kind": "fedadam"}},
    ),
}


def _run_and_summarize(scenario: Scenario) -> tuple[pd.Series, int]:
    """Return the summary row of `scenario`, and its run count."""
    with tempfile.TemporaryDirectory() as output_directory:
        results = des.run(scenario, output_directory)
        return analysis.summary(results).iloc[0], len(results.runs)


def compare_with_grid(name: str, seed: int) -> None:
    """Print whether `auto` is within the grid's confidence interval, or better, on case `name`."""
    min_exponent, overrides = CASES[name]
    scenario = {
        "workers": _WORKERS,
        "seed": seed,
        "replicates": 5,
        "stop": {"time": 60},
        "events": False,
        "evaluate": {"points": 200 if "target" in overrides else 2},
        **overrides,
    }
    auto_summary, auto_run_count = _run_and_summarize(scenario)

    grid: Scenario = {"step_size": [2.0 ** (min_exponent + index) for index in range(_GRID_SIZE)]}
    if "tuned.server_rate" in auto_summary:
        grid["algorithm"] = overrides["algorithm"] | {"server_rate": _SERVER_RATE_GRID}
    grid_summary, grid_run_count = _run_and_summarize(scenario | grid)

    metric = next(column for column in ("time_to_target", "gap", "loss") if column in grid_summary)
    upper_bound = grid_summary[f"{metric}_high"]
    grid_cell = f"{grid_summary[metric]:.3g} ± {upper_bound - grid_summary[metric]:.2g}"
    if isinstance(grid_summary["grid_edge"], str):
        grid_cell += " (edge)"
    print_row(
        name,
        metric,
        f"{auto_summary[metric]:.3g}",
        grid_cell,
        "as good" if auto_summary[metric] <= upper_bound else "WORSE",
        f"{auto_run_count} of {grid_run_count} ({auto_run_count / grid_run_count:.0%})",
    )


def main() -> None:
    for seed in map(int, sys.argv[1:] or ["1"]):
        print_header("scenario", "tuned on", "`auto`", "the grid", "", "runs")
        for name in CASES:
            compare_with_grid(name, seed)


if __name__ == "__main__":
    main()
