"""The workers' speeds, links and per-job random samples for one seed."""

import itertools
import struct
from collections.abc import Iterator
from functools import partial

import numpy as np

from des.cluster.environment import to_nanosecond_array
from des.cluster.local_steps import balance_local_steps, compute_local_steps
from des.cluster.network.link_parameters import SINGLETON_RANK, LinkParameters, Statistic
from des.cluster.random_streams import (
    RandomStreams,
    SampleBlock,
    derive_stream_key,
    get_sample_block,
    iter_sample_blocks,
)
from des.cluster.timed_job import DOWNLOAD_DROPPED, NONE_DROPPED, UPLOAD_DROPPED, JobSample
from des.cluster.worker_index import WorkerIndex
from des.scenario.config.cluster import WorkerGroupConfig
from des.scenario.config.distributions import Distribution
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.per_worker import WorkerRank
from des.server.algorithm import Algorithm
from workloads.common.counter_rng import derive_key
from workloads.common.type_aliases import Array, Nanoseconds, Seconds
from workloads.common.units import to_nanoseconds
from workloads.models.problem import Problem

# The fields of a `JobSample`, and its packed form.
_FIELD_COUNT = 5
_INDEX, _DOWNLOAD, _COMPUTE, _UPLOAD, _DROPPED = range(_FIELD_COUNT)
_JOB_SAMPLE_STRUCT = struct.Struct(f"{_FIELD_COUNT}q")


