"""MIFA: memory-augmented impatient federated averaging."""

import math
from collections.abc import Sequence, Set

from des.algorithms.common.sampling import sample_round_workers
from des.server.algorithm import Algorithm
from des.server.job import Job
from workloads.common.type_aliases import Seconds
from workloads.common.units import PositiveDuration

# Each stage of a round trip is rounded to whole nanoseconds, so it may exceed its configured time.
_ROUNDING_MARGIN: Seconds = 5e-9


class Mifa(Algorithm):
    """Rounds of fixed duration, each ending with a step along the mean of cached gradients.

    A reply within the round replaces its worker's entry, and the other jobs are cancelled. The
    first step waits until every worker that is counted in has an entry.

    Args:
        deadline: The duration of a round. The default is the longest mean round-trip time.

    References:
        Gu et al. 2021.
    """

    has_rounds = True

    def __init__(self, deadline: PositiveDuration | None = None) -> None:
        self.deadline = deadline

    def start(self) -> None:
        server = self.server
        self.table = server.table()
        self.round_duration = self.deadline or max(server.mean_round_trips) + _ROUNDING_MARGIN
        for worker, min_round_trip in enumerate(server.least_round_trips):
            if min_round_trip > self.round_duration + _ROUNDING_MARGIN:
                server.stall(f"worker {worker} can never reply within the deadline")
        self.pending_workers: set[int] = set()  # the first step waits for their entries
        self.new_workers = list(server.counted_in)  # those that came up since the round began
        self.begin_round()

    def begin_round(self) -> None:
        server = self.server
        if not server.version:
            self.pending_workers.update(
                worker
                for worker in self.new_workers
                if worker not in self.table and worker in server.counted_in
            )
        self.new_workers.clear()
        sample = sample_round_workers(server)
        self.members: Sequence[int] = range(server.n) if sample is None else sample
        server.send_all(self.members)
        server.after(self.round_duration, self.end_round)

    def end_round(self) -> None:
        for worker in self.members:
            self.server.cancel(worker)
        if self.table and not self.pending_workers:
            self.server.step(self.table.mean, self.server.n / len(self.table))
        self.begin_round()

    def on_arrival(self, job: Job) -> None:
        self.table.replace(job)
        self.pending_workers.discard(job.worker)

    def on_give_up(self, worker: int) -> None:
        self.pending_workers.discard(worker)

    def on_return(self, worker: int) -> None:
        self.new_workers.append(worker)
        if worker in self.members:
            super().on_return(worker)

    def can_update(self, gone: Set[int]) -> bool:
        return self.server.give_up_after < math.inf or not self.pending_workers & gone

    def is_blocked(self, unreachable: Set[int], retained: Set[int], has_timers: bool) -> bool:
        if self.pending_workers & retained:
            return True
        return len(unreachable) == self.server.n and not self.table

    @property
    def max_job_duration(self) -> Seconds:
        return self.round_duration

    def jobs_per_update(self, workers: int) -> int:
        return workers

    def remark_on_absences(self) -> str:
        return "frozen"
