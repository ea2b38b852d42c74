"""Measures the simulator's rate of local steps between two synchronization points.

A study's progress follows the timeline, which may be a round ahead of the tape's execution. So the
study only plans the tasks, and each is then timed directly. That excludes writing the event log,
which has one row for each job.
"""

import time
from collections import Counter

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness.cases import Scenario
from benchmarks.harness.measure import get_executor, observe_study
from des.simulation.simulation import Simulation
from des.simulation.task import Task, TaskUpdate
from des.study.executors.task_runner import REPORT_SECONDS

# How many updates of one task to wait for another task, which never starts if no core is free.
_MAX_WAIT_UPDATE_COUNT = 20
_WARMUP_SEGMENT_COUNT = 8  # enough for the adaptive segment size to converge

_simulation: Simulation | None = None  # the state of a measuring process


def collect_concurrent_tasks(scenario: Scenario) -> list[Task]:
    """Return the tasks that `des run` executes concurrently, with their modes and thread counts."""
    run_count = np.size(scenario["step_size"]) * scenario.get("replicates", 1)
    tasks: dict[str, Task] = {}
    update_counts: Counter[str] = Counter()

    def record_task(task: Task, _update: TaskUpdate) -> None:
        tasks[task.name] = task
        update_counts[task.name] += 1

    def has_all_tasks() -> bool:
        started_run_count = sum(len(task.runs) for task in tasks.values())
        has_timed_out = max(update_counts.values(), default=0) > _MAX_WAIT_UPDATE_COUNT
        return started_run_count == run_count or has_timed_out

    observe_study(scenario, record_task, has_all_tasks, backend="numpy")
    return list(tasks.values())


def create_simulation(task: Task) -> Simulation:
    """Load the dataset of `task`, and return its simulation."""
    assert task.config.workload
    return Simulation(task, task.config.workload.load_dataset(), heartbeat=lambda: None)


def _synchronize(simulation: Simulation) -> tuple[int, float]:
    """Wait for the tape's execution, and return the local steps of all runs and a timestamp."""
    assert simulation._trainer
    models = simulation._trainer.get_models()
    assert np.isfinite(models).all(), "a run diverged"
    return simulation._timeline.gradient_count * len(models), time.perf_counter()


def _prepare_in_process(task: Task) -> None:
    global _simulation
    _simulation = create_simulation(task)
    assert _simulation._trainer
    _simulation._trainer.is_evaluation_enabled = False
    with threadpool_limits(task.thread_count):
        for _ in range(_WARMUP_SEGMENT_COUNT):
            _simulation.advance(0)
    _synchronize(_simulation)


def _measure_in_process(seconds: float) -> float:
    assert _simulation, "call prepare_tasks first"
    with threadpool_limits(_simulation.task.thread_count):
        start_count, start_time = _synchronize(_simulation)
        while time.perf_counter() < start_time + seconds:
            _simulation.advance(REPORT_SECONDS)
        end_count, end_time = _synchronize(_simulation)
    return (end_count - start_count) / (end_time - start_time)


def prepare_tasks(tasks: list[Task]) -> None:
    """Load, compile and warm up each of `tasks` in a separate process."""
    futures = [
        get_executor("simulator", index).submit(_prepare_in_process, task)
        for index, task in enumerate(tasks)
    ]
    for future in futures:
        future.result()


def measure_step_rate(task_count: int, seconds: float) -> float:
    """Return the local steps per second over all runs of the most recently prepared tasks."""
    futures = [
        get_executor("simulator", index).submit(_measure_in_process, seconds)
        for index in range(task_count)
    ]
    return sum(future.result() for future in futures)