class WorkerProfiles:
    """The worker groups of a scenario, resolved to one profile for each worker.

    Attributes:
        slowdown_factors: Each worker's sample of its group's `slowdown`.
        local_steps: The number of local steps in each worker's jobs.
        is_serverless: Whether jobs use no links, since an all-reduce exchanges their results.
        is_lossy: Whether any message can be dropped.
        is_contended: Whether the transfer time of a job can depend on other transfers.
    """

    def __init__(
        self, config: ScenarioConfig, seed: int, problem: Problem | None, algorithm: Algorithm
    ) -> None:
        self.config = config
        self.streams = RandomStreams(seed)
        self.is_serverless = algorithm.serverless
        self.worker_index = WorkerIndex(config.workers)
        self.slowdown_factors = np.concatenate(
            [
                self.streams.sample_first_values(group.slowdown, name, group.count, "slowdown")
                for name, group in config.workers.items()
            ]
        )
        self.local_steps: list[int] = self._compute_local_steps(problem).tolist()

        download_bytes, upload_bytes = _compute_message_sizes(config, problem, algorithm)
        self.downlink = LinkParameters(
            "downlink", download_bytes, config, self.worker_index, self.streams
        )
        self.uplink = LinkParameters(
            "uplink", upload_bytes, config, self.worker_index, self.streams
        )
        # The links that jobs use, by the field of a `JobSample` that holds their duration.
        self._job_links = (
            {} if self.is_serverless else {_DOWNLOAD: self.downlink, _UPLOAD: self.uplink}
        )
        self.is_lossy = self.downlink.is_lossy or self.uplink.is_lossy
        self.is_contended = any(
            link.is_contended(name) for link in self._job_links.values() for name in config.workers
        )

    def _compute_local_steps(self, problem: Problem | None) -> Array:
        step_counts = compute_local_steps(self.config, problem.shard_sizes if problem else None)
        if not self.config.algorithm.balance_steps:
            return step_counts
        step_seconds = self._compute_step_times(_get_mean) * self.slowdown_factors
        return balance_local_steps(step_counts, step_seconds)

    def _compute_step_times(self, statistic: Statistic) -> Array:
        """Return `statistic` of each worker's `compute` distribution, without its slowdown."""
        return self.worker_index.map_workers(
            lambda rank: statistic(self.get_group_config(rank).compute, rank),
            lambda group: group.compute,
        )

    def get_group_config(self, rank: WorkerRank) -> WorkerGroupConfig:
        return self.config.workers[rank.group_name]

    def iter_job_samples(self, worker_id: int, first_job_index: int = 0) -> Iterator[JobSample]:
        """Return an endless iterator over a worker's job samples, from `first_job_index` on.

        The current block is held as bytes, since tuples would dominate memory in a large cluster.
        """
        rank = self.worker_index[worker_id]
        step_count = self.local_steps[worker_id]
        slowdown = self.slowdown_factors.item(worker_id)
        distribution = self.get_group_config(rank).compute
        has_sample_per_step = step_count > 1 and not distribution.is_constant(rank)
        compute_scale = None if has_sample_per_step else slowdown * step_count

        pack_block = partial(self._pack_sample_block, worker_id, compute_scale, first_job_index)
        packed_blocks = map(pack_block, iter_sample_blocks(first_job_index))
        samples = itertools.chain.from_iterable(map(_JOB_SAMPLE_STRUCT.iter_unpack, packed_blocks))
        if not has_sample_per_step:
            return samples
        sums = self.streams.iter_sums(distribution, rank, "compute", step_count, first_job_index)
        return (
            (index, download, to_nanoseconds(seconds * slowdown), upload, dropped)
            for (index, download, _, upload, dropped), seconds in zip(samples, sums, strict=True)
        )

    def _pack_sample_block(
        self, worker_id: int, compute_scale: float | None, first_job_index: int, block: SampleBlock
    ) -> bytes:
        """Return the packed job samples of `block`, without those before `first_job_index`.

        Compute times are multiplied by `compute_scale`, or left at 0 if it is None.
        """
        rank = self.worker_index[worker_id]
        seconds = np.zeros((_FIELD_COUNT, block.size))
        if compute_scale is not None:
            distribution = self.get_group_config(rank).compute
            step_seconds = self.streams.sample_block(distribution, rank, "compute", block)
            seconds[_COMPUTE] = step_seconds * compute_scale
        for field, link in self._job_links.items():
            seconds[field] = link.sample_latency_block(rank, block)

        samples = to_nanosecond_array(seconds)
        samples[_INDEX] = np.arange(block.start, block.start + block.size)
        for field, link in self._job_links.items():
            if transfer_seconds := link.get_fixed_transfer_time(worker_id, rank.group_name):
                samples[field] += to_nanoseconds(transfer_seconds)
        if self.is_lossy:
            samples[_DROPPED] = self._sample_dropped_messages(rank, block)
        return samples.T[max(first_job_index - block.start, 0) :].tobytes()

    def sample_job(self, worker_id: int, job_index: int) -> JobSample:
        """Return the item at `job_index` of `iter_job_samples`, without packing its block.

        The two must agree exactly, so both round each duration at the same point.
        """
        rank = self.worker_index[worker_id]
        step_count = self.local_steps[worker_id]
        slowdown = self.slowdown_factors.item(worker_id)
        distribution = self.get_group_config(rank).compute
        if step_count > 1 and not distribution.is_constant(rank):
            total = self.streams.sample_sum(distribution, rank, "compute", step_count, job_index)
            compute_seconds = total * slowdown
        else:
            step_seconds = self.streams.sample_value(distribution, rank, "compute", job_index)
            compute_seconds = step_seconds * (slowdown * step_count)

        sample = [job_index, 0, to_nanoseconds(compute_seconds), 0, NONE_DROPPED]
        for field, link in self._job_links.items():
            transfer_ns = to_nanoseconds(link.get_fixed_transfer_time(worker_id, rank.group_name))
            sample[field] = to_nanoseconds(link.sample_latency(rank, job_index)) + transfer_ns
        if self.is_lossy:
            block = get_sample_block(job_index)
            dropped_messages = self._sample_dropped_messages(rank, block)
            sample[_DROPPED] = dropped_messages.item(job_index - block.start)
        return job_index, sample[_DOWNLOAD], sample[_COMPUTE], sample[_UPLOAD], sample[_DROPPED]

    def _sample_dropped_messages(self, rank: WorkerRank, block: SampleBlock) -> Array:
        """Return which message is dropped in each job of `block`; the download if both would be."""
        dropped_messages = np.full(block.size, NONE_DROPPED)
        dropped_messages[self.uplink.sample_drop_mask(rank, block)] = UPLOAD_DROPPED
        dropped_messages[self.downlink.sample_drop_mask(rank, block)] = DOWNLOAD_DROPPED
        return dropped_messages

    def iter_handling_times(self) -> Iterator[Nanoseconds] | None:
        """Return the server's endless handling times, or None if handling takes no time."""
        distribution = self.config.server.handling_time
        if self.is_serverless or not distribution.get_mean(SINGLETON_RANK):
            return None
        return self.streams.iter_samples_ns(distribution, SINGLETON_RANK, "handling")

    def compute_mean_round_trip_times(self) -> list[Seconds]:
        """Return each worker's mean round-trip time, without queueing or incidents."""
        return self._compute_round_trip_times(_get_mean)

    def compute_min_round_trip_times(self) -> list[Seconds]:
        """Return a lower bound on each worker's round-trip time, without incidents."""
        return self._compute_round_trip_times(_get_minimum)

    def get_min_contended_transfer_times(self, worker_id: int) -> tuple[Seconds, Seconds]:
        """Return lower bounds on the download and upload times that a `JobSample` excludes."""
        if self.is_serverless:
            return 0.0, 0.0
        group_name = self.worker_index[worker_id].group_name
        return (
            self.downlink.get_min_contended_transfer_time(worker_id, group_name),
            self.uplink.get_min_contended_transfer_time(worker_id, group_name),
        )

    def _compute_round_trip_times(self, statistic: Statistic) -> list[Seconds]:
        handling = statistic(self.config.server.handling_time, SINGLETON_RANK)
        download = self.downlink.compute_uncontended_times(statistic)
        upload = self.uplink.compute_uncontended_times(statistic)
        compute = self._compute_step_times(statistic) * (self.slowdown_factors * self.local_steps)
        round_trip_times: list[Seconds] = (compute + handling + (download + upload)).tolist()
        return round_trip_times


def _get_mean(distribution: Distribution, rank: WorkerRank) -> float:
    return distribution.get_mean(rank)


def _get_minimum(distribution: Distribution, rank: WorkerRank) -> float:
    return distribution.get_minimum(rank)


def _compute_message_sizes(
    config: ScenarioConfig, problem: Problem | None, algorithm: Algorithm
) -> tuple[float, float]:
    """Return the sizes of a job's download and upload, in bytes."""
    vector_bytes = config.server.message_size
    if vector_bytes is None:
        vector_bytes = problem.parameter_count * config.message_bits / 8 if problem else 0
    gradient_bytes = vector_bytes
    if compression := config.algorithm.compress:
        gradient_bytes *= compression.get_size_ratio(config.message_bits)
    extra_bytes = vector_bytes * (algorithm.message_vectors - 1)  # these are never compressed
    return vector_bytes + extra_bytes, gradient_bytes + extra_bytes


def derive_batch_keys(config: ScenarioConfig, seed: int) -> Array:
    """Return each worker's key for the counter-based generator that samples its mini-batches."""
    return np.concatenate(
        [
            derive_key(
                derive_stream_key(seed, name, "samples")[:1],
                np.arange(group.count, dtype=np.uint64),
            )
            for name, group in config.workers.items()
        ]
    )
