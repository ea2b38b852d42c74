"""Measures the steady-state rates of the simulator and the baseline loops, and whole commands."""

import asyncio
import importlib
import importlib.util
import math
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import loky
lazy from threadpoolctl import threadpool_limits

import des
from benchmarks.harness.cases import BenchmarkCase, Cluster, Scenario
from benchmarks.harness.checkout import DES_COMMAND
from des.simulation.task import Task, TaskUpdate
from des.study.recorder import TaskLog

CORE_COUNT = loky.cpu_count()
MULTITHREAD_COUNTS = sorted({min(2, CORE_COUNT), min(4, CORE_COUNT), CORE_COUNT})
HAS_TORCH = importlib.util.find_spec("torch") is not None

# These task updates cover data loading, compilation and the first evaluation, and last until the
# timeline's lead over the tape's execution has stopped growing.
_WARMUP_SAMPLE_COUNT = 3
_LOOP_WARMUP_FRACTION = 0.2  # of the measurement's duration
_LOOP_TRIAL_SECONDS = 0.4
_MEMORY_POLL_SECONDS = 0.005


class LoopConfig(NamedTuple):
    """How to run the baseline `benchmarks.baselines.{name}_loop`, one copy in each process."""

    name: str
    thread_count: int = 1
    process_count: int = 1


class CommandUsage(NamedTuple):
    """The wall-clock time of a command, and the peak resident memory of its main process."""

    seconds: float
    peak_megabytes: float


class _ProgressSample(NamedTuple):
    timestamp: float
    update_count: float


def measure_interleaved(repeat_count: int, *measurements: Callable[[], float]) -> list[list[float]]:
    """Return each measurement's results. They run round-robin, so noise affects all equally."""
    results: list[list[float]] = [[] for _ in measurements]
    for _ in range(repeat_count):
        for samples, measure in zip(results, measurements, strict=True):
            samples.append(measure())
    return results


def observe_study(
    scenario: Scenario,
    on_update: Callable[[Task, TaskUpdate], None],
    should_stop: Callable[[], bool],
    **run_options: Any,
) -> None:
    """Run `scenario` until `should_stop()`, and pass each task update to `on_update`.

    Raises:
        RuntimeError: If a run fails or diverges, or the study ends first.
    """
    add_update = TaskLog.add_update

    def observe_update(log: TaskLog, update: TaskUpdate) -> None:
        on_update(log.task, update)
        add_update(log, update)

    async def stream_study(output_directory: str) -> None:
        async with aclosing(des.stream(scenario, output_directory, **run_options)) as stream:
            async for progress in stream:
                if progress.failed or progress.fraction >= 1:
                    raise RuntimeError("a run failed, or the study ended before the measurement")
                if not all(row.get("loss", 0) < math.inf for row in progress.metrics):
                    raise RuntimeError("a run diverged; lower its step_size")
                if should_stop():
                    return

    with (
        tempfile.TemporaryDirectory() as output_directory,
        mock.patch.object(TaskLog, "add_update", observe_update),
    ):
        asyncio.run(stream_study(output_directory))


def measure_simulator_rate(scenario: Scenario, seconds: float, **run_options: Any) -> float:
    """Return the updates per second over all runs of `scenario`, with the event log written.

    Each task is measured for at least `seconds`, after its warm-up.
    """
    samples_by_task: dict[str, list[_ProgressSample]] = defaultdict(list)

    def record_sample(task: Task, update: TaskUpdate) -> None:
        if update.progress:
            assert task.config.stop.updates, "the scenario must set stop.updates"
            update_count = update.progress * task.config.stop.updates * len(task.runs)
            samples_by_task[task.name].append(_ProgressSample(time.perf_counter(), update_count))

    def has_enough_samples() -> bool:
        return bool(samples_by_task) and all(
            len(samples) > _WARMUP_SAMPLE_COUNT + 1
            and samples[-1].timestamp - samples[_WARMUP_SAMPLE_COUNT].timestamp >= seconds
            for samples in samples_by_task.values()
        )

    observe_study(scenario, record_sample, has_enough_samples, **run_options)
    total_rate = 0.0
    for samples in samples_by_task.values():
        first, last = samples[_WARMUP_SAMPLE_COUNT], samples[-1]
        total_rate += (last.update_count - first.update_count) / (last.timestamp - first.timestamp)
    return total_rate


