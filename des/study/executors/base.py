"""The interfaces through which the scheduler uses threads, child processes and Dask workers."""

import math
from abc import ABC, abstractmethod
from typing import Any, Protocol

from des.study.executors.task_runner import TaskRequest, TaskResponse
from workloads.data import Dataset


class DaskClient(Protocol):
    """The attributes that are read of a `distributed.Client`. Dask is an optional dependency."""

    scheduler: Any
    security: Any


# The address of a Dask scheduler, or a client that is connected to it.
type DaskScheduler = str | DaskClient


class Executor(ABC):
    """A handle to one `TaskRunner`, in this process or in another.

    Attributes:
        name: What it runs on, as messages say it. Executors with the same name are expected to
            fail alike, so a task that fails on one is not retried on the others.
        memory_limit: The bytes that a task may use, if the allocation has not accounted for that.
        is_alive: Whether it accepts further tasks.
    """

    def __init__(self, name: str, memory_limit: float = math.inf) -> None:
        self.name = name
        self.memory_limit = memory_limit
        self.is_alive = True

    @abstractmethod
    def advance(
        self, request: TaskRequest | None = None, dataset: Dataset | None = None
    ) -> TaskResponse:
        """Call `TaskRunner.advance` on the runner, and block until it returns or is lost."""

    @abstractmethod
    def stop(self) -> None:
        """Abandon the current task. It may be called while another thread is in `advance`."""


class ExecutorPool(ABC):
    """A source of executors.

    Attributes:
        join_timeout: The seconds after an executor joins or leaves in which others may yet join.
        waiting_for: What the pool lacks, if it has no executor to offer.
        exclusions: A message for each executor that the pool has not offered, by its name.
    """

    def __init__(self, join_timeout: float = 0) -> None:
        self.join_timeout = join_timeout
        self.waiting_for: str | None = None
        self.exclusions: dict[str, str] = {}

    @property
    @abstractmethod
    def is_exhausted(self) -> bool:
        """Whether all of its executors have died, and no others can appear."""

    @abstractmethod
    def take_new_executors(self) -> list[Executor]:
        """Return the executors that have appeared since the last call."""

    @abstractmethod
    def close(self) -> None:
        """Stop all executors, and release the pool's resources."""
