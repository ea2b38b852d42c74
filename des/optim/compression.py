"""Clipping and compression of a worker's message.

These are not linear, so each transformation records a call of one of the array functions below,
which the engine compiles or runs once per step size.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np

from des.optim.transformation import (
    StateAllocator,
    StatelessTransformation,
    UpdateContext,
)
from des.tape.jit import jit
from des.tape.primitives import mask_top_k, sample_uniform
from des.tape.tape import FunctionCall, Slot
from workloads.common.counter_rng import derive_key
from workloads.common.type_aliases import Array


class ClipByNorm(StatelessTransformation):
    """Scales a message down to a Euclidean norm of at most `max_norm`.

    If `is_per_step`, the message is a sum over the job's local steps, and the limit is `max_norm`
    times their number.
    """

    def __init__(self, max_norm: float, is_per_step: bool) -> None:
        self._max_norm = max_norm
        self._is_per_step = is_per_step

    def update(self, slot: Slot, state: None, context: UpdateContext) -> Slot:
        limit = self._max_norm * context.local_step_count if self._is_per_step else self._max_norm
        output = context.output_slot
        context.tape.record_call(
            FunctionCall(clip_by_norm, (True, False), (slot, limit), (output,))
        )
        return output


class SparsifyTopK:
    """Top-k sparsification with error feedback: sends a `fraction` of the elements."""

    def __init__(self, fraction: float) -> None:
        # Made once, because the engine groups calls by their function.
        self._function = partial(sparsify_top_k, fraction=fraction)

    def init(self, allocate: StateAllocator) -> Mapping[int, Slot]:
        """Return the residual of each worker, which is allocated at its first message."""
        return defaultdict(allocate)

    def update(self, slot: Slot, residuals: Mapping[int, Slot], context: UpdateContext) -> Slot:
        residual = residuals[context.worker]
        output = context.output_slot
        context.tape.record_call(
            FunctionCall(self._function, (True, True), (slot, residual), (output, residual))
        )
        return output


class Quantize(StatelessTransformation):
    """Stochastic quantization to `bits` per element. All random draws derive from `key`."""

    def __init__(self, bits: int, key: np.uint64) -> None:
        # Made once, because the engine groups calls by their function.
        self._function = partial(quantize, bits=bits)
        self._get_worker_key: Callable[[int], object] = cache(
            lambda worker: derive_key(key, np.uint64(worker))
        )

    def update(self, slot: Slot, state: None, context: UpdateContext) -> Slot:
        arguments = slot, self._get_worker_key(context.worker), np.uint64(context.job_index)
        output = context.output_slot
        context.tape.record_call(
            FunctionCall(self._function, (True, False, False), arguments, (output,))
        )
        return output


@jit
def clip_by_norm(message: Array, max_norm: float) -> Array:
    """Return `message`, scaled down if its Euclidean norm exceeds `max_norm`."""
    # Dividing by the largest magnitude keeps the squares finite: 1e20 squared overflows float32.
    magnitude = np.abs(message).max() + np.finfo(message.dtype).tiny
    factor: Array = np.minimum(max_norm / magnitude / np.linalg.norm(message / magnitude), 1)
    return message * factor


@jit
def sparsify_top_k(message: Array, residual: Array, fraction: float) -> tuple[Array, Array]:
    """Split `message + residual` into its largest `fraction` of elements and the new residual."""
    total = message + residual
    # Rounding first keeps a product such as 0.07 * 100 = 7.000000000000001 from becoming 8.
    kept_count = max(1, math.ceil(round(fraction * len(total), 6)))
    sparse = mask_top_k(total, kept_count)
    return sparse, total - sparse


@jit
def quantize(message: Array, worker_key: np.uint64, job_index: np.uint64, bits: int) -> Array:
    """Round `message`, without bias, to 2**bits uniform levels from its minimum to its maximum."""
    minimum = message.min()
    dither = sample_uniform(message, derive_key(worker_key, job_index))
    max_level = 2**bits - 1
    spacing = np.maximum((message.max() - minimum) / max_level, np.finfo(message.dtype).tiny)
    # One expression: each named intermediate would cost the compiled code a model-sized buffer.
    quantized: Array = minimum + spacing * np.minimum(
        np.floor((message - minimum) / spacing + dither), max_level
    )
    return quantized
