"""The loss and gradient of a chunk of rows, computed in micro-batches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from workloads.torch import batches
from workloads.torch.batch_loaders import BatchFactory
from workloads.torch.batches import Batch, RowAxes, TensorTree
from workloads.torch.replica import Replica
from workloads.torch.rng_state import RngGuard

# The gradient of the loss with respect to each leaf of the outputs, or None where there is none.
type _GradOutputs = list[torch.Tensor | None]


class MicroBatch(NamedTuple):
    """One slice of a chunk, prepared for a forward pass."""

    rows: np.ndarray
    seed: int
    make_batch: BatchFactory


class LossResult(NamedTuple):
    """A chunk's mean loss, with either its flat gradient or its outputs and targets."""

    loss: float
    term_count: int  # the denominator of the mean
    gradient: torch.Tensor | None = None
    outputs: TensorTree | None = None
    targets: TensorTree | None = None


class LossEvaluator:
    """Evaluates one model on one replica, into which `load_model` loads it before each pass."""

    def __init__(
        self,
        replica: Replica,
        load_model: Callable[[], None],
        rng_guard: RngGuard,
        row_axes: RowAxes | None,
    ) -> None:
        self.replica = replica
        self._load_model = load_model
        self._rng_guard = rng_guard
        self._row_axes = row_axes

    def compute_outputs(self, micro_batches: Sequence[MicroBatch]) -> Batch:
        """Return the concatenated outputs and targets, without an autograd graph."""
        results = []
        for micro_batch in micro_batches:
            forward = partial(self._run_forward, micro_batch, is_grad_enabled=False)
            results.append(self._rng_guard.run_pass(micro_batch.seed, forward, _skip_backward))
        outputs, targets = zip(*results, strict=True)
        return batches.concat_batches(outputs, self._row_axes), batches.concat_batches(targets)

    def compute_loss(self, micro_batches: Sequence[MicroBatch]) -> LossResult:
        """Return the loss, with the outputs and targets."""
        outputs, targets = self.compute_outputs(micro_batches)
        call_loss = partial(self.replica.cloning_loss, outputs, targets)
        with torch.no_grad():
            loss = self.run_seeded(micro_batches, call_loss)
        term_count = _count_loss_terms(targets, micro_batches)
        return LossResult(float(loss), term_count, outputs=outputs, targets=targets)

    def compute_loss_and_gradient(self, micro_batches: Sequence[MicroBatch]) -> LossResult:
        """Return the loss and its gradient with respect to the parameters."""
        if len(micro_batches) > 1:
            return self._compute_gradient_with_recomputation(micro_batches)
        [micro_batch] = micro_batches

        def run_forward() -> tuple[torch.Tensor, int]:
            outputs, targets = self._run_forward(micro_batch, is_grad_enabled=True)
            loss = self.replica.cloning_loss(outputs, targets)
            return loss, _count_loss_terms(targets, micro_batches)

        def run_backward(forward_result: tuple[torch.Tensor, int]) -> LossResult:
            loss, term_count = forward_result
            return LossResult(loss.item(), term_count, self._backpropagate([(loss, None)]))

        return self._rng_guard.run_pass(micro_batch.seed, run_forward, run_backward)

    def run_seeded[T](self, micro_batches: Sequence[MicroBatch], function: Callable[[], T]) -> T:
        """Call `function` with the seed of the chunk's loss, which no forward pass uses."""
        return self._rng_guard.run_pass(micro_batches[0].seed + 1, function, _skip_backward)

    def _run_forward(self, micro_batch: MicroBatch, is_grad_enabled: bool) -> Batch:
        self._load_model()
        inputs, targets = micro_batch.make_batch()
        with torch.set_grad_enabled(is_grad_enabled):
            return self.replica.call_module(inputs), targets

    def _compute_gradient_with_recomputation(
        self, micro_batches: Sequence[MicroBatch]
    ) -> LossResult:
        """Differentiate a loss over several micro-batches, as gradient checkpointing does.

        The loss is first differentiated with respect to the concatenated outputs. Each
        micro-batch's forward pass is then repeated, to backpropagate its part of that gradient.
        """
        outputs, targets = self.compute_outputs(micro_batches)
        float_outputs = [
            tensor.requires_grad_()
            for tensor in batches.get_tensors(outputs)
            if tensor.is_floating_point()
        ]
        loss = self.run_seeded(micro_batches, partial(self.replica.cloning_loss, outputs, targets))
        gradients_by_id = {}
        if loss.requires_grad:
            output_gradients = torch.autograd.grad(loss, float_outputs, allow_unused=True)
            gradients_by_id = dict(zip(map(id, float_outputs), output_gradients, strict=True))
        grad_outputs = [gradients_by_id.get(id(leaf)) for leaf in batches.get_leaves(outputs)]
        gradient_sum: torch.Tensor = 0
        for micro_batch in micro_batches:
            forward = partial(self._run_forward, micro_batch, is_grad_enabled=True)
            backward = partial(self._backpropagate_micro_batch, grad_outputs)
            gradient, grad_outputs = self._rng_guard.run_pass(micro_batch.seed, forward, backward)
            gradient_sum = gradient_sum + gradient
        return LossResult(loss.item(), _count_loss_terms(targets, micro_batches), gradient_sum)

    def _backpropagate_micro_batch(
        self, grad_outputs: _GradOutputs, forward_result: Batch
    ) -> tuple[torch.Tensor, _GradOutputs]:
        """Backpropagate the leading rows of `grad_outputs` through one micro-batch.

        Return the parameters' gradient, and the rows of `grad_outputs` that remain.
        """
        assert self._row_axes
        outputs, _ = forward_result
        roots = []
        remaining: _GradOutputs = []
        leaves = batches.get_leaves(outputs)
        for leaf, grad_output, axis in zip(leaves, grad_outputs, self._row_axes, strict=True):
            if grad_output is None:
                remaining.append(None)
                continue
            length = leaf.shape[axis]
            head, tail = grad_output.split([length, grad_output.shape[axis] - length], axis)
            roots.append((leaf, head))
            remaining.append(tail)
        return self._backpropagate(roots), remaining

    def _backpropagate(
        self, roots: Sequence[tuple[torch.Tensor, torch.Tensor | None]]
    ) -> torch.Tensor:
        """Return the parameters' flat gradient, from (tensor, gradient) pairs.

        It is NaN if the module builds no autograd graph in eval mode.
        """
        differentiable_roots = [(tensor, grad) for tensor, grad in roots if tensor.requires_grad]
        if not differentiable_roots:
            return self.replica.flatten_gradient().fill_(np.nan)
        tensors, gradients = zip(*differentiable_roots, strict=True)
        torch.autograd.backward(tensors, gradients)
        return self.replica.flatten_gradient()


def _skip_backward[T](forward_result: T) -> T:
    return forward_result


def _count_loss_terms(targets: TensorTree, micro_batches: Sequence[MicroBatch]) -> int:
    row_count = sum(len(micro_batch.rows) for micro_batch in micro_batches)
    return batches.count_loss_terms(targets, row_count)
