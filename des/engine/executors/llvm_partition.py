"""Partitioning of a plan into tasks for the threads of the LLVM interpreter.

Tasks are grouped in phases, and those of one phase can run in parallel. Phases alternate: a range
of elementwise operations, with one task for each slice of the vectors, and then a sync point, with
one task for each of its rows in the launch table.
"""

from typing import NamedTuple

import numpy as np

from des.engine.compiler.alignment import VECTOR_LENGTH_MULTIPLE
from des.engine.compiler.llvm.executable import LlvmExecutable
from des.engine.launch_table import LaunchTable
from des.engine.plan import ExecutionPlan
from workloads.common.type_aliases import Array


def _make_task_dtype(*field_names: str) -> np.dtype[np.void]:
    """Return the dtype of one kind of task: two common fields, and then `field_names`.

    The thread that claims a task waits until `dependency_count` tasks have completed, and then runs
    `group_size` consecutive tasks. A task with `group_size == 0` belongs to an earlier one's group.
    """
    return np.dtype([(name, np.int64) for name in ("dependency_count", "group_size", *field_names)])


# The two dtypes are views of one array: a tagged union, in which `tag` overlays `operation_stop`.
# An elementwise task applies a range of operations to a range of the elements of every run.
ELEMENTWISE_TASK_DTYPE = _make_task_dtype(
    "operation_start", "operation_stop", "element_start", "element_stop"
)
# A launch task calls an executable with one row of the launch table's addresses.
LAUNCH_TASK_DTYPE = _make_task_dtype("address_start", "tag", "function_address", "address_count")
_LAUNCH_TAG = -1


class _OperationRanges(NamedTuple):
    """A plan's elementwise operations, divided into consecutive ranges."""

    boundaries: np.ndarray  # range k is operations[boundaries[k] : boundaries[k + 1]]
    sequence_ids: np.ndarray  # of each range
    launch_counts: np.ndarray  # the launch tasks after each range but the last
    sync_indices: np.ndarray  # the range before each of the plan's sync points, and the last range


