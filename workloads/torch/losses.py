"""Loss functions of a `torch` workload: the default for each task, or the user's."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from workloads.common.errors import InputError
from workloads.data import LearningTask
from workloads.torch import batches, modules
from workloads.torch.batches import (
    IGNORE_INDEX,
    Batch,
    ModuleCaller,
    TensorTree,
    format_shapes,
    get_scores,
)
from workloads.torch.config import TorchOptions

type LossFunction = Callable[[TensorTree, TensorTree], torch.Tensor]  # of (outputs, targets)

_PROBABILITY_SUM_TOLERANCE = 1e-3


def make_loss(
    options: TorchOptions, task_loss: LossFunction | None, device: str = "cpu"
) -> LossFunction:
    """Return `task_loss`, or if that is None, a new instance of the user's loss on `device`."""
    if task_loss is not None:
        return task_loss
    assert options.loss
    loss: LossFunction = options.loss.create_instance()
    if isinstance(loss, nn.Module):
        _reject_trainable_parameters(loss)
        loss = modules.convert_module(copy.deepcopy(loss), options.dtype).to(device)
    return loss


def _reject_trainable_parameters(loss: nn.Module) -> None:
    names = list(modules.get_trainable_parameters(loss))
    if names:
        raise InputError(
            f"the loss has the trainable parameter `{names[0]}`, which would not be trained; "
            "move it into the model, and return it with the outputs",
            code="trainable_loss",
            key="workload.loss",
        )


def wrap_with_cloning(loss: LossFunction) -> LossFunction:
    """Make `loss` operate on clones, since it may modify its arguments: `outputs /= 2`."""
    return lambda outputs, targets: loss(*batches.map_tensors(torch.clone, (outputs, targets)))


def select_task_loss(
    task: LearningTask, call_module: ModuleCaller, batch: Batch, outputs: TensorTree
) -> LossFunction:
    """Return the default loss of `task`, given the module's `outputs` for `batch`.

    Raises:
        InputError: If the outputs are ambiguous, or their shape does not match the targets'.
    """
    inputs, targets = batch
    scores = batches.find_scores(outputs)
    if scores is None or not isinstance(targets, torch.Tensor) or _has_scalar_output(outputs):
        raise make_loss_required_error(
            f"the model returns {format_shapes(outputs)} for targets of {format_shapes(targets)}"
        )
    if task == "classes":
        class_axes = find_class_axes(scores, targets)
        if len(class_axes) == 1:
            return partial(_compute_cross_entropy, class_axes[0])
        if class_axes:
            return partial(_compute_cross_entropy, _probe_class_axis(call_module, inputs, scores))
    elif scores.squeeze().shape == targets.squeeze().shape:
        return _compute_logistic_loss if task == "binary" else _compute_squared_loss
    raise InputError(
        f"outputs of {format_shapes(scores)} do not match targets of {format_shapes(targets)} "
        f"under `task: {task}`; choose another task, or set a custom `loss`",
        code="output_shape_mismatch",
        key="workload.task",
    )


def make_loss_required_error(description: str) -> InputError:
    """Return the error for outputs, as in `description`, that no default loss can interpret."""
    return InputError(
        f"{description}; set a custom `loss` that defines how each output is used",
        code="custom_loss_required",
        key="workload.loss",
    )


def find_class_axes(scores: torch.Tensor, targets: torch.Tensor) -> list[int]:
    """Return which of the second and last axes of `scores` can be the class axis.

    `targets` may be class indices, or probabilities that sum to 1 along that axis.
    """
    axes = [
        axis
        for axis in dict.fromkeys((1, scores.ndim - 1))
        if 0 < axis < scores.ndim and scores.shape[axis] > 1
    ]
    if scores.shape == targets.shape:
        if not targets.is_floating_point():
            return []
        return [axis for axis in axes if _is_normalized(targets, axis)][:1]
    if scores.ndim == 2:
        return axes if len(scores) == targets.numel() else []
    shape = scores.shape
    return [axis for axis in axes if shape[:axis] + shape[axis + 1 :] == targets.shape]


def _is_normalized(targets: torch.Tensor, axis: int) -> bool:
    return bool(((targets.sum(axis) - 1).abs() < _PROBABILITY_SUM_TOLERANCE).all())


def _has_scalar_output(outputs: TensorTree) -> bool:
    """Return whether `outputs` contain a float scalar, which is probably a term of the loss."""
    tensors = batches.get_tensors([outputs, getattr(outputs, "__dict__", None)])
    return any(tensor.ndim == 0 and tensor.is_floating_point() for tensor in tensors)


def _probe_class_axis(call_module: ModuleCaller, inputs: TensorTree, scores: torch.Tensor) -> int:
    """Of two candidate axes of equal length, return the one unchanged by a shorter input."""
    with suppress(Exception):
        shorter_inputs = batches.map_tensors(lambda tensor: tensor[..., :-1], inputs)
        shape = get_scores(call_module(shorter_inputs)).shape
        candidates: tuple[int, int] = (1, scores.ndim - 1)
        [class_axis] = [axis for axis in candidates if shape[axis] == scores.shape[axis]]
        return class_axis
    raise InputError(
        f"the class axis of the outputs {format_shapes(scores)} is ambiguous; set a custom `loss`",
        code="ambiguous_class_axis",
        key="workload.loss",
    )


def _compute_cross_entropy(class_axis: int, outputs: TensorTree, y: torch.Tensor) -> torch.Tensor:
    logits = get_scores(outputs)
    if y.is_floating_point():
        probabilities = y.to(logits.dtype).movedim(class_axis, 1)
        return functional.cross_entropy(logits.movedim(class_axis, 1), probabilities)
    if logits.ndim != 2 or y.ndim != 1:
        logits = logits.movedim(class_axis, -1).reshape(-1, logits.shape[class_axis])
        y = y.reshape(-1)
    return functional.cross_entropy(logits, y if y.dtype == torch.int64 else y.long())


def _compute_logistic_loss(outputs: TensorTree, y: torch.Tensor) -> torch.Tensor:
    logits = get_scores(outputs).reshape(y.shape)
    y = y.to(logits.dtype)
    mask = y != IGNORE_INDEX
    return functional.binary_cross_entropy_with_logits(logits[mask], y[mask])


def _compute_squared_loss(outputs: TensorTree, y: torch.Tensor) -> torch.Tensor:
    predictions = get_scores(outputs).reshape(y.shape)
    return functional.mse_loss(predictions, y.to(predictions.dtype)) / 2
