"""The two protocols that aggregate a round's messages: at the server, and by ring all-reduce."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Set

from des.algorithms.common.barrier import Barrier
from des.algorithms.common.sampling import sample_round_workers
from des.server.job import Job
from des.server.job_results import DeferredJob
from des.server.server import Server
from des.server.timers import MIN_DELAY, Timer
from workloads.common.config_base import resolve_count
from workloads.common.type_aliases import Seconds


class RoundAggregator(ABC):
    """Decides when rounds begin and end, and which jobs they include. It does no arithmetic.

    Args:
        server: The algorithm's server.
        accumulate_job: Called with each job that the round includes, while it is readable.
        update_model: Called at the end of a round that includes at least one job.
    """

    def __init__(
        self,
        server: Server,
        accumulate_job: Callable[[Job], None],
        update_model: Callable[[], None],
    ) -> None:
        self._server = server
        self._accumulate_job = accumulate_job
        self._update_model = update_model
        self.barrier = Barrier(server, self.end_round)

    @abstractmethod
    def begin_round(self) -> None:
        """Select the round's workers, and send them the model."""

    @abstractmethod
    def end_round(self) -> None:
        """Stop waiting for workers, aggregate the jobs that have arrived, and start a new round."""

    @abstractmethod
    def on_arrival(self, job: Job) -> None:
        """Include `job` in the round, and end the round if it is complete."""

    @abstractmethod
    def on_crash(self, worker: int) -> None:
        """Handle a crash of `worker`, which the barrier does not evict yet."""

    def on_return(self, worker: int) -> None:
        """Resend the model to `worker` if it is pending. Otherwise it joins the next round."""
        if worker not in self.barrier.pending_workers:
            self.barrier.schedule_callback_if_open()
        elif not self._server.busy(worker):
            self._server.send(worker)

    def can_update(self, departed_workers: Set[int]) -> bool:
        """Return whether the round can finish without `departed_workers`.

        This is called only if `give_up_after` is infinite.
        """
        return not self.barrier.pending_workers & departed_workers

    @abstractmethod
    def is_blocked(self, unreachable: Set[int], retained: Set[int]) -> bool:
        """Return whether no round can make an update. See `Algorithm.is_blocked`."""


class ServerAggregator(RoundAggregator):
    """Accumulates each message as it reaches the server. See `Rounds` for the options."""

    def __init__(
        self,
        server: Server,
        accumulate_job: Callable[[Job], None],
        update_model: Callable[[], None],
        wait_for: int | str | None,
        deadline: Seconds | None,
    ) -> None:
        super().__init__(server, accumulate_job, update_model)
        self._wait_for = wait_for
        self._deadline = deadline
        self._deadline_timer: Timer | None = None
        self._report_count = 0
        self._quorum = 0  # the number of reports that ends the current round

    def begin_round(self) -> None:
        server = self._server
        sample = sample_round_workers(server)
        members = list(server.counted_in) if sample is None else sample
        self.barrier.pending_workers = set(members)
        self._report_count = 0
        self._quorum = resolve_count(self._wait_for, len(members))
        server.send_all(members)
        if self._deadline and members:
            self._deadline_timer = server.after(self._deadline, self._on_deadline)

    def end_round(self) -> None:
        if self._report_count:
            self._update_model()
        if self._deadline_timer:
            self._deadline_timer.cancel()
        for worker in sorted(self.barrier.pending_workers):
            self._server.cancel(worker)
        if self._report_count or self._server.up:  # otherwise the first recovery begins the round
            self.begin_round()

    def on_arrival(self, job: Job) -> None:
        self._accumulate_job(job)
        self._report_count += 1
        self.barrier.pending_workers.remove(job.worker)
        if self._report_count == self._quorum or not self.barrier.pending_workers:
            self.end_round()

    def on_crash(self, worker: int) -> None:
        """Do nothing: a message that has reached the server survives its worker."""

    def can_update(self, departed_workers: Set[int]) -> bool:
        if self._deadline:
            return True
        remaining_count = len(self.barrier.pending_workers - departed_workers)
        return self._report_count + remaining_count >= self._quorum

    def is_blocked(self, unreachable: Set[int], retained: Set[int]) -> bool:
        pending_workers = self.barrier.pending_workers
        if not pending_workers & retained:  # evictions may end the round
            return len(unreachable) == self._server.n and not self._report_count
        has_no_reports = not self._report_count and pending_workers <= unreachable
        return has_no_reports or not self.can_update(unreachable)

    def _on_deadline(self) -> None:
        self._quorum = 1  # if no worker has reported, the first report ends the round
        if self._report_count:
            self.end_round()


class AllReduceAggregator(RoundAggregator):
    """Aggregates by ring all-reduce, once every worker has finished computing.

    A message stays on its worker until the all-reduce completes, so a crash before then loses it.
    """

    def __init__(
        self,
        server: Server,
        accumulate_job: Callable[[Job], None],
        update_model: Callable[[], None],
    ) -> None:
        super().__init__(server, accumulate_job, update_model)
        self._held_jobs: dict[int, DeferredJob] = {}
        self._timer: Timer | None = None  # of the all-reduce, or of the restart before it
        self._needs_restart = False  # whether a crash has aborted this round's all-reduce

    def begin_round(self) -> None:
        self._held_jobs = {}
        self.barrier.pending_workers = set(self._server.counted_in)
        self._server.send_all(self._server.counted_in)

    def end_round(self) -> None:
        server = self._server
        if self._timer:
            return
        if not self._held_jobs:
            if server.up:  # otherwise the first recovery begins the round
                self.begin_round()
        elif self._needs_restart and server.restart_time >= MIN_DELAY:
            self._timer = server.after(server.restart_time, self._start_all_reduce)
        else:
            self._start_all_reduce()

    def on_arrival(self, job: Job) -> None:
        self._held_jobs[job.worker] = self._server.hold(job)
        self.barrier.pending_workers.remove(job.worker)
        if not self.barrier.pending_workers:
            self.end_round()

    def on_crash(self, worker: int) -> None:
        """Lose the message of `worker`, if it has one, and abort an all-reduce that includes it."""
        if worker not in self._held_jobs:
            return
        self._held_jobs.pop(worker).lose()
        self.barrier.pending_workers.add(worker)
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._needs_restart = True

    def is_blocked(self, unreachable: Set[int], retained: Set[int]) -> bool:
        if self.barrier.pending_workers & retained:
            return True
        return len(unreachable) == self._server.n and not self._held_jobs

    def _start_all_reduce(self) -> None:
        self._timer = self._server.all_reduce(self._finish_all_reduce, self._held_jobs)
        self._needs_restart = False

    def _finish_all_reduce(self) -> None:
        self._timer = None
        for job in self._held_jobs.values():
            job.use(self._accumulate_job)
        self._update_model()
        self.begin_round()
