"""The ring all-reduce: a closed-form model of its duration, and its time and traffic per member."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from des.cluster.network.link_parameters import SINGLETON_RANK, LinkParameters
from des.cluster.random_streams import RandomStreams
from des.cluster.worker_index import WorkerIndex
from des.scenario.config.distributions import Distribution
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.per_worker import WorkerRank
from workloads.common.type_aliases import Array, Nanoseconds
from workloads.common.units import MAX_SECONDS, to_nanoseconds

_MAX_DURATION_NS = to_nanoseconds(MAX_SECONDS)


class CriticalPath(NamedTuple):
    """A chain of sequential steps: how often it includes each hop's latency and chunk transfer."""

    latency_counts: Array
    chunk_counts: Array


class RegionCrossing(NamedTuple):
    """A hop's use of the link of a region that it leaves or enters."""

    hop_index: int
    region_name: str
    latency: Nanoseconds


class RingHops(NamedTuple):
    """The n hops of a ring. Hop i leads from member i to the next."""

    latencies_ns: Array  # including those of the regions' links
    bandwidths: Array
    region_crossings: list[RegionCrossing]

    def find_longest_chunk_path(self, chunk_bytes: float) -> CriticalPath:
        """Return the longest 2(n − 1) consecutive hops: two laps without the fastest pair."""
        hop_seconds = self.latencies_ns / 1e9 + chunk_bytes / self.bandwidths
        fastest_pair_index = int(np.argmin(hop_seconds + np.roll(hop_seconds, -1)))
        counts = np.full(len(hop_seconds), 2)
        counts[[fastest_pair_index, (fastest_pair_index + 1) % len(counts)]] = 1
        return CriticalPath(counts, counts)

    def find_bottleneck_path(self) -> CriticalPath:
        """Return 2(n − 1) pipelined chunks on the hop with the lowest bandwidth.

        Among hops of equal bandwidth, it is the one with the highest latency.
        """
        counts = np.zeros(len(self.bandwidths), int)
        counts[np.lexsort((-self.latencies_ns, self.bandwidths))[0]] = 1
        return CriticalPath(counts, counts * 2 * (len(counts) - 1))

    def compute_duration_ns(self, chunk_bytes: float, path: CriticalPath) -> Nanoseconds:
        transfer_ns = to_nanoseconds(chunk_bytes * math.fsum(path.chunk_counts / self.bandwidths))
        # Summed as Python integers, which cannot overflow.
        latency_ns: int = sum((path.latency_counts * self.latencies_ns).tolist())
        return min(latency_ns + transfer_ns, _MAX_DURATION_NS)


