"""A cache of one vector per worker, with a running mean."""

from des.server.job import Job
from des.server.job_results import JobResults
from des.tape.tape import NO_SLOT, Slot, Tape
from des.tape.vectors import Vector, allocate_temporary

# The running mean is recomputed periodically, so that rounding errors cannot accumulate. A period
# that grows with the number of workers keeps the amortized cost of a change at O(model size).
_CHANGES_PER_WORKER_PER_REFRESH = 8
_MIN_CHANGES_PER_REFRESH = 64


class WorkerTable:
    """One vector, called an entry, for each worker. `server.table()` returns an empty table.

    `table[worker]` is an entry, `worker in table` tests whether it is filled, and `len(table)` is
    the number of filled entries.

    Attributes:
        mean: The mean of all n entries, with empty ones as zero. This vector does not expire, and
            always has the current value.
    """

    def __init__(self, tape: Tape, job_results: JobResults, worker_count: int) -> None:
        self._tape = tape
        self._job_results = job_results
        self._entry_weight = 1 / worker_count
        # An entry may share its slot with the current job's gradient. So no entry is modified in
        # place, and a replaced one is released only when the algorithm's method returns.
        self._slots = [NO_SLOT] * worker_count
        self._job_counts = [0] * worker_count
        self._oldest_jobs: dict[int, Job] = {}  # of each filled entry
        self._staleness_tracker = job_results.staleness_tracker
        self._staleness_tracker.register_cache(self._oldest_jobs)
        self._refresh_period = max(
            _CHANGES_PER_WORKER_PER_REFRESH * worker_count, _MIN_CHANGES_PER_REFRESH
        )
        self._changes_until_refresh = self._refresh_period
        self.mean = Vector(tape, tape.allocate_zeros())

    def __len__(self) -> int:
        return len(self._oldest_jobs)

    def __contains__(self, worker: int) -> bool:
        return worker in self._oldest_jobs

    def __getitem__(self, worker: int) -> Vector:
        """Return a temporary copy of the entry of `worker`, which is zero if it is empty."""
        copy = allocate_temporary(self._tape)
        self._tape.record_linear(copy.slot, self._slots[worker])
        return copy

    def count(self, worker: int) -> int:
        """Count the jobs that are averaged in an entry.

        Args:
            worker: The id of the entry's worker.

        Returns:
            0 if the entry is empty, 1 after `replace`, and one more after each `add`.
        """
        return self._job_counts[worker]

    def replace(self, job: Job, value: Vector | None = None) -> None:
        """Set the entry of `job.worker`, and count `job` as used.

        Args:
            job: The job that is being handled.
            value: The vector to store a copy of. The default is `job.gradient`.

        Raises:
            AlgorithmError: If `job` is not the job that is being handled.
        """
        gradient_slot = self._job_results.use_message(job)
        worker = job.worker
        oldest_jobs = self._oldest_jobs
        if worker in oldest_jobs:
            self._staleness_tracker.record_delays(oldest_jobs[worker])
        oldest_jobs[worker] = job
        self._job_counts[worker] = 1
        tape = self._tape
        if not tape.is_recording:
            return
        if value is None and job.slot_to_free == gradient_slot:
            # Avoid a copy: the table takes the job's slot, and the job frees the old entry.
            job.slot_to_free = self._swap_entry(worker, gradient_slot)
        else:
            value_slot = gradient_slot if value is None else value.slot
            entry_slot = tape.record_linear(tape.allocate_slot(), value_slot)
            tape.defer_release(self._swap_entry(worker, entry_slot))

    def add(self, job: Job, value: Vector | None = None) -> None:
        """Add a vector to the running mean in the entry of `job.worker`, and count `job` as used.

        The entry becomes the mean of the vectors stored since it was last empty or replaced.

        Args:
            job: The job that is being handled.
            value: The vector to add. The default is `job.gradient`.

        Raises:
            AlgorithmError: If `job` is not the job that is being handled.
        """
        worker = job.worker
        if worker not in self._oldest_jobs:
            self.replace(job, value)
            return
        gradient_slot = self._job_results.use_message(job)
        value_slot = gradient_slot if value is None else value.slot
        self._job_counts[worker] += 1
        tape = self._tape
        if tape.is_recording:
            weight = 1 / self._job_counts[worker]
            entry_slot = tape.record_linear(
                tape.allocate_slot(), self._slots[worker], 1 - weight, value_slot, weight
            )
            tape.defer_release(self._swap_entry(worker, entry_slot))

    def remove(self, worker: int) -> None:
        """Empty one entry.

        Args:
            worker: The id of the entry's worker. The entry may already be empty.
        """
        if worker in self._oldest_jobs:
            old_slot = self._pop_entry(worker)
            mean_slot = self.mean.slot
            self._tape.record_linear(mean_slot, mean_slot, 1.0, old_slot, -self._entry_weight)
            self._changes_until_refresh -= 1

    def clear(self) -> None:
        """Empty all entries."""
        for worker in list(self._oldest_jobs):
            self._pop_entry(worker)
        self._refresh_mean()

    def _swap_entry(self, worker: int, new_slot: Slot) -> Slot:
        """Make `new_slot` the entry of `worker`, update the mean, and return the old slot."""
        old_slot = self._slots[worker]
        self._slots[worker] = new_slot
        mean_slot = self.mean.slot
        weight = self._entry_weight
        self._tape.record_linear(mean_slot, mean_slot, 1.0, new_slot, weight, old_slot, -weight)
        self._changes_until_refresh -= 1
        if self._changes_until_refresh <= 0:
            self._refresh_mean()
        return old_slot

    def _pop_entry(self, worker: int) -> Slot:
        """Empty the entry of `worker` without updating the mean, and return its slot."""
        slot = self._slots[worker]
        self._slots[worker] = NO_SLOT
        self._job_counts[worker] = 0
        self._staleness_tracker.record_delays(self._oldest_jobs.pop(worker))
        self._tape.defer_release(slot)
        return slot

    def _refresh_mean(self) -> None:
        """Recompute the mean from the entries."""
        self._changes_until_refresh = self._refresh_period
        if self._tape.is_recording:
            filled_slots = [self._slots[worker] for worker in self._oldest_jobs]
            self._tape.record_mean(self.mean.slot, filled_slots, len(self._slots))
