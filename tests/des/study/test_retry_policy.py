"""Studies on executors that fail, lose their tasks or come and go."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

import des
from des.api import drain_progress, run_coroutine_sync
from des.simulation.simulation import Simulation
from des.study import execution, retry_policy, scheduler
from des.study.executors import task_runner
from des.study.executors.base import Executor
from des.study.executors.local_executor import LocalPool
from des.study.executors.task_runner import FailureKind, TaskFailure, TaskRunner
from des.study.plan import Study
from des.study.resources import cost_model
from tests.des.study.helpers import read_checkpoints
from tests.helpers import RANDOM_WORKERS, assert_same_results
from workloads.common.memory import USABLE_FRACTION

TIMING_SCENARIO = {"workers": RANDOM_WORKERS, "stop": {"updates": 5}}
# It has about 13 time slices under the fixture `short_slices`.
LONG_SCENARIO = {
    "workers": RANDOM_WORKERS,
    "workload": {"kind": "quadratic", "noise": 1},
    "step_size": 0.01,
    "stop": {"updates": 130},
    "evaluate": {"points": 2},
}
DEVICE_FAILURE = TaskFailure(FailureKind.EXCEPTION, "no device")


class FaultyExecutor(Executor):
    """Runs tasks in this process, unless `inject_failure(task, slice_index)` returns a failure."""

    def __init__(self, name, inject_failure=lambda task, slice_index: None):
        super().__init__(name)
        self.tasks = []
        self._inject_failure = inject_failure
        self._runner = TaskRunner()

    def advance(self, request=None, dataset=None):
        if request:
            self.tasks.append(request.task)
            self._slice_index = 0
        if failure := self._inject_failure(self.tasks[-1], self._slice_index):
            return failure
        self._slice_index += 1
        return self._runner.advance(request, dataset)

    def stop(self):
        self.is_alive = False


def create_broken_executor(name):
    return FaultyExecutor(name, lambda *_: DEVICE_FAILURE)


@pytest.fixture
def run_on(working_directory, monkeypatch):
    """Return a function that runs a scenario on a list of executors, and returns its progress."""
    monkeypatch.setattr(scheduler, "_IDLE_POLL_SECONDS", 0.002)
    monkeypatch.setattr(scheduler, "_SCAN_SECONDS", 0)
    monkeypatch.setattr(execution, "_PROGRESS_INTERVAL_SECONDS", 0.01)

    def run(executors, scenario, out="out", on_progress=lambda pool, progress: None, timeout=0):
        pool = LocalPool(executors)
        pool.join_timeout = timeout
        with monkeypatch.context() as patch:
            # The first pool is an empty placeholder, whose timeout the scheduler takes.
            patch.setattr(execution, "LocalPool", lambda _: pool)
            stream = des.stream(scenario, out, jobs=1)
            return run_coroutine_sync(
                drain_progress(stream, lambda progress: on_progress(pool, progress))
            )

    return run


@pytest.fixture
def short_slices(monkeypatch):
    """Make each time slice 10 events, followed by a checkpoint."""
    monkeypatch.setattr(task_runner, "REPORT_SECONDS", 0)
    monkeypatch.setattr(task_runner, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(task_runner, "_MIN_INTERVAL_PER_SAVE_TIME", 0)
    monkeypatch.setattr("des.simulation.simulation._INITIAL_SEGMENT_STEPS", 10)
    monkeypatch.setattr(Simulation, "_adapt_segment_size", lambda *_: None)


@pytest.mark.parametrize("seed", range(5))
def test_only_the_runs_that_fail_everywhere_are_failed(run_on, seed):
    rng = random.Random(seed)
    failing_seeds = set(rng.sample(range(1, 13), rng.randint(0, 3)))

    def raise_in_failing_runs(task, _):
        return TaskFailure(FailureKind.EXCEPTION, "own") if task.seed in failing_seeds else None

    healthy = [FaultyExecutor(f"good{i}", raise_in_failing_runs) for i in range(rng.randint(1, 3))]
    executors = healthy + [create_broken_executor(f"bad{i}") for i in range(rng.randint(1, 6))]
    rng.shuffle(executors)
    progress = run_on(executors, TIMING_SCENARIO | {"seed": 1, "replicates": 12})
    runs = des.Results("out").runs
    failed_runs = runs[runs["stop_reason"] == "failed"]
    assert (len(runs), set(failed_runs["seed"])) == (12, failing_seeds)
    assert all(message.startswith("bad") for message in progress.excluded)


def test_known_fault_suspends_an_executor_and_costs_no_attempt(monkeypatch):
    now = 0.0
    monkeypatch.setattr(retry_policy, "time", SimpleNamespace(monotonic=lambda: now))
    policy = retry_policy.RetryPolicy(join_timeout=0)
    for name in ("good", "bad"):
        policy.add_executor(name)
    for task_name in "abc":
        policy.record_failure(task_name, "bad", DEVICE_FAILURE, False, False)
    policy.record_success("a", "good")
    assert policy.is_in_service("bad")  # One failure may be chance.
    policy.record_success("b", "good")
    assert not policy.is_in_service("bad")

    policy.remove_executor("good")
    for _ in range(20):
        assert policy.is_every_executor_suspended
        now += retry_policy.SUSPENSION_SECONDS
        assert policy.is_in_service("bad")
        assert policy.can_retry_on("c", "bad")
        assert not policy.should_give_up("c")
        policy.record_failure("c", "bad", DEVICE_FAILURE, False, False)

    now += retry_policy.SUSPENSION_SECONDS
    policy.record_success("c", "bad")  # It has recovered, so the next failure counts.
    policy.record_failure("d", "bad", DEVICE_FAILURE, False, False)
    assert policy.should_give_up("d")


def test_failure_on_the_only_executor_waits_for_others_to_join(run_on):
    def add_executor_once_waiting(pool, progress):
        if progress.waiting_for:
            pool._new_executors = [FaultyExecutor("late")]

    scenario = TIMING_SCENARIO | {"replicates": 5}
    executors = [create_broken_executor("broken")]
    progress = run_on(executors, scenario, "out", add_executor_once_waiting, timeout=600)
    assert (progress.done, progress.failed) == (5, 0)
    [message] = progress.excluded
    assert "broken" in message
    assert DEVICE_FAILURE.summary in message


@pytest.mark.parametrize(
    "kind", [FailureKind.EXCEPTION, FailureKind.PROCESS_DIED, FailureKind.EXECUTOR_LOST]
)
def test_run_that_fails_everywhere_has_bounded_attempts(run_on, kind):
    executors = [
        FaultyExecutor(str(index), lambda *_: TaskFailure(kind, "cause")) for index in range(30)
    ]
    progress = run_on(executors, TIMING_SCENARIO, timeout=600)
    assert (progress.failed, progress.excluded) == (1, ())
    assert sum(len(executor.tasks) for executor in executors) == 10


@pytest.mark.parametrize(
    "kind", [FailureKind.EXCEPTION, FailureKind.PROCESS_DIED, FailureKind.EXECUTOR_LOST]
)
def test_failures_between_checkpoints_never_add_up(run_on, short_slices, kind):
    # Each attempt replays in one slice, and then advances by one.
    executor = FaultyExecutor("a", lambda _, index: TaskFailure(kind, "") if index > 1 else None)
    assert run_on([executor], LONG_SCENARIO).failed == 0
    assert len(executor.tasks) > retry_policy._MAX_EXECUTOR_LOSSES
    assert_same_results("out", des.run(LONG_SCENARIO, "clean").path)


def test_checkpoint_without_progress_does_not_restart_the_count(run_on, short_slices):
    def die_after_the_first_slice(_, slice_index):
        return TaskFailure(FailureKind.PROCESS_DIED, "") if slice_index else None

    assert run_on([FaultyExecutor("a", die_after_the_first_slice)], LONG_SCENARIO).failed == 1


def test_checkpoints_outlive_an_error_and_a_split_until_their_runs_finish(
    run_on, short_slices, monkeypatch
):
    scenario = LONG_SCENARIO | {"step_size": [0.01, 0.02]}
    run_segment = Simulation._run_segment
    segment_counts = Counter()  # by the number of runs in the task

    def run_segment_or_raise(simulation):
        if is_broken and simulation._timeline.progress > 0.5:
            raise MemoryError
        segment_counts[len(simulation.task.runs)] += 1
        run_segment(simulation)

    monkeypatch.setattr(Simulation, "_run_segment", run_segment_or_raise)
    is_broken = False
    des.run(scenario, "clean")
    total_count = segment_counts.pop(2)

    is_broken = True
    assert run_on([FaultyExecutor("a")], scenario).failed == 2
    assert len(read_checkpoints("out")) == 3  # of the task, and of each of its runs
    is_broken = False
    assert run_on([FaultyExecutor("a")], scenario).done == 2
    assert segment_counts[2] == total_count  # No segment was computed twice.
    assert not read_checkpoints("out")
    assert_same_results("out", "clean")


def test_checkpoint_that_cannot_be_resumed_is_deleted(run_on, short_slices):
    failure = TaskFailure(FailureKind.CHECKPOINT_UNUSABLE, "")
    executor = FaultyExecutor("a", lambda _, slice_index: failure if slice_index else None)
    assert run_on([executor], LONG_SCENARIO).failed == 1
    assert not read_checkpoints("out")


def test_task_is_split_to_fit_the_memory_of_its_executor(run_on):
    scenario = LONG_SCENARIO | {"step_size": [0.01, 0.02, 0.03], "stop": {"updates": 5}}
    [prepared] = Study(des.Scenario(scenario)).prepared_configs
    executor = FaultyExecutor("a")
    executor.memory_limit = cost_model.estimate_task_bytes(prepared, 2.5) / USABLE_FRACTION
    assert run_on([executor], scenario).done == 3
    assert [len(task.runs) for task in executor.tasks] == [2, 1]
