"""Compares the run time of this checkout with that of another, such as the last release.

Both run the same fixed-size scenarios, through the public interface only. Each row has one untimed
warm-up, and is then measured by time slicing. A ratio above 1 means that this checkout is slower.
"""

import argparse
import fnmatch
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import commands, options, population, report, studies, tables, timing
from benchmarks.accuracy import time_to_target
from benchmarks.harness import cases
from benchmarks.harness.cases import Scenario
from benchmarks.harness.checkout import Checkout
from benchmarks.harness.formatting import format_ratios, print_header, print_row
from benchmarks.harness.time_slicing import measure_time_sliced
from des.algorithms import BUILT_IN_ALGORITHMS

type Action = Callable[[Checkout], object]  # does the work of one row once

# The sizes in this module take about a second on two cores, and are multiplied by `--seconds`.
_UPDATE_COUNTS = {"logistic": 120_000, "softmax": 25_000, "mlp": 4000, "mlp-4": 20_000, "cnn": 1200}
_STUDY_UPDATE_COUNTS = {"logistic": 100_000, "softmax": 6000, "mlp": 400, "cnn": 100}
_TORCH_UPDATE_COUNTS = {"mlp": 1500, "cnn": 300, "transformer": 300, "transformer-dropout": 200}
_TABLE_MEGABYTES = 60
_REPORT_EVENT_COUNT = 200_000
# As little as possible, so that training dominates. The last evaluation always uses every row.
_EVALUATION = {"points": 1, "rows": 1000, "grad_norm": False}
_RACE = time_to_target.BASE_SCENARIO | {
    "replicates": 2,
    "target": {"loss": 0.7},
    "stop": {"time": 100, "target": True},
}


def _set_update_count(scenario: Scenario, update_count: float) -> Scenario:
    return scenario | {"stop": {"updates": max(round(update_count), 1)}}


def _build_timing_scenarios(scale: float) -> dict[str, Scenario]:
    """Return the timing-only scenarios by row name."""
    unshared = timing.build_scenario(100)
    scenarios = {
        f"timing-{algorithm}": _set_update_count(unshared | {"algorithm": algorithm}, scale * count)
        for algorithm, count in (
            ("dude", 200_000),
            ("asgd", 200_000),
            ("sync", 2000),  # an update is 100 jobs
            ("uniform", 150_000),
            ("ringleader", 100_000),
        )
    }
    shared = timing.build_scenario(100, "ingress", "egress")
    scenarios["timing-shared-links"] = _set_update_count(shared, scale * 30_000)
    scenarios["timing-regions"] = _set_update_count(
        timing.build_regional_scenario((2, 6, 8)), scale * 20_000
    )
    return scenarios


def _build_training_scenario(
    case_name: str, update_count: float, worker_count: int = 10, **overrides: Any
) -> Scenario:
    case = (cases.BENCHMARK_CASES | cases.TRANSFORMER_CASES)[case_name]
    cluster = cases.Cluster(worker_count)
    scenario = cases.build_scenario(case, cluster, evaluate=_EVALUATION, **overrides)
    return _set_update_count(scenario, update_count)


def _build_single_run_scenarios(scale: float) -> dict[str, Scenario]:
    """Return one run of each workload, by row name."""
    quadratic = {"kind": "quadratic", "dim": 1000, "noise": 1}
    scenarios = {"quadratic": _build_training_scenario("mlp", scale * 80_000, workload=quadratic)}
    del scenarios["quadratic"]["evaluate"]  # it has no rows to sample
    for name, count in _UPDATE_COUNTS.items():
        scenarios[name] = _build_training_scenario(name, scale * count)
    for name in ("logistic", "softmax", "mlp"):
        scenarios[f"{name}-1000-workers"] = _build_training_scenario(
            name, scale * _UPDATE_COUNTS[name], worker_count=1000
        )
    for name, count in _TORCH_UPDATE_COUNTS.items():
        scenario = _build_training_scenario(name, scale * count)
        if name not in cases.TRANSFORMER_CASES:
            model = cases.get_torch_model_reference(name)
            scenario["workload"] |= {"kind": "torch", "model": model}
        scenarios[f"torch-{name}"] = scenario
    return scenarios


def _build_grid_scenarios(scale: float) -> dict[str, Scenario]:
    """Return a grid of step sizes on each model, without and with each option, by row name."""
    scenarios = {}
    for name, count in _STUDY_UPDATE_COUNTS.items():
        step_sizes = cases.build_study(cases.BENCHMARK_CASES[name])["step_size"]
        grid = _build_training_scenario(name, scale * count, step_size=step_sizes)
        scenarios[f"study-{name}"] = grid
        if name == "cnn":
            continue
        for option_name, overrides in options.OPTIONS.items():
            shorter_grid = _set_update_count(grid, scale * 0.6 * count)
            scenarios[f"option-{name}-{option_name}"] = shorter_grid | overrides
    return scenarios


