"""Inference of how to interpret a module's outputs in eval mode."""

from contextlib import suppress
from typing import NamedTuple

import torch

from workloads.data import LearningTask
from workloads.torch import batches
from workloads.torch.accuracy import AccuracySpec, infer_accuracy_spec
from workloads.torch.batch_loaders import BatchFactory
from workloads.torch.batches import Batch, RowAxes, find_scores, get_tensors, map_tensors
from workloads.torch.inspection.probe_context import PROBE_ROW_COUNT, disable_grad
from workloads.torch.losses import LossFunction
from workloads.torch.replica import Replica

# Two slices of the probe batch, of unequal length.
_SLICE_RANGES = (range(PROBE_ROW_COUNT // 3), range(PROBE_ROW_COUNT // 3, PROBE_ROW_COUNT))
_OUTPUT_TOLERANCE = 1e-4
_MEAN_LOSS_TOLERANCE = 1e-5


class OutputFormat(NamedTuple):
    """The structure of a module's outputs in eval mode.

    Attributes:
        row_axes: The axes along which the outputs of slices concatenate to those of the whole
            batch, or None if they do not.
        scores_row_axis: The batch axis of the scores.
        is_loss_row_mean: Whether the loss is a mean over the rows, at least on the probe batch.
        is_single_tensor: Whether the module returns a tensor instead of a container.
        row_bytes: The size of one row's outputs and targets.
        accuracy_spec: How to compute accuracy, or None if the module is not a classifier.
    """

    row_axes: RowAxes | None
    scores_row_axis: int
    is_loss_row_mean: bool
    is_single_tensor: bool
    row_bytes: float
    accuracy_spec: AccuracySpec | None


@disable_grad
def infer_output_format(
    replica: Replica, make_probe_batch: BatchFactory, task: LearningTask
) -> OutputFormat:
    """Compare the outputs for the whole probe batch with those for two slices of it."""

    def run_forward(rows: range) -> Batch:
        x, y = map_tensors(lambda tensor: tensor[rows.start : rows.stop], make_probe_batch())
        return replica.call_module(x), y

    replica.set_training(False)
    loss = replica.cloning_loss
    full_result = run_forward(range(PROBE_ROW_COUNT))
    slice_results = [run_forward(rows) for rows in _SLICE_RANGES]
    outputs, targets = full_result
    first_slice_outputs, _ = slice_results[0]
    row_axes = _infer_concat_axes(loss, full_result, slice_results)
    mean_slice_loss = sum(
        loss(*result) * len(rows) / PROBE_ROW_COUNT
        for result, rows in zip(slice_results, _SLICE_RANGES, strict=True)
    )
    scores_axes = batches.infer_row_axes(find_scores(outputs), find_scores(first_slice_outputs))
    return OutputFormat(
        row_axes=row_axes,
        scores_row_axis=(scores_axes[0] or 0) if scores_axes else 0,
        is_loss_row_mean=_is_close(mean_slice_loss, loss(outputs, targets), _MEAN_LOSS_TOLERANCE),
        is_single_tensor=isinstance(outputs, torch.Tensor),
        row_bytes=batches.count_bytes(full_result) / PROBE_ROW_COUNT,
        accuracy_spec=infer_accuracy_spec(task, loss, outputs, targets) if scores_axes else None,
    )


def _infer_concat_axes(
    loss: LossFunction, full_result: Batch, slice_results: list[Batch]
) -> RowAxes | None:
    """Return the axes along which concatenation reproduces the full outputs and loss, or None."""
    full_outputs, targets = full_result
    slice_outputs = [outputs for outputs, _ in slice_results]
    with suppress(Exception):  # The outputs may be objects of the user's own classes.
        row_axes = batches.infer_row_axes(full_outputs, slice_outputs[0])
        concatenated_outputs = batches.concat_batches(slice_outputs, row_axes)
        loss_values = []
        for outputs in (concatenated_outputs, full_outputs):
            torch.default_generator.manual_seed(0)
            loss_values.append(loss(outputs, targets))
        pairs = list(zip(get_tensors(concatenated_outputs), get_tensors(full_outputs), strict=True))
        if not row_axes or not pairs:
            return None
        if all(_is_close(*pair) for pair in pairs) and _is_close(*loss_values):
            return row_axes
    return None


def _is_close(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float = _OUTPUT_TOLERANCE
) -> bool:
    """Return whether two tensors of any dtype agree in relative norm, with non-finite as 0."""
    actual = actual.double().nan_to_num(0, 0, 0)
    expected = expected.double().nan_to_num(0, 0, 0)
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= tolerance * expected.norm())