def partition_plan(
    plan: ExecutionPlan,
    launch_table: LaunchTable[LlvmExecutable],
    vector_length: int,
    slice_count: int,
    batch_size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tasks of `plan`, and their count before each sync point and in total.

    Elementwise operations are divided into `slice_count` slices of `vector_length`. But all tasks
    with one `sequence_id` go to a single thread, which keeps their vectors in its cache and does
    not wait for other threads.
    """
    is_gradient_row = np.repeat(plan.job_counts > 0, launch_table.row_counts)
    has_sequences = bool(is_gradient_row.any() and plan.jobs.sequence_ids.any())
    if has_sequences:
        ranges = _split_at_sync_points_and_sequences(plan, launch_table.row_counts)
    else:
        ranges = _split_at_sync_points(plan, launch_table.row_counts)

    is_empty = ranges.boundaries[1:] == ranges.boundaries[:-1]
    phase_sizes = np.empty(2 * len(ranges.launch_counts) + 1, np.int64)
    phase_sizes[::2] = np.where(is_empty, 0, np.where(ranges.sequence_ids, 1, slice_count))
    phase_sizes[1::2] = ranges.launch_counts
    phase_stops = phase_sizes.cumsum()
    phases = np.repeat(np.arange(len(phase_sizes)), phase_sizes)  # of each task
    phase_starts = (phase_stops - phase_sizes)[phases]  # of each task
    tasks = np.empty(len(phases), ELEMENTWISE_TASK_DTYPE)
    tasks["dependency_count"] = phase_starts
    tasks["group_size"] = 1

    is_elementwise = phases % 2 == 0
    elementwise_indices = np.flatnonzero(is_elementwise)
    range_indices = phases[elementwise_indices] // 2
    slice_indices = elementwise_indices - phase_starts[elementwise_indices]
    slice_boundaries = _compute_slice_boundaries(vector_length, slice_count)
    elementwise_sequence_ids = ranges.sequence_ids[range_indices]
    tasks["operation_start"][elementwise_indices] = ranges.boundaries[range_indices]
    tasks["operation_stop"][elementwise_indices] = ranges.boundaries[range_indices + 1]
    tasks["element_start"][elementwise_indices] = slice_boundaries[slice_indices]
    slice_stops: Array = slice_boundaries[slice_indices + 1]
    element_stops = np.where(elementwise_sequence_ids, vector_length, slice_stops)
    tasks["element_stop"][elementwise_indices] = element_stops

    launch_indices = np.flatnonzero(~is_elementwise)
    if len(launch_indices):
        _fill_launch_tasks(tasks.view(LAUNCH_TASK_DTYPE), launch_indices, launch_table)

    if has_sequences:
        sequence_ids = np.zeros(len(tasks), np.int64)
        sequence_ids[elementwise_indices] = elementwise_sequence_ids
        sequence_ids[launch_indices[is_gradient_row]] = plan.jobs.sequence_ids
        _group_sequence_tasks(tasks, sequence_ids, batch_size)
    return tasks, phase_stops[::2][ranges.sync_indices]


def _split_at_sync_points(plan: ExecutionPlan, row_counts: np.ndarray) -> _OperationRanges:
    """Return one range before each sync point and one after the last, ignoring step sequences."""
    range_count = len(plan.sync_positions) + 1
    return _OperationRanges(
        boundaries=np.concatenate([[0], plan.sync_positions, [len(plan.elementwise_operations)]]),
        sequence_ids=np.zeros(range_count, np.int64),
        launch_counts=row_counts,
        sync_indices=np.arange(range_count),
    )


def _split_at_sync_points_and_sequences(
    plan: ExecutionPlan, row_counts: np.ndarray
) -> _OperationRanges:
    """Return ranges that end at each sync point, and wherever `sequence_id` changes."""
    sync_positions = plan.sync_positions
    sequence_ids = plan.elementwise_operations["sequence_id"]
    change_positions = np.flatnonzero(np.diff(sequence_ids)) + 1
    insert_indices = np.searchsorted(sync_positions, change_positions)
    split_positions = np.insert(sync_positions, insert_indices, change_positions)
    boundaries = np.concatenate([[0], split_positions, [len(sequence_ids)]])
    changes_before = np.searchsorted(change_positions, sync_positions, side="right")
    return _OperationRanges(
        boundaries,
        sequence_ids=np.pad(sequence_ids, (0, 1))[boundaries[:-1]],  # the last may be empty
        launch_counts=np.insert(row_counts, insert_indices, 0),
        sync_indices=np.append(
            np.arange(len(sync_positions)) + changes_before, len(split_positions)
        ),
    )


def _compute_slice_boundaries(vector_length: int, slice_count: int) -> np.ndarray:
    """Return the boundaries of `slice_count` even slices, each of which starts on a cache line."""
    unit_count = vector_length // VECTOR_LENGTH_MULTIPLE
    return np.arange(slice_count + 1) * unit_count // slice_count * VECTOR_LENGTH_MULTIPLE


def _fill_launch_tasks(
    tasks: np.ndarray, indices: np.ndarray, launch_table: LaunchTable[LlvmExecutable]
) -> None:
    """Fill in `tasks[indices]`, with one task for each row of `launch_table`."""
    row_counts = launch_table.row_counts
    executables = launch_table.executables
    function_addresses = np.array([executable.address for executable in executables])
    argument_counts = np.array([executable.program.argument_count for executable in executables])
    executable_indices = np.repeat(launch_table.executable_indices, row_counts)
    address_counts = argument_counts[executable_indices]
    # The index of each row within its sync point.
    rows = np.arange(len(indices)) - np.repeat(row_counts.cumsum() - row_counts, row_counts)
    first_addresses = np.repeat(launch_table.address_starts, row_counts)
    tasks["address_start"][indices] = first_addresses + rows * address_counts
    tasks["tag"][indices] = _LAUNCH_TAG
    tasks["function_address"][indices] = function_addresses[executable_indices]
    tasks["address_count"][indices] = address_counts


def _group_sequence_tasks(tasks: np.ndarray, sequence_ids: np.ndarray, batch_size: int) -> None:
    """Reorder `tasks` in place, so that those with the same nonzero sequence id form one group.

    Sequences that were interleaved with each other are independent. So each group depends only on
    the tasks that precede all of them.
    """
    indices = np.flatnonzero(sequence_ids)
    ids: Array = sequence_ids[indices]
    order = np.argsort(ids, kind="stable")
    tasks[indices] = tasks[indices[order]]
    sorted_ids: Array = ids[order]
    unique_ids, first_ranks, group_sizes = np.unique(
        sorted_ids, return_index=True, return_counts=True
    )
    group_starts = indices[first_ranks]
    interleaving_indices = (unique_ids - 1) // batch_size  # see `interleave_step_sequences`
    first_groups = np.searchsorted(interleaving_indices, interleaving_indices)
    tasks["group_size"][indices] = 0
    tasks["group_size"][group_starts] = group_sizes
    tasks["dependency_count"][group_starts] = group_starts[first_groups]
