"""The command `des check`."""

from pathlib import Path

lazy import numpy as np
lazy from rich import filesize

from des.cli.options import OverridesOption, ScenarioArgument, load_scenario
from des.cli.output import format_assignments, format_duration_literal, print_table, print_text
lazy from des.cli.traces import print_trace_notes
lazy from des.scenario.config.cluster import WorkerGroupConfig
lazy from des.scenario.config.distributions import SampleRequest
lazy from des.scenario.config.scenario_config import ScenarioConfig
lazy from des.scenario.per_worker import WorkerRank
lazy from des.simulation.problem_factory import build_problem
lazy from des.study.plan import PreparedConfig, Study
lazy from des.study.resources import cost_model, disk_space
lazy from des.study.resources.allocation import ResourceAllocation, allocate_resources
lazy from des.study.run_queue import list_expected_runs
lazy from workloads.common.type_aliases import Array
lazy from workloads.data import Dataset
lazy from workloads.models.array_backend import ArrayBackend
lazy from workloads.models.problem import Problem

# The latency percentiles of a group come from this many samples, of at most this many workers.
_SAMPLE_COUNT = 100_000
_MAX_SAMPLED_WORKERS = 200
_MAX_LISTED_FEATURES = 60
_MAX_LISTED_SHARDS = 20
# The step sizes that a search runs together on one seed.
_SEARCH_STEP_SIZE_COUNT = 5
_TRAINING_KEYS = ("optimizer", "step_size", "target", "tune")


def check(file: ScenarioArgument, overrides: OverridesOption = None) -> None:
    """Validate a scenario, and show what it would run."""
    study = Study(load_scenario(file, overrides))
    runs = list_expected_runs(study)
    allocation = allocate_resources(runs, "numpy", None, is_remote=False)
    if len(runs) > len(study.runs):
        print_text(f"{file} is valid: about {len(runs):,} runs, with the search for step sizes.")
    else:
        timeline_count = len({run.timeline for run in runs})
        print_text(f"{file} is valid: {len(runs):,} run(s) in {timeline_count:,} timeline(s).")
    first = study.prepared_configs[0]
    if len(study.prepared_configs) > 1:
        print_text(f"The first combination: {format_assignments(first.columns)}")
    _print_latencies(first.config)
    print_trace_notes(first.config)
    if first.config.workload:
        _print_workload(first)
    _print_ineffective_options(study)
    _print_ignored_settings(study)
    _print_memory_estimate(study, allocation)
    _print_disk_estimate(disk_space.DiskEstimate(runs))


def _print_latencies(config: ScenarioConfig) -> None:
    rng = np.random.default_rng(0)
    rows = []
    for name, group in config.workers.items():
        for stage, samples in _sample_latencies(config, group, rng).items():
            percentiles = np.percentile(samples, [50, 90, 99], method="nearest")
            rows.append([name, stage, group.count, *map(format_duration_literal, percentiles)])
    print_text()
    print_table(["group", "time", "workers", "p50", "p90", "p99"], rows, text_column_count=2)
    print_text()


