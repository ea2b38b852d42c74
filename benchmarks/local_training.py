"""Local training against the fastest hand-written loop: one run, and 8 step sizes × 2 seeds."""

import argparse
import itertools
import math
from contextlib import closing
from functools import cache, partial

import numpy as np

import des
from benchmarks.baselines import local_training_loop
from benchmarks.baselines.local_training_kernels import KERNEL_LIBRARIES
from benchmarks.baselines.local_training_loop import LocalTrainingCase, LoopVariant, split_layers
from benchmarks.harness import cases
from benchmarks.harness.formatting import (
    format_microseconds,
    format_ratios,
    print_header,
    print_row,
)
from benchmarks.harness.local_training_measure import (
    collect_concurrent_tasks,
    create_simulation,
    measure_step_rate,
    prepare_tasks,
)
from benchmarks.harness.measure import (
    CORE_COUNT,
    HAS_TORCH,
    MULTITHREAD_COUNTS,
    LoopConfig,
    measure_interleaved,
    measure_loop_rate,
)
from des.cluster.worker_profiles import derive_batch_keys
from des.simulation.task import Task
from workloads.common.counter_rng import derive_key

_ALGORITHMS = ["fedavg", "diloco"]
_LIBRARY_NAMES = list(KERNEL_LIBRARIES) if HAS_TORCH else ["numpy"]
_TRIAL_SECONDS = 1.0
_VERIFIED_ROUND_COUNT = 3
_LOSS_TOLERANCE = 0.01  # relative to the decrease of the loss since the start


def build_scenario(case: LocalTrainingCase, is_study: bool) -> cases.Scenario:
    """Return the scenario of `case`. Its step sizes do not depend on the worker count."""
    cluster = cases.Cluster(case.worker_count)
    if is_study:
        scenario = cases.build_study(case.model, cluster)
        scenario["step_size"] = cases.build_step_sizes(case.model.step_size)
    else:
        scenario = cases.build_scenario(case.model, cluster, step_size=[case.model.step_size])
    return scenario | {"algorithm": {"kind": case.algorithm, "local_steps": case.local_step_count}}


def measure_variant_rate(
    case: LocalTrainingCase, is_study: bool, seconds: float, variant: LoopVariant
) -> float:
    """Return the loop's local steps per second. A study runs one copy of it on each core."""
    loop = LoopConfig("local_training", variant.thread_count, CORE_COUNT if is_study else 1)
    return measure_loop_rate(loop, seconds, case, variant)


def find_fastest_variants(case: LocalTrainingCase, is_study: bool) -> list[LoopVariant]:
    """Return the fastest single-process variant and, for one run, the fastest forked variant."""
    measure_rate = cache(partial(measure_variant_rate, case, is_study, _TRIAL_SECONDS))
    candidates = [
        LoopVariant(library, is_output_major)
        for library in _LIBRARY_NAMES
        for is_output_major in (True, False)
    ]
    fastest = max(candidates, key=measure_rate)
    fastest = max(fastest, fastest._replace(has_uint8_pixels=True), key=measure_rate)
    if is_study:
        return [fastest]
    threaded = [
        fastest._replace(library=library, thread_count=count)
        for library in _LIBRARY_NAMES
        if library != "numpy, fused"  # it would have two competing thread pools
        for count in MULTITHREAD_COUNTS
    ]
    forked = [
        fastest._replace(process_count=min(count, case.worker_count))
        for count in MULTITHREAD_COUNTS
    ]
    return [max([fastest, *threaded], key=measure_rate), max(forked, key=measure_rate)]


def compare_speed(
    case: LocalTrainingCase, is_study: bool, repeat_count: int, seconds: float
) -> None:
    """Print the time of a local step in the simulator and in the fastest loops."""
    variants = find_fastest_variants(case, is_study)
    tasks = collect_concurrent_tasks(build_scenario(case, is_study))
    prepare_tasks(tasks)
    simulator_rates, *rates_by_variant = measure_interleaved(
        repeat_count,
        partial(measure_step_rate, len(tasks), seconds),
        *(partial(measure_variant_rate, case, is_study, seconds, variant) for variant in variants),
    )
    cells = [
        format_microseconds(simulator_rates),
        f"{variants[0].library}, {variants[0].thread_count}",
    ]
    for loop_rates in rates_by_variant:
        cells += [format_microseconds(loop_rates), format_ratios(simulator_rates, loop_rates, 2)]
    print_row(case.algorithm, case.model.kind, case.local_step_count, *cells)


