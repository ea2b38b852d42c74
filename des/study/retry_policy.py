"""Deciding whether a failure is the task's or the executor's, and where to retry the task.

A failure alone does not tell. It is the executor's if the task then finishes on another, and it is
the task's if it recurs wherever the task is retried.
"""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from des.study.executors.task_runner import FailureKind, TaskFailure

# The limits for one task. All counts restart when it saves a checkpoint that is further ahead.
_MAX_FAILURES = 10
_MAX_LATE_FAILURES = 3  # those after its first time slice, which take long to repeat
_MAX_EXECUTOR_LOSSES = 10
# On one executor. Any other failure is retried only on other executors.
_MAX_PROCESS_DEATHS = 3
_MAX_FAILURES_WITH_CHECKPOINT = 2

_MAX_EXECUTOR_FAULTS = 2  # since it last finished a task
SUSPENSION_SECONDS = 60.0


class _FailedAttempt(NamedTuple):
    executor_name: str
    failure: TaskFailure
    is_late: bool


@dataclass
class _TaskHistory:
    """The failures of an unfinished task.

    Attributes:
        attempts: The failed attempts since its latest checkpoint.
        losses: The executors that it has lost since its latest checkpoint.
        summaries: Its latest failure on each executor that has finished no task since then.
        checkpoint_progress: The progress of its latest checkpoint.
    """

    attempts: list[_FailedAttempt] = field(default_factory=list)
    losses: list[TaskFailure] = field(default_factory=list)
    summaries: dict[str, str] = field(default_factory=dict)
    has_checkpoint: bool = False
    checkpoint_progress: float = 0.0