def measure_iterator_rate(progress: Iterator[tuple[float, object]], seconds: float) -> float:
    """Return the updates per second of `progress`, which yields (update count, model) pairs."""
    warmup_end = time.perf_counter() + seconds * _LOOP_WARMUP_FRACTION
    next(progress)
    first_count = next(count for count, _ in progress if time.perf_counter() > warmup_end)
    start_time = time.perf_counter()
    last_count = next(count for count, _ in progress if time.perf_counter() > start_time + seconds)
    return (last_count - first_count) / (time.perf_counter() - start_time)


def _disable_leak_detection() -> None:
    """Keep loky from restarting a worker process whose cached data looks like a memory leak."""
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf


@cache
def get_executor(role: str, index: int) -> loky.ProcessPoolExecutor:
    """Return the persistent single-process executor for `role` and `index`."""
    # Fixed thresholds keep large temporaries out of mmap, which would slow down the baselines.
    environment = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
    return loky.ProcessPoolExecutor(1, initializer=_disable_leak_detection, env=environment)


def _measure_loop_in_process(loop: LoopConfig, seconds: float, *train_arguments: Any) -> float:
    module = importlib.import_module(f"benchmarks.baselines.{loop.name}_loop")
    if loop.name == "torch":
        module.torch.set_num_threads(loop.thread_count)
    with threadpool_limits(loop.thread_count):
        return measure_iterator_rate(module.train(*train_arguments), seconds)


def measure_loop_rate(loop: LoopConfig, seconds: float, *train_arguments: Any) -> float:
    """Return the updates per second of the baseline's `train`, summed over its processes."""
    futures = [
        get_executor("loop", index).submit(
            _measure_loop_in_process, loop, seconds, *train_arguments
        )
        for index in range(loop.process_count)
    ]
    return sum(future.result() for future in futures)


def find_fastest_loop(
    case: BenchmarkCase, cluster: Cluster, is_study: bool, loop_names: Sequence[str] = ()
) -> LoopConfig:
    """Return the fastest configuration of `loop_names`, by default of NumPy and PyTorch.

    A study runs one single-threaded process on each core.
    """
    if not loop_names:
        loop_names = ["numpy", "torch"] if HAS_TORCH else ["numpy"]
    if is_study:
        candidates = [LoopConfig(name, process_count=CORE_COUNT) for name in loop_names]
    else:
        thread_counts = sorted({1, *MULTITHREAD_COUNTS})
        candidates = [LoopConfig(name, count) for name in loop_names for count in thread_counts]
    return max(
        candidates, key=lambda loop: measure_loop_rate(loop, _LOOP_TRIAL_SECONDS, case, cluster)
    )


def _read_peak_megabytes(pid: int) -> float:
    """Return the peak resident memory of the process `pid`, or 0 if it has exited."""
    # The child's `ru_maxrss` would include the memory of this process before the exec.
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("VmHWM"):
            return int(line.split()[1]) / 1e3
    return 0.0


def measure_command(*arguments: object) -> CommandUsage:
    """Run the command `arguments` with its output discarded, and return what it used."""
    command = [str(argument) for argument in arguments]
    peak_megabytes = 0.0
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak_megabytes = max(peak_megabytes, _read_peak_megabytes(process.pid))
        time.sleep(_MEMORY_POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return CommandUsage(time.perf_counter() - start_time, peak_megabytes)


def measure_run_command(
    scenario: Scenario, *flags: object, output_directory: Path | None = None
) -> CommandUsage:
    """Measure `des run` of `scenario`. Without `output_directory`, discard the results."""
    with tempfile.TemporaryDirectory() as directory:
        scenario_path = Path(directory, "scenario.yaml")
        scenario_path.write_text(des.Scenario(scenario).to_yaml())
        output_directory = output_directory or Path(directory, "results")
        return measure_command(
            *DES_COMMAND, "run", scenario_path, "--out", output_directory, *flags
        )
