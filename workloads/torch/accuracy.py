"""Classification accuracy, with the labels inferred from the loss function's gradient.

A user's loss may shift its targets, ignore some, or expect probabilities, so the targets alone do
not determine the labels. At uniform scores, the gradient of the loss is negative at each expected
class, and zero where a target is ignored. Where that is ambiguous, the targets are used directly.
"""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from workloads.data import LearningTask
from workloads.torch import batches
from workloads.torch.batches import IGNORE_INDEX, TensorTree, get_scores
from workloads.torch.losses import LossFunction, find_class_axes

_VOID_LABEL = 255  # the conventional label of ignored pixels in segmentation masks
_BINARY_LABELS = {0, 1, -1, IGNORE_INDEX}
_TIE_BREAKING_PERTURBATION = 0.01


class ExpectedLabels(NamedTuple):
    """The correct predictions for a batch."""

    labels: torch.Tensor  # class indices, or booleans for binary scores
    mask: torch.Tensor  # False where the target is ignored


class AccuracySpec(NamedTuple):
    """How to compute accuracy from a module's scores.

    Attributes:
        class_axis: The axis of the classes, or None if each score is a binary prediction.
        threshold: The score above which a binary prediction is positive.
        uses_loss_gradient: Whether labels come from the loss's gradient instead of the targets.
    """

    class_axis: int | None
    threshold: float = 0.0
    uses_loss_gradient: bool = True

    def infer_labels(
        self, loss: LossFunction, outputs: TensorTree, targets: torch.Tensor
    ) -> ExpectedLabels:
        """Return the labels of a batch, shaped like the predictions from its `outputs`."""
        axis = self.class_axis
        if self.uses_loss_gradient:
            return _infer_labels_from_gradient(loss, outputs, targets, axis)
        shape = get_scores(outputs).shape
        if axis is None:
            targets = targets.reshape(shape)
            return ExpectedLabels(targets > 0, targets.double() != IGNORE_INDEX)
        labels = targets.argmax(axis) if targets.shape == shape else targets.long()
        labels = labels.reshape(shape[:axis] + shape[axis + 1 :])
        return ExpectedLabels(labels, (labels >= 0) & (labels < shape[axis]))

    def count_predictions(
        self, scores: torch.Tensor, expected: ExpectedLabels, row_count: int, row_axis: int
    ) -> np.ndarray:
        """Return a (2, `row_count`) array: each row's correct and non-ignored predictions."""
        if self.class_axis is None:
            predictions = scores > self.threshold
        else:
            predictions = scores.argmax(self.class_axis)
            if self.class_axis < row_axis:
                row_axis -= 1  # `argmax` removed an earlier axis.
        is_correct = (predictions == expected.labels) & expected.mask
        row_sums = [
            mask.movedim(row_axis, 0).reshape(row_count, -1).sum(1)
            for mask in (is_correct, expected.mask)
        ]
        counts: np.ndarray = torch.stack(row_sums).cpu().numpy()
        return counts


def infer_accuracy_spec(
    task: LearningTask, loss: LossFunction, outputs: TensorTree, targets: TensorTree
) -> AccuracySpec | None:
    """Return how to compute accuracy, or None if `outputs` are not recognizably a classifier's."""
    scores = batches.find_scores(outputs)
    if task == "regression" or scores is None or not scores.ndim:
        return None
    if not isinstance(targets, torch.Tensor):
        return None
    if scores.numel() != targets.numel():
        return _infer_class_index_spec(loss, outputs, targets)
    class_axes = [] if task == "binary" else find_class_axes(scores, targets)
    if class_axes:  # The targets are class probabilities.
        return AccuracySpec(class_axes[0], uses_loss_gradient=False)
    return _infer_binary_spec(loss, outputs, targets)


def _infer_binary_spec(
    loss: LossFunction, outputs: TensorTree, targets: torch.Tensor
) -> AccuracySpec | None:
    """Return the spec for one binary target per score, or None if `targets` are not binary."""
    if not set(targets.unique().tolist()) <= _BINARY_LABELS:
        return None
    threshold = 0.0 if _uses_logits(loss, outputs, targets) else 0.5
    return AccuracySpec(None, threshold, _has_unambiguous_labels(loss, outputs, targets, None))


