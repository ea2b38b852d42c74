"""FedAvg and DiLoCo as optimized loops: float32, in place, no autograd and no simulated time."""

import itertools
import math
import mmap
import multiprocessing
from collections.abc import Callable, Iterator
from functools import cache
from multiprocessing.synchronize import Barrier
from typing import NamedTuple

import numpy as np

from benchmarks.baselines.local_training_kernels import KERNEL_LIBRARIES, Kernel
from benchmarks.baselines.numpy_loop import INITIAL_WEIGHT_STD, PARAMETER_COUNTS
from benchmarks.harness.cases import BenchmarkCase, load_training_arrays

# Maps a worker and a round index to row indices with shape (local steps, batch size).
type BatchSampler = Callable[[int, int], np.ndarray]
type Layer = tuple[np.ndarray, np.ndarray]  # weights with shape (inputs, outputs), and biases

_CLASS_COUNT = 10
_LAYER_WIDTHS = {"softmax": (784, _CLASS_COUNT), "mlp": (784, 128, _CLASS_COUNT)}
_OUTER_STEP_SIZE = 0.7
_OUTER_MOMENTUM = 0.9


class LocalTrainingCase(NamedTuple):
    """A model, and the algorithm that trains it: "fedavg" or "diloco"."""

    model: BenchmarkCase
    algorithm: str
    worker_count: int
    local_step_count: int


class LoopVariant(NamedTuple):
    """Implementation choices that affect only the speed."""

    library: str = "numpy"
    is_output_major: bool = True  # whether each output unit's weights are contiguous
    has_uint8_pixels: bool = False
    thread_count: int = 1
    process_count: int = 1  # forked processes, which split each round's workers


def split_layers(w: np.ndarray, kind: str, is_output_major: bool) -> list[Layer]:
    """Return views of each layer in the flat parameter vector `w` of the model `kind`."""
    order = "F" if is_output_major else "C"
    layers = []
    remainder = w
    for input_count, output_count in itertools.pairwise(_LAYER_WIDTHS[kind]):
        weight_count = input_count * output_count
        weights, biases, remainder = np.split(
            remainder, [weight_count, weight_count + output_count]
        )
        layers.append((weights.reshape((input_count, output_count), order=order), biases))
    return layers


@cache
def _load_pixels(kind: str, as_uint8: bool) -> np.ndarray:
    x, _ = load_training_arrays(kind)
    return np.rint(x * 255).astype(np.uint8) if as_uint8 else x


class LocalTrainer:
    """The buffers and bound kernels of one process.

    Attributes:
        w: The local model.
        gradient: The gradient of the latest step. FedAvg does not use it, because the matrix
            products that compute its gradient also apply the SGD step to `w`.
    """

    def __init__(self, case: LocalTrainingCase, variant: LoopVariant) -> None:
        kind = case.model.kind
        batch_size = case.model.batch_size
        self.kernels = KERNEL_LIBRARIES[variant.library](variant.thread_count)
        self.w = np.zeros(PARAMETER_COUNTS[kind], np.float32)
        self.gradient = np.zeros_like(self.w)
        self._pixels = _load_pixels(kind, variant.has_uint8_pixels)
        _, self._labels = load_training_arrays(kind)
        self._row_offsets = np.arange(batch_size) * _CLASS_COUNT  # in the flattened logits

        layers = split_layers(self.w, kind, variant.is_output_major)
        self._activations = [
            np.zeros((batch_size, width), np.float32) for width in _LAYER_WIDTHS[kind]
        ]
        inputs, logits = self._activations[0], self._activations[-1]
        self._batch_pixels = np.zeros_like(inputs, np.uint8) if variant.has_uint8_pixels else inputs
        self._hidden = self._activations[1] if len(layers) > 1 else None
        self._grad_hidden = np.zeros_like(self._activations[1])
        # The first layer's products also scale uint8 pixels to [0, 1].
        self._input_scales = [1 / 255 if variant.has_uint8_pixels else 1.0, 1.0]

        self._forward_steps = self._bind_forward_steps(layers)
        self._apply_softmax = self.kernels.bind_softmax(logits)
        if self._hidden is not None:
            output_weights, _ = layers[1]
            self._backpropagate = self.kernels.bind_matmul(
                logits, output_weights.T, self._grad_hidden, 1, 0
            )
        if case.algorithm == "fedavg":
            alpha = -case.model.step_size / batch_size
            self._gradient_kernels = self._bind_gradient_kernels(layers, alpha, beta=1)
        else:
            targets = split_layers(self.gradient, kind, variant.is_output_major)
            self._gradient_kernels = self._bind_gradient_kernels(targets, 1 / batch_size, beta=0)

    def _bind_forward_steps(
        self, layers: list[Layer]
    ) -> list[tuple[Kernel, np.ndarray, np.ndarray]]:
        """Return each layer's matrix product, its output buffer and its biases."""
        steps = []
        for index, (weights, biases) in enumerate(layers):
            inputs, outputs = self._activations[index : index + 2]
            matmul = self.kernels.bind_matmul(
                inputs, weights, outputs, self._input_scales[index], 0
            )
            steps.append((matmul, outputs, biases))
        return steps

    def _bind_gradient_kernels(
        self, targets: list[Layer], alpha: float, beta: float
    ) -> list[Kernel]:
        """Bind `target = alpha * gradient + beta * target`, with the gradient summed over rows."""
        logits = self._activations[-1]  # `train` overwrites them with their gradient
        grad_outputs = [logits] if self._hidden is None else [self._grad_hidden, logits]
        ones = np.ones((1, len(logits)), np.float32)
        bind_matmul = self.kernels.bind_matmul
        kernels = []
        for index, (weights, biases) in enumerate(targets):
            inputs = self._activations[index]
            weight_alpha = alpha * self._input_scales[index]
            kernels.append(bind_matmul(inputs.T, grad_outputs[index], weights, weight_alpha, beta))
            kernels.append(bind_matmul(ones, grad_outputs[index], biases[None], alpha, beta))
        return kernels

    def train(self, batches: np.ndarray, apply_optimizer: Kernel | None) -> None:
        """Take one local step on `w` for each row of `batches`."""
        inputs = self._activations[0]
        batch_pixels = self._batch_pixels
        hidden = self._hidden
        flat_logits = self._activations[-1].ravel()
        all_label_indices = self._labels[batches] + self._row_offsets
        for rows, label_indices in zip(batches, all_label_indices, strict=True):
            self._pixels.take(rows, 0, batch_pixels, "clip")  # the default mode would copy twice
            if batch_pixels is not inputs:
                np.copyto(inputs, batch_pixels)
            for matmul, outputs, biases in self._forward_steps:
                matmul()
                np.add(outputs, biases, outputs)
                if outputs is hidden:
                    np.maximum(outputs, 0, out=outputs)
            self._apply_softmax()
            flat_logits[label_indices] -= 1
            if hidden is not None:
                self._backpropagate()
                self._grad_hidden *= hidden > 0
            for kernel in self._gradient_kernels:
                kernel()
            if apply_optimizer:
                apply_optimizer()


