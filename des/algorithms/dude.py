"""DuDe-SGD: dual-delayed asynchronous SGD."""

from collections import OrderedDict
from collections.abc import Mapping, Set
from typing import Literal

from des.algorithms.common.barrier import Barrier
from des.algorithms.common.eviction import EvictionTimeout
from des.server.algorithm import Algorithm, validate_worker_limit
from des.server.job import Job
from workloads.common.config_base import CountOrPercent, NonNegativeInt, resolve_count
from workloads.common.units import DurationOrNever


class DuDe(Algorithm):
    """Caches each worker's latest gradient g_i, and steps along their mean on every arrival.

        w ← w − η · (1/n) Σ_i g_i

    Args:
        start: With `wait`, the first step waits for every worker that is counted in, and the mean
            is over the workers that have reported. With `zeros`, missing entries count as zero.
        wait_for: The number of arrivals per step, or a percentage of n. Their workers then receive
            the new model.
        max_age: If given, the mean is over the entries that arrived at most this many updates ago.
        patience: The time for which a worker must be down to be evicted from the mean, until it
            reports again.

    References:
        Wang, Sun, Wai and Zhang, "Tackling Arbitrarily Heterogeneous Data in Asynchronous SGD
        without Worker Scheduling", arXiv 2405.16966.
    """

    def __init__(
        self,
        start: Literal["wait", "zeros"] = "wait",
        wait_for: CountOrPercent = 1,
        max_age: NonNegativeInt | None = None,
        patience: DurationOrNever = "never",
    ) -> None:
        self.has_start_barrier = start == "wait"
        self.wait_for = wait_for
        self.max_age = max_age
        self.eviction_delay = None if patience == "never" else patience

    def start(self) -> None:
        server = self.server
        self.quorum = resolve_count(self.wait_for, server.n)
        self.table = server.table()
        self.reported_workers: list[int] = []  # since the last step
        # For `max_age`: the version at which each worker's entry was first used, oldest first.
        self.entry_versions: OrderedDict[int, int] = OrderedDict()
        self.eviction: EvictionTimeout | None = None
        if self.eviction_delay is not None:
            self.eviction = EvictionTimeout(server, self.table, self.eviction_delay)
        self.start_barrier = Barrier(server, self.step_if_ready)
        if self.has_start_barrier:
            self.start_barrier.pending_workers = set(server.counted_in)
        self.is_steady_state = False  # whether every arrival steps along the mean of all n entries
        server.send_all()

    def on_arrival(self, job: Job) -> None:
        self.table.replace(job)
        if self.is_steady_state:
            self.server.step(self.table.mean)
            self.server.send(job.worker)
        else:
            self.record_report(job.worker)

    # The remaining methods implement the start barrier and the options.

    def record_report(self, worker: int) -> None:
        """Add `worker` to the workers that wait for the next step, and take that step if ready."""
        self.reported_workers.append(worker)
        self.start_barrier.pending_workers.discard(worker)
        if self.eviction:
            self.eviction.on_arrival(worker)
        if not self.start_barrier.pending_workers:
            self.step_if_ready()

    def step_if_ready(self) -> None:
        """Step and reply to the reported workers, unless `wait_for` needs more that can arrive."""
        server = self.server
        reported_workers = self.reported_workers
        if not reported_workers:
            if self.has_start_barrier and not server.version:
                # All members of the start barrier were evicted: restart it with the current ones.
                self.start_barrier.pending_workers = set(server.counted_in)
            return
        if len(reported_workers) < self.quorum and self.can_receive_more_reports():
            return
        if self.max_age is not None:
            self.remove_expired_entries(self.max_age)
        entry_count = self.count_averaged_entries()
        if self.table:
            server.step(self.table.mean, server.n / entry_count)
        server.send_all(reported_workers)
        reported_workers.clear()
        has_default_rule = self.quorum == 1 and self.max_age is None and not self.eviction
        self.is_steady_state = has_default_rule and entry_count == server.n

    def can_receive_more_reports(self) -> bool:
        """Return whether the next step should wait for a counted-in worker yet to report."""
        if self.has_start_barrier and not self.server.version:
            return False  # the start barrier alone decides the first step
        counted_in = self.server.counted_in
        if len(counted_in) > len(self.reported_workers):  # the common case, decided in O(1)
            return True
        return not set(counted_in) <= set(self.reported_workers)

    def count_averaged_entries(self) -> int:
        """Return the divisor of the mean. Under `start: zeros` it includes the empty entries."""
        if self.has_start_barrier or self.max_age is not None:
            return len(self.table)
        evicted_count = len(self.eviction.evicted_workers) if self.eviction else 0
        return self.server.n - evicted_count

    def remove_expired_entries(self, max_age: int) -> None:
        """Record the age of the new entries, and remove those whose delay ρ exceeds `max_age`."""
        version = self.server.version
        for worker in self.reported_workers:
            self.entry_versions[worker] = version
            self.entry_versions.move_to_end(worker)
        while version - next(iter(self.entry_versions.values())) > max_age:
            oldest_worker, _ = self.entry_versions.popitem(last=False)
            self.table.remove(oldest_worker)

    def on_crash(self, worker: int) -> None:
        if self.eviction:
            self.eviction.on_crash(worker)

    def on_give_up(self, worker: int) -> None:
        # After the start, the barrier is empty, and this makes it re-evaluate `wait_for`.
        if self.start_barrier.pending_workers or self.reported_workers:
            self.start_barrier.evict_worker(worker)

    def on_return(self, worker: int) -> None:
        super().on_return(worker)
        if self.eviction:
            self.eviction.on_return(worker)
        if self.has_start_barrier and not self.server.version:
            self.start_barrier.schedule_callback_if_open()

    def can_update(self, gone: Set[int]) -> bool:
        if self.start_barrier.is_elastic:
            return True
        missing_count = len(gone) - sum(1 for worker in self.reported_workers if worker in gone)
        required_count = self.server.n if self.start_barrier.pending_workers else self.quorum
        return self.server.n - missing_count >= required_count

    def is_blocked(self, unreachable: Set[int], retained: Set[int], has_timers: bool) -> bool:
        server = self.server
        if len(unreachable) == server.n and not self.reported_workers:
            return True
        if self.has_start_barrier and not server.version:
            return bool(self.start_barrier.pending_workers & retained)
        missing_workers = unreachable - set(self.reported_workers)
        return bool(missing_workers & retained) and server.n - len(missing_workers) < self.quorum

    @property
    def is_elastic(self) -> bool:
        return self.has_start_barrier or self.wait_for != 1

    def jobs_per_update(self, workers: int) -> int:
        return resolve_count(self.wait_for, workers)

    def check(self, workers: int) -> None:
        validate_worker_limit("wait_for", resolve_count(self.wait_for, workers), workers)

    def remark_on_absences(self) -> str:
        if self.eviction or self.max_age is not None:
            return "frozen or dropped"
        return "frozen, which `patience` would drop"

    @staticmethod
    def get_no_update_hint(options: Mapping[str, object]) -> str | None:
        if options.get("start") == "zeros":
            return None
        return "The start of dude waits for every worker that is up: try `start: zeros`."
