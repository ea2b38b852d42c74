"""The tape: vector operations that are recorded during the simulation and executed later.

Operands are slots. A slot holds one model-sized vector for each run, that is, for each step size η.
"""

import struct
from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

# The index of one model-sized vector in the engine's arena.
type Slot = int

# An omitted operand. Operands are filled from the left; if all are omitted, the result is zero.
NO_SLOT: Slot = -1
MODEL_SLOT: Slot = 0
# Private slots count down from here. The engine gives each local step sequence its own copies.
FIRST_PRIVATE_SLOT: Slot = -2

MAX_STATE_CHECKS = 256


class Opcode(IntEnum):
    """The kind of an operation on the slots `dst`, `x`, `y`, `z` and the scalars `a`, `b`, `c`."""

    LINEAR = 0  # dst = a·x + b·y + c·z
    STEP = 1  # dst = a·x + η·b·y + c·z
    DIVIDE_BY_STEP_SIZE = 2  # dst = a·x + (b/η)·y + c·z
    ADD_SQUARES = 3  # dst = a·x + b·y², elementwise
    DIVIDE_BY_SQRT = 4  # dst = a·x / (b·√y + c), elementwise
    SEND_MODEL = 5  # copy the model in x to dst, the slot of a job
    COMPUTE_GRADIENT = 6  # replace the model in dst by worker x's gradient on mini-batch a
    CALL = 7  # execute the segment's call with the index x
    COPY_BUFFERS = 8  # give dst the buffers (such as batch-norm statistics) of the model in x


# The only definition of an operation's layout. `_pack_operation`, the LLVM interpreter's field
# offsets and the CUDA struct are derived from it. `sequence_id` is recorded as 0, and the engine
# sets it for the operations of local step sequences.
OPERATION_DTYPE = np.dtype(
    [(name, np.int32) for name in ("opcode", "dst", "x", "y", "z", "sequence_id")]
    + [(name, np.float64) for name in ("a", "b", "c")],
    align=True,
)


def _build_operation_struct() -> struct.Struct:
    """Return the `Struct` for `OPERATION_DTYPE`, with zero padding in place of `sequence_id`."""
    formats = [
        f"{dtype.itemsize}x" if name == "sequence_id" else dtype.char
        for name, (dtype, *_) in (OPERATION_DTYPE.fields or {}).items()
    ]
    return struct.Struct("".join(formats))


_pack_operation = _build_operation_struct().pack

# Every job records these opcodes, and a global is faster to read than an enum's attribute.
_LINEAR = Opcode.LINEAR
_STEP = Opcode.STEP
_SEND_MODEL = Opcode.SEND_MODEL
_COMPUTE_GRADIENT = Opcode.COMPUTE_GRADIENT


class FunctionCall(NamedTuple):
    """A call of a function of one run's vectors, which the engine makes for each run.

    Attributes:
        function: The function, which returns one vector for each of `outputs`.
        is_vector: For each argument, whether it is the slot of a vector or a constant.
        arguments: The slots and constants.
        outputs: The slots that receive the results.
    """

    function: Callable[..., Any]
    is_vector: tuple[bool, ...]
    arguments: Sequence[Any]
    outputs: Sequence[Slot]


class LocalStepSequence(NamedTuple):
    """The operations of one job's local steps, as positions in a segment.

    The engine may move them to any position from `ready_position` to `start_position`.
    """

    ready_position: int
    start_position: int
    end_position: int


class TapeSegment(NamedTuple):
    """Everything that was recorded between two calls of `Tape.take_segment`."""

    operations: np.ndarray  # of OPERATION_DTYPE
    calls: list[object]  # instances of FunctionCall, and markers: see `Tape.record_call`
    step_sequences: list[LocalStepSequence]


