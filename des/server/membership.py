"""Sets of workers: those that are up, that barriers wait for, and that are queued for a job."""

from array import array
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from des.server.timers import Timer, TimerRegistry
from workloads.common.type_aliases import Nanoseconds

_ABSENT = -1  # the index of a worker that is not in the set


class WorkerSet:
    """A set of worker ids with O(1) insertion, removal and random draws.

    `server.up` and `server.counted_in` are of this type. It supports `len`, `in`, and iteration in
    ascending order.

    Args:
        worker_count: The number of workers in the cluster.
        is_full: Whether the set initially contains all of them, rather than none.
    """

    def __init__(self, worker_count: int, is_full: bool) -> None:
        # A sparse set: the members in arbitrary order, and each worker's index among them.
        initial_members = np.arange(worker_count if is_full else 0, dtype=np.intc)
        self._members = array("i", initial_members.tobytes())
        self._indices = self._members[:] if is_full else array("i", [_ABSENT]) * worker_count

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._members))

    def __contains__(self, worker: int) -> bool:
        return 0 <= worker < len(self._indices) and self._indices[worker] != _ABSENT

    def draw(self, rng: np.random.Generator) -> int:
        """Draw one member uniformly at random.

        Args:
            rng: The generator to use, normally `server.rng`.

        Returns:
            The member's id.

        Raises:
            IndexError: If the set is empty.
        """
        return self._members[int(rng.random() * len(self._members))]

    def sample(self, rng: np.random.Generator, count: int) -> list[int]:
        """Draw members uniformly at random, without replacement.

        Args:
            rng: The generator to use, normally `server.rng`.
            count: The number of members to draw. If the set has no more, all are returned.

        Returns:
            Their ids, in ascending order.
        """
        if count >= len(self._members):
            return list(self)
        indices = rng.choice(len(self._members), count, replace=False, shuffle=False)
        return sorted(self._members[index] for index in indices.tolist())

    def add(self, worker: int) -> None:
        """Add `worker`, unless it is a member."""
        if self._indices[worker] == _ABSENT:
            self._indices[worker] = len(self._members)
            self._members.append(worker)

    def discard(self, worker: int) -> None:
        """Remove `worker`, if it is a member."""
        index = self._indices[worker]
        if index == _ABSENT:
            return
        self._indices[worker] = _ABSENT
        last_member = self._members.pop()
        if last_member != worker:  # it fills the gap
            self._members[index] = last_member
            self._indices[last_member] = index


class ConcurrencyLimiter:
    """Queues workers that were sent a model until fewer than `limit` jobs are in flight."""

    def __init__(self, worker_count: int, limit: int, rng: np.random.Generator) -> None:
        self._limit = limit
        self._rng = rng
        self._queued_workers = WorkerSet(worker_count, is_full=False)
        # Bound methods rather than wrappers, to save a call per job.
        self.enqueue_worker = self._queued_workers.add
        self.discard_worker = self._queued_workers.discard

    def pop_worker(self, in_flight_count: int) -> int | None:
        """Dequeue a uniformly drawn worker. Return None at the limit, or if none is queued."""
        if in_flight_count >= self._limit or not self._queued_workers:
            return None
        worker = self._queued_workers.draw(self._rng)
        self._queued_workers.discard(worker)
        return worker


class Membership:
    """A failure detector that evicts a worker once it has been down for a timeout.

    Args:
        worker_count: The number of workers.
        timers: The registry for the eviction timers.
        give_up_after_ns: The timeout, or None to evict no worker.
        on_evicted: Called with a worker whose timer has fired. A timeout of 0 uses no timer: see
            `mark_down`.

    Attributes:
        up: The workers that are up.
        counted_in: The workers that are up, or down but not evicted.
        is_down: For each worker, whether it is down. This is faster to test than `up`.
    """

    def __init__(
        self,
        worker_count: int,
        timers: TimerRegistry,
        give_up_after_ns: Nanoseconds | None,
        on_evicted: Callable[[int], None],
    ) -> None:
        self.up = WorkerSet(worker_count, is_full=True)
        self.counted_in = (
            self.up if give_up_after_ns == 0 else WorkerSet(worker_count, is_full=True)
        )
        self.is_down = [False] * worker_count
        self._timers = timers
        self._give_up_after_ns = give_up_after_ns
        self._on_evicted = on_evicted
        self._eviction_timers: dict[int, Timer] = {}

    @property
    def eviction_timer_count(self) -> int:
        return len(self._eviction_timers)

    def mark_down(self, worker: int) -> bool:
        """Record a crash of `worker`, and return whether that evicts it immediately.

        If so, `on_evicted` is not called, so that the caller can report the crash first.
        """
        self.is_down[worker] = True
        self.up.discard(worker)
        if self._give_up_after_ns:
            evict = partial(self._evict_worker, worker)
            self._eviction_timers[worker] = Timer(self._timers, self._give_up_after_ns, evict)
        return self._give_up_after_ns == 0

    def mark_up(self, worker: int) -> None:
        """Record the recovery of `worker`, and cancel or undo its eviction."""
        self.is_down[worker] = False
        self.up.add(worker)
        self.counted_in.add(worker)
        if timer := self._eviction_timers.pop(worker, None):
            timer.cancel()

    def _evict_worker(self, worker: int) -> None:
        del self._eviction_timers[worker]
        self.counted_in.discard(worker)
        self._on_evicted(worker)
