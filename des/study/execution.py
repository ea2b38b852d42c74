"""One execution of a study, from opening its result directory to closing it."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from des.backend_name import BackendName
from des.results.store import Provenance, ResultStore
from des.scenario.scenario import Scenario
from des.simulation.versions import get_core_versions
from des.study.async_threads import run_in_thread, run_shielded
from des.study.executors.base import DaskScheduler, Executor, ExecutorPool
from des.study.executors.local_executor import LocalPool, ProcessPool, ThreadExecutor
from des.study.plan import RunSpec, Study
from des.study.resources import allocation, disk_space
from des.study.resources.allocation import ResourceAllocation
from des.study.resume import StudyManifest, has_ids_with_events
from des.study.retry_policy import RetryPolicy
from des.study.run_queue import RunQueue
from des.study.scheduler import Scheduler
from des.study.task_factory import TaskFactory, prune_checkpoints
from workloads.common.errors import InputError
from workloads.common.type_aliases import Seconds
lazy from des.study.executors.dask_executor import DaskPool

_PROGRESS_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class Progress:
    """A snapshot of a running study, as `des.stream` yields it.

    Attributes:
        fraction: The completed fraction of the work that was missing at the start, from 0 to 1.
            It never decreases.
        seconds_left: The estimated remaining wall time, or None while `fraction` is 0.
        runs: The number of runs in the study. It is an estimate while `is_searching`.
        done: The number of those that have finished, including in earlier calls.
        failed: The number of those that have raised an error in this call.
        metrics: The rows of the `metrics` table since the previous `Progress`, as dicts.
        backend: The array library in use and the reason, such as "NumPy (CuPy is not installed)".
        out: The absolute path of the result directory.
        fallbacks: The distinct reasons why finished runs took a slower path than planned.
        is_searching: Whether a search for `step_size: auto` may still add runs.
        replaced: The directory to which `replace=True` moved outdated runs, or None.
        waiting_for: What the study waits for while nothing can run, such as a Dask worker, or None.
        excluded: A message for each Dask worker or GPU that has been taken out of service.
    """

    fraction: float
    seconds_left: float | None
    runs: int
    done: int
    failed: int
    metrics: list[dict[str, Any]]
    backend: str
    out: Path
    fallbacks: tuple[str, ...]
    is_searching: bool
    replaced: Path | None
    waiting_for: str | None = None
    excluded: tuple[str, ...] = ()


@dataclass(frozen=True)
class ExecutionOptions:
    """The arguments `backend`, `jobs`, `scheduler` and `replace` of `des.run`."""

    backend: BackendName
    max_process_count: int | None
    dask_scheduler: DaskScheduler | None
    should_replace: bool

    @property
    def is_remote(self) -> bool:
        return self.dask_scheduler is not None


class StudyExecution:
    """Executes the missing runs of a scenario, and owns the store and executors that this needs.

    Opening runs in a thread and cannot be interrupted, so after a cancellation `_close` may run
    before `_open` has returned. Whatever `_open` creates after that is closed immediately.
    """

    def __init__(self, scenario: Scenario, directory: Path, options: ExecutionOptions) -> None:
        self._scenario = scenario
        self._directory = directory.absolute()
        self._options = options
        self._study: Study | None = None
        self._store: ResultStore | None = None
        self._scheduler: Scheduler | None = None
        self._pool: ExecutorPool = LocalPool([])
        self._dask_pool: DaskPool | None = None
        self._resources: ResourceAllocation | None = None
        self._allocated_run_ids: list[str] = []  # the runs that `_resources` was allocated for
        self._close_lock = threading.Lock()
        self._is_closed = False

    async def stream(self) -> AsyncGenerator[Progress]:
        """Execute the study. Yield its progress at the start, periodically, and after closing."""
        serve_tasks: set[asyncio.Task[None]] = set()
        try:
            scheduler = await run_in_thread(self._open)
            started_at = time.monotonic()
            yield _build_progress(scheduler, self._pool, started_at)
            while not scheduler.is_finished:
                for executor in await run_in_thread(self._take_new_executors, scheduler):
                    serve_tasks.add(asyncio.create_task(scheduler.serve(executor)))
                serve_tasks = await _wait_one_interval(serve_tasks)
                if not scheduler.is_finished:
                    if scheduler.recorder.is_commit_due:
                        await run_in_thread(scheduler.recorder.commit)
                    yield _build_progress(scheduler, self._pool, started_at)
        finally:
            for task in serve_tasks:
                task.cancel()
            await run_shielded(self._close)
            await asyncio.gather(*serve_tasks, return_exceptions=True)
        yield _build_progress(scheduler, self._pool, started_at)

    def _open(self) -> Scheduler:
        """Plan the study, open its result directory, and start the executors."""
        options = self._options
        study = self._study = Study(self._scenario, has_ids_with_events(self._directory))
        if options.dask_scheduler is not None:
            snapshot = study.plugin_state.build_snapshot(include_files=True)
            self._dask_pool = DaskPool(options.dask_scheduler, snapshot)
            self._set_pool(self._dask_pool)
        run_queue = RunQueue(study)
        manifest = StudyManifest(study, run_queue, self._directory, options.should_replace)
        store = ResultStore(self._directory, manifest)
        self._set_store(store)
        store.open(partial(self._reserve_resources, study, run_queue, manifest, store))
        resources = self._resources
        assert resources

        factory = TaskFactory(study, resources)
        tasks = factory.create_initial_tasks(manifest.missing_run_ids, store)
        retry_policy = RetryPolicy(self._pool.join_timeout)
        self._scheduler = Scheduler(
            study, store, resources, run_queue, factory, tasks, retry_policy
        )
        if not options.is_remote:
            if factory.process_count > 1:
                self._start_processes(self._scheduler, factory.process_count, factory.thread_count)
            else:
                self._set_pool(LocalPool([ThreadExecutor(study.plugin_state, resources.gpu_ids)]))
        return self._scheduler

    def _reserve_resources(
        self, study: Study, run_queue: RunQueue, manifest: StudyManifest, store: ResultStore
    ) -> Provenance:
        """Allocate resources for the missing runs, or raise `InputError` if they do not fit."""
        # The store calls this twice for a new directory, and allocating may benchmark the GPU.
        if self._resources is None or manifest.missing_run_ids != self._allocated_run_ids:
            specs = run_queue.list_remaining_runs(manifest.missing_run_ids)
            self._resources = self._allocate_resources(study, specs)
            free_bytes = disk_space.get_free_disk_bytes(store.path) + store.get_leftover_bytes()
            estimate = disk_space.DiskEstimate(specs, store.logged_timelines)
            if shortage := estimate.find_shortage(store.path, free_bytes):
                raise InputError(shortage.message, code=shortage.code, key=shortage.key)
            self._allocated_run_ids = manifest.missing_run_ids
        return {
            "versions": get_core_versions(),
            "backend": self._resources.array_library,
            "device": self._resources.device_name,
            "data_checksums": study.list_dataset_checksums(),
        }

    def _allocate_resources(self, study: Study, specs: Sequence[RunSpec]) -> ResourceAllocation:
        options = self._options
        resources = allocation.allocate_resources(
            specs, options.backend, options.max_process_count, options.is_remote
        )
        if self._dask_pool and specs:
            self._dask_pool.validate_cluster(resources.min_worker_bytes)
        if resources.process_count > 1 and (error := study.plugin_state.find_transfer_error()):
            resources = allocation.allocate_resources(specs, options.backend, 1, is_remote=False)
            return replace(resources, reason=f"{resources.reason}; in one process: {error}")
        return resources

    def _take_new_executors(self, scheduler: Scheduler) -> list[Executor]:
        if self._pool.is_exhausted and not self._is_closed:
            # A GPU fault has corrupted this process's CUDA context, so a child process takes over.
            self._start_processes(scheduler, 1, scheduler.resources.thread_count)
        return self._pool.take_new_executors()

    def _start_processes(self, scheduler: Scheduler, process_count: int, thread_count: int) -> None:
        snapshot = scheduler.study.plugin_state.build_snapshot(include_files=False)
        gpu_ids = scheduler.resources.gpu_ids
        # `_close` must wait, since a child whose parent exits as it starts prints a traceback.
        with self._close_lock:
            if not self._is_closed:
                self._pool = ProcessPool(snapshot, process_count, thread_count, gpu_ids)

    def _set_pool(self, pool: ExecutorPool) -> None:
        with self._close_lock:
            self._pool = pool
            if self._is_closed:
                pool.close()

    def _set_store(self, store: ResultStore) -> None:
        with self._close_lock:
            self._store = store
            if self._is_closed:
                store.close()

    def _close(self) -> None:
        """Stop the executors and commit the finished tasks, also after an interruption."""
        try:
            with self._close_lock:
                self._is_closed = True
                self._pool.close()
            if self._scheduler:
                self._scheduler.recorder.commit()
                self._scheduler.store.flush()
                prune_checkpoints(self._scheduler.store)
        finally:
            if self._store:
                self._store.close()
            if self._study:
                self._study.record_plugin_changes()


def _build_progress(scheduler: Scheduler, pool: ExecutorPool, started_at: Seconds) -> Progress:
    fraction = scheduler.estimate_fraction()
    elapsed = time.monotonic() - started_at
    run_count = scheduler.estimate_run_count()
    resources = scheduler.resources
    library_name = "CuPy" if resources.array_library == "cupy" else "NumPy"
    waiting_for = None if scheduler.is_finished else pool.waiting_for or scheduler.describe_wait()
    return Progress(
        fraction=fraction,
        seconds_left=elapsed * (1 - fraction) / fraction if fraction else None,
        runs=run_count,
        done=scheduler.finished_run_count,
        failed=scheduler.failed_run_count,
        metrics=scheduler.take_new_metrics(),
        backend=f"{library_name} ({resources.reason})",
        out=scheduler.store.path,
        fallbacks=tuple(scheduler.fallback_reasons),
        is_searching=run_count > len(scheduler.study.runs),
        replaced=scheduler.store.archive_directory,
        waiting_for=waiting_for,
        excluded=tuple((pool.exclusions | scheduler.retry_policy.exclusions).values()),
    )


async def _wait_one_interval(tasks: set[asyncio.Task[None]]) -> set[asyncio.Task[None]]:
    """Wait for the progress interval or until one of `tasks` ends, and return the pending ones.

    An exception of a task is re-raised, which stops the study.
    """
    if not tasks:
        await asyncio.sleep(_PROGRESS_INTERVAL_SECONDS)
        return tasks
    done, pending = await asyncio.wait(
        tasks, timeout=_PROGRESS_INTERVAL_SECONDS, return_when=asyncio.FIRST_COMPLETED
    )
    # Every exception is retrieved, since asyncio logs those that are not.
    errors = [error for task in done if (error := task.exception())]
    if errors:
        raise errors[0]
    return pending