def _convert_layout(w: np.ndarray, kind: str, *, to_output_major: bool) -> np.ndarray:
    """Return a copy of `w`, which has the opposite layout, in the layout `to_output_major`."""
    converted = np.empty_like(w)
    sources = split_layers(w, kind, not to_output_major)
    targets = split_layers(converted, kind, to_output_major)
    for (weights, biases), (target_weights, target_biases) in zip(sources, targets, strict=True):
        target_weights[:] = weights
        target_biases[:] = biases
    return converted


def verify_losses(case: LocalTrainingCase) -> None:
    """Check that each loop reproduces the simulator's losses, given its model and mini-batches."""
    kind = case.model.kind
    step_count = case.local_step_count
    overrides = {"stop": {"updates": _VERIFIED_ROUND_COUNT}, "evaluate": {"every_updates": 1}}
    config = des.Scenario(build_scenario(case, is_study=False) | overrides).sweep_points[0].config
    task = Task("timeline", config, config.seed, {"run": case.model.step_size}, mode="compiled")
    simulation = create_simulation(task)
    initial_loss, *expected_losses = (row["loss"] for row in simulation.advance(math.inf).metrics)
    problem = simulation._problem
    worker_keys = derive_batch_keys(config, config.seed)

    def sample_batches(worker: int, round_index: int) -> np.ndarray:
        step_indices = np.arange(step_count, dtype=np.uint64) + round_index * step_count
        keys = derive_key(worker_keys[[worker]], step_indices)
        workers = np.full(step_count, worker)
        return problem.shards.sample_batches(workers, keys, case.model.batch_size)

    def compute_loop_losses(variant: LoopVariant) -> list[float]:
        initial_model = problem.initial_model  # the simulator's layout is output-major
        if not variant.is_output_major:
            initial_model = _convert_layout(initial_model, kind, to_output_major=False)
        rounds = local_training_loop.train(case, variant, initial_model, sample_batches)
        with closing(rounds):
            models = [w for _, w in itertools.islice(rounds, len(expected_losses))]
        if not variant.is_output_major:
            models = [_convert_layout(w, kind, to_output_major=True) for w in models]
        return [problem.evaluate(w[None])["loss"][0] for w in models]

    default_variants = [LoopVariant(library) for library in _LIBRARY_NAMES]
    process_count = min(2, case.worker_count)
    opposite_variants = [
        variant._replace(is_output_major=False, has_uint8_pixels=True, process_count=process_count)
        for variant in default_variants
    ]
    actual = np.array(list(map(compute_loop_losses, default_variants + opposite_variants)))
    expected = np.array(expected_losses)
    max_error = np.max(abs(actual - expected) / abs(initial_loss - expected))
    loss_curve = ", ".join(f"{loss:.4f}" for loss in (initial_loss, *expected_losses))
    print_row(case.algorithm, kind, step_count, loss_curve, f"{max_error:.0e}")
    assert max_error < _LOSS_TOLERANCE, f"the losses differ by {max_error:.1%} of their decrease"


def _select_cases(arguments: argparse.Namespace) -> list[LocalTrainingCase]:
    selected = []
    for algorithm, name in itertools.product(arguments.algorithms, arguments.models):
        model = cases.BENCHMARK_CASES[name]
        _, labels = cases.load_training_arrays(model.kind)
        steps_per_epoch = math.ceil(len(labels) / arguments.workers / model.batch_size)
        default_step_counts = [steps_per_epoch, 20] if algorithm == "fedavg" else [500, 50]
        for step_count in arguments.steps or default_step_counts:
            selected.append(LocalTrainingCase(model, algorithm, arguments.workers, step_count))
    return selected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["softmax", "mlp"])
    parser.add_argument("--algorithms", nargs="+", choices=_ALGORITHMS, default=_ALGORITHMS)
    parser.add_argument("--workers", type=int, default=10)
    parser.add_argument(
        "--steps",
        type=int,
        nargs="+",
        help="local step counts H; default: one epoch and 20 for fedavg, 500 and 50 for diloco",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="duration of each measurement")
    parser.add_argument("--only", choices=["run", "study"])
    parser.add_argument("--verify", action="store_true", help="compare loss curves, not speeds")
    arguments = parser.parse_args()
    selected_cases = _select_cases(arguments)
    if arguments.verify:
        print_header("algorithm", "model", "H", "simulator's losses", "max error / loss decrease")
        for case in selected_cases:
            verify_losses(case)
        return
    print("Times are for one local step.")
    for scope in [arguments.only] if arguments.only else ["run", "study"]:
        columns = ["model", "H", "simulator, µs", "best loop, threads", "loop, µs", "ratio"]
        if scope == "run":
            columns += ["forked loop, µs", "ratio"]
        print_header(f"one {scope}", *columns)
        for case in selected_cases:
            compare_speed(case, scope == "study", arguments.repeats, arguments.seconds)


if __name__ == "__main__":
    main()