def _infer_class_index_spec(
    loss: LossFunction, outputs: TensorTree, targets: torch.Tensor
) -> AccuracySpec | None:
    """Return the spec for `targets` that are class indices, or None if they are not."""
    if (targets.double() % 1 != 0).any():
        return None
    scores = get_scores(outputs)
    class_axes = find_class_axes(scores, targets)
    if len(class_axes) != 1:  # The shapes do not determine the axis, so try each.
        for axis in reversed(range(1, scores.ndim)):
            is_unambiguous = _has_unambiguous_labels(loss, outputs, targets, axis)
            if is_unambiguous and _is_class_axis(loss, outputs, targets, axis):
                return AccuracySpec(axis)
        return None
    [axis] = class_axes
    if _has_unambiguous_labels(loss, outputs, targets, axis):
        return AccuracySpec(axis)
    # A sequence model that computes its own loss may shift the targets undetectably.
    if scores.ndim == 3 and not _compute_score_gradient(loss, outputs, targets, None).any():
        return None
    if not ((targets < scores.shape[axis]) | (targets == _VOID_LABEL)).all():
        return None
    return AccuracySpec(axis, uses_loss_gradient=False)


def _compute_score_gradient(
    loss: LossFunction,
    outputs: TensorTree,
    targets: torch.Tensor,
    class_axis: int | None,
    perturbation: float = 0.0,
) -> torch.Tensor:
    """Return the gradient of `loss` at uniform scores, or zeros if it cannot be computed.

    A relative `perturbation` breaks the ties between the scores.
    """
    scores = get_scores(outputs)
    uniform_score = 0.5 if class_axis is None else 1 / scores.shape[class_axis]
    indices = torch.arange(scores.numel(), device=scores.device).view(scores.shape)
    probe_scores = indices.sin() * (perturbation * uniform_score) + uniform_score
    with batches.replace_scores(outputs, probe_scores.to(scores.dtype)), torch.enable_grad():
        with suppress(RuntimeError, ValueError, IndexError):
            scores.requires_grad_()
            return torch.autograd.grad(loss(outputs, targets), scores)[0].nan_to_num()
        return torch.zeros_like(scores)


def _infer_labels_from_gradient(
    loss: LossFunction,
    outputs: TensorTree,
    targets: torch.Tensor,
    class_axis: int | None,
    perturbation: float = 0.0,
) -> ExpectedLabels:
    gradient = _compute_score_gradient(loss, outputs, targets, class_axis, perturbation)
    if class_axis is not None:
        min_gradient, labels = gradient.min(class_axis)
        return ExpectedLabels(labels, min_gradient < 0)
    has_target = targets.reshape(gradient.shape).double() != IGNORE_INDEX
    return ExpectedLabels(gradient < 0, (gradient != 0) & has_target)


def _has_unambiguous_labels(
    loss: LossFunction, outputs: TensorTree, targets: torch.Tensor, class_axis: int | None
) -> bool:
    """Return whether the gradient of `loss` gives exactly one label wherever it gives any.

    The set of ignored targets must also be independent of the scores.
    """
    is_negative = _compute_score_gradient(loss, outputs, targets, class_axis) < 0
    infer_labels = partial(_infer_labels_from_gradient, loss, outputs, targets, class_axis)
    mask = infer_labels().mask
    if not mask.any() or not torch.equal(mask, infer_labels(_TIE_BREAKING_PERTURBATION).mask):
        return False
    if class_axis is None:
        flat_mask = mask.flatten()
        return bool(is_negative.flatten()[flat_mask].equal((targets > 0).flatten()[flat_mask]))
    return bool((is_negative.sum(class_axis) <= 1).all())


def _is_class_axis(
    loss: LossFunction, outputs: TensorTree, targets: torch.Tensor, axis: int
) -> bool:
    """Return whether every nonzero slice of the gradient along `axis` has a negative element.

    Along any axis but the class axis, some slices are entirely positive.
    """
    gradient = _compute_score_gradient(loss, outputs, targets, axis)
    return bool(((gradient < 0).any(axis) == (gradient != 0).any(axis)).all())


def _uses_logits(loss: LossFunction, outputs: TensorTree, targets: torch.Tensor) -> bool:
    """Return whether `loss` expects logits instead of probabilities.

    Only for logits is the loss lower with the negatives scored −1 than with them scored 0. On a
    tie, return True if any actual score is outside [0, 1].
    """
    scores = get_scores(outputs)
    is_positive = targets.reshape(scores.shape) > 0
    is_in_unit_interval = bool(((scores >= 0) & (scores <= 1)).all())
    loss_values = []
    for negative_score in (-1.0, 0.0):
        probe_scores = torch.where(is_positive, 1.0, negative_score).to(scores.dtype)
        with batches.replace_scores(outputs, probe_scores):
            try:
                loss_values.append(float(loss(outputs, targets)))
            except RuntimeError, ValueError:  # The loss accepts only probabilities.
                return False
    loss_at_minus_one, loss_at_zero = loss_values
    if loss_at_minus_one == loss_at_zero:
        return not is_in_unit_interval
    return loss_at_minus_one < loss_at_zero and (loss_at_minus_one >= 0 or not is_in_unit_interval)
