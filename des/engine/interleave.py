"""Interleaving of several jobs' local steps, so that their gradients can be batched.

A job's local steps depend on each other, but on nothing else once the job is sent. Step sequences
that are ready at the same position form a group. This is list scheduling: the group has
`batch_size` queues, each queue runs its sequences in order, and all queues advance in lockstep.
"""

from collections.abc import Iterator, Sequence
from heapq import heapreplace

import numpy as np

from des.engine.plan import view_as_records
from des.tape.tape import (
    FIRST_PRIVATE_SLOT,
    NO_SLOT,
    OPERATION_DTYPE,
    LocalStepSequence,
    Opcode,
    Slot,
    TapeSegment,
)


def interleave_step_sequences(
    segment: TapeSegment, batch_size: int, first_private_slot: Slot, private_slot_count: int
) -> np.ndarray:
    """Return the operations of `segment`, with `batch_size` step sequences running in lockstep.

    Each queue gets `private_slot_count` slots of the arena, allocated from `first_private_slot` on.
    Its operations get `sequence_id = 1 + group index * batch_size + queue index`. Both changes are
    also made in place, in `segment.operations`.
    """
    operations = segment.operations
    if not segment.step_sequences:
        return operations
    _, starts, ends = np.array(segment.step_sequences).T
    lengths = ends - starts
    is_send = operations["opcode"] == Opcode.SEND_MODEL  # each local step has one send
    sends_before = np.concatenate([[0], is_send.cumsum()])
    step_counts = sends_before[ends] - sends_before[starts]
    schedule = _schedule_sequences(segment.step_sequences, step_counts.tolist(), batch_size)
    group_positions, queue_indices, step_offsets = np.array(list(schedule)).T
    # The positions of all operations that belong to a sequence.
    positions = np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)

    # Sort by position, and within a group by phase. Each step has two phases: first all queues
    # send their models, and then each queue uses its gradient.
    steps = sends_before[positions + 1] + np.repeat(step_offsets - sends_before[starts], lengths)
    phases = np.where(is_send[positions], 2 * steps - 1, 2 * steps)
    phase_count = 2 * (step_offsets + step_counts).max() + 1
    sort_keys = np.arange(len(operations)) * phase_count
    sort_keys[positions] = np.repeat(group_positions * phase_count, lengths) + phases

    _, group_indices = np.unique(group_positions, return_inverse=True)
    sequence_ids = 1 + group_indices * batch_size + queue_indices
    operations["sequence_id"][positions] = np.repeat(sequence_ids, lengths)
    base_slots = first_private_slot + queue_indices * private_slot_count
    _resolve_private_slots(operations, positions, np.repeat(base_slots, lengths))

    order = np.argsort(sort_keys, kind="stable")
    records: np.ndarray = view_as_records(operations).take(order)
    return records.view(OPERATION_DTYPE)


def _schedule_sequences(
    sequences: Sequence[LocalStepSequence], step_counts: list[int], batch_size: int
) -> Iterator[tuple[int, int, int]]:
    """Yield each sequence's group position, queue index, and the steps before it in that queue.

    A sequence joins the shortest queue of the current group if it is ready at the group's position
    on the tape. Otherwise it starts a new group.
    """
    group_position = None
    queues: list[tuple[int, int]] = []  # a heap of (step count, queue index)
    for sequence, step_count in zip(sequences, step_counts, strict=True):
        if group_position is None or sequence.ready_position > group_position:
            group_position = sequence.start_position
            queues = [(0, queue_index) for queue_index in range(batch_size)]
        step_offset, queue_index = queues[0]
        heapreplace(queues, (step_offset + step_count, queue_index))
        yield group_position, queue_index, step_offset


def _resolve_private_slots(
    operations: np.ndarray, positions: np.ndarray, base_slots: np.ndarray
) -> None:
    """Replace private slot k by the arena's slot `base_slots[i] + k`, at each `positions[i]`."""
    # Private slot k is encoded as FIRST_PRIVATE_SLOT - k.
    minuends = np.zeros(len(operations), np.int32)
    minuends[positions] = base_slots + FIRST_PRIVATE_SLOT
    for field in ("dst", "x", "y", "z"):
        slots = operations[field]
        np.subtract(minuends, slots, out=slots, where=slots < NO_SLOT)
