"""Eviction of a worker's cached gradient after a timeout."""

from functools import partial

from des.server.server import Server
from des.server.timers import MIN_DELAY, Timer
from des.server.worker_table import WorkerTable
from workloads.common.type_aliases import Seconds


class EvictionTimeout:
    """Removes a worker's entry from `table` once the worker has been down for `timeout`.

    The algorithm must forward its calls of `on_arrival`, `on_crash` and `on_return`.

    Attributes:
        evicted_workers: The workers that were evicted and have not reported since.
    """

    def __init__(self, server: Server, table: WorkerTable, timeout: Seconds) -> None:
        self._server = server
        self._table = table
        self._timeout = timeout
        self._timers: dict[int, Timer] = {}
        self.evicted_workers: set[int] = set()
        for worker in range(server.n):
            self._start_timer_if_down(worker)

    def on_arrival(self, worker: int) -> None:
        self.evicted_workers.discard(worker)
        # The worker may have crashed while its message was queued at the server.
        self._start_timer_if_down(worker)

    def on_crash(self, worker: int) -> None:
        self._start_timer_if_down(worker)

    def on_return(self, worker: int) -> None:
        if timer := self._timers.pop(worker, None):
            timer.cancel()

    def _start_timer_if_down(self, worker: int) -> None:
        server = self._server
        if worker in server.up or worker in self._timers:
            return
        evict = partial(self._evict_worker, worker)
        if self._timeout < MIN_DELAY:
            self._timers[worker] = server.when_settled(evict)
        else:
            self._timers[worker] = server.after(self._timeout, evict)

    def _evict_worker(self, worker: int) -> None:
        del self._timers[worker]
        self._table.remove(worker)
        self.evicted_workers.add(worker)
