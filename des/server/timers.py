"""Cancellable callbacks at a later simulated time."""

from collections.abc import Callable, Sequence

from des.server.protocols import Transport
from workloads.common.type_aliases import Nanoseconds, Seconds

# The resolution of the simulated clock, and so the shortest delay that `server.after` accepts.
MIN_DELAY: Seconds = 1e-9


class TimerRegistry:
    """The state that a server's timers share.

    Attributes:
        transport: Schedules the timeouts.
        post_callback: Called after the action of each timer.
        pending_count: The number of timers that have neither fired nor been cancelled.
    """

    def __init__(self, transport: Transport, post_callback: Callable[[], None]) -> None:
        self.transport = transport
        self.post_callback = post_callback
        self.pending_count = 0


class Timer:
    """A pending call of `action`, as `server.after` and `server.when_settled` return it.

    Args:
        registry: The registry of the server's timers.
        delay: The simulated time until the timer fires.
        action: Called without arguments when it fires.
        run_last: Whether it fires after the crashes and recoveries that have the same timestamp.
            It always fires after the arrivals.
    """

    def __init__(
        self,
        registry: TimerRegistry,
        delay: Nanoseconds,
        action: Callable[[], None],
        run_last: bool = False,
    ) -> None:
        self._registry = registry
        self._action = action
        # None once the timer has fired or been cancelled.
        self._timeout = registry.transport.schedule_timeout(delay, self._fire, run_last)
        registry.pending_count += 1

    def cancel(self) -> None:
        """Cancel the timer. This does nothing if it has already fired or been cancelled."""
        if self._timeout is not None:
            self._registry.transport.cancel_timeout(self._timeout)
            self._registry.pending_count -= 1
            self._timeout = None

    def _fire(self) -> None:
        Timer.cancel(self)  # not the override, which would abort a completed all-reduce
        self._action()
        self._registry.post_callback()


class AllReduceTimer(Timer):
    """Starts an all-reduce over `workers`, and fires when it completes."""

    def __init__(
        self, registry: TimerRegistry, workers: Sequence[int], action: Callable[[], None]
    ) -> None:
        super().__init__(registry, registry.transport.start_all_reduce(workers), action)

    def cancel(self) -> None:
        """Abort the all-reduce, which frees its links, unless it has already ended."""
        if self._timeout is not None:
            self._registry.transport.abort_all_reduce()
        super().cancel()