class RingAllReduce:
    """Times one all-reduce at a time, and accumulates the totals of all of them.

    `is_down` is a live view of the workers' states. A member accrues nothing while it is down.

    Attributes:
        worker_time_ns: The time that each worker has spent in all-reduces.
        worker_bytes: The bytes that each worker has sent. It has received equally many.
        cross_region_bytes: The bytes that each worker has sent to or received from another region.
        region_time_ns: The part of all workers' time that is due to each region's link.
    """

    def __init__(
        self,
        config: ScenarioConfig,
        worker_index: WorkerIndex,
        streams: RandomStreams,
        downlink: LinkParameters,
        uplink: LinkParameters,
        is_down: Array,
    ) -> None:
        self._config = config
        self._worker_index = worker_index
        self._streams = streams
        self._downlink = downlink
        self._uplink = uplink
        self._is_down = is_down
        self._latency_streams: dict[int | str, Iterator[Nanoseconds]] = {}
        self.worker_time_ns = np.zeros(len(worker_index), np.int64)
        self.worker_bytes = np.zeros(len(worker_index))
        self.cross_region_bytes = np.zeros(len(worker_index))
        self.region_time_ns: dict[str, float] = defaultdict(float)
        # The current all-reduce.
        self._members: Array = np.zeros(0, np.int64)  # worker ids, in ring order
        self._cross_region_hop_counts: Array = np.zeros(0, np.int64)  # 0, 1 or 2 for each member
        self._region_fractions: dict[str, float] = {}  # of the duration
        self._duration_ns = 0
        self._end_ns = 0
        self._counted_until_ns = 0

    @cached_property
    def _region_names(self) -> Array:
        return self._worker_index.get_region_names()

    @cached_property
    def _region_indices(self) -> Array:
        """The ring position of each worker's region: the order in which groups first name them."""
        groups = self._config.workers
        region_order = list(dict.fromkeys(group.region for group in groups.values()))
        return self._worker_index.broadcast_group_values(
            lambda group_name: region_order.index(groups[group_name].region), int
        )

    def start(self, worker_ids: Sequence[int], now: Nanoseconds) -> Nanoseconds:
        """Start an all-reduce over `worker_ids`, and return its duration."""
        self.update_counters(now)
        members, sends_across = self._order_members(worker_ids)
        receives_across = np.roll(sends_across, 1)
        self._members = members
        self._cross_region_hop_counts = sends_across.astype(int) + receives_across.astype(int)
        hops = self._build_hops(members, sends_across, self._sample_latency)
        self._duration_ns, self._region_fractions = self._compute_timing(hops)
        self._counted_until_ns = now
        self._end_ns = now + self._duration_ns
        if not self._duration_ns:  # `update_counters` counts bytes only as time elapses
            self._add_bytes(~self._is_down[members], 1.0)
        return self._duration_ns

    def compute_min_duration(self) -> Nanoseconds:
        """Return a lower bound on the duration of an all-reduce over all workers.

        Return 0 if the latest one lacked a worker, since its retries will too.
        """
        if len(self._members) < len(self._worker_index):
            return 0
        members, sends_across = self._order_members(range(len(self._worker_index)))
        hops = self._build_hops(members, sends_across, self._get_min_latency)
        duration_ns, _ = self._compute_timing(hops)
        return duration_ns

    def _order_members(self, worker_ids: Sequence[int]) -> tuple[Array, Array]:
        """Return `worker_ids` in ring order, and whether each sends to another region."""
        sorted_ids = np.sort(np.array(worker_ids, np.int64))
        members = sorted_ids[np.argsort(self._region_indices[sorted_ids], kind="stable")]
        region_indices = self._region_indices[members]
        return members, region_indices != np.roll(region_indices, -1)

    def abort(self, now: Nanoseconds) -> None:
        """End the current all-reduce at `now`. Its time and bytes so far still count."""
        self.update_counters(now)
        self._end_ns = self._counted_until_ns

    def update_counters(self, now: Nanoseconds) -> None:
        """Add the progress since the previous call to the totals of the members that are up."""
        elapsed_ns = min(now, self._end_ns) - self._counted_until_ns
        if elapsed_ns <= 0:
            return
        is_up = ~self._is_down[self._members]
        up_members = self._members[is_up]
        self._counted_until_ns += elapsed_ns
        self.worker_time_ns[up_members] += elapsed_ns
        self._add_bytes(is_up, elapsed_ns / self._duration_ns)
        for region_name, fraction in self._region_fractions.items():
            self.region_time_ns[region_name] += fraction * elapsed_ns * len(up_members)

    def _add_bytes(self, is_up: Array, fraction: float) -> None:
        """Add `fraction` of the all-reduce's traffic to the members for which `is_up` is true."""
        member_count = max(len(self._members), 1)
        up_members = self._members[is_up]
        sent_bytes = fraction * 2 * (member_count - 1) * self._uplink.message_bytes / member_count
        self.worker_bytes[up_members] += sent_bytes
        self.cross_region_bytes[up_members] += sent_bytes * self._cross_region_hop_counts[is_up]

    def _get_latency_stream(self, source: int | str) -> tuple[Distribution, WorkerRank, str]:
        """Return the distribution, rank and purpose of a worker's uplink or a region's link.

        `source` is the worker's id or the region's name.
        """
        if isinstance(source, int):
            rank = self._worker_index[source]
            return self._uplink.link_configs[rank.group_name].effective_latency, rank, "uplink"
        rank = SINGLETON_RANK._replace(group_name=source)
        return self._config.regions[source].latency, rank, "region"

    def _get_min_latency(self, source: int | str) -> Nanoseconds:
        distribution, rank, _ = self._get_latency_stream(source)
        return to_nanoseconds(distribution.get_minimum(rank))

    def _sample_latency(self, source: int | str) -> Nanoseconds:
        if source not in self._latency_streams:
            stream = self._streams.iter_samples_ns(*self._get_latency_stream(source))
            self._latency_streams[source] = stream
        return next(self._latency_streams[source])

    def _build_hops(
        self, members: Array, sends_across: Array, get_latency: Callable[[int | str], Nanoseconds]
    ) -> RingHops:
        """Return the hops between `members`. `get_latency` takes a worker id or a region name."""
        receivers = np.roll(members, -1)
        latencies_ns = np.array(
            [get_latency(worker_id) for worker_id in members.tolist()], np.int64
        )
        sender_bandwidths: Array = self._uplink.worker_bandwidths[members]
        receiver_bandwidths: Array = self._downlink.worker_bandwidths[receivers]
        bandwidths = np.minimum(sender_bandwidths, receiver_bandwidths)
        crossings = []
        for hop_index in np.flatnonzero(sends_across).tolist():
            for region_name in self._region_names[[members[hop_index], receivers[hop_index]]]:
                if region_name is None:  # the server's region has no link
                    continue
                latency = get_latency(region_name)
                region_bandwidth = self._config.regions[region_name].bandwidth or math.inf
                crossings.append(RegionCrossing(hop_index, region_name, latency))
                latencies_ns[hop_index] += latency
                bandwidths[hop_index] = min(bandwidths[hop_index], region_bandwidth)
        return RingHops(latencies_ns, bandwidths, crossings)

    def _compute_timing(self, hops: RingHops) -> tuple[Nanoseconds, dict[str, float]]:
        """Return the duration, and the fraction of it that is attributed to each region's link."""
        member_count = len(hops.bandwidths)
        if member_count < 2:
            return 0, {}
        chunk_bytes = self._uplink.message_bytes / member_count
        path = max(
            hops.find_longest_chunk_path(chunk_bytes),
            hops.find_bottleneck_path(),
            key=partial(hops.compute_duration_ns, chunk_bytes),
        )
        duration_ns = hops.compute_duration_ns(chunk_bytes, path)
        if not duration_ns:
            return 0, {}

        attributed_ns: dict[str, float] = defaultdict(float)
        for hop_index, region_name, latency in hops.region_crossings:
            attributed_ns[region_name] += path.latency_counts[hop_index] * latency
            hop_bandwidth = hops.bandwidths[hop_index]
            if self._config.regions[region_name].bandwidth == hop_bandwidth:
                hop_bytes = path.chunk_counts[hop_index] * chunk_bytes
                attributed_ns[region_name] += hop_bytes / hop_bandwidth * 1e9
        # If two links of equal bandwidth limit one hop, the sum may exceed the duration.
        total_ns = max(sum(attributed_ns.values()), duration_ns)
        return duration_ns, {name: time_ns / total_ns for name, time_ns in attributed_ns.items()}
