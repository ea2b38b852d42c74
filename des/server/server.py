"""The facade through which an algorithm acts: its `self.server`."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from des.server.dispatcher import Dispatcher
from des.server.job_results import JobResults
from des.server.model import GlobalModel
from des.server.protocols import Transport
from des.server.termination import StopRun
from des.server.timers import MIN_DELAY, AllReduceTimer, Timer
from des.server.worker_table import WorkerTable
from des.tape.apply import FunctionApplier
from des.tape.errors import AlgorithmError
from des.tape.tape import MODEL_SLOT, Tape
from des.tape.vectors import PersistentVector, Vector, defer_call
from workloads.common.type_aliases import Array, Seconds
from workloads.common.units import to_nanoseconds


class ServerOptions(NamedTuple):
    """The values from the scenario that `Server` exposes as attributes of the same names."""

    concurrency: int | None
    give_up_after: Seconds
    restart_time: Seconds
    shard_sizes: list[int] | None


class Server:
    """The parameter server, which an algorithm has as `self.server`.

    Vectors are handles that record arithmetic, to be executed later for all step sizes at once, so
    their values cannot be read. The results of `+`, `-`, `*`, `/`, `apply` and `noise` are
    temporary: they expire when the algorithm's method returns.

    Attributes:
        n: The number of workers. Their ids are 0 to n - 1.
        model: The model w. This vector does not expire, and always has the current value.
        rng: A NumPy generator, seeded from the run's seed, for the algorithm's random decisions.
        up: The `WorkerSet` of the workers that are up.
        counted_in: The `WorkerSet` of the workers that are up, or have been down for less than
            `give_up_after`.
        concurrency: The algorithm's option `concurrency`, or None for no limit.
        give_up_after: The scenario's `server.give_up_after` in seconds, or infinity for `never`.
        restart_time: The scenario's `server.restart_time`, in seconds.
        shard_sizes: The number of training rows of each worker, or None without data.
        weights: The weight of each worker in the objective. Their mean is 1.
        local_steps: The number of local steps in a job, H, for each worker.
        step: `step(v, scale=1)` makes the update w ← w − r·η·scale·v, through the optimizer and
            its schedule. η is the step size, and r is `server_rate`.
        move: `move(v, scale=1)` makes the update w ← w − r·scale·v, for a v that contains η.
        update: `update(v)` makes the update w ← w + r·(v − w).
        send: `send(worker)` sends the current model to a worker.
        cancel: `cancel(worker)` cancels a worker's jobs.
        busy: `busy(worker)` returns whether a worker has a job in flight or a pending retry.
        hold: `hold(job)` keeps a job unread beyond its `on_arrival`.
    """

    def __init__(
        self,
        transport: Transport,
        tape: Tape,
        model: GlobalModel,
        job_results: JobResults,
        dispatcher: Dispatcher,
        rng: np.random.Generator,
        options: ServerOptions,
    ) -> None:
        self._transport = transport
        self._tape = tape
        self._global_model = model
        self._job_results = job_results
        self._dispatcher = dispatcher
        self._applier = FunctionApplier(tape)

        self.n = transport.worker_count
        self.model = Vector(tape, MODEL_SLOT)
        self.rng = rng
        self.up = dispatcher.membership.up
        self.counted_in = dispatcher.membership.counted_in
        self.concurrency = options.concurrency
        self.give_up_after = options.give_up_after
        self.restart_time = options.restart_time
        self.shard_sizes = options.shard_sizes
        self.weights = job_results.weights
        self.local_steps = job_results.local_steps

        # Bound methods rather than wrappers, to save a call per job. Each has its own docstring.
        self.step = model.step
        self.move = model.move
        self.update = model.replace
        self.send = dispatcher.send
        self.cancel = dispatcher.cancel
        self.busy = dispatcher.is_busy
        self.hold = dispatcher.hold

    @property
    def version(self) -> int:
        """The number of updates so far."""
        return self._global_model.version

    @property
    def now(self) -> Seconds:
        """The simulated time, in seconds."""
        return self._transport.now / 1e9

    @property
    def jobs_out(self) -> int:
        """The number of jobs in flight. A job whose message was lost counts until its retry."""
        return self._dispatcher.in_flight_count

    @cached_property
    def mean_round_trips(self) -> list[Seconds]:
        """The mean round-trip time of each worker as configured, in seconds."""
        return self._transport.compute_mean_round_trip_times()

    @cached_property
    def least_round_trips(self) -> list[Seconds]:
        """A lower bound on the round-trip time of each worker without incidents, in seconds."""
        return self._transport.compute_min_round_trip_times()

    def waiting(self, worker: int) -> bool:
        """Test whether a worker is waiting for a model.

        Args:
            worker: The worker's id.

        Returns:
            Whether it has reported, and has been sent no model since.
        """
        return self._dispatcher.is_waiting[worker]

    def send_all(self, workers: Iterable[int] | None = None) -> None:
        """Send the current model to several workers, as `send` does.

        Args:
            workers: Their ids. The default is all workers.
        """
        recipients = range(self.n) if workers is None else workers
        for worker in recipients:
            self.send(worker)

    def cancel_all(self) -> None:
        """Cancel the jobs of all workers, as `cancel` does."""
        for worker in range(self.n):
            self.cancel(worker)

    def vector(self) -> PersistentVector:
        """Create a vector that lasts for the whole run.

        Returns:
            A vector of zeros, which `set`, `add`, `clear`, `+=`, `-=`, `*=` and `/=` modify.
        """
        return PersistentVector(self._tape, self._tape.allocate_zeros())

    def table(self) -> WorkerTable:
        """Create a table that lasts for the whole run.

        Returns:
            A table with an empty entry for each worker.
        """
        return WorkerTable(self._tape, self._job_results, self.n)

    def apply(
        self,
        function: Callable[..., object],
        *arguments: object,
        outputs: int = 1,
    ) -> Any:  # noqa: ANN401 - the type depends on the value of `outputs`
        """Compute `function(*arguments)` for each step size, for arithmetic that is not linear.

        The result is that of calling `function` now. A timing-only run never calls it. Decorate it
        with `des.jit` to have it compiled, which is much faster. The run fails with
        `AlgorithmError` if it modifies any state, or returns the wrong number or shape of arrays.

        Args:
            function: Returns an array of the model's shape, or a tuple of `outputs` such arrays.
            *arguments: Vectors and constants. `function` receives each vector as one run's
                read-only 1-D NumPy array.
            outputs: The number of arrays that `function` returns.

        Returns:
            The result as a temporary vector, or a tuple of them if `outputs` is not 1.
        """
        results = self._applier.apply_function(function, arguments, outputs)
        return results[0] if outputs == 1 else tuple(results)

    def noise(self) -> Vector:
        """Draw a vector of independent standard normal elements.

        Returns:
            A temporary vector. It is seeded from `rng`, and is the same for every step size.
        """
        seed = int(self.rng.integers(2**63))
        return defer_call(_sample_normal_like, self.model, seed)

    def after(self, seconds: Seconds, action: Callable[[], None]) -> Timer:
        """Schedule a call after a simulated delay.

        Args:
            seconds: The delay.
            action: Called without arguments, after the arrivals that have the same timestamp.

        Returns:
            A timer, whose `cancel()` prevents the call.

        Raises:
            AlgorithmError: If `seconds` is less than 1 ns, or NaN.
        """
        if not seconds >= MIN_DELAY:  # also true for NaN
            raise AlgorithmError(
                f"server.after requires `seconds` of at least 1 ns, got {seconds}",
                code="invalid_value",
                key="seconds",
            )
        return Timer(self._dispatcher.timers, to_nanoseconds(seconds), action)

    def when_settled(self, action: Callable[[], None]) -> Timer:
        """Schedule a call at the current time, after all its arrivals, crashes and recoveries.

        Args:
            action: Called without arguments.

        Returns:
            A timer, whose `cancel()` prevents the call.
        """
        return Timer(self._dispatcher.timers, 0, action, run_last=True)

    def all_reduce(self, action: Callable[[], None], workers: Iterable[int] | None = None) -> Timer:
        """Start a ring all-reduce, and schedule a call for when it completes.

        This simulates its time and traffic only, and changes no vector. It continues through a
        crash unless it is cancelled.

        Args:
            action: Called without arguments.
            workers: The ids of the ring's members. The default is all workers.

        Returns:
            A timer, whose `cancel()` aborts the all-reduce.
        """
        members = range(self.n) if workers is None else list(workers)
        return AllReduceTimer(self._dispatcher.timers, members, action)

    def stall(self, reason: str) -> NoReturn:
        """End the run immediately, with the `stop_reason` `stalled`. This does not return.

        Args:
            reason: The text for the run's `stop_detail`.
        """
        raise StopRun("stalled", reason)


def _sample_normal_like(model: Array, seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(model.shape)
