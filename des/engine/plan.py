"""Execution plans: a tape's elementwise operations, separated by gradient batches and calls.

A job's gradient is determined when its model is sent (`SEND_MODEL`), and is not needed until it is
used (`COMPUTE_GRADIENT`). So it can be computed at any position in between, batched with others,
and a gradient that is never used is never computed.
"""

from typing import NamedTuple

import numpy as np

from des.tape.tape import NO_SLOT, OPERATION_DTYPE, Opcode, Slot

NO_CALL = -1
NO_JOB = -1


class GradientJobs(NamedTuple):
    """The jobs whose gradients a plan computes, in the order sent, as parallel arrays."""

    source_slots: np.ndarray  # where the model is read
    target_slots: np.ndarray  # where the gradient is written
    workers: np.ndarray
    minibatch_indices: np.ndarray
    sequence_ids: np.ndarray  # 0 outside a local step sequence


class ExecutionPlan(NamedTuple):
    """Elementwise operations, and the sync points between them: gradient batches and calls.

    The last four attributes have one element for each sync point.

    Attributes:
        elementwise_operations: The operations to execute, in order. A send is a plain copy.
        jobs: The jobs of all gradient batches.
        sync_positions: The number of elementwise operations before the sync point.
        job_starts: The index in `jobs` of a gradient batch's first job, or `NO_JOB`.
        job_counts: The number of jobs in a gradient batch, or 0.
        call_indices: The index of a call among the segment's calls, or `NO_CALL`.
    """

    elementwise_operations: np.ndarray
    jobs: GradientJobs
    sync_positions: np.ndarray
    job_starts: np.ndarray
    job_counts: np.ndarray
    call_indices: np.ndarray


class SyncPoint(NamedTuple):
    """An operation of a replica plan that is not elementwise."""

    opcode: int  # COMPUTE_GRADIENT, CALL or COPY_BUFFERS
    dst: Slot
    x: int
    job: int  # the index of the job that a COMPUTE_GRADIENT waits for, or NO_JOB
    sent_job_count: int  # before this operation


def split_operations(operations: np.ndarray, max_gradients: int) -> list[np.ndarray]:
    """Split `operations` into chunks with at most `max_gradients`, to be planned one at a time."""
    if len(operations) <= max_gradients:
        return [operations]
    use_positions = np.flatnonzero(operations["opcode"] == Opcode.COMPUTE_GRADIENT)
    return np.split(operations, use_positions[max_gradients::max_gradients])


def make_plan(
    chunk: np.ndarray, batch_size: int, first_staging_slot: Slot, allows_scattered_models: bool
) -> ExecutionPlan:
    """Return the plan for the operations in `chunk`, with at most `batch_size` jobs in a batch.

    A batch runs right after its last send. Each send copies its model to a staging slot, so that
    the batch's models are adjacent. That copy is elided for a batch of one job. With
    `allows_scattered_models` it is elided for every send that only sends separate from its batch.
    """
    operations, sends, uses = _match_sends_with_uses(chunk)
    opcodes = np.ascontiguousarray(operations["opcode"])
    job_starts = _find_batch_starts(sends, uses, batch_size)
    job_counts = np.diff(job_starts, append=len(sends))
    last_jobs = job_starts + job_counts - 1
    model_slots = operations["x"][sends]
    target_slots = operations["dst"][sends]

    if allows_scattered_models:
        non_sends_before = (opcodes != Opcode.SEND_MODEL).cumsum()[sends]
        is_unmodified = non_sends_before == np.repeat(non_sends_before[last_jobs], job_counts)
        candidates = np.flatnonzero(is_unmodified)
    else:
        candidates = job_starts[job_counts == 1]
    # A gradient must not overwrite the model that it is computed from.
    unstaged_jobs = candidates[model_slots[candidates] != target_slots[candidates]]
    source_slots = first_staging_slot + np.arange(len(sends)) - np.repeat(job_starts, job_counts)
    source_slots[unstaged_jobs] = model_slots[unstaged_jobs]
    jobs = GradientJobs(
        source_slots,
        target_slots,
        workers=operations["x"][uses],
        minibatch_indices=operations["a"][uses].astype(np.uint64),
        sequence_ids=operations["sequence_id"][sends],
    )

    operations["dst"][sends] = source_slots
    is_call = opcodes == Opcode.CALL
    is_elementwise = (opcodes != Opcode.COMPUTE_GRADIENT) & ~is_call
    is_elementwise[sends[unstaged_jobs]] = False

    call_positions = np.flatnonzero(is_call)
    positions = np.concatenate([sends[last_jobs], call_positions])
    order = np.argsort(positions, kind="stable")

    def merge_sync_points(
        batch_values: np.ndarray | int, call_values: np.ndarray | int
    ) -> np.ndarray:
        """Return one value for each sync point, in the order of execution."""
        values = np.empty(len(positions), np.int64)
        values[: len(job_starts)] = batch_values
        values[len(job_starts) :] = call_values
        sorted_values: np.ndarray = values[order]
        return sorted_values

    return ExecutionPlan(
        _select_operations(operations, is_elementwise),
        jobs,
        sync_positions=is_elementwise.cumsum()[positions[order]],
        job_starts=merge_sync_points(job_starts, NO_JOB),
        job_counts=merge_sync_points(job_counts, 0),
        call_indices=merge_sync_points(NO_CALL, operations["x"][call_positions]),
    )


