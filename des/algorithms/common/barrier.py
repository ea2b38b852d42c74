"""Elastic barriers: waits for a set of workers that skip those the server has given up on."""

import math
from collections.abc import Callable

from des.server.server import Server


class Barrier:
    """The workers that an algorithm waits for. The barrier is open when none is pending.

    The algorithm fills `pending_workers`, removes a worker when it reports, and proceeds by itself
    after the last report. `on_open` is for when an eviction or a recovery lets it proceed instead.

    Attributes:
        pending_workers: The workers that have yet to report.
        is_elastic: Whether workers are ever evicted, that is, `server.give_up_after` is finite.
    """

    def __init__(self, server: Server, on_open: Callable[[], None]) -> None:
        self._server = server
        self._on_open = on_open
        self._has_evicted_worker = False
        self.pending_workers: set[int] = set()
        self.is_elastic = server.give_up_after < math.inf

    def evict_worker(self, worker: int) -> None:
        """Stop waiting for `worker`, which the server has given up on."""
        # If it is busy, its message is queued at the server, and still counts.
        if worker in self.pending_workers and not self._server.busy(worker):
            self.pending_workers.remove(worker)
            self._has_evicted_worker = True
        self.schedule_callback_if_open()

    def schedule_callback_if_open(self) -> None:
        """Call `on_open` after all crashes and recoveries at this timestamp, if open till then."""
        if not self.pending_workers:
            self._server.when_settled(self._run_callback_if_open)

    def get_remarks(self, restart_time: float = 0.0) -> list[str]:
        """Return a caveat if an eviction took no time, by `give_up_after` and `restart_time`."""
        if not self._has_evicted_worker or self._server.give_up_after or restart_time:
            return []
        return [
            "Noticing failures was free: a barrier went on the instant that a worker crashed, "
            "as `server.give_up_after` is 0"
        ]

    def _run_callback_if_open(self) -> None:
        if not self.pending_workers:
            self._on_open()


class ContinuousBarrier(Barrier):
    """A barrier for continuous workers, which keep computing after they have reported.

    Attributes:
        members: The workers in the current round, whether or not they have reported.
    """

    def __init__(self, server: Server, on_open: Callable[[], None]) -> None:
        super().__init__(server, on_open)
        self.members: set[int] = set()

    def evict_worker(self, worker: int) -> None:
        self.members.discard(worker)
        super().evict_worker(worker)

    def on_return(self, worker: int) -> None:
        """Resend the model to `worker` if it is a member. Otherwise it joins the next round."""
        if worker in self.members:
            self._server.send(worker)
        else:
            self.schedule_callback_if_open()
