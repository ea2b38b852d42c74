"""A job, as an algorithm sees it."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Final, Protocol

from des.server.snapshots import Snapshot
from des.tape.tape import Slot
from des.tape.vectors import Vector
from workloads.common.type_aliases import Nanoseconds, Seconds


class ResultState(Enum):
    """What the algorithm has done with a job's message.

    Attributes:
        UNREAD: Nothing, so it is not computed. A job that is still unread when its `on_arrival`
            returns is logged as discarded.
        RESERVED: `server.hold` has deferred it. It counts as used, but is not computed yet.
            Resolving the `DeferredJob` first makes it unread again.
        USED: It has been read, so its computation is on the tape.
    """

    UNREAD = auto()
    RESERVED = auto()
    USED = auto()


# For per-job code: a global is faster to load than a member of an enum.
UNREAD: Final = ResultState.UNREAD
USED: Final = ResultState.USED


class JobResultSource(Protocol):
    """The part of `JobResults` to which a `Job` delegates its properties."""

    local_steps: Sequence[int]
    weights: Sequence[float]

    def read_gradient(self, job: Job) -> Vector: ...
    def read_delta(self, job: Job) -> Vector: ...
    def read_uncorrected_gradient(self, job: Job) -> Vector: ...
    def read_model(self, job: Job) -> Vector: ...
    def read_local_model(self, job: Job) -> Vector: ...


class Job:
    """One round trip: a worker is sent a model, computes on it, and returns a message.

    The vectors (`gradient`, `delta`, `uncorrected_gradient`, `model` and `local_model`) can be
    read only during the job's own `on_arrival` or, once `server.hold(job)` has been called, in the
    action that is passed to `use`. Reading one at another time raises `AlgorithmError`. They expire
    when that call returns: keep a value in a table or in a `server.vector()`.

    A job whose gradient is never read, in any of these forms, is logged as `discarded`, and is
    never computed.

    Attributes:
        worker: The id of the worker that computed it, from 0 to `server.n - 1`.
        model_version: The value of `server.version` when its model was sent.
        staleness: The number of updates between then and its `on_arrival`.
    """

    __slots__ = (
        "worker",
        "model_version",
        "staleness",
        "index",
        "sent_ns",
        "result_source",
        "result_state",
        "snapshot",
        "slot",
        "slot_to_free",
        "correction_slot",
        "ready_position",
    )
    # There is no `__init__`, which would cost a call per job. The transport sets `worker`, `index`
    # and `sent_ns`, and the dispatcher sets the others.
    worker: int
    model_version: int
    staleness: int

    # The remaining attributes are internal to the simulator.
    index: int  # among the jobs of its worker; determines its mini-batches
    sent_ns: Nanoseconds
    result_source: JobResultSource
    result_state: ResultState
    snapshot: Snapshot | None  # of the sent model, under `keeps_models` or `continuous`
    slot: Slot  # holds the sent model until the job is used, and then the message
    slot_to_free: Slot  # when the job ends: `slot`, or the old entry of a table that took `slot`
    correction_slot: Slot  # holds the local correction, and then the uncorrected gradient
    ready_position: int  # the tape position from which its slots hold its local steps' inputs

    @property
    def sent_at(self) -> Seconds:
        """The simulated time at which the job was sent, in seconds."""
        return self.sent_ns / 1e9

    @property
    def steps(self) -> int:
        """The number of local steps in the job, H."""
        return self.result_source.local_steps[self.worker]

    @property
    def weight(self) -> float:
        """The weight of its worker in the objective. The mean over the workers is 1."""
        return self.result_source.weights[self.worker]

    @property
    def gradient(self) -> Vector:
        """The sum of the local steps' directions: clipped, compressed, and times `weight`.

        It contains no step size. With `local_step_size` it is their mean instead of their sum.
        """
        return self.result_source.read_gradient(self)

    @property
    def delta(self) -> Vector:
        """Δ, the sent model minus the final local model: clipped, compressed, and times `weight`.

        It equals `gradient` times the step size and the schedule's factor at `sent_at`.
        """
        return self.result_source.read_delta(self)

    @property
    def uncorrected_gradient(self) -> Vector:
        """The mean of the local gradients, without `local_correction` and without `weight`.

        Raises:
            AlgorithmError: If the algorithm does not define `local_correction`.
        """
        return self.result_source.read_uncorrected_gradient(self)

    @property
    def model(self) -> Vector:
        """The model that the job was sent. Reading it does not count as using the job.

        Raises:
            AlgorithmError: If the algorithm does not set `keeps_models = True`.
        """
        return self.result_source.read_model(self)

    @property
    def local_model(self) -> Vector:
        """The final local model: `model` minus Δ, without `weight`.

        Raises:
            AlgorithmError: If the algorithm does not set `keeps_models = True`.
        """
        return self.result_source.read_local_model(self)
