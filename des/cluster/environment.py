"""The adapter of SimPy: an integer nanosecond clock, event priorities and event cancellation.

No other module imports SimPy. `PriorityEvent` holds the only use of SimPy's private names.
"""

import itertools
from collections.abc import Callable, Generator
from heapq import heapify, heappop, heappush
from typing import Any

import numpy as np
import simpy
from simpy.events import NORMAL, URGENT

from des.scenario.config.cluster import MAX_WORKERS
from workloads.common.type_aliases import Array, Nanoseconds
from workloads.common.units import MAX_SECONDS

NEVER = 2**63 - 1  # later than any timestamp, and still an int64
MAX_TIME_NS = 4 * 10**18  # the longest job that starts before this time ends before NEVER

# Simultaneous events are processed in the order of these priorities, lowest first. They are
# MAX_WORKERS apart, so that a worker id added to ARRIVAL, CRASH or RECOVERY breaks ties.
START_PRIORITY = URGENT
PROGRESS_PRIORITY = NORMAL  # transfers and computations end
HANDLING_PRIORITY = 1 * MAX_WORKERS  # the server finishes handling a job
ARRIVAL_PRIORITY = 2 * MAX_WORKERS  # results reach the server
DEADLINE_PRIORITY = 3 * MAX_WORKERS  # timers and retries fire
RESUME_PRIORITY = 4 * MAX_WORKERS  # continuous workers start their next job
CRASH_PRIORITY = 5 * MAX_WORKERS
RECOVERY_PRIORITY = 6 * MAX_WORKERS
POST_MEMBERSHIP_PRIORITY = 7 * MAX_WORKERS  # timers that must follow crashes and recoveries
EVALUATION_PRIORITY = 8 * MAX_WORKERS
STOP_PRIORITY = 9 * MAX_WORKERS

_MIN_COMPACTION_SIZE = 64

Interrupt = simpy.Interrupt


def to_nanosecond_array(seconds: Array | float) -> Array:
    """Return `seconds`, capped at MAX_SECONDS, as rounded int64 nanoseconds."""
    nanoseconds: Array = np.rint(np.minimum(seconds, MAX_SECONDS) * 1e9).astype(np.int64)
    return nanoseconds


class PriorityEvent(simpy.Event):
    """An event that is created in the succeeded state, like a timeout, but takes any priority."""

    # These two names are private to SimPy, which reads them when it processes an event. Their
    # public setters, `Event.succeed` and `Timeout`, also schedule the event at NORMAL priority,
    # and work once for each object. That would double the event count, which checkpoints store.
    _ok = True
    _value = None

    # A list if a process may wait on the event. Otherwise it may be a shared tuple, which saves
    # an allocation. It is None while the event is not scheduled.
    callbacks: Any


type EventCallback = Callable[[PriorityEvent], None]
type ProcessGenerator = Generator[PriorityEvent]
type _ScheduleFunction = Callable[[PriorityEvent, int, Nanoseconds], None]


class SimulationEnvironment(simpy.Environment):
    """A SimPy environment whose events can be cancelled.

    SimPy cannot unschedule an event, so a cancelled one stays queued and does nothing when it is
    due. Once SimPy's queue holds more than `max_cancelled_count` of those, `schedule` is replaced
    by that of a `_DeferredEventQueue`. Callers must therefore not cache `schedule`.
    """

    now: Nanoseconds
    schedule: _ScheduleFunction  # type: ignore[assignment]

    def __init__(self, max_cancelled_count: int) -> None:
        super().__init__()
        self._cancellation_budget = max_cancelled_count
        self._cancelled_callbacks = (self._skip_cancelled_event,)
        self._deferred_queue: _DeferredEventQueue | None = None

    def schedule_after(
        self, delay: Nanoseconds, priority: int, callback: EventCallback | None = None
    ) -> PriorityEvent:
        """Schedule and return an event that calls `callback`, or that a process can wait on."""
        event = PriorityEvent(self)
        if callback:
            event.callbacks.append(callback)
        self.schedule(event, priority, delay)
        return event

    def cancel_event(self, event: PriorityEvent) -> None:
        """Cancel `event`. Do nothing if it has been processed or is not scheduled."""
        if event.callbacks is not None:
            event.callbacks = self._cancelled_callbacks
            self._cancellation_budget -= 1
            if self._cancellation_budget < 0 and not self._deferred_queue:
                self._deferred_queue = _DeferredEventQueue(self, self._cancelled_callbacks)
                self.schedule = self._deferred_queue.schedule_event

    def _skip_cancelled_event(self, _: PriorityEvent) -> None:
        self._cancellation_budget += 1


class _DeferredEventQueue:
    """A heap of future events in front of SimPy's queue, from which cancelled ones are removed.

    It passes each event to SimPy when it is due, in the order of scheduling, so that the
    processing order is unchanged. Without it, the cancelled jobs of a very slow worker would
    accumulate without bound.
    """

    def __init__(
        self, environment: SimulationEnvironment, cancelled_callbacks: tuple[EventCallback]
    ) -> None:
        self._environment = environment
        self._cancelled_callbacks = cancelled_callbacks
        self._schedule_in_simpy = environment.schedule
        # The entries are (due time, sequence number, priority, event).
        self._deferred_events: list[tuple[Nanoseconds, int, int, PriorityEvent]] = []
        self._sequence_numbers = itertools.count()
        self._release_times: list[Nanoseconds] = []  # of scheduled releases, the earliest last
        self._compaction_size = _MIN_COMPACTION_SIZE

    def schedule_event(
        self, event: PriorityEvent, priority: int = NORMAL, delay: Nanoseconds = 0
    ) -> None:
        """Schedule `event` as `simpy.Environment.schedule` does."""
        if not delay:
            self._schedule_in_simpy(event, priority, 0)
            return
        if len(self._deferred_events) >= self._compaction_size:
            self._remove_cancelled_events()
        due_ns = self._environment.now + delay
        heappush(self._deferred_events, (due_ns, next(self._sequence_numbers), priority, event))
        self._schedule_release()

    def _remove_cancelled_events(self) -> None:
        self._deferred_events = [
            entry
            for entry in self._deferred_events
            if entry[3].callbacks is not self._cancelled_callbacks
        ]
        self._compaction_size = 2 * len(self._deferred_events) + _MIN_COMPACTION_SIZE
        heapify(self._deferred_events)

    def _schedule_release(self) -> None:
        """Ensure that a release is scheduled no later than the earliest deferred event."""
        if not self._deferred_events:
            return
        due_ns = self._deferred_events[0][0]
        if not self._release_times or due_ns < self._release_times[-1]:
            self._release_times.append(due_ns)
            release_event = PriorityEvent(self._environment)
            release_event.callbacks.append(self._release_due_events)
            self._schedule_in_simpy(release_event, URGENT, due_ns - self._environment.now)

    def _release_due_events(self, _: PriorityEvent) -> None:
        now = self._release_times.pop()
        while self._deferred_events and self._deferred_events[0][0] == now:
            priority, event = heappop(self._deferred_events)[2:]
            self._schedule_in_simpy(event, priority, 0)
        self._schedule_release()
