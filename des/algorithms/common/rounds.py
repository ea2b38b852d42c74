"""The base class of algorithms with synchronous rounds."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal

from des.algorithms.common.aggregation import AllReduceAggregator, RoundAggregator, ServerAggregator
from des.server.algorithm import Algorithm, validate_worker_limit
from des.server.job import Job
from des.tape.vectors import Vector
from workloads.common.config_base import CountOrPercent, resolve_count
from workloads.common.errors import InputError
from workloads.common.units import PositiveDuration


@dataclass(eq=False)
class Rounds(Algorithm):
    """Sends one model to a round's workers, and makes one update from the mean of their messages.

    A round includes every worker that is counted in or, with `concurrency: m`, m workers drawn
    uniformly from those that are up. It continues without a worker that the server gives up on.

    By default the update applies the mean Δ. A subclass may override `message` and `update`. It
    declares further options as fields of a dataclass, so that the three below remain. If it
    overrides `start`, it must end with `super().start()`, which sends the first round.

    Args:
        wait_for: The number of messages that ends a round, or a percentage of its workers such as
            `80%`, rounded up. The remaining jobs are cancelled. The default is all.
        deadline: The time after which a round ends with the messages that have arrived. If none
            has, it ends with the first.
        transport: `server` to aggregate at the server, or `ring` for an all-reduce without one.
    """

    wait_for: CountOrPercent | None = None
    deadline: PositiveDuration | None = None
    transport: Literal["server", "ring"] = "server"

    has_rounds = True
    vectors_per_worker = 1

    def __post_init__(self) -> None:
        self.serverless = self.transport == "ring"

    def message(self, job: Job) -> Vector:
        """Provide a job's term in the round's mean. This is called for each job in the round.

        Args:
            job: The job, whose vectors can be read during this call.

        Returns:
            A vector that includes the job's weight. The default is `job.delta`.
        """
        return job.delta

    def update(self, mean: Vector) -> None:
        """Update the model at the end of a round. The default is `self.server.move(mean)`.

        Args:
            mean: The sum of the round's messages, divided by the sum of their workers' weights. It
                is cleared after this call.
        """
        self.server.move(mean)

    def start(self) -> None:
        """Send the first round. An override must call this last."""
        self._message_sum = self.server.vector()
        self._weight_sum = 0.0
        self._aggregator = self._build_aggregator()
        self._aggregator.begin_round()

    def on_arrival(self, job: Job) -> None:
        """Include `job` in the current round, and end the round if it is complete."""
        self._aggregator.on_arrival(job)

    def on_crash(self, worker: int) -> None:
        """In a ring, lose the message of `worker` and abort the all-reduce that includes it."""
        self._aggregator.on_crash(worker)

    def on_give_up(self, worker: int) -> None:
        """Continue the current round without `worker`."""
        self._aggregator.barrier.evict_worker(worker)

    def on_return(self, worker: int) -> None:
        """Resend the model to `worker` if the round waits for it. Otherwise it joins the next."""
        self._aggregator.on_return(worker)

    def can_update(self, gone: Set[int]) -> bool:
        """Return whether the current round can end without the workers in `gone`."""
        return self._aggregator.barrier.is_elastic or self._aggregator.can_update(gone)

    def is_blocked(self, unreachable: Set[int], retained: Set[int], has_timers: bool) -> bool:
        """Return whether no round can make an update without the `unreachable` workers."""
        return self._aggregator.is_blocked(unreachable, retained)

    def jobs_per_update(self, workers: int) -> int:
        """Return `workers`: a round has at most one completed job per worker."""
        return workers

    def check(self, workers: int) -> None:
        """Raise `InputError` if `wait_for` exceeds `workers`."""
        validate_worker_limit("wait_for", resolve_count(self.wait_for, workers), workers)

    def check_concurrency(self, concurrency: int) -> None:
        """Raise `InputError` if `wait_for` exceeds `concurrency`."""
        if resolve_count(self.wait_for, concurrency) > concurrency:
            raise InputError(
                f"`wait_for` is {self.wait_for}, but `concurrency` is only {concurrency}",
                code="limit_exceeded",
                key="wait_for",
            )

    def refuses(self) -> dict[str, str]:
        """Return the options that `transport: ring` does not support, if it is set."""
        if not self.serverless:
            return {}
        reason = "a ring all-reduce sums dense gradients from all workers at once"
        return dict.fromkeys(("wait_for", "deadline", "concurrency", "top_k"), reason)

    def remarks(self) -> list[str]:
        """Return caveats about instant failure detection, and about weights in small rounds."""
        restart_time = self.server.restart_time if self.serverless else 0.0
        remarks = self._aggregator.barrier.get_remarks(restart_time)
        if self._has_biased_weights():
            remarks.append(
                "A round's weights are shared out among its own few workers, so rows weigh less "
                "than `weights: samples` asks"
            )
        return remarks

    def _build_aggregator(self) -> RoundAggregator:
        if self.serverless:
            return AllReduceAggregator(self.server, self._accumulate_job, self._apply_mean)
        return ServerAggregator(
            self.server, self._accumulate_job, self._apply_mean, self.wait_for, self.deadline
        )

    def _accumulate_job(self, job: Job) -> None:
        self._message_sum.add(self.message(job))
        self._weight_sum += self.server.weights[job.worker]

    def _apply_mean(self) -> None:
        self._message_sum *= 1 / self._weight_sum
        self.update(self._message_sum)
        self._message_sum.clear()
        self._weight_sum = 0.0

    def _has_biased_weights(self) -> bool:
        """Return whether unequal weights are normalised over only a subset of the workers."""
        server = self.server
        member_count = min(server.concurrency or server.n, server.n)
        if resolve_count(self.wait_for, member_count) == server.n or not server.shard_sizes:
            return False
        return max(server.weights) != 1 and max(server.shard_sizes) - min(server.shard_sizes) > 1
