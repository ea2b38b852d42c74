"""The protocol for transforming an update, modelled on Optax's `GradientTransformation`.

An update is a vector on its way into a model: a local gradient, a worker's message, or the
server's direction. Transformations record operations on the tape, and never see values. They are
applied in three places:

- to each local gradient, by `LocalUpdate`: proximal term, correction, optimizer, weight decay;
- to each message, by the server's `JobResults`: clipping, compression, the worker's weight;
- to each direction of the server, by its `GlobalModel`: the optimizer.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from des.tape.tape import NO_SLOT, Slot, Tape

# Returns a new slot that holds zeros. The caller of `init` thereby decides how long state lives.
type StateAllocator = Callable[[], Slot]


@dataclass(slots=True)
class UpdateContext:
    """The inputs of a transformation other than the update and its own state.

    Each caller reuses one instance, to avoid an allocation per update, and sets only the fields
    that apply to its updates.

    Attributes:
        tape: The tape to record on, which must be recording.
        output_slot: The slot that a transformation may overwrite. It may hold the input.
        step_count: The 1-based number of this optimizer step, for bias correction.
        scale: The factor by which an optimizer multiplies its input, as in `server.step(v, scale)`.
        worker: The worker that sends the message.
        job_index: The index of the message's job among that worker's jobs.
        local_step_count: The number of local steps in that job.
        local_step_index: The 0-based index of the current local step.
        local_model_slot: The model at which the current local gradient was computed.
        sent_model_slot: The model that the job was sent.
        correction_slot: The job's copy of the algorithm's `local_correction`.
    """

    tape: Tape
    output_slot: Slot = NO_SLOT
    # For optimizers.
    step_count: int = 0
    scale: float = 1.0
    # For messages.
    worker: int = 0
    job_index: int = 0
    local_step_count: int = 1
    # For local gradients.
    local_step_index: int = 0
    local_model_slot: Slot = NO_SLOT
    sent_model_slot: Slot = NO_SLOT
    correction_slot: Slot = NO_SLOT


class GradientTransformation[State](Protocol):
    """An immutable rule that maps an update to another, with state that its caller keeps."""

    def init(self, allocate: StateAllocator, /) -> State:
        """Return the initial state, with every vector in it taken from `allocate`."""

    def update(self, slot: Slot, state: State, context: UpdateContext, /) -> Slot:
        """Record the transformation of the update in `slot`, and return the result's slot.

        The vectors in `state` change in place. Of the slots in `context`, only `output_slot` is
        written. The result may be part of `state`, so the caller must not write to it.
        """


class StatelessTransformation:
    """The base class of transformations that keep nothing between updates."""

    def init(self, allocate: StateAllocator) -> None:
        return None


# The `update` method and the state of each transformation, in order of application. Callers loop
# over it themselves, so that an empty chain costs no function call per job or local step.
type Chain = list[tuple[Callable[[Slot, Any, UpdateContext], Slot], Any]]


def init_chain(
    transformations: Iterable[GradientTransformation[Any]], allocate: StateAllocator
) -> Chain:
    """Return a chain of `transformations`, each with new state from `allocate`."""
    return [
        (transformation.update, transformation.init(allocate)) for transformation in transformations
    ]
