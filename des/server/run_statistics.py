"""The statistics of a run that only the server can measure: maximum delays and wait times."""

from array import array

from des.server.job import Job
from des.server.model import GlobalModel
from des.server.protocols import Transport
from workloads.common.type_aliases import Nanoseconds


class StalenessTracker:
    """Tracks the maximum delays of any gradient at any update, as DuDe's theory defines them.

    The delay τ counts the updates since the gradient's model was sent, including the current one.
    The delay ρ counts the earlier updates since it arrived, so only a cached gradient has ρ > 0.

    Attributes:
        tau_max: The maximum τ recorded so far. `JobResults` raises it directly, to save a call per
            job. `compute_max_delays` also includes the gradients that are still cached.
    """

    def __init__(self, model: GlobalModel) -> None:
        self._model = model
        self.tau_max = 0
        self._rho_max = 0
        self._caches: list[dict[int, Job]] = []

    def register_cache(self, cached_jobs: dict[int, Job]) -> None:
        """Track the jobs in `cached_jobs`, whose delays grow with each update while they stay."""
        self._caches.append(cached_jobs)

    def record_delays(self, job: Job) -> None:
        """Record the delays that the cached gradient of `job` had at the latest update."""
        tau = self._model.version - job.model_version
        if tau > self.tau_max:
            self.tau_max = tau
        rho = tau - job.staleness - 1
        if rho > self._rho_max:
            self._rho_max = rho

    def compute_max_delays(self) -> tuple[int, int]:
        """Return τ_max and ρ_max of the run so far."""
        for cached_jobs in self._caches:
            for job in cached_jobs.values():
                self.record_delays(job)
        return self.tau_max, self._rho_max


class WaitTimeTracker:
    """Sums the time that each worker waits at barriers and for retries.

    A worker is at a barrier from an arrival after which it is sent no model until the next update.

    Attributes:
        barrier_entry_times: For each worker that is at the barrier, the time at which it entered.
        retry_times: For each worker, the nanoseconds spent waiting for retries of lost messages.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.barrier_entry_times: dict[int, Nanoseconds] = {}
        self._barrier_version = 0  # the model version at which those workers wait
        self._barrier_times = array("q", [0]) * transport.worker_count
        self.retry_times = array("q", [0]) * transport.worker_count

    def enter_barrier(self, worker: int, version: int) -> None:
        """Start the wait of `worker` for an update of `version`, unless it is waiting already."""
        self.barrier_entry_times.setdefault(worker, self._transport.now)
        self._barrier_version = version

    def leave_barrier(self, worker: int) -> None:
        """End the wait of `worker`, if it is at the barrier."""
        if worker in self.barrier_entry_times:
            entry_time = self.barrier_entry_times.pop(worker)
            self._barrier_times[worker] += self._transport.now - entry_time

    def release_barrier_if_updated(self, version: int) -> None:
        """End all waits if `version` is not the model version at which they began."""
        if version != self._barrier_version:
            self._release_barrier()

    def finalize_barrier_times(self) -> array[Nanoseconds]:
        """End all waits at the end of the run, and return each worker's total time at barriers."""
        self._release_barrier()
        return self._barrier_times

    def _release_barrier(self) -> None:
        now = self._transport.now
        barrier_times = self._barrier_times
        for worker, entry_time in self.barrier_entry_times.items():
            barrier_times[worker] += now - entry_time
        self.barrier_entry_times.clear()
