"""Rough estimates of the time and memory of a run, for resource allocation and `des check`."""

import math
from typing import NamedTuple

import numpy as np

from des.cluster.local_steps import balance_local_steps
from des.cluster.network.link_parameters import SINGLETON_RANK
from des.engine.backend import compute_padded_size
from des.server.algorithm import Algorithm
from des.study.plan import PreparedConfig

PROCESS_BYTES = 200e6  # the interpreter and its libraries
_WORKER_BYTES = 420
_BUSY_WORKER_BYTES = 10e3  # in addition, for a worker that has a job
_TEMPORARY_BYTES_PER_PARAMETER = 32
_TEMPORARY_SLOT_COUNT = 24  # the server's model, its optimizer state and intermediate vectors

_UPDATE_FLOPS_PER_PARAMETER = 30  # the vector operations around one gradient
_JOB_COST_FLOPS = 1e5  # simulating one job takes about as long as this much arithmetic
_DEFAULT_EVALUATION_COUNT = 50
_MAX_SAMPLED_RANKS = 100  # per worker group

# Lower bounds that prevent a division by zero.
_MIN_JOB_SECONDS = 1e-9
_MIN_JOB_RATE = 1e-18
_MIN_WEIGHT = 1e-30


class _JobRate(NamedTuple):
    jobs_per_second: float  # of the whole cluster, if no worker waits for another
    mean_local_steps: float  # per job


def get_concurrency(prepared: PreparedConfig) -> int:
    """Return the number of workers that have a job at the same time."""
    worker_count = prepared.config.worker_count
    return min(prepared.config.concurrency or worker_count, worker_count)


def _estimate_job_rate(prepared: PreparedConfig) -> _JobRate:
    """Estimate the job rate from the mean times of a sample of each group's workers."""
    config = prepared.config
    samples = []
    for group in config.workers.values():
        ranks = group.get_representative_ranks()[:_MAX_SAMPLED_RANKS]
        latencies = [
            group.resolve_link("downlink").effective_latency,
            group.resolve_link("uplink").effective_latency,
        ]
        region_latency = config.get_region(group).latency.get_mean(SINGLETON_RANK)
        for rank in ranks:
            step_time = group.compute.get_mean(rank) * group.slowdown.get_mean(rank)
            network_time = sum(latency.get_mean(rank) for latency in latencies) + 2 * region_latency
            samples.append((group.count / len(ranks), step_time, network_time))
    worker_counts, step_times, network_times = np.array(samples).T

    local_steps = np.full(len(samples), prepared.mean_local_steps)
    if config.algorithm.balance_steps:
        local_steps = balance_local_steps(local_steps, step_times)
    job_times = np.maximum(step_times * local_steps + network_times, _MIN_JOB_SECONDS)
    job_rates = worker_counts / job_times
    return _JobRate(
        jobs_per_second=float(job_rates.sum()) * get_concurrency(prepared) / config.worker_count,
        mean_local_steps=float(np.average(local_steps, weights=job_rates + _MIN_WEIGHT)),
    )


def estimate_job_count(prepared: PreparedConfig) -> float:
    """Estimate the jobs of one timeline, including those in flight when it stops."""
    stop = prepared.config.stop
    concurrency = get_concurrency(prepared)
    algorithm: Algorithm = prepared.config.algorithm.create_instance()
    job_count = (stop.updates or math.inf) * algorithm.jobs_per_update(concurrency)
    if stop.time:
        job_count = min(_estimate_job_rate(prepared).jobs_per_second * stop.time, job_count)
    return job_count + concurrency


def estimate_evaluation_count(prepared: PreparedConfig) -> float:
    evaluate = prepared.config.evaluate
    stop = prepared.config.stop
    if evaluate.every:
        if stop.time:
            return stop.time / evaluate.every
        job_rate = max(_estimate_job_rate(prepared).jobs_per_second, _MIN_JOB_RATE)
        return (stop.updates or 0) / job_rate / evaluate.every
    if evaluate.every_updates:
        return estimate_job_count(prepared) / evaluate.every_updates
    return evaluate.points or _DEFAULT_EVALUATION_COUNT