def make_replica_plan(chunk: np.ndarray) -> tuple[ExecutionPlan, list[SyncPoint]]:
    """Return the plan for a `ReplicaScheduler`, and the sync points that the scheduler executes.

    The plan itself has no batches or calls. Each job's gradient replaces its model in place, at any
    time before its use.
    """
    operations, sends, uses = _match_sends_with_uses(chunk)
    opcodes = np.ascontiguousarray(operations["opcode"])
    job_slots = operations["dst"][sends]
    jobs = GradientJobs(
        source_slots=job_slots,
        target_slots=job_slots,
        workers=operations["x"][uses],
        minibatch_indices=operations["a"][uses].astype(np.uint64),
        sequence_ids=np.zeros(len(sends), np.int32),
    )
    is_sync_point = np.isin(opcodes, (Opcode.COMPUTE_GRADIENT, Opcode.CALL, Opcode.COPY_BUFFERS))
    is_self_copy = (opcodes == Opcode.SEND_MODEL) & (operations["dst"] == operations["x"])
    is_elementwise = ~(is_sync_point | is_self_copy)
    positions = np.flatnonzero(is_sync_point)
    plan = ExecutionPlan(
        _select_operations(operations, is_elementwise),
        jobs,
        sync_positions=is_elementwise.cumsum()[positions],
        job_starts=np.full(len(positions), NO_JOB),
        job_counts=np.zeros(len(positions), np.int64),
        call_indices=np.full(len(positions), NO_CALL),
    )

    jobs_by_position = np.full(len(operations), NO_JOB)
    jobs_by_position[uses] = np.arange(len(uses))
    columns = (
        opcodes[positions],
        operations["dst"][positions],
        operations["x"][positions],
        jobs_by_position[positions],
        np.searchsorted(sends, positions),
    )
    return plan, list(map(SyncPoint, *(column.tolist() for column in columns), strict=True))


def view_as_records(operations: np.ndarray) -> np.ndarray:
    """Return a view of `operations` without fields, which NumPy copies much faster."""
    records: np.ndarray = operations.view((np.void, OPERATION_DTYPE.itemsize))
    return records


def _select_operations(operations: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    return np.compress(is_selected, view_as_records(operations)).view(OPERATION_DTYPE)


def _match_sends_with_uses(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a copy of `chunk`, and the positions in it of each used job's send and use.

    Jobs are in the order sent. A job that was sent in an earlier chunk has its model in its slot,
    and the copy starts with a send from that slot to itself, so that every use has a send.
    """
    opcodes = np.ascontiguousarray(chunk["opcode"])
    positions = np.flatnonzero(
        (opcodes == Opcode.SEND_MODEL) | (opcodes == Opcode.COMPUTE_GRADIENT)
    )
    # After a stable sort by slot, a use directly follows its send. With the narrowest dtype, NumPy
    # can use radix sort.
    slots = chunk["dst"][positions]
    by_slot = np.argsort(slots.astype(np.min_scalar_type(slots.max(initial=0))), kind="stable")
    sorted_positions = positions[by_slot]
    sorted_slots = slots[by_slot]
    use_ranks = np.flatnonzero(opcodes[sorted_positions] == Opcode.COMPUTE_GRADIENT)
    has_send = (use_ranks > 0) & (sorted_slots[use_ranks - 1] == sorted_slots[use_ranks])
    unmatched_uses = sorted_positions[use_ranks[~has_send]]
    unmatched_uses.sort()
    matched_sends = sorted_positions[use_ranks[has_send] - 1]
    matched_uses = sorted_positions[use_ranks[has_send]]
    by_send = np.argsort(matched_sends)

    prefix_length = len(unmatched_uses)
    operations = _prepend_self_sends(chunk, chunk["dst"][unmatched_uses])
    sends = np.concatenate([np.arange(prefix_length), matched_sends[by_send] + prefix_length])
    uses = np.concatenate([unmatched_uses, matched_uses[by_send]]) + prefix_length
    return operations, sends, uses


def _prepend_self_sends(chunk: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Return a copy of `chunk` that starts with a send from each of `slots` to itself."""
    operations = np.empty(len(slots) + len(chunk), OPERATION_DTYPE)
    operations[len(slots) :].view(np.uint8)[:] = chunk.view(np.uint8)  # a fast bytewise copy
    sends = operations[: len(slots)]
    sends.view(np.uint8)[:] = 0
    sends["opcode"] = Opcode.SEND_MODEL
    sends["dst"] = sends["x"] = slots
    sends["y"] = sends["z"] = NO_SLOT
    sends["a"] = 1.0
    return operations


def _find_batch_starts(sends: np.ndarray, uses: np.ndarray, batch_size: int) -> np.ndarray:
    """Return the index of each batch's first job.

    A batch takes jobs in the order sent, until it is full or one of its gradients is used.
    """
    if batch_size == 1:
        return np.arange(len(sends))
    starts = []
    earliest_use = -1  # of the current batch's jobs
    job_limit = 0  # the first job for which the current batch has no capacity
    for job, (send, use) in enumerate(zip(sends.tolist(), uses.tolist(), strict=True)):
        if send > earliest_use or job == job_limit:
            starts.append(job)
            earliest_use = use
            job_limit = job + batch_size
        elif use < earliest_use:
            earliest_use = use
    return np.array(starts, np.int64)