def _build_random_sampler(case: LocalTrainingCase) -> BatchSampler:
    rng = np.random.default_rng(0)
    _, labels = load_training_arrays(case.model.kind)
    shards = np.array_split(rng.permutation(len(labels)), case.worker_count)
    shape = (case.local_step_count, case.model.batch_size)
    return lambda worker, _: shards[worker][rng.integers(len(shards[worker]), size=shape)]


def _run_rounds(
    case: LocalTrainingCase,
    variant: LoopVariant,
    w: np.ndarray,
    sample_batches: BatchSampler,
    process_index: int,
    model_sums: np.ndarray,
    barrier: Barrier,
) -> Iterator[tuple[int, np.ndarray]]:
    """Train the workers of `process_index`, and yield the step count and model after each round.

    `model_sums` is shared memory with axes (round parity, process, parameter). It is double
    buffered, and every process computes the server's step itself, so a round needs one barrier.
    """
    trainer = LocalTrainer(case, variant)
    momentum = np.zeros_like(w)
    is_diloco = case.algorithm == "diloco"
    workers = range(process_index, case.worker_count, variant.process_count)
    optimizers: dict[int, Kernel | None] = dict.fromkeys(workers)
    if is_diloco:
        for worker in workers:
            optimizers[worker] = trainer.kernels.bind_adamw(
                trainer.w, trainer.gradient, case.model.step_size
            )
    for round_index in itertools.count():
        model_sum = model_sums[round_index % 2, process_index]
        model_sum[:] = 0
        for worker, optimizer in optimizers.items():
            trainer.w[:] = w
            trainer.train(sample_batches(worker, round_index), optimizer)
            model_sum += trainer.w
        if variant.process_count > 1:
            barrier.wait()
        mean_model = model_sums[round_index % 2].sum(axis=0) / case.worker_count
        if is_diloco:  # an outer step with Nesterov momentum
            delta = np.subtract(w, mean_model, out=mean_model)
            momentum *= _OUTER_MOMENTUM
            momentum += delta
            w = w - _OUTER_STEP_SIZE * (delta + _OUTER_MOMENTUM * momentum)
        else:
            w = mean_model
        yield (round_index + 1) * case.worker_count * case.local_step_count, w


def train(
    case: LocalTrainingCase,
    variant: LoopVariant,
    initial_model: np.ndarray | None = None,
    sample_batches: BatchSampler | None = None,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the local step count of all workers, and the global model, after each round."""
    parameter_count = PARAMETER_COUNTS[case.model.kind]
    if initial_model is None:
        rng = np.random.default_rng(0)
        initial_model = rng.normal(0, INITIAL_WEIGHT_STD, parameter_count).astype(np.float32)
    sample_batches = sample_batches or _build_random_sampler(case)
    _load_pixels(case.model.kind, variant.has_uint8_pixels)  # fills the cache before the fork

    shape = (2, variant.process_count, parameter_count)
    shared_memory = mmap.mmap(-1, np.dtype(np.float32).itemsize * math.prod(shape))
    model_sums = np.frombuffer(shared_memory, np.float32).reshape(shape)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(variant.process_count)
    parent_rounds, *child_rounds = (
        _run_rounds(case, variant, initial_model, sample_batches, index, model_sums, barrier)
        for index in range(variant.process_count)
    )
    # `all` consumes a child's endless generator until the child is killed.
    children = [context.Process(target=all, args=(rounds,), daemon=True) for rounds in child_rounds]
    for child in children:
        child.start()
    try:
        yield from parent_rounds
    finally:
        for child in children:
            child.kill()
            child.join()
