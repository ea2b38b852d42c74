"""The interfaces that the server requires of the cluster and of the algorithm."""

from collections.abc import Callable, Sequence, Set
from typing import Any, Protocol

from des.server.job import Job
from workloads.common.type_aliases import Nanoseconds, Seconds


class Transport(Protocol):
    """Carries jobs to the workers and back, and reports their events to a `Dispatcher`.

    Attributes:
        worker_count: The number of workers.
        local_steps: The number of local steps in a job, for each worker.
    """

    worker_count: int
    local_steps: list[int]

    @property
    def now(self) -> Nanoseconds:
        """The simulated time."""

    def dispatch_job(self, worker: int, /) -> Job:
        """Start a job for `worker`, and return it with `worker`, `index` and `sent_ns` set."""

    def cancel_jobs(self, worker: int, /) -> None:
        """Abort all in-flight jobs of `worker`."""

    def count_jobs_in_flight(self, worker: int, /) -> int:
        """Return the number of jobs of `worker` that are neither handled nor aborted."""

    # A timeout's handle has a type of the transport's choice. The server only passes it back.

    def schedule_timeout(
        self, delay: Nanoseconds, action: Callable[[], None], run_last: bool = False, /
    ) -> Any:  # noqa: ANN401
        """Call `action` after `delay`, and return a handle for `cancel_timeout`.

        It runs after the arrivals that have the same timestamp. With `run_last`, it also runs after
        the crashes and recoveries that have that timestamp.
        """

    def cancel_timeout(self, handle: Any, /) -> None:  # noqa: ANN401
        """Cancel the timeout `handle`, unless it has fired."""

    def start_all_reduce(self, workers: Sequence[int], /) -> Nanoseconds:
        """Start an all-reduce over `workers`, and return its duration."""

    def abort_all_reduce(self) -> None:
        """Abort the all-reduce in progress."""

    def defer_job_outcome(self) -> Callable[[bool], None]:
        """Leave the logged outcome of the job that is being handled undecided.

        Returns:
            A function that decides it, whose argument says whether the job was lost.
        """

    def compute_mean_round_trip_times(self) -> list[Seconds]:
        """Return each worker's mean round-trip time, as configured."""

    def compute_min_round_trip_times(self) -> list[Seconds]:
        """Return a lower bound on each worker's round-trip time without incidents."""


class AlgorithmCallbacks(Protocol):
    """The part of `Algorithm` that the dispatcher uses. That class documents the members."""

    keeps_models: bool
    continuous: bool

    def start(self) -> None: ...
    def on_arrival(self, job: Job) -> None: ...
    def on_crash(self, worker: int) -> None: ...
    def on_give_up(self, worker: int) -> None: ...
    def on_return(self, worker: int) -> None: ...
    def on_lost(self, worker: int) -> None: ...
    def can_update(self, departed_workers: Set[int], /) -> bool: ...
