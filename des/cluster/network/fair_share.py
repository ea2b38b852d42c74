"""Max-min fair sharing of the server's link in one direction, and of the regions' links behind it.

A transfer's *cap* is the bandwidth of its worker's link. The transfers of a region that have the
same cap form a *rate class*, and all move at one rate:

- A *capped* class, whose cap is at most the region's fair rate, moves at its cap. Its completion
  times are kept in simulated time.
- The other classes move at the fair rate. Their completion times are kept in *virtual time*, as in
  fair queueing: the number of bytes that one transfer at the fair rate has moved.

A change of the fair rate therefore reschedules no transfer, and costs O(log n) for each class
whose cap it crosses. Bandwidths are in bytes per second, and rates in bytes per nanosecond.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from operator import attrgetter

from des.cluster.environment import (
    MAX_TIME_NS,
    PROGRESS_PRIORITY,
    PriorityEvent,
    SimulationEnvironment,
)
from des.cluster.timed_job import JobCallback, TimedJob
from workloads.common.type_aliases import Nanoseconds

_MAX_CACHED_CLASSES = 4096  # for each region; beyond this, a class without transfers is deleted
_MIN_COMPACTION_SIZE = 64
_MAX_DELAY_NS = float(MAX_TIME_NS)
_HYSTERESIS = 1 + 1e-9  # keeps rounding errors from switching a state back and forth
_NO_ENTRY = -1

_get_cap = attrgetter("cap")

# The entries are (completion time of the class's first transfer, entry id, class). They are
# deleted lazily: an entry is stale unless its id is the class's `entry_id`.
type _CompletionHeap = list[tuple[float, int, _RateClass]]


class _RateClass:
    """Transfers with one cap. All messages have one size, so they complete in FIFO order."""

    def __init__(self, cap: float, region_link: RegionLink) -> None:
        self.cap = cap
        self.region_link = region_link
        self.transfers: deque[TimedJob] = deque()  # a cancelled one stays until it is first
        self.transfer_count = 0
        self.is_capped = False
        # The bytes that one transfer of this class had moved at `reference_time`, which is a
        # simulated time if the class is capped, and otherwise a virtual time.
        self.transferred_bytes = 0.0
        self.reference_time: float = 0
        self.entry_id = _NO_ENTRY


class RegionLink:
    """The transfers of one region, which share `rate` and then the server's link.

    Attributes:
        active_classes: The classes with transfers, sorted by cap.
        capped_class_count: How many of the first `active_classes` are capped.
        capped_rate: The total rate of the transfers in capped classes.
        uncapped_transfer_count: The number of transfers that move at `fair_rate`.
        is_bottleneck: Whether this link, and not the server's, determines `fair_rate`.
        bottleneck_time_ns: The time during which it did so, summed over the uncapped transfers.
        uncapped_heap: The completions of the uncapped classes, in virtual time.
    """

    def __init__(self, server_link: FairShareLink, bandwidth: float) -> None:
        self._server_link = server_link
        self._classes_by_bandwidth: dict[float, _RateClass] = {}
        self.rate = bandwidth / 1e9
        self.active_classes: list[_RateClass] = []
        self.capped_class_count = 0
        self.capped_rate = 0.0
        self.uncapped_transfer_count = 0
        self.fair_rate = 0.0
        self.virtual_time = 0.0
        self.is_bottleneck = False
        self.bottleneck_time_ns = 0.0
        self.uncapped_heap: _CompletionHeap = []

    def add_transfer(self, job: TimedJob) -> None:
        """Start transferring the message of `job`."""
        server_link = self._server_link
        server_link.advance_virtual_times()
        bandwidth = server_link.worker_bandwidths[job.worker]
        rate_class = self._classes_by_bandwidth.get(bandwidth)
        if rate_class is None:
            rate_class = self._classes_by_bandwidth[bandwidth] = _RateClass(bandwidth / 1e9, self)
        is_first_transfer = not rate_class.transfer_count
        if is_first_transfer:
            self._activate_class(rate_class)
        job.current_link = self
        job.finish_tag = self._get_transferred_bytes(rate_class) + server_link.message_bytes
        rate_class.transfers.append(job)
        self._update_transfer_count(rate_class, 1)
        if is_first_transfer:
            self._push_completion(rate_class)
        server_link.rebalance()
        # Any later transfer of a class completes after the first, and can only delay the others.
        if is_first_transfer:
            server_link.schedule_completion(server_link.find_next_completion()[0])

    def remove_transfer(self, job: TimedJob) -> None:
        """Cancel the transfer of `job`, and give its bandwidth to the others."""
        server_link = self._server_link
        server_link.advance_virtual_times()
        self.detach_transfer(job)
        server_link.rebalance()
        server_link.schedule_completion(server_link.find_next_completion()[0])

    def get_transferred_fraction(self, job: TimedJob, now: Nanoseconds) -> float:
        """Return the fraction of the message of `job` that has been transferred by `now`."""
        server_link = self._server_link
        rate_class = self._classes_by_bandwidth[server_link.worker_bandwidths[job.worker]]
        rate = rate_class.cap if rate_class.is_capped else self.fair_rate
        recent_bytes = (now - server_link.updated_ns) * rate
        remaining_bytes = job.finish_tag - self._get_transferred_bytes(rate_class) - recent_bytes
        return min(max(1 - remaining_bytes / server_link.message_bytes, 0), 1)

    def detach_transfer(self, job: TimedJob) -> None:
        """Remove `job` from its class. The caller must rebalance the server's link."""
        bandwidth = self._server_link.worker_bandwidths[job.worker]
        rate_class = self._classes_by_bandwidth[bandwidth]
        job.current_link = None
        self._update_transfer_count(rate_class, -1)
        while rate_class.transfers and rate_class.transfers[0].current_link is not self:
            rate_class.transfers.popleft()
        if rate_class.transfer_count:
            self._push_completion(rate_class)
            return
        index = bisect.bisect_left(self.active_classes, rate_class.cap, key=_get_cap)
        del self.active_classes[index]
        if rate_class.is_capped:
            self._update_capped_class_count(-1)
        rate_class.entry_id = _NO_ENTRY
        if len(self._classes_by_bandwidth) > _MAX_CACHED_CLASSES:
            del self._classes_by_bandwidth[bandwidth]

    def switch_class_mode(self, rate_class: _RateClass) -> None:
        """Make the last capped class uncapped, or the first uncapped class capped."""
        transfer_count = rate_class.transfer_count
        rate_class.transferred_bytes = self._get_transferred_bytes(rate_class)
        self._update_transfer_count(rate_class, -transfer_count)
        rate_class.is_capped = not rate_class.is_capped
        if rate_class.is_capped:
            rate_class.reference_time = self._server_link.updated_ns
            self._update_capped_class_count(1)
        else:
            rate_class.reference_time = self.virtual_time
            self._update_capped_class_count(-1)
        self._update_transfer_count(rate_class, transfer_count)
        self._push_completion(rate_class)

    def _get_transferred_bytes(self, rate_class: _RateClass) -> float:
        """Return the bytes that one transfer of `rate_class` had moved at the last update."""
        if rate_class.is_capped:
            elapsed_ns = self._server_link.updated_ns - rate_class.reference_time
            return rate_class.transferred_bytes + elapsed_ns * rate_class.cap
        return rate_class.transferred_bytes + (self.virtual_time - rate_class.reference_time)

    def _activate_class(self, rate_class: _RateClass) -> None:
        """Insert `rate_class` into `active_classes`, and reset its byte count."""
        index = bisect.bisect(self.active_classes, rate_class.cap, key=_get_cap)
        self.active_classes.insert(index, rate_class)
        rate_class.transferred_bytes = 0.0
        rate_class.is_capped = index < self.capped_class_count
        if rate_class.is_capped:
            self.capped_class_count += 1
            rate_class.reference_time = self._server_link.updated_ns
        else:
            rate_class.reference_time = self.virtual_time

    def _update_transfer_count(self, rate_class: _RateClass, delta: int) -> None:
        rate_class.transfer_count += delta
        if rate_class.is_capped:
            self.capped_rate += delta * rate_class.cap
        else:
            self.uncapped_transfer_count += delta
            if not self.uncapped_transfer_count:
                self.fair_rate = self.virtual_time = 0.0

    def _update_capped_class_count(self, delta: int) -> None:
        self.capped_class_count += delta
        if not self.capped_class_count:
            self.capped_rate = 0.0  # discards the accumulated rounding error

    def _push_completion(self, rate_class: _RateClass) -> None:
        """Replace the heap entry of `rate_class` with the completion of its first transfer."""
        server_link = self._server_link
        remaining_bytes = rate_class.transfers[0].finish_tag - rate_class.transferred_bytes
        if rate_class.is_capped:
            heap = server_link.capped_heap
            completion_time = rate_class.reference_time + remaining_bytes / rate_class.cap
        else:
            heap = self.uncapped_heap
            completion_time = rate_class.reference_time + remaining_bytes
        rate_class.entry_id = next(server_link.entry_ids)
        heappush(heap, (completion_time, rate_class.entry_id, rate_class))
        if len(heap) > server_link.compaction_size:
            heap[:] = [entry for entry in heap if entry[1] == entry[2].entry_id]
            heapify(heap)
            server_link.compaction_size = max(server_link.compaction_size, 4 * len(heap))


