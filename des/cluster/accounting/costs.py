"""Each worker's bytes and monetary cost, and the `workers` table."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from des.cluster.accounting.traffic import MessageCounts, TrafficCounter
from des.cluster.accounting.utilization import UtilizationTracker
from des.cluster.network.all_reduce import RingAllReduce
from des.cluster.network.link_parameters import SINGLETON_RANK
from des.cluster.network.links import NamedRegionLink
from des.cluster.timed_job import TimedJob
from des.cluster.worker_profiles import WorkerProfiles
from des.scenario.per_worker import get_worker_value
from workloads.common.type_aliases import Array, Nanoseconds

_NANOSECONDS_PER_HOUR = 3600e9
_BYTES_PER_GB = 1e9

# The columns by name. Each is an array with a row for each worker, or None if all rows are null.
type WorkersTable = dict[str, Any]


class CostTracker:
    """Combines the counters for time, job traffic and all-reduce traffic with the prices."""

    def __init__(
        self,
        profiles: WorkerProfiles,
        utilization: UtilizationTracker,
        traffic: TrafficCounter,
        ring: RingAllReduce,
    ) -> None:
        self._profiles = profiles
        self._utilization = utilization
        self._traffic = traffic
        self._ring = ring
        config = profiles.config
        self._has_traffic_price = any(region.price_per_gb for region in config.regions.values())
        self._has_hourly_price = any(group.price_per_hour for group in config.workers.values())

    @cached_property
    def _hourly_prices(self) -> Array:
        profiles = self._profiles
        return profiles.worker_index.map_workers(
            lambda rank: get_worker_value(profiles.get_group_config(rank).price_per_hour, rank),
            lambda group: group.price_per_hour,
        )

    def compute_total_cost(self, jobs_in_flight: Iterable[TimedJob], now: Nanoseconds) -> float:
        """Return the cost of all workers until `now`."""
        if not (self._has_traffic_price or self._has_hourly_price):
            return 0.0
        message_counts = None
        if self._has_traffic_price:
            message_counts = self._traffic.count_messages(jobs_in_flight, now)
        return float(self._compute_worker_costs(message_counts, now).sum())

    def compute_total_bytes(self, jobs_in_flight: Iterable[TimedJob], now: Nanoseconds) -> float:
        """Return the bytes that all workers have sent and received until `now`."""
        job_bytes = self._compute_job_bytes(self._traffic.count_messages(jobs_in_flight, now))
        return float((job_bytes + 2 * self._ring.worker_bytes).sum())

    def _compute_job_bytes(self, message_counts: MessageCounts) -> Array:
        """Return the bytes of each worker's downloads and uploads together."""
        download_bytes = message_counts.downloads * self._profiles.downlink.message_bytes
        upload_bytes = message_counts.uploads * self._profiles.uplink.message_bytes
        job_bytes: Array = download_bytes + upload_bytes
        return job_bytes

    def _compute_worker_costs(
        self, message_counts: MessageCounts | None, now: Nanoseconds
    ) -> Array:
        """Return each worker's cost. `message_counts` may be None if traffic has no price."""
        profiles = self._profiles
        costs = np.zeros(len(profiles.worker_index))
        if self._has_hourly_price:
            up_times_ns = now - self._utilization.compute_down_times_ns(now)
            costs += self._hourly_prices * up_times_ns / _NANOSECONDS_PER_HOUR
        if self._has_traffic_price and message_counts is not None:
            self._ring.update_counters(now)
            billed_bytes = self._compute_job_bytes(message_counts) + self._ring.cross_region_bytes
            prices_per_gb = profiles.worker_index.broadcast_group_values(
                lambda group_name: profiles.uplink.region_configs[group_name].price_per_gb, float
            )
            costs += prices_per_gb * billed_bytes / _BYTES_PER_GB
        return costs

    def build_workers_table(
        self,
        jobs_in_flight: Iterable[TimedJob],
        region_links: list[NamedRegionLink],
        now: Nanoseconds,
    ) -> WorkersTable:
        """Return the columns of the `workers` table that the cluster determines."""
        profiles = self._profiles
        self._ring.update_counters(now)
        ring_bytes = self._ring.worker_bytes
        message_counts = self._traffic.count_messages(jobs_in_flight, now)
        time_columns = self._utilization.build_columns(now, self._ring.worker_time_ns)
        region_names = profiles.worker_index.get_region_names()
        return {
            "worker": np.arange(len(profiles.worker_index)),
            "group": profiles.worker_index.broadcast_group_values(str),
            "region": region_names if profiles.config.regions else None,
            "slowdown": profiles.slowdown_factors,
            **time_columns,
            "region_time": self._compute_region_times(
                region_names, region_links, message_counts, time_columns["network_time"]
            ),
            "bytes_down": message_counts.downloads * profiles.downlink.message_bytes + ring_bytes,
            "bytes_up": message_counts.uploads * profiles.uplink.message_bytes + ring_bytes,
            "cost": self._compute_worker_costs(message_counts, now),
        }

    def _compute_region_times(
        self,
        region_names: Array,
        region_links: list[NamedRegionLink],
        message_counts: MessageCounts,
        network_times: Array,
    ) -> Array:
        """Return the seconds of each worker's network time that are due to its region's link.

        A region's total is divided among its workers in proportion to their `network_times`.
        """
        region_times = np.zeros(len(region_names))
        counts_by_direction = np.array(message_counts)
        for region_name, region in self._profiles.config.regions.items():
            worker_ids = np.flatnonzero(region_names == region_name)
            network_time = network_times[worker_ids].sum()
            if not network_time:
                continue
            bottleneck_ns = sum(
                link.bottleneck_time_ns for name, link in region_links if name == region_name
            )
            mean_latency = min(region.latency.get_mean(SINGLETON_RANK), network_time)
            latency_time = counts_by_direction[:, worker_ids].sum() * mean_latency
            job_time = min(bottleneck_ns / 1e9 + latency_time, network_time)
            total_time = job_time + self._ring.region_time_ns[region_name] / 1e9
            region_times[worker_ids] = network_times[worker_ids] * total_time / network_time
        return region_times
