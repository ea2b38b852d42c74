"""The Python interface for running a scenario: blocking, as a coroutine, or as a stream."""

import asyncio
import errno
import logging
import os
import warnings
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from concurrent.futures import wait
from contextlib import aclosing
from pathlib import Path
from typing import Any

from des.backend_name import BACKEND_NAMES, BackendName
from des.results import layout
from des.results.reader import Results
from des.scenario.run_id import compute_digest
from des.scenario.scenario import Scenario
from des.study.async_threads import run_in_thread, start_daemon_thread
from des.study.execution import ExecutionOptions, Progress, StudyExecution
from des.study.executors.base import DaskScheduler
from workloads.common.errors import CodedError, InputError, format_suggestion

type ScenarioSource = str | os.PathLike[str] | Mapping[str, Any] | Scenario
type OutputPath = str | os.PathLike[str] | None

MAX_JOBS = 1024
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_LISTED_FAILURE_CAUSES = 5
_SIGNAL_POLL_SECONDS = 0.1


class RunError(CodedError, RuntimeError):
    """Every run of a study raised an error, so `run` or `run_async` has no results to return.

    The message lists the causes, and names the file with the tracebacks: state/failures.txt in the
    result directory. The runs are recorded as `failed`, and the next call tries them again.

    Attributes:
        code: Always `"all_runs_failed"`.
        key: Always None.
    """


def run(
    scenario: ScenarioSource,
    out: OutputPath = None,
    *,
    backend: BackendName = "auto",
    jobs: int | None = None,
    scheduler: DaskScheduler | None = None,
    replace: bool = False,
) -> Results:
    """Run a scenario, and return its results.

    If `out` already holds results of the scenario, only the missing runs are executed. After an
    interruption such as Ctrl-C, the same call therefore finishes the work. It works in Jupyter,
    inside a running event loop, and in a script without a `__main__` guard.

    Args:
        scenario: The path of a YAML file, a dict with the same keys, or a `Scenario`.
        out: The result directory. The default is results/NAME, where NAME is the stem of the
            scenario's file, or a hash of the scenario if it has no file.
        backend: Where the arithmetic runs. `"numpy"` is the CPU, with compilation where that saves
            time; `"plain"` is the CPU without compilation; `"cupy"` is the GPU; and `"auto"` is
            `"numpy"` unless a short benchmark shows that a GPU is faster.
        jobs: The maximum number of processes, from 1 to 1024. By default it is chosen from the
            number of CPUs or GPUs and the size of the study. It does not affect the results.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, to run on that
            cluster instead of on this machine.
        replace: Whether to move runs in `out` that do not match the scenario to `out`/replaced,
            and continue. By default such runs are an error.

    Returns:
        The results in `out`.

    Raises:
        InputError: The scenario, its data or an argument is invalid; the runs do not fit in memory
            or on the disk; `out` is locked, or holds other files or another scenario; or the Dask
            cluster has another version of dude-des.
        RunError: Every run failed.
        OSError: The disk became full, or the Dask scheduler was lost. The finished runs that were
            committed stay in `out`.

    Warns:
        RuntimeWarning: Some runs failed or took a slower path, or a Dask worker was unusable.

    Example:
        >>> scenario = {"workers": {"all": {"count": 4, "compute": "1s"}}, "stop": {"time": 60}}
        >>> results = des.run(scenario, out="results/example")
        >>> results.runs["stop_reason"].tolist()
        ['time']
    """
    return run_coroutine_sync(
        run_async(scenario, out, backend=backend, jobs=jobs, scheduler=scheduler, replace=replace)
    )


async def run_async(
    scenario: ScenarioSource,
    out: OutputPath = None,
    *,
    backend: BackendName = "auto",
    jobs: int | None = None,
    scheduler: DaskScheduler | None = None,
    replace: bool = False,
) -> Results:
    """Run a scenario like `run`, without blocking the event loop.

    Cancelling the coroutine stops the work, and leaves a result directory that can be resumed.

    Args:
        scenario: The path of a YAML file, a dict with the same keys, or a `Scenario`.
        out: The result directory; by default, one under results/.
        backend: `"auto"`, `"numpy"`, `"plain"` or `"cupy"`, as for `run`.
        jobs: The maximum number of processes; by default, chosen automatically.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, to run on.
        replace: Whether to archive runs in `out` that do not match the scenario, and continue.

    Returns:
        The results in `out`.

    Raises:
        InputError: The scenario, an argument or `out` cannot be used, as for `run`.
        RunError: Every run failed.
        OSError: The disk became full, or the Dask scheduler was lost.

    Warns:
        RuntimeWarning: Some runs failed or took a slower path, or a Dask worker was unusable.
    """
    progress = await drain_progress(
        stream(scenario, out, backend=backend, jobs=jobs, scheduler=scheduler, replace=replace),
        WaitReporter(logging.getLogger("des").warning),
    )
    results = Results(progress.out)
    for message in list_warnings(progress):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if progress.failed:
        failure_message = await run_in_thread(describe_failures, results)
        if not progress.done:
            raise RunError(failure_message, code="all_runs_failed")
        warnings.warn(failure_message, RuntimeWarning, stacklevel=2)
    return results