class FairShareLink:
    """The server's link, whose `bandwidth` may be infinite. Transfers enter by a `RegionLink`.

    `on_transferred` is called with each job whose transfer completes.

    Attributes:
        worker_bandwidths: The cap of each worker's transfers, by worker id.
        updated_ns: The simulated time up to which the virtual times have been advanced.
        capped_heap: The completions of all regions' capped classes, in simulated time.
        compaction_size: The heap length above which stale entries are removed.
    """

    def __init__(
        self,
        environment: SimulationEnvironment,
        bandwidth: float,
        message_bytes: float,
        worker_bandwidths: Sequence[float],
        on_transferred: JobCallback,
    ) -> None:
        self._environment = environment
        self._rate = bandwidth / 1e9
        self._on_transferred = on_transferred
        self._region_links: list[RegionLink] = []
        self._completion_event: PriorityEvent | None = None
        self._completion_event_ns = 0
        self.message_bytes = message_bytes
        self.worker_bandwidths = worker_bandwidths
        self.updated_ns = 0
        self.capped_heap: _CompletionHeap = []
        self.entry_ids = itertools.count()
        self.compaction_size = _MIN_COMPACTION_SIZE

    def add_region_link(self, bandwidth: float) -> RegionLink:
        region_link = RegionLink(self, bandwidth)
        self._region_links.append(region_link)
        return region_link

    def advance_virtual_times(self) -> None:
        """Advance each region's virtual time to the present. This must precede any rate change."""
        now = self._environment.now
        if now != self.updated_ns:
            elapsed_ns = float(now - self.updated_ns)
            self.updated_ns = now
            for link in self._region_links:
                link.virtual_time += link.fair_rate * elapsed_ns
                if link.is_bottleneck:
                    link.bottleneck_time_ns += link.uncapped_transfer_count * elapsed_ns

    def rebalance(self) -> None:
        """Restore the max-min fair rates after a transfer was added or removed."""
        while not self._try_assign_fair_rates():
            pass

    def _try_assign_fair_rates(self) -> bool:
        """Assign the fair rates that the current `is_capped` and `is_bottleneck` flags imply.

        If those rates contradict a flag, flip the first such flag and return False.
        """
        available_rate = self._rate
        sharing_count = 0  # the transfers that move at the server's fair rate
        for link in self._region_links:
            if link.is_bottleneck:
                available_rate -= link.rate
            else:
                available_rate -= link.capped_rate
                sharing_count += link.uncapped_transfer_count
        if sharing_count:
            server_share = available_rate / sharing_count
        else:
            server_share = _get_share_if_all_capped(self._rate, available_rate)

        for link in self._region_links:
            uncapped_count = link.uncapped_transfer_count
            if uncapped_count:
                region_share = (link.rate - link.capped_rate) / uncapped_count
            else:
                region_share = _get_share_if_all_capped(link.rate, link.rate - link.capped_rate)
            # A conditional expression is cheaper than a call of min().
            fair_rate = region_share if region_share < server_share else server_share
            classes = link.active_classes
            boundary = link.capped_class_count
            if boundary and classes[boundary - 1].cap > fair_rate * _HYSTERESIS:
                link.switch_class_mode(classes[boundary - 1])
                return False
            if uncapped_count and classes[boundary].cap <= fair_rate:
                link.switch_class_mode(classes[boundary])
                return False
            margin = 1.0 if link.is_bottleneck else _HYSTERESIS
            is_bottleneck = region_share * margin < server_share
            if is_bottleneck != link.is_bottleneck:
                link.is_bottleneck = is_bottleneck
                return False
            link.fair_rate = fair_rate if uncapped_count else 0.0
        return True

    def find_next_completion(self) -> tuple[float, _RateClass | None]:
        """Return the nanoseconds until the next completion and its class, or (inf, None)."""
        min_delay = math.inf
        next_class = None
        heap = self.capped_heap
        while heap and heap[0][1] != heap[0][2].entry_id:
            heappop(heap)
        if heap:
            completion_time, _, next_class = heap[0]
            min_delay = completion_time - self.updated_ns
        for link in self._region_links:
            if link.uncapped_transfer_count:
                heap = link.uncapped_heap
                while heap[0][1] != heap[0][2].entry_id:
                    heappop(heap)
                completion_time, _, rate_class = heap[0]
                delay = (completion_time - link.virtual_time) / link.fair_rate
                if delay < min_delay:
                    min_delay = delay
                    next_class = rate_class
        return min_delay, next_class

    def schedule_completion(self, delay: float) -> None:
        """Ensure that completions are checked within `delay` nanoseconds.

        An earlier event is kept. It finds nothing complete, and schedules the next.
        """
        if delay == math.inf:
            return
        if delay < 0.0:
            delay_ns = 0
        elif delay < _MAX_DELAY_NS:
            delay_ns = round(delay)
        else:
            delay_ns = MAX_TIME_NS
        event_ns = self.updated_ns + delay_ns
        if self._completion_event is None or event_ns < self._completion_event_ns:
            if self._completion_event:
                self._environment.cancel_event(self._completion_event)
            self._completion_event_ns = event_ns
            self._completion_event = self._environment.schedule_after(
                delay_ns, PROGRESS_PRIORITY, self._complete_transfers
            )

    def _complete_transfers(self, _: PriorityEvent) -> None:
        """Complete all transfers whose remaining time rounds to 0 ns."""
        self._completion_event = None
        self.advance_virtual_times()
        delay, rate_class = self.find_next_completion()
        while rate_class is not None and delay <= 0.5:
            job = rate_class.transfers[0]
            rate_class.region_link.detach_transfer(job)
            self.rebalance()
            self._on_transferred(job)
            delay, rate_class = self.find_next_completion()
        self.schedule_completion(delay)


def _get_share_if_all_capped(link_rate: float, available_rate: float) -> float:
    """Return the fair rate of a link without uncapped transfers.

    It is inf if the capped transfers fit, and -inf if they overload it, which uncaps a class.
    """
    return math.inf if available_rate >= link_rate * (1 - _HYSTERESIS) else -math.inf
