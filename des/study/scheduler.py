"""Dispatching tasks to executors, retrying failures, and passing updates to the recorder."""

import asyncio
from collections import deque
from dataclasses import replace
from typing import Any

from des.results.atomic_write import delete_file
from des.results.store import ResultStore, RunRows
from des.simulation.task import Task, TaskUpdate
from des.study.async_threads import run_in_thread
from des.study.executors import task_runner
from des.study.executors.base import Executor
from des.study.executors.task_runner import FailureKind, TaskRequest, TaskResponse
from des.study.plan import Study
from des.study.recorder import Recorder, TaskLog
from des.study.resources.allocation import ResourceAllocation
from des.study.retry_policy import RetryPolicy
from des.study.run_queue import RunQueue
from des.study.task_factory import TaskFactory, create_logging_task, split_task

_IDLE_POLL_SECONDS = 0.02
_SCAN_SECONDS = 1e-3  # added per task to retry, since every idle executor scans those
_MAX_FALLBACK_SUMMARY_LENGTH = 200


class Scheduler:
    """A task queue that executors drain concurrently, each through its own call of `serve`.

    Exactly one task per timeline logs it, that is, reports its events and workers. Under
    `stop.target` that is an extra timing-only task, queued once the longest run is known.

    Attributes:
        finished_run_count: The requested runs that have finished, in any execution.
        failed_run_count: The runs that have failed in this execution.
        retry_policy: Where failed tasks are retried, and which executors are in service.
        fallback_reasons: Why runs took a slower path than planned, as an ordered set.
    """

    def __init__(
        self,
        study: Study,
        store: ResultStore,
        resources: ResourceAllocation,
        run_queue: RunQueue,
        task_factory: TaskFactory,
        tasks: list[Task],
        retry_policy: RetryPolicy,
    ) -> None:
        self.study = study
        self.store = store
        self.resources = resources
        self.recorder = Recorder(store)
        self.finished_run_count = len(store.runs.keys() & study.runs)
        self.failed_run_count = 0
        self.retry_policy = retry_policy
        self.fallback_reasons: dict[str, None] = {}
        self._run_queue = run_queue
        self._task_factory = task_factory
        self._new_metrics: list[dict[str, Any]] = []

        self._queue = deque(tasks)
        self._retry_queue: list[Task] = []
        self._claimed_timelines = set(store.logged_timelines)  # logged, or being logged
        self._timelines_with_runs = {row["timeline"] for row in store.runs.values()}
        self._has_queued_logging_tasks = False

        # Progress, in the units of `TaskFactory.estimate_cost`.
        self._total_cost = sum(map(self._estimate_cost, tasks))
        self._finished_cost = 0.0
        self._running_tasks: dict[Executor, float] = {}  # the cost completed so far
        self._reported_fraction = 0.0

        if not tasks:
            self._enqueue_logging_tasks()

    @property
    def is_finished(self) -> bool:
        return not (self._queue or self._retry_queue or self._running_tasks)

    def describe_wait(self) -> str | None:
        """Return what the study waits for, if it has executors and none can take a task."""
        policy = self.retry_policy
        if self._running_tasks or self.is_finished:
            return None
        if policy.is_every_executor_suspended:
            return f"a working executor: {next(reversed(policy.exclusions.values()))}"
        if not self._queue and all(policy.is_waiting(task.name) for task in self._retry_queue):
            return "another executor to join, on which to retry the runs that have failed"
        return None

    def estimate_run_count(self) -> int:
        """Return the number of requested runs, plus an estimate of those that searches will add."""
        return len(self.study.runs) + self._run_queue.estimate_future_run_count()

    def estimate_fraction(self) -> float:
        """Return the completed fraction of this execution's work. It never decreases."""
        if self.is_finished:
            return 1.0
        total_cost = self._total_cost + self._run_queue.estimate_future_cost()
        completed_cost = self._finished_cost + sum(self._running_tasks.values())
        fraction = completed_cost / total_cost if total_cost else 0.0
        # The total grows when a search requests more runs than estimated.
        self._reported_fraction = min(max(self._reported_fraction, fraction), 1.0)
        return self._reported_fraction

    def take_new_metrics(self) -> list[dict[str, Any]]:
        """Return the rows of `metrics` that have arrived since the last call."""
        rows = self._new_metrics
        self._new_metrics = []
        return rows

    async def serve(self, executor: Executor) -> None:
        """Run tasks on `executor` until it dies or the study is finished."""
        self.retry_policy.add_executor(executor.name)
        await asyncio.sleep(0)  # The executors that joined with it must be known before it fails.
        while executor.is_alive and not self.is_finished:
            if task := self._take_task(executor):
                self._running_tasks[executor] = 0.0
                await self._process_task(task, executor)
                is_last_task = len(self._running_tasks) == 1
                if is_last_task and not self._queue and not self._retry_queue:
                    await run_in_thread(self._enqueue_logging_tasks)
                # This comes last, so that `is_finished` stays False during the awaits above.
                del self._running_tasks[executor]
                await asyncio.sleep(0)  # A task that ends at once never yields to the event loop.
            else:  # A task that is running elsewhere may still add tasks, or be requeued.
                await asyncio.sleep(_IDLE_POLL_SECONDS + _SCAN_SECONDS * len(self._retry_queue))
        self.retry_policy.remove_executor(executor.name)

    def _take_task(self, executor: Executor) -> Task | None:
        """Remove and return the next task that `executor` should run or give up, if any."""
        policy = self.retry_policy
        if not policy.is_in_service(executor.name):
            return None
        for index, task in enumerate(self._retry_queue):
            if policy.should_give_up(task.name) or policy.can_retry_on(task.name, executor.name):
                return self._retry_queue.pop(index)
        if not self._queue:
            return None
        task = self._queue.popleft()
        if self.store.get_checkpoint_path(task.name).exists():  # Its parts could not resume.
            return task
        first_task, *other_tasks = self._task_factory.split_to_fit(task, executor.memory_limit)
        self._queue.extendleft(reversed(other_tasks))
        return first_task

    async def _process_task(self, queued_task: Task, executor: Executor) -> None:
        """Run one attempt at a task or give it up, and queue whatever follows from that."""
        timeline_id = queued_task.timeline_id
        can_log = not queued_task.config.stops_at_target or queued_task.final_evaluation is not None
        should_log = can_log and timeline_id not in self._claimed_timelines
        if not (should_log or queued_task.runs):
            return
        task = replace(queued_task, should_log_timeline=should_log)
        if self.retry_policy.should_give_up(task.name):
            await self._give_up(task)
        elif not await self._attempt_task(task, executor):
            self._retry_queue.append(task)
            return
        if task.runs and can_log and self._is_log_missing(timeline_id):
            self._queue.append(replace(task, runs={}))

    async def _attempt_task(self, task: Task, executor: Executor) -> bool:
        """Run `task` on `executor`, and return whether it has finished."""
        if task.should_log_timeline:
            self._claimed_timelines.add(task.timeline_id)
        log = TaskLog(self.store, task)
        if await self._run_task(log, executor):
            self._finished_cost += self._estimate_cost(task)
            self.finished_run_count += len(task.runs)
            self._timelines_with_runs.add(task.timeline_id)
            return True
        await run_in_thread(log.discard)
        if task.should_log_timeline:
            self._claimed_timelines.discard(task.timeline_id)
        return False

    def _is_log_missing(self, timeline_id: str) -> bool:
        """Return whether a timeline has finished runs, but the task that was to log it failed."""
        return (
            timeline_id in self._timelines_with_runs and timeline_id not in self._claimed_timelines
        )

    async def _run_task(self, log: TaskLog, executor: Executor) -> bool:
        """Advance the task of `log` on `executor` to its end, and return whether it finished."""
        task = log.task
        policy = self.retry_policy
        response = await run_in_thread(self._start_task, log, executor)
        has_progressed = isinstance(response, TaskUpdate)
        while isinstance(response, TaskUpdate):
            policy.record_progress(executor.name)
            self._new_metrics += response.metrics
            self._run_queue.record_metrics(response.metrics)
            if response.result:
                policy.record_success(task.name, executor.name)
                self._enqueue_search_tasks(response.result.runs)
                return True
            if response.has_checkpoint:
                policy.record_checkpoint(task.name, response.progress)
            self._running_tasks[executor] = response.progress * self._estimate_cost(task)
            response = await self._continue_task(log, executor, response)

        has_checkpoint = self.store.get_checkpoint_path(task.name).exists()
        policy.record_failure(task.name, executor.name, response, has_progressed, has_checkpoint)
        return False

    def _start_task(self, log: TaskLog, executor: Executor) -> TaskResponse:
        """Send the task of `log` to `executor`, and block until its first response."""
        task = log.task
        checkpoint_path = self.store.get_checkpoint_path(task.name)
        request = TaskRequest(task, str(checkpoint_path), task_runner.CHECKPOINT_SECONDS)
        response = executor.advance(request, self.study.get_dataset(task.config))
        # Recording in this thread spares a short task a second thread.
        if isinstance(response, TaskUpdate) and response.result:
            self._record_final_update(log, response)
        return response

    async def _continue_task(
        self, log: TaskLog, executor: Executor, update: TaskUpdate
    ) -> TaskResponse:
        """Write `update` while `executor` advances the task, and return the next response."""
        pending_write = run_in_thread(log.add_update, update)
        try:
            response = await run_in_thread(executor.advance)
        finally:
            await pending_write
        if isinstance(response, TaskUpdate) and response.result:
            await run_in_thread(self._record_final_update, log, response)
        return response

    def _record_final_update(self, log: TaskLog, update: TaskUpdate) -> None:
        assert update.result
        log.add_update(update)
        self.recorder.record_result(log, update.result)
        reasons = filter(None, (row.get("fallback_reason") for row in update.result.runs.values()))
        # A new dict, since the event loop's thread may be iterating over the current one.
        self.fallback_reasons = self.fallback_reasons | dict.fromkeys(reasons)

    async def _give_up(self, task: Task) -> None:
        """Retry `task` split into single runs, or on the CPU; or record its failure.

        A usable checkpoint stays, so that a later execution can resume from it.
        """
        failure = self.retry_policy.give_up(task.name)
        if failure.kind is FailureKind.CHECKPOINT_UNUSABLE:
            delete_file(self.store.get_checkpoint_path(task.name))
        fallback_mode = self.resources.fallback_mode
        if len(task.runs) > 1:  # A single step size may be the cause.
            self._queue.extendleft(reversed(split_task(task)))
        elif fallback_mode and task.mode == "cupy":
            reason = f"it failed on the GPU ({failure.summary[:_MAX_FALLBACK_SUMMARY_LENGTH]})"
            self._queue.appendleft(replace(task, mode=fallback_mode, fallback_reason=reason))
        else:
            await run_in_thread(
                self.recorder.record_failure, task, failure.summary, failure.traceback
            )
            self._finished_cost += self._estimate_cost(task)
            self.failed_run_count += len(task.runs)
            self._enqueue_search_tasks({run_id: {"stop_reason": "failed"} for run_id in task.runs})

    def _enqueue_search_tasks(self, ended_runs: RunRows) -> None:
        """Report `ended_runs` to the searches, and queue the runs that they request."""
        tasks = self._task_factory.create_tasks(self._run_queue.record_runs(ended_runs))
        self._total_cost += sum(map(self._estimate_cost, tasks))
        self._queue.extend(tasks)

    def _enqueue_logging_tasks(self) -> None:
        """Queue a task for each timeline with `stop.target` whose log is missing or ends elsewhere.

        Only the first call has an effect.
        """
        if self._has_queued_logging_tasks:
            return
        self._has_queued_logging_tasks = True
        logged_timelines = self.store.logged_timelines
        tasks = {
            timeline_id: create_logging_task(spec, end)
            for timeline_id, (spec, end) in self._run_queue.find_timeline_ends().items()
            if logged_timelines.get(timeline_id) != end
        }
        self.store.delete_timelines(tasks.keys() & logged_timelines)
        self._claimed_timelines -= tasks.keys()
        self._queue.extend(tasks.values())

    def _estimate_cost(self, task: Task) -> float:
        return self._task_factory.estimate_cost(task.runs)