class RetryPolicy:
    """Tracks the failures of tasks and executors, both by name.

    Args:
        join_timeout: A task that has failed on all executors is given up only once none has joined
            or left for this many seconds.

    Attributes:
        exclusions: A message for each executor that has been taken out of service, by its name.
    """

    def __init__(self, join_timeout: float) -> None:
        self.exclusions: dict[str, str] = {}
        self._join_timeout = join_timeout
        self._histories: dict[str, _TaskHistory] = defaultdict(_TaskHistory)
        self._executor_counts: Counter[str] = Counter()
        self._membership_changed_at = time.monotonic()
        self._suspects: set[str] = set()  # the executors whose latest response was a failure
        self._proven: set[str] = set()  # the executors that have completed a time slice
        # The summaries of each executor's own failures, since it last finished a task.
        self._faults: dict[str, list[str]] = defaultdict(list)
        self._suspended_until: dict[str, float] = {}

    # Executors

    def add_executor(self, name: str) -> None:
        self._executor_counts[name] += 1
        self._membership_changed_at = time.monotonic()

    def remove_executor(self, name: str) -> None:
        self._executor_counts -= Counter([name])
        self._membership_changed_at = time.monotonic()

    def is_in_service(self, name: str) -> bool:
        return time.monotonic() >= self._suspended_until.get(name, 0)

    @property
    def is_every_executor_suspended(self) -> bool:
        names = self._executor_counts
        return bool(names) and not any(map(self.is_in_service, names))

    # Recording attempts

    def record_progress(self, executor_name: str) -> None:
        """Record that `executor_name` has completed a time slice."""
        self._suspects.discard(executor_name)
        self._proven.add(executor_name)

    def record_checkpoint(self, task_name: str, progress: float) -> None:
        """Record a checkpoint. The task's counts restart if `progress` exceeds the last one's."""
        history = self._histories[task_name]
        if progress > history.checkpoint_progress:
            history.checkpoint_progress = progress
            history.attempts.clear()
            history.losses.clear()

    def record_failure(
        self,
        task_name: str,
        executor_name: str,
        failure: TaskFailure,
        is_late: bool,
        has_checkpoint: bool,
    ) -> None:
        """Record a failed attempt. `is_late` says whether it had completed a time slice."""
        history = self._histories[task_name]
        history.has_checkpoint = has_checkpoint
        if failure.kind is FailureKind.EXECUTOR_LOST:
            history.losses.append(failure)
        elif self._is_known_fault(executor_name, failure):
            self._suspend(executor_name, failure.summary)
        elif failure.kind is not FailureKind.NOT_STARTED:
            history.attempts.append(_FailedAttempt(executor_name, failure, is_late))
            history.summaries[executor_name] = failure.summary
            self._suspects.add(executor_name)

    def record_success(self, task_name: str, executor_name: str) -> None:
        """Record a finished task. Its earlier failures on other executors were their faults."""
        self._faults.pop(executor_name, None)
        for history in self._histories.values():
            history.summaries.pop(executor_name, None)
        for name, summary in self._histories.pop(task_name, _TaskHistory()).summaries.items():
            self._faults[name].append(summary)
            if len(self._faults[name]) >= _MAX_EXECUTOR_FAULTS and name in self._suspects:
                self._suspend(name, summary)

    # Decisions

    def can_retry_on(self, task_name: str, executor_name: str) -> bool:
        """Return whether `executor_name`, which is in service, may retry the task.

        An executor that fails everything is always idle, and must not use up the task's attempts.
        So a suspect gets the task only if every other executor that could take it is a suspect.
        """
        spent_names = self._find_spent_executors(self._histories[task_name])
        if executor_name in spent_names:
            return False
        return executor_name not in self._suspects or not self._has_executor(
            excluded_names=spent_names | self._suspects
        )

    def should_give_up(self, task_name: str) -> bool:
        """Return whether the task's failures are taken to be its own."""
        history = self._histories.get(task_name)
        if history is None:
            return False
        attempts = self._list_counted_attempts(history)
        if (
            len(history.losses) >= _MAX_EXECUTOR_LOSSES
            or len(attempts) >= _MAX_FAILURES
            or sum(attempt.is_late for attempt in attempts) >= _MAX_LATE_FAILURES
        ):
            return True
        is_stable = time.monotonic() - self._membership_changed_at >= self._join_timeout
        return is_stable and self.is_waiting(task_name) and self._has_executor(excluded_names=set())

    def is_waiting(self, task_name: str) -> bool:
        """Return whether the task has no attempt left on any executor in service."""
        return not self._has_executor(self._find_spent_executors(self._histories[task_name]))

    def give_up(self, task_name: str) -> TaskFailure:
        """Clear the task's history and its executors' suspicion. Return the failure to report."""
        history = self._histories.pop(task_name)
        attempts = self._list_counted_attempts(history)
        self._suspects -= {attempt.executor_name for attempt in attempts}
        if len(history.losses) >= _MAX_EXECUTOR_LOSSES:
            failure = history.losses[-1]
            summary = f"it lost {len(history.losses)} executors without progress; {failure.summary}"
            return replace(failure, summary=summary)
        # An executor that has never worked may have failed for a reason of its own.
        proven_attempts = [attempt for attempt in attempts if attempt.executor_name in self._proven]
        return (proven_attempts or attempts)[-1].failure

    def _suspend(self, name: str, summary: str) -> None:
        self._suspended_until[name] = time.monotonic() + SUSPENSION_SECONDS
        self.exclusions[name] = f"{name} fails runs that finish elsewhere: {summary}"

    def _is_known_fault(self, executor_name: str, failure: TaskFailure) -> bool:
        faults = self._faults.get(executor_name, ())
        return len(faults) >= _MAX_EXECUTOR_FAULTS and failure.summary in faults

    def _list_counted_attempts(self, history: _TaskHistory) -> list[_FailedAttempt]:
        return [
            attempt
            for attempt in history.attempts
            if not self._is_known_fault(attempt.executor_name, attempt.failure)
        ]

    def _find_spent_executors(self, history: _TaskHistory) -> set[str]:
        """Return the executors on which the task has no attempt left."""
        failure_counts: Counter[str] = Counter()
        spent_names = set()
        for name, failure, _ in self._list_counted_attempts(history):
            failure_counts[name] += 1
            if failure.kind is FailureKind.PROCESS_DIED:
                max_count = _MAX_PROCESS_DEATHS
            else:  # The error may be transient, and a checkpoint makes that cheap to find out.
                max_count = _MAX_FAILURES_WITH_CHECKPOINT if history.has_checkpoint else 1
            if failure_counts[name] >= max_count:
                spent_names.add(name)
        return spent_names

    def _has_executor(self, excluded_names: set[str]) -> bool:
        """Return whether any executor is in service, apart from `excluded_names`."""
        return any(
            name not in excluded_names and self.is_in_service(name)
            for name in self._executor_counts
        )