def _sample_latencies(
    config: ScenarioConfig, group: WorkerGroupConfig, rng: np.random.Generator
) -> dict[str, list[Array]]:
    """Return, for each stage of a job, the sampled times of evenly spaced workers of `group`."""
    worker_count = min(group.count, _MAX_SAMPLED_WORKERS)
    ranks = np.linspace(0, group.count - 1, worker_count).round().astype(int)
    requests = [
        SampleRequest(rng, WorkerRank(rank, group.count), 0, _SAMPLE_COUNT // worker_count)
        for rank in ranks
    ]
    samples = {
        "compute": [
            group.compute.sample(request) * group.slowdown.sample(request) for request in requests
        ]
    }
    for direction in ("downlink", "uplink"):
        if latency := group.resolve_link(direction).latency:
            samples[direction] = [latency.sample(request) for request in requests]
    if group.region:
        latency = config.regions[group.region].latency
        samples[f"link of {group.region}"] = [latency.sample(request) for request in requests]
    return samples


def _print_workload(prepared_config: PreparedConfig) -> None:
    config = prepared_config.config
    dataset = prepared_config.dataset
    problem = build_problem(config, config.seed, dataset, ArrayBackend())
    print_text(f"Model: {problem.parameter_count:,} parameters in {problem.dtype}.")
    if not dataset:
        return
    _print_dataset(dataset)
    for sentence in problem.describe():
        print_text(sentence)
    _print_shards(problem, getattr(config.workload, "shards", None))


def _print_dataset(dataset: Dataset) -> None:
    if dataset.classes:
        labels = f"{len(dataset.classes)} classes"
    elif dataset.train.y.ndim == 1:
        labels = "a number to predict"
    else:
        labels = "several targets a row"
    test_row_count = len(dataset.test or ())
    print_text(
        f"Data: {len(dataset.train):,} training rows, {test_row_count:,} test rows, {labels}."
    )
    if dataset.torch_datasets:
        return
    names = list(dataset.feature_names)
    if len(names) > _MAX_LISTED_FEATURES:
        names[_MAX_LISTED_FEATURES:] = ["..."]
    listing = f" ({', '.join(names)})" if names else ""
    print_text(f"Features: {dataset.train.x.shape[1]:,}{listing}.")


def _print_shards(problem: Problem, shard_count: int | None) -> None:
    """Print the shard sizes. `shard_count` is None if every worker has a shard to itself."""
    workers = problem.describe_workers()
    sizes = workers["samples"][:shard_count]
    if shard_count:
        print_text(f"Worker i holds shard i mod {shard_count:,}.")
    if len(sizes) > _MAX_LISTED_SHARDS:
        median = np.median(sizes)
        print_text(f"Shards: from {sizes.min():,} to {sizes.max():,} rows, median {median:,.0f}.")
        return
    labels = [str(size) for size in sizes]
    if "site" in workers:
        sites = workers["site"][:shard_count]
        labels = [f"{size} ({site})" for size, site in zip(sizes, sites, strict=True)]
    print_text(f"Shards: {', '.join(labels)} rows.")


def _print_ineffective_options(study: Study) -> None:
    reasons_by_config = [prepared.find_ineffective_options() for prepared in study.prepared_configs]
    notes = [
        f"Note: under {prepared.columns['algorithm']}, `{key}` changes nothing: {reason}."
        for prepared, reasons in zip(study.prepared_configs, reasons_by_config, strict=True)
        for key, reason in reasons.items()
        # A `server` key describes the cluster, so it is in use if any one algorithm uses it.
        if not key.startswith("server.") or all(key in other for other in reasons_by_config)
    ]
    for note in dict.fromkeys(notes):
        print_text(note)


def _print_ignored_settings(study: Study) -> None:
    """Print the training settings of a scenario that is timing-only at every sweep point."""
    configs = [prepared.config for prepared in study.prepared_configs]
    if any(config.workload for config in configs):
        return
    written_keys = {key for config in configs for key in config.get_non_default_fields()}
    if keys := [f"`{key}`" for key in _TRAINING_KEYS if key in written_keys]:
        print_text(
            f"Note: without a `workload` nothing is trained, so runs ignore {', '.join(keys)}."
        )


def _print_memory_estimate(study: Study, allocation: ResourceAllocation) -> None:
    task_bytes = max(
        _estimate_task_bytes(prepared, allocation) for prepared in study.prepared_configs
    )
    dataset_bytes = sum(
        dataset.train.x.data.nbytes for dataset in study.datasets.values() if dataset
    )
    print_text(
        f"Memory: about {filesize.decimal(int(task_bytes))} a process, "
        f"and {filesize.decimal(dataset_bytes)} of shared data."
    )


def _estimate_task_bytes(prepared_config: PreparedConfig, allocation: ResourceAllocation) -> float:
    config = prepared_config.config
    step_size_count = (
        _SEARCH_STEP_SIZE_COUNT if config.has_step_size_search else len(config.step_sizes)
    )
    run_count = min(allocation.get_max_runs_per_task(prepared_config), step_size_count)
    return cost_model.estimate_task_bytes(
        prepared_config, run_count, allocation.concurrent_batch_count
    )


def _print_disk_estimate(estimate: disk_space.DiskEstimate) -> None:
    print_text(f"Disk: about {filesize.decimal(int(estimate.max_bytes))}, or less if workers wait.")
    directory = Path("results")
    free_bytes = disk_space.get_free_disk_bytes(directory)
    if shortage := estimate.find_shortage(directory.absolute(), free_bytes):
        print_text(f"A new result directory would be refused: {shortage.message}.")
