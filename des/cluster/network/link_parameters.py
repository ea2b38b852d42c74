"""The latencies and bandwidths of the workers', regions' and server's links in one direction."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import numpy as np

from des.cluster.random_streams import RandomStreams, SampleBlock
from des.cluster.worker_index import WorkerIndex
from des.scenario.config.bandwidths import SampledBandwidth
from des.scenario.config.distributions import CONSTANT_ZERO, Distribution
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.per_worker import WorkerRank, get_worker_value
from workloads.common.type_aliases import Array, Seconds
from workloads.common.units import MIN_BANDWIDTH

SINGLETON_RANK = WorkerRank(0, 1)  # the rank for a distribution of the server or of a region

type Statistic = Callable[[Distribution, WorkerRank], float]  # such as the mean


class LinkParameters:
    """One direction of the network. Bandwidths are in bytes per second, and infinite if unlimited.

    Attributes:
        message_bytes: The size of every message in this direction.
        link_configs: The config of the workers' links, by group name.
        region_names: The name of each group's region, which is None for the server's.
        region_configs: The config of each group's region.
        server_bandwidth: The server's `egress` or `ingress`.
        worker_bandwidths: The bandwidth of each worker's link.
        is_lossy: Whether any message can be dropped.
        can_overlap_transfers: Whether a worker may have several messages to transfer at once.
    """

    def __init__(
        self,
        direction: Literal["downlink", "uplink"],
        message_bytes: float,
        config: ScenarioConfig,
        worker_index: WorkerIndex,
        streams: RandomStreams,
    ) -> None:
        self._direction = direction  # also part of the purposes of its random streams
        self._worker_index = worker_index
        self._streams = streams
        self.message_bytes = message_bytes
        groups = config.workers
        self.link_configs = {name: group.resolve_link(direction) for name, group in groups.items()}
        self.region_names = {name: group.region for name, group in groups.items()}
        self.region_configs = {name: config.get_region(group) for name, group in groups.items()}
        server_limit = config.server.egress if direction == "downlink" else config.server.ingress
        self.server_bandwidth = server_limit or math.inf
        self.worker_bandwidths = np.concatenate([self._resolve_bandwidths(name) for name in groups])
        self.is_lossy = any(link.drop_probability for link in self.link_configs.values())
        self.can_overlap_transfers = config.algorithm.can_overlap_jobs

    def _resolve_bandwidths(self, group_name: str) -> Array:
        """Return the bandwidth of each worker in `group_name`, sampled if it is random."""
        bandwidth = self.link_configs[group_name].bandwidth
        if isinstance(bandwidth, SampledBandwidth):
            group_size = len(self._worker_index.ids_by_group[group_name])
            # The purpose names no direction, so that both directions use the same random number.
            samples = self._streams.sample_per_worker(
                bandwidth.law, group_name, group_size, "bandwidth"
            )
            return (samples * bandwidth.unit).clip(min=MIN_BANDWIDTH)
        return self._worker_index.map_group_workers(
            group_name, lambda rank: get_worker_value(bandwidth, rank) or math.inf, bandwidth
        )

    def get_shared_bandwidth(self, group_name: str) -> float:
        """Return the lower of the region's and the server's bandwidth; inf for empty messages."""
        if not self.message_bytes:
            return math.inf
        return min(self.server_bandwidth, self.region_configs[group_name].bandwidth or math.inf)

    def is_contended(self, group_name: str) -> bool:
        """Return whether a transfer's duration can depend on others, even of the same worker."""
        if self.get_shared_bandwidth(group_name) < math.inf:
            return True
        has_transfer_time = bool(self.message_bytes and self.link_configs[group_name].bandwidth)
        return self.can_overlap_transfers and has_transfer_time

    def get_fixed_transfer_time(self, worker_id: int, group_name: str) -> Seconds:
        """Return size / bandwidth, or 0 on a contended link, where `FairShareLink` adds it."""
        if self.is_contended(group_name):
            return 0.0
        bandwidth: float = self.worker_bandwidths.item(worker_id)
        return self.message_bytes / bandwidth

    def get_min_contended_transfer_time(self, worker_id: int, group_name: str) -> Seconds:
        """Return the time of a transfer that is alone on a contended link, or 0 on any other."""
        if not self.is_contended(group_name):
            return 0.0
        bandwidth: float = self.worker_bandwidths.item(worker_id)
        return self.message_bytes / min(bandwidth, self.get_shared_bandwidth(group_name))

    def _iter_latency_terms(self, rank: WorkerRank) -> Iterator[tuple[Distribution, str]]:
        """Yield the distribution and stream purpose of a worker's latency and of its region's."""
        yield self.link_configs[rank.group_name].effective_latency, self._direction
        region_latency = self.region_configs[rank.group_name].latency
        if region_latency is not CONSTANT_ZERO:
            yield region_latency, f"region {self._direction}"

    def sample_latency_block(self, rank: WorkerRank, block: SampleBlock) -> Array | Seconds:
        """Return the latencies of the jobs in `block`, or a scalar if they are constant."""
        return sum(
            self._streams.sample_block(distribution, rank, purpose, block)
            for distribution, purpose in self._iter_latency_terms(rank)
        )

    def sample_latency(self, rank: WorkerRank, job_index: int) -> Seconds:
        """Return the latency of one job, equal to its entry in `sample_latency_block`."""
        return sum(
            self._streams.sample_value(distribution, rank, purpose, job_index)
            for distribution, purpose in self._iter_latency_terms(rank)
        )

    def sample_drop_mask(self, rank: WorkerRank, block: SampleBlock) -> Array:
        """Return whether the message of each job in `block` is dropped."""
        link = self.link_configs[rank.group_name]
        drop_probability = get_worker_value(link.drop_probability or 0.0, rank)
        request = self._streams.create_request(rank, f"{self._direction} drop", block)
        return request.rng.random(block.size) < drop_probability

    def compute_uncontended_times(self, statistic: Statistic) -> Array:
        """Return `statistic` of the seconds that each worker's message takes on an idle network."""
        group_times = []
        for group_name, ids in self._worker_index.ids_by_group.items():
            latency = self.link_configs[group_name].effective_latency
            worker_latencies = self._worker_index.map_group_workers(
                group_name, partial(statistic, latency), latency
            )
            region_latency = statistic(self.region_configs[group_name].latency, SINGLETON_RANK)
            worker_bandwidths: Array = self.worker_bandwidths[ids.start : ids.stop]
            bandwidths = np.minimum(worker_bandwidths, self.get_shared_bandwidth(group_name))
            group_times.append(worker_latencies + region_latency + self.message_bytes / bandwidths)
        return np.concatenate(group_times)