async def stream(
    scenario: ScenarioSource,
    out: OutputPath = None,
    *,
    backend: BackendName = "auto",
    jobs: int | None = None,
    scheduler: DaskScheduler | None = None,
    replace: bool = False,
) -> AsyncGenerator[Progress]:
    """Run a scenario like `run`, and yield its progress several times per second.

    Closing the generator, for example with `contextlib.aclosing`, stops the work and leaves a
    result directory that can be resumed. Failed runs cause no exception or warning: they are
    counted in `Progress.failed`.

    Args:
        scenario: The path of a YAML file, a dict with the same keys, or a `Scenario`.
        out: The result directory; by default, one under results/.
        backend: `"auto"`, `"numpy"`, `"plain"` or `"cupy"`, as for `run`.
        jobs: The maximum number of processes; by default, chosen automatically.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, to run on.
        replace: Whether to archive runs in `out` that do not match the scenario, and continue.

    Yields:
        `Progress` snapshots. The first precedes all runs. The last follows the final commit, so
        `Results(progress.out)` then has every run.

    Raises:
        InputError: The scenario, an argument or `out` cannot be used, as for `run`.
        OSError: The disk became full, or the Dask scheduler was lost.
    """
    _validate_arguments(backend, jobs)
    loaded_scenario = await run_in_thread(load_scenario, scenario)
    directory = _get_default_directory(loaded_scenario) if out is None else Path(out)
    options = ExecutionOptions(
        backend=backend, max_process_count=jobs, dask_scheduler=scheduler, should_replace=replace
    )
    execution = StudyExecution(loaded_scenario, directory, options)
    try:
        async with aclosing(execution.stream()) as progress_stream:
            async for progress in progress_stream:
                yield progress
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise OSError(
            error.errno,
            f"{error.strerror}: cannot write {directory}. "
            "Free some space; the same command then finishes the work",
        ) from error


def _validate_arguments(backend: str, jobs: int | None) -> None:
    if backend not in BACKEND_NAMES:
        raise InputError(
            f"unknown backend {backend!r}; {format_suggestion(backend, BACKEND_NAMES)}",
            code="invalid_value",
            key="backend",
        )
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise InputError(
            f"jobs must be from 1 to {MAX_JOBS}, got {jobs}", code="out_of_range", key="jobs"
        )


def _get_default_directory(scenario: Scenario) -> Path:
    return Path("results", scenario.file_stem or compute_digest(scenario.to_yaml()))


def load_scenario(source: ScenarioSource) -> Scenario:
    """Return the `Scenario` for `source`, which is a path, a dict, or already a `Scenario`."""
    if isinstance(source, Scenario):
        return source
    return Scenario(source) if isinstance(source, Mapping) else Scenario.load(source)


async def drain_progress(
    progress_stream: AsyncGenerator[Progress],
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Progress:
    """Pass each item of `progress_stream` to `on_progress`, and return the last one."""
    async with aclosing(progress_stream):
        async for progress in progress_stream:
            on_progress(progress)
    return progress


class WaitReporter:
    """A progress callback that passes `report` one message whenever a study starts to wait."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._waiting_for: str | None = None

    def __call__(self, progress: Progress) -> None:
        if progress.waiting_for and progress.waiting_for != self._waiting_for:
            self._report(f"Waiting for {progress.waiting_for}")
        self._waiting_for = progress.waiting_for


def list_warnings(progress: Progress) -> list[str]:
    """Return a message for each reason why runs took a slower path, and for excluded executors."""
    messages = [f"some runs took a slower path: {reason}" for reason in progress.fallbacks]
    if progress.excluded:
        count = len(progress.excluded)
        others = f" (and {count - 1} more)" if count > 1 else ""
        messages.append(f"taken out of service: {progress.excluded[0]}{others}")
    return messages


def describe_failures(results: Results) -> str:
    """Return a message that counts the failed runs by algorithm and cause."""
    runs = results.runs
    failed_runs = runs[runs["stop_reason"] == "failed"]
    counts = failed_runs.groupby(["algorithm", "stop_detail"]).size()
    lines = [f"{len(failed_runs)} of {len(runs)} runs failed, and will be tried again next time:"]
    for (algorithm, cause), run_count in counts.head(_MAX_LISTED_FAILURE_CAUSES).items():
        lines.append(f"  {run_count} of {algorithm}: {cause}")
    lines.append(f"Tracebacks are in {results.path / layout.FAILURES_FILE}")
    return "\n".join(lines)


def run_coroutine_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` to completion. On Ctrl-C, cancel it and wait for its cleanup.

    Unlike `asyncio.run`, this uses another thread, since the calling thread may already have a
    running event loop, as in Jupyter.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    future = start_daemon_thread(loop.run_until_complete, task)
    try:
        # A signal that is delivered to another thread would not interrupt a wait without a timeout.
        while not future.done():
            wait([future], timeout=_SIGNAL_POLL_SECONDS)
    except BaseException:
        loop.call_soon_threadsafe(task.cancel)
        wait([future])
        raise
    finally:
        if future.done():  # After a second Ctrl-C, the loop is still running.
            loop.close()
    return future.result()