class Tape:
    """A recorder of operations, and the allocator of their slots.

    A `record_*` method that returns a slot returns its destination, so that calls can be nested.
    Those that say "Requires `is_recording`" leave that check to their caller, for speed.

    Attributes:
        is_recording: False in a timing-only run, which records nothing.
        has_buffers: Whether a model has buffers, which computing a gradient reads and updates.
        slot_count: The number of slots that the arena needs, without private slots.
        private_slot_count: The number of private slots of one local step sequence.
        step_sequences: The local step sequences of the current segment.
        temporaries: The vectors to expire and the slots to release when the algorithm's current
            callback returns. They share one list, so that one test finds whether there are any.
        execute_call: Executes the operations recorded so far, and then a call. It is None while
            no values are computed: in a timing-only run, and in the replay before a checkpoint.
        state_checks: To call before executing a segment. Each raises if a variable of a recently
            added jitted function has changed, which compiled code would not notice.
    """

    def __init__(self, is_recording: bool, has_buffers: bool = False) -> None:
        self.is_recording = is_recording
        self.has_buffers = is_recording and has_buffers
        self.slot_count = 1  # MODEL_SLOT
        self.private_slot_count = 0
        self.step_sequences: list[LocalStepSequence] = []
        self.temporaries: list[object] = []
        self.execute_call: Callable[[FunctionCall], None] | None = None
        self.state_checks: deque[Callable[[], None]] = deque(maxlen=MAX_STATE_CHECKS)
        self._segment_start = 0  # the number of operations in earlier segments
        self._free_slots: list[Slot] = []
        self._calls: list[object] = []
        self._operations = bytearray()
        self._append = self._operations.extend  # bound once, to save a lookup per operation

    @property
    def position(self) -> int:
        """The number of operations recorded so far, in all segments."""
        return self._segment_start + len(self._operations) // OPERATION_DTYPE.itemsize

    def allocate_slot(self) -> Slot:
        """Return a free slot with undefined contents. A timing-only tape never grows."""
        if self._free_slots:
            return self._free_slots.pop()
        if self.is_recording:
            self.slot_count += 1
        return self.slot_count - 1

    def allocate_unused_slot(self) -> Slot:
        """Return a slot that no operation has used, so that writes to it may be moved earlier."""
        self.slot_count += 1
        return self.slot_count - 1

    def allocate_private_slot(self) -> Slot:
        """Return a slot of which each local step sequence has a separate copy."""
        slot = FIRST_PRIVATE_SLOT - self.private_slot_count
        self.private_slot_count += 1
        return slot

    def allocate_zeros(self) -> Slot:
        """Return a free slot, and record that it is set to zero."""
        return self.record_linear(self.allocate_slot())

    def release_slot(self, slot: Slot) -> None:
        """Make `slot` available for reuse. `NO_SLOT` is ignored."""
        if self.is_recording and slot != NO_SLOT:
            self._free_slots.append(slot)

    def defer_release(self, slot: Slot) -> None:
        """Release `slot` when the algorithm's current callback returns."""
        if self.is_recording:
            self.temporaries.append(slot)

    def end_step_sequence(self, ready_position: int, start_position: int) -> None:
        """Mark the operations from `start_position` on as one local step sequence.

        No operation between `ready_position` and `start_position` may use the sequence's slots.
        """
        offset = self._segment_start
        self.step_sequences.append(
            LocalStepSequence(
                ready_position - offset, start_position - offset, self.position - offset
            )
        )

    def record_send(self, model: Slot) -> Slot:
        """Allocate a job's slot, and record a copy of `model` to it. Requires `is_recording`."""
        # The common case of `allocate_slot` is inlined, because this runs for every job.
        slot = self._free_slots.pop() if self._free_slots else self.allocate_slot()
        if self.has_buffers:
            self.record_buffer_copy(slot, model)
        self._append(_pack_operation(_SEND_MODEL, slot, model, NO_SLOT, NO_SLOT, 1.0, 0.0, 0.0))
        return slot

    def record_buffer_copy(self, dst: Slot, x: Slot) -> Slot:
        """Record that `dst` gets the buffers of `x`, if the model has buffers."""
        if self.has_buffers:
            self._append(
                _pack_operation(Opcode.COPY_BUFFERS, dst, x, NO_SLOT, NO_SLOT, 0.0, 0.0, 0.0)
            )
        return dst

    def record_gradient(self, slot: Slot, worker: int, batch: int) -> None:
        """Record that the model sent to `slot` is replaced by the gradient of `worker` there.

        `batch` is the index of the worker's mini-batch. Requires `is_recording`.
        """
        self._append(
            _pack_operation(_COMPUTE_GRADIENT, slot, worker, NO_SLOT, NO_SLOT, batch, 0.0, 0.0)
        )

    def record_gradient_at(self, dst: Slot, model: Slot, worker: int, batch: int) -> Slot:
        """Record dst = the gradient of `worker` at `model`. Requires `is_recording`."""
        self._append(_pack_operation(_SEND_MODEL, dst, model, NO_SLOT, NO_SLOT, 1.0, 0.0, 0.0))
        self._append(
            _pack_operation(_COMPUTE_GRADIENT, dst, worker, NO_SLOT, NO_SLOT, batch, 0.0, 0.0)
        )
        return dst

    def record_linear(
        self,
        dst: Slot,
        x: Slot = NO_SLOT,
        a: float = 1.0,
        y: Slot = NO_SLOT,
        b: float = 1.0,
        z: Slot = NO_SLOT,
        c: float = 1.0,
    ) -> Slot:
        """Record dst = a·x + b·y + c·z, without the terms whose slot is `NO_SLOT`."""
        if self.is_recording:
            self._append(_pack_operation(_LINEAR, dst, x, y, z, a, b, c))
        return dst

    def record_step(self, dst: Slot, x: Slot, direction: Slot, scale: float) -> Slot:
        """Record dst = x − η·scale·direction, where η is each run's step size."""
        if self.is_recording:
            self._append(_pack_operation(_STEP, dst, x, direction, NO_SLOT, 1.0, -scale, 0.0))
        return dst

    def record_multiply_by_step_size(self, dst: Slot, y: Slot, b: float) -> Slot:
        """Record dst = η·b·y."""
        if self.is_recording:
            self._append(_pack_operation(_STEP, dst, y, y, NO_SLOT, 0.0, b, 0.0))
        return dst

    def record_divide_by_step_size(self, dst: Slot, y: Slot) -> Slot:
        """Record dst = y / η. Requires `is_recording`."""
        self._append(_pack_operation(Opcode.DIVIDE_BY_STEP_SIZE, dst, y, y, NO_SLOT, 0.0, 1.0, 0.0))
        return dst

    def record_add_squares(self, dst: Slot, a: float, y: Slot, b: float) -> Slot:
        """Record dst = a·dst + b·y². Requires `is_recording`."""
        self._append(_pack_operation(Opcode.ADD_SQUARES, dst, dst, y, NO_SLOT, a, b, 0.0))
        return dst

    def record_divide_by_sqrt(
        self, dst: Slot, x: Slot, a: float, y: Slot, b: float, c: float
    ) -> Slot:
        """Record dst = a·x / (b·√y + c). Requires `is_recording`."""
        self._append(_pack_operation(Opcode.DIVIDE_BY_SQRT, dst, x, y, NO_SLOT, a, b, c))
        return dst

    def record_mean(self, dst: Slot, slots: list[Slot], divisor: int) -> None:
        """Record dst = sum(slots) / divisor, adding two slots per operation."""
        self.record_linear(dst)
        for first, second in zip(slots[::2], [*slots[1::2], NO_SLOT], strict=False):
            self.record_linear(dst, dst, 1.0, first, 1 / divisor, second, 1 / divisor)

    def record_call(self, call: object) -> None:
        """Record a `FunctionCall`, or a marker.

        Any other object is a marker, such as an evaluation point: the engine pauses when it gets
        there, and yields the marker to its caller.
        """
        if self.is_recording:
            index = len(self._calls)
            self._append(
                _pack_operation(Opcode.CALL, NO_SLOT, index, NO_SLOT, NO_SLOT, 0.0, 0.0, 0.0)
            )
            self._calls.append(call)

    def take_segment(self) -> TapeSegment:
        """Remove and return everything that was recorded since the previous call."""
        operations = np.frombuffer(self._operations.copy(), OPERATION_DTYPE)
        segment = TapeSegment(operations, self._calls, self.step_sequences)
        self._operations.clear()
        self._calls = []
        self.step_sequences = []
        self._segment_start += len(operations)
        return segment
