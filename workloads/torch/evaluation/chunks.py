"""Splitting the rows of an evaluation into chunks and slices.

A chunk is the rows of one call of the loss function, and a slice the rows of one forward pass.
Their lengths fix the order of summation, so they depend only on the module and the data, and
never on the machine.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workloads.torch.batch_loaders import SplitName
from workloads.torch.inspection.module_info import ModuleInfo

_MAX_SLICE_ROWS = 512
_TARGET_SLICE_BYTES = 2**24  # of activations, so that they stay in the CPU cache
_MAX_ACTIVATION_BYTES = 2**30  # of one forward pass
_MAX_OUTPUT_BYTES = 2**29  # of one chunk


class Chunk(NamedTuple):
    """Rows whose loss is computed in one call. The test set counts as a single shard."""

    split: SplitName
    shard_index: int
    chunk_index: int  # within the shard
    slices: list[np.ndarray]

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate(self.slices)


class Chunker:
    """Chooses the lengths of chunks and slices for a module, and splits rows accordingly.

    Attributes:
        row_bytes: The activation memory of one row.
        slice_length: The maximum rows per forward pass.
        calibration_slice_length: The same, when batch norm is recalibrated.
    """

    def __init__(self, info: ModuleInfo, batch_size: int, loader_row_bytes: int) -> None:
        output_format = info.output_format
        training_row_bytes = info.training_properties.activation_bytes / batch_size
        self.row_bytes = max(training_row_bytes, output_format.row_bytes, 1)
        max_rows_per_pass = max(int(_MAX_ACTIVATION_BYTES / self.row_bytes), batch_size)
        self.calibration_slice_length = min(max_rows_per_pass, _MAX_SLICE_ROWS)
        if output_format.row_axes:
            target_length = max(int(_TARGET_SLICE_BYTES / self.row_bytes), batch_size)
            self.slice_length = min(target_length, _MAX_SLICE_ROWS)
        else:  # The outputs of slices cannot be concatenated, so make each as long as possible.
            self.slice_length = max_rows_per_pass

        # A task's default loss is a mean, which decomposes over chunks. A custom loss may not.
        self._is_decomposable = bool(info.task_loss and output_format.row_axes)
        if output_format.row_axes and not self._is_decomposable:
            retained_row_bytes = output_format.row_bytes + loader_row_bytes
            self._chunk_length = max(int(_MAX_OUTPUT_BYTES / retained_row_bytes), batch_size)
        else:
            self._chunk_length = self.slice_length

    def iter_chunks(self, split: SplitName, shard_index: int, rows: np.ndarray) -> Iterator[Chunk]:
        """Split a shard's `rows` into chunks.

        If the loss does not decompose, they are interleaved, so that each is a representative
        sample.
        """
        chunk_count = math.ceil(len(rows) / self._chunk_length)
        if self._is_decomposable:
            row_groups = np.array_split(rows, chunk_count)
        else:
            row_groups = [rows[start::chunk_count] for start in range(chunk_count)]
        for chunk_index, chunk_rows in enumerate(row_groups):
            yield Chunk(split, shard_index, chunk_index, split_rows(chunk_rows, self.slice_length))


def split_rows(rows: np.ndarray, max_length: int) -> list[np.ndarray]:
    """Split `rows` into the fewest slices of nearly equal length, at most `max_length`."""
    return np.array_split(rows, math.ceil(len(rows) / max_length))