def _build_algorithm_scenarios(scale: float) -> dict[str, Scenario]:
    """Return every built-in algorithm on softmax, and long local training, by row name."""
    # Equal simulated time is roughly equal work, whatever an algorithm's update consists of.
    base = _build_training_scenario("softmax", 1) | {"stop": {"time": scale * 2500}}
    scenarios = {f"algorithm-{kind}": base | {"algorithm": kind} for kind in BUILT_IN_ALGORITHMS}
    for name, step_count in (("softmax", 4000), ("mlp", 500)):
        for kind, local_step_count in (("fedavg", 20), ("diloco", 50)):
            algorithm = {"kind": kind, "local_steps": local_step_count}
            scenarios[f"local-{name}-{kind}"] = _build_training_scenario(
                name, scale * step_count / local_step_count, algorithm=algorithm
            )
    return scenarios


def _build_large_scenarios(scale: float) -> dict[str, Scenario]:
    """Return the scenarios with many workers or many timelines, scaled down, by row name."""
    phones = population.build_scenario(
        population.HETEROGENEOUS_PHONES, {"kind": "fedbuff", "local_steps": 5}
    )
    phones["workers"]["phones"]["count"] = max(round(scale * 100_000), 1000)
    phones["stop"] = {"time": scale * 900}
    return {
        "population": phones,
        "tiny-timelines": studies.TINY_TIMELINES | {"replicates": max(round(scale * 150), 1)},
    }


def _load_table(directory: Path, scale: float, checkout: Checkout) -> None:
    """Make a run of one update, which is dominated by loading its CSV file."""
    path = directory / "table.csv"
    if not path.exists():
        tables.write_csv(path, "6 digits", scale * _TABLE_MEGABYTES)
    data = {"kind": "table", "path": path, "label": "y"}
    workload = {"kind": "logistic", "data": data, "gap": False}
    checkout.run_scenario(_build_training_scenario("logistic", 1, workload=workload))


def _write_report(directory: Path, scale: float, checkout: Checkout) -> None:
    """Run `des report` on results that `checkout` writes in the first call, the warm-up."""
    output_directory = directory / "results" / checkout.root.relative_to(checkout.root.anchor)
    if not output_directory.exists():
        scenario = report.build_scenario(round(scale * _REPORT_EVENT_COUNT))
        checkout.measure_run_command(scenario, output_directory)
    checkout.measure_command("report", output_directory)


def build_actions(directory: Path, scale: float) -> dict[str, Action]:
    """Return each row's action by name. The actions keep their input files in `directory`."""
    scenarios = (
        _build_timing_scenarios(scale)
        | _build_single_run_scenarios(scale)
        | _build_grid_scenarios(scale)
        | _build_algorithm_scenarios(scale)
        | _build_large_scenarios(scale)
    )
    actions: dict[str, Action] = {
        name: partial(Checkout.run_scenario, scenario=scenario)
        for name, scenario in scenarios.items()
    }
    actions["table-load"] = partial(_load_table, directory, scale)
    actions["command-help"] = lambda checkout: checkout.measure_command("--help")
    for kind, scenario in commands.TINY_SCENARIOS.items():
        actions[f"command-{kind}"] = partial(Checkout.measure_run_command, scenario=scenario)
    two_process_studies = {
        "small-runs": studies.SMALL_RUNS | {"replicates": max(round(scale * 30), 2)},
        "tiny-timelines": studies.TINY_TIMELINES | {"replicates": max(round(scale * 300), 2)},
    }
    for name, scenario in two_process_studies.items():
        actions[f"command-two-processes-{name}"] = partial(
            Checkout.measure_run_command, scenario=scenario, options=("--jobs", "2")
        )
    large_cluster = _set_update_count(timing.build_scenario(100_000), scale * 20_000)
    actions["command-100000-workers"] = partial(
        Checkout.measure_run_command, scenario=large_cluster | {"evaluate": {"points": 1}}
    )
    actions["command-race"] = partial(Checkout.measure_run_command, scenario=_RACE)
    actions["command-report"] = partial(_write_report, directory, scale)
    return actions


def compare_row(
    name: str, action: Action, baseline: Checkout, current: Checkout, repeat_count: int
) -> None:
    """Measure `action` in both checkouts, and print the row `name`."""
    seconds: dict[Checkout, list[float]] = {baseline: [], current: []}
    order = [baseline, current]
    for checkout in order:
        action(checkout)  # warm-up
    for _ in range(repeat_count):
        for checkout, elapsed_seconds in measure_time_sliced(action, order).items():
            seconds[checkout].append(elapsed_seconds)
        order.reverse()  # cancels any advantage of running first or second
    medians = (f"{statistics.median(samples):.2f}" for samples in seconds.values())
    print_row(name, *medians, format_ratios(seconds[current], seconds[baseline], 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the checkout to compare with")
    parser.add_argument("names", nargs="*", help="row names or glob patterns; default: all rows")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--seconds", type=float, default=1.0, help="approximate duration of each des.run"
    )
    arguments = parser.parse_intermixed_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        Checkout(arguments.checkout) as baseline,
        Checkout(cases.ROOT) as current,
    ):
        actions = build_actions(Path(directory), arguments.seconds)
        row_names = []
        for pattern in arguments.names or ["*"]:
            matches = fnmatch.filter(actions, pattern)
            if not matches:
                parser.error(f"no row matches {pattern!r}; the rows are {', '.join(actions)}")
            row_names += matches
        print_header("row", "other checkout, s", "this checkout, s", "this / other")
        for name in row_names:
            compare_row(name, actions[name], baseline, current, arguments.repeats)


if __name__ == "__main__":
    main()
