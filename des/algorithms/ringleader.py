"""Ringleader ASGD."""

from collections.abc import Set

from des.algorithms.common.barrier import ContinuousBarrier
from des.server.algorithm import Algorithm
from des.server.job import Job


class Ringleader(Algorithm):
    """Rounds of exactly n updates along the mean of the per-worker means, with no idle workers.

    A round collects gradients until every worker has reported. After that, each worker's first
    arrival causes an update, and the worker receives the new model. Its later arrivals count
    towards the next round.

    References:
        Maranjyan and Richtárik, arXiv 2509.22860.
    """

    continuous = True
    vectors_per_worker = 4

    def start(self) -> None:
        self.table = self.server.table()
        self.next_table = self.server.table()  # for the next round
        self.barrier = ContinuousBarrier(self.server, self.end_round_if_complete)
        self.begin_round()

    def begin_round(self) -> None:
        members = self.barrier.members
        new_workers = [worker for worker in self.server.counted_in if worker not in members]
        members.update(new_workers)
        # The members that have received their new model in this round, and those that have not.
        self.updated_workers: set[int] = set()
        self.outdated_workers = set(members)
        self.barrier.pending_workers = {worker for worker in members if worker not in self.table}
        self.server.send_all(new_workers)

    def on_arrival(self, job: Job) -> None:
        server, worker = self.server, job.worker
        if worker in self.updated_workers:
            self.next_table.add(job)
            return
        self.table.add(job)
        self.barrier.pending_workers.discard(worker)
        if self.barrier.pending_workers:
            return
        if worker in self.outdated_workers:
            server.step(self.table.mean, server.n / len(self.table))
            server.send(worker)
            self.updated_workers.add(worker)
            self.outdated_workers.remove(worker)
        self.end_round_if_complete()

    def end_round_if_complete(self) -> None:
        """Begin the next round if every remaining member has received its new model."""
        if self.outdated_workers:
            return
        if self.updated_workers:  # otherwise no update has used the table, so it carries over
            self.table.clear()
            self.table, self.next_table = self.next_table, self.table
        elif not self.server.up:  # the first worker to recover begins the round
            return
        self.begin_round()

    def on_give_up(self, worker: int) -> None:
        self.outdated_workers.discard(worker)
        self.barrier.evict_worker(worker)

    def on_return(self, worker: int) -> None:
        self.barrier.on_return(worker)

    def can_update(self, gone: Set[int]) -> bool:
        if self.barrier.is_elastic:
            return True
        have_all_reported = all(worker in self.table for worker in gone)
        return have_all_reported and bool(self.outdated_workers - gone)

    def is_blocked(self, unreachable: Set[int], retained: Set[int], has_timers: bool) -> bool:
        if len(unreachable) == self.server.n or self.barrier.pending_workers & retained:
            return True
        # Only an arrival from an outdated worker makes an update, or else ends the round.
        return bool(self.outdated_workers & retained) and self.outdated_workers <= unreachable

    def jobs_per_update(self, workers: int) -> int:
        return workers  # an upper estimate: fast workers report many times per round

    def remarks(self) -> list[str]:
        return self.barrier.get_remarks()