def estimate_gradient_count(prepared: PreparedConfig) -> float:
    if not prepared.config.workload:
        return 0
    return estimate_job_count(prepared) * _estimate_job_rate(prepared).mean_local_steps


def estimate_flops(prepared: PreparedConfig) -> float:
    """Estimate the floating-point operations of one run, including its evaluations."""
    info = prepared.problem_info
    flops_per_gradient = info.flops + _UPDATE_FLOPS_PER_PARAMETER * info.parameter_count
    flops = estimate_gradient_count(prepared) * flops_per_gradient
    if prepared.dataset:
        batch_size = getattr(prepared.config.workload, "batch_size", 1)
        evaluated_row_count = estimate_evaluation_count(prepared) * len(prepared.dataset.train)
        flops += evaluated_row_count / batch_size * info.flops
    return flops


def estimate_run_cost(prepared: PreparedConfig) -> float:
    """Estimate the relative duration of one run, to order tasks and to weight their progress."""
    return estimate_flops(prepared) + _JOB_COST_FLOPS * estimate_job_count(prepared)


def estimate_slot_count(prepared: PreparedConfig) -> int:
    """Estimate the model-sized vectors of one run: per job in flight, and per worker that ran."""
    options = prepared.config.algorithm
    algorithm: Algorithm = options.create_instance()

    slots_per_job = 1
    if algorithm.keeps_models:
        slots_per_job += 1
    if algorithm.has_local_correction:
        slots_per_job += 1

    slots_per_worker = algorithm.vectors_per_worker - 1  # The job's own vector is counted above.
    if options.compress is not None and options.compress.kind == "top_k":
        slots_per_worker += 1  # the residual of error feedback
    if options.local_optimizer.keep_state:
        slots_per_worker += options.local_optimizer.state_vector_count

    used_worker_count = math.ceil(min(prepared.config.worker_count, estimate_job_count(prepared)))
    return (
        slots_per_job * get_concurrency(prepared)
        + slots_per_worker * used_worker_count
        + _TEMPORARY_SLOT_COUNT
    )


def estimate_run_bytes(prepared: PreparedConfig, thread_count: int = 1) -> float:
    """Estimate the memory that each run adds to a task: its vectors, batches and evaluations."""
    info = prepared.problem_info
    memory = info.memory_estimate
    slot_bytes = compute_padded_size(info.parameter_count) * info.itemsize
    return (
        estimate_slot_count(prepared) * slot_bytes
        + memory.per_run
        + memory.per_run_per_thread * _count_busy_threads(prepared, thread_count)
    )


def estimate_timeline_bytes(prepared: PreparedConfig, thread_count: int = 1) -> float:
    """Estimate the memory of a task that does not depend on its number of runs."""
    info = prepared.problem_info
    cluster_bytes = (
        _WORKER_BYTES * prepared.config.worker_count
        + _BUSY_WORKER_BYTES * get_concurrency(prepared)
    )
    workload_bytes = (
        _TEMPORARY_BYTES_PER_PARAMETER * info.parameter_count
        + info.memory_estimate.fixed
        + info.memory_estimate.per_thread * _count_busy_threads(prepared, thread_count)
    )
    return PROCESS_BYTES + cluster_bytes + workload_bytes


def estimate_task_bytes(
    prepared: PreparedConfig, run_count: int = 1, thread_count: int = 1
) -> float:
    """Estimate the peak memory of a process whose task has `run_count` runs."""
    run_bytes = estimate_run_bytes(prepared, thread_count)
    return estimate_timeline_bytes(prepared, thread_count) + run_count * run_bytes


def _count_busy_threads(prepared: PreparedConfig, thread_count: int) -> int:
    """Return how many threads hold a batch at once: at most one per simulated worker."""
    return min(thread_count, prepared.config.worker_count)
