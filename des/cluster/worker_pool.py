"""Worker processes, started on demand so that memory scales with the number of busy workers."""

from collections.abc import Iterator, Sequence

from des.cluster.faults.incidents import build_slowdown_lookup
from des.cluster.timed_job import JobSample, TimedJob
from des.cluster.worker import Worker, WorkerContext
from des.cluster.worker_profiles import WorkerProfiles

# In a cluster of up to this many workers, idle workers keep their processes.
_MAX_RESIDENT_CLUSTER_SIZE = 2**14
# A larger cluster may have this many idle processes, plus one for each busy worker.
_IDLE_PROCESS_RESERVE = 256


class WorkerPool:
    """Starts a worker's process at its first job, and in a large cluster evicts idle workers.

    The only state of an evicted worker is its entry in `job_counts`, from which its random
    streams resume. Eviction therefore changes no sample.

    Attributes:
        workers: The workers by id, with None for those that have no process.
    """

    def __init__(
        self, profiles: WorkerProfiles, context: WorkerContext, job_counts: Sequence[int]
    ) -> None:
        worker_count = len(profiles.worker_index)
        self.workers: list[Worker | None] = [None] * worker_count
        self._profiles = profiles
        self._context = context
        self._job_counts = job_counts
        self._get_slowdown_schedule = build_slowdown_lookup(
            profiles.config.incidents, profiles.worker_index
        )
        self._resident_workers: dict[int, Worker] = {}  # those that have a process, by id
        self._can_evict = worker_count > _MAX_RESIDENT_CLUSTER_SIZE
        self._capacity = _IDLE_PROCESS_RESERVE if self._can_evict else worker_count
        self._has_high_turnover = False

    @property
    def process_count(self) -> int:
        return len(self._resident_workers)

    def iter_jobs_in_flight(self) -> Iterator[TimedJob]:
        """Yield the jobs that have not ended, ordered by worker id and then by age."""
        for worker_id in sorted(self._resident_workers):
            yield from self._resident_workers[worker_id].jobs_in_flight

    def start_worker(self, worker_id: int) -> Worker:
        """Start and return the process of a worker that has none."""
        # The algorithm may have passed a negative index or a NumPy integer.
        worker_id = range(len(self.workers))[worker_id]
        if len(self._resident_workers) >= self._capacity:
            self._evict_idle_workers()
        if self._can_evict:
            job_samples = self._iter_remaining_job_samples(worker_id)
        else:
            job_samples = self._profiles.iter_job_samples(worker_id)
        slowdown_schedule = self._get_slowdown_schedule(worker_id)
        worker = Worker(worker_id, job_samples, slowdown_schedule, self._context)
        self.workers[worker_id] = self._resident_workers[worker_id] = worker
        return worker

    def _iter_remaining_job_samples(self, worker_id: int) -> Iterator[JobSample]:
        job_index = self._job_counts[worker_id]
        if self._has_high_turnover:  # it will probably be evicted after one job, so skip the block
            yield self._profiles.sample_job(worker_id, job_index)
            job_index += 1
        yield from self._profiles.iter_job_samples(worker_id, job_index)

    def _evict_idle_workers(self) -> None:
        busy_workers = {}
        for worker_id, worker in self._resident_workers.items():
            if worker.is_idle:
                worker.terminate()
                self.workers[worker_id] = None
            else:
                busy_workers[worker_id] = worker
        self._has_high_turnover = 2 * len(busy_workers) <= len(self._resident_workers)
        self._resident_workers = busy_workers
        self._capacity = 2 * len(busy_workers) + _IDLE_PROCESS_RESERVE
