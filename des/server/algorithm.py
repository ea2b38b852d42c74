"""The base class of all algorithms, built-in or plug-in."""

import math
from collections.abc import Mapping, Set
from typing import Any, ClassVar

from des.server.job import Job
from des.server.server import Server
from des.tape.vectors import Vector
from workloads.common.errors import InputError
from workloads.common.text import pluralize
from workloads.common.type_aliases import Seconds


class Algorithm:
    """The server's side of a distributed training algorithm, as a set of event callbacks.

    A subclass must define `on_arrival`, and acts through `self.server`. The parameters of its
    `__init__` are its options in a scenario, and are validated against their annotations. The
    server does not exist yet in `__init__`, so create tables and vectors in `start`.

    Decisions may depend on times, workers, staleness and `server.rng`, but never on the values of
    vectors, because one simulated timeline serves every step size.

    Attributes:
        server: The `Server`, which is set before `start` is called.
        keeps_models: Whether `job.model` and `job.local_model` are available.
        continuous: Whether a worker that is sent nothing repeats jobs on the model that it has.
        serverless: Whether jobs bypass the links, so that only `server.all_reduce` takes network
            time.
        has_rounds: Whether the algorithm samples `server.concurrency` workers per round itself.
            The server then does not limit the jobs in flight.
        queues_jobs: Whether a built-in algorithm sends to busy workers. Plug-ins are always
            assumed to.
        message_vectors: The size of a message in each direction, in model-sized vectors. Only one
            of them is compressed.
        vectors_per_worker: For the memory estimate: 1 for the job, plus 1 for each table.
        published_with_samples: Whether the published method weights workers by their rows. If so,
            unequal shards are rejected unless the scenario sets `workload.weights`.
        shared_defaults: This algorithm's defaults for the shared options, as in a scenario.
    """

    server: Server

    keeps_models = False
    continuous = False
    serverless = False
    has_rounds = False
    queues_jobs = False
    message_vectors = 1
    vectors_per_worker = 2
    published_with_samples = False
    shared_defaults: ClassVar[Mapping[str, Any]] = {}

    # Called during the run.

    def start(self) -> None:
        """Start the run, at time 0. The default sends the model to all workers."""
        self.server.send_all()

    def on_arrival(self, job: Job) -> None:
        """Handle a worker's message, once it has left the server's queue.

        Args:
            job: The completed job. Its vectors can be read only during this call.

        Raises:
            NotImplementedError: Unless a subclass overrides this method.
        """
        raise NotImplementedError(f"{type(self).__name__} must define on_arrival(self, job)")

    def on_crash(self, worker: int) -> None:
        """Handle a worker going down. The default does nothing.

        Args:
            worker: The worker's id. Its jobs that had not reached the server are lost.
        """

    def on_give_up(self, worker: int) -> None:
        """Handle a worker having been down for `server.give_up_after`. The default does nothing.

        Args:
            worker: The worker's id, which is no longer in `server.counted_in`.
        """

    def on_return(self, worker: int) -> None:
        """Handle a worker coming up again.

        The default sends it the current model, unless `server.waiting(worker)` or
        `server.busy(worker)`. A `continuous` algorithm always sends it.

        Args:
            worker: The worker's id, which is in `server.up` and `server.counted_in` again.
        """
        server = self.server
        if self.continuous or not (server.waiting(worker) or server.busy(worker)):
            server.send(worker)

    def on_lost(self, worker: int) -> None:
        """Handle a lost message, `retry_after` after the loss. The default sends the model again.

        Args:
            worker: The id of the message's sender or recipient.
        """
        self.server.send(worker)

    def local_correction(self, worker: int) -> Vector | None:
        """Provide a vector to add to each local gradient of a job that is being sent.

        Overriding this method also makes `job.uncorrected_gradient` available.

        Args:
            worker: The id of the job's worker.

        Returns:
            The vector, whose current value is copied, or None for zero.
        """
        return None

    def can_update(self, gone: Set[int]) -> bool:
        """Decide whether another update is possible, while some workers are permanently down.

        Args:
            gone: The ids of those workers. None of their messages is still queued at the server.

        Returns:
            False to end the run as `stalled`. The default is True.
        """
        return True

    def is_blocked(self, unreachable: Set[int], retained: Set[int], has_timers: bool) -> bool:
        """Decide whether no update is possible, in a run that has long made none.

        Args:
            unreachable: The ids of the workers none of whose jobs will arrive any more.
            retained: Those of them that will stay in `server.counted_in`.
            has_timers: Whether a timer of the algorithm is pending.

        Returns:
            True to end the run as `stalled`. By default, that requires that all workers are
            unreachable, and that neither a timer nor `on_give_up` can make an update.
        """
        return len(unreachable) == self.server.n and not (has_timers or self.is_elastic)

    # Called before the run, when `self.server` is not set.

    def needs_its_rate_tuned(self, local_steps: float) -> bool:
        """Decide whether `step_size: auto` must also search for `server_rate`.

        Args:
            local_steps: The number of local steps in a job.

        Returns:
            By default, True with more than one local step and no rounds: the server then applies
            about n·Δ per round trip, which the step size alone cannot compensate for.
        """
        return local_steps > 1 and not self.has_rounds

    def jobs_per_update(self, workers: int) -> int:
        """Estimate the number of jobs per update, for the estimates of time and disk space.

        Args:
            workers: The number of workers.

        Returns:
            The approximate number. The default is 1.
        """
        return 1

    def check(self, workers: int) -> None:
        """Validate the options against the size of the cluster. The default accepts any.

        Args:
            workers: The number of workers.

        Raises:
            ValueError: If the options are invalid for that number.
        """

    def check_concurrency(self, concurrency: int) -> None:
        """Validate the options against the number of concurrent jobs. The default accepts any.

        Args:
            concurrency: The option `concurrency`, or the number of workers if it is not set.

        Raises:
            ValueError: If the options are invalid for that number.
        """

    def refuses(self) -> dict[str, str]:
        """List the options that have no meaning for this algorithm, and that are errors to set.

        Returns:
            The reason for each unsupported option. A key is a shared option, an option of the
            algorithm, a kind of compression, or `optimizer` for momentum and Adam on the server.
        """
        return {"concurrency": "its workers compute continuously"} if self.continuous else {}

    @property
    def is_elastic(self) -> bool:
        """Whether the algorithm continues without the workers that it has given up on."""
        return type(self).on_give_up is not Algorithm.on_give_up

    @property
    def max_job_duration(self) -> Seconds:
        """The age by which the running algorithm has cancelled any job; by default infinity."""
        return math.inf

    @property
    def has_local_correction(self) -> bool:
        """Whether the algorithm overrides `local_correction`."""
        return type(self).local_correction is not Algorithm.local_correction

    # Called after the run.

    def remarks(self) -> list[str]:
        """Report caveats about the finished run.

        Returns:
            Sentences, without full stops, for the summary to show. The default is none.
        """
        return []

    def remark_on_absences(self) -> str | None:
        """Describe what happens to the cached gradient of a worker that is down for long.

        Returns:
            A phrase such as `"frozen"` for the summary, or None if nothing is cached (the default).
        """
        return None

    @staticmethod
    def get_no_update_hint(options: Mapping[str, object]) -> str | None:
        """Return the summary's advice for a run of a built-in with `options` and no update."""
        return None


def validate_worker_limit(option_name: str, value: int, worker_count: int) -> None:
    """Raise `InputError` if `value`, of the option `option_name`, exceeds `worker_count`."""
    if value > worker_count:
        raise InputError(
            f"`{option_name}` is {value}, but the cluster has only {worker_count} "
            f"{pluralize('worker', worker_count)}",
            code="limit_exceeded",
            key=option_name,
        )
