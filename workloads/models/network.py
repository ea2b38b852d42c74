"""Sequential neural networks whose parameters are one flat vector."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from workloads.common.errors import InputError
from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend
from workloads.models.layers import Convolution, Dense, Layer, SavedActivations
from workloads.models.problem import MemoryEstimate

_HE_UNIFORM_SCALE = 6  # U(±√(6 / fan_in)) has the variance 2 / fan_in.


class Network:
    """A sequence of layers, whose parameters are laid out in that order.

    Attributes:
        layers: The layers, from input to output.
        parameter_count: The length of the flat model.
        flops: The floating-point operations of one example's gradient.
    """

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.parameter_count = 0
        for layer in layers:
            layer.offset = self.parameter_count
            self.parameter_count += layer.parameter_count
        # Each layer computes its output, its weights' gradient and, except for the first layer,
        # its input's gradient, at about equal cost.
        self.flops = 3 * sum(layer.flops for layer in layers) - layers[0].flops

    def estimate_memory(self, is_dense: bool) -> MemoryEstimate:
        """Estimate the memory of one example's gradient, in elements instead of bytes."""
        first_layer, *later_layers = self.layers
        # All runs share the first layer's input.
        return MemoryEstimate(
            fixed=first_layer.im2col_size,
            per_run=max((layer.im2col_size for layer in later_layers), default=0),
            per_thread=first_layer.input_size if is_dense else 0,
            per_run_per_thread=sum(layer.activation_size for layer in self.layers),
        )

    def initialize_parameters(self, rng: np.random.Generator) -> np.ndarray:
        """Return the initial model, in float64.

        A linear model starts at zero. Otherwise the biases are zero and the weights are uniform,
        with He initialization before each ReLU.
        """
        model = np.zeros(self.parameter_count)
        if len(self.layers) == 1:
            return model
        for layer in self.layers:
            scale = 1 if layer is self.layers[-1] else _HE_UNIFORM_SCALE
            fan_in = math.prod(layer.weight_shape[1:])
            bound = math.sqrt(scale / fan_in)
            weights, _ = layer.split_parameters(model[None, None])
            weights[...] = rng.uniform(-bound, bound, layer.weight_shape)
        return model

    def forward(
        self, backend: ArrayBackend, w: Array, x: Array
    ) -> tuple[Array, list[SavedActivations]]:
        """Return the outputs for the inputs `x`, and each layer's saved activations."""
        activations = []
        for layer in self.layers:
            x, saved = layer.forward(backend, w, x)
            activations.append(saved)
        return x, activations

    def backward(
        self,
        backend: ArrayBackend,
        w: Array,
        activations: list[SavedActivations],
        grad_output: Array,
        out: Array,
    ) -> None:
        """Backpropagate `grad_output`, and write the parameters' gradient into `out`.

        This empties `activations`, so that each layer's are freed as early as possible.
        """
        for layer in reversed(self.layers):
            grad_input = layer.backward(backend, w, activations.pop(), grad_output, out)
            if grad_input is not None:
                grad_output = grad_input


def build_dense_layers(
    input_count: int, hidden_widths: Sequence[int], output_count: int
) -> list[Layer]:
    """Build a multilayer perceptron, which is a linear model if `hidden_widths` is empty."""
    widths = [input_count, *hidden_widths]
    layers: list[Layer] = [Dense(*pair, has_relu=True) for pair in pairwise(widths)]
    layers.append(Dense(widths[-1], output_count, has_relu=False))
    return layers


def build_convolutional_layers(
    image_shape: tuple[int, int, int],
    channel_counts: Sequence[int],
    kernel_size: int,
    hidden_widths: Sequence[int],
    output_count: int,
) -> list[Layer]:
    """Build a convolution for each of `channel_counts`, followed by a multilayer perceptron."""
    layers: list[Layer] = []
    shape = image_shape
    for channel_count in channel_counts:
        layer = Convolution(shape, channel_count, kernel_size)
        layers.append(layer)
        shape = layer.output_shape
        if min(shape) < 1:
            raise InputError(
                f"{image_shape[1]}×{image_shape[2]} images are too small for {len(channel_counts)} "
                f"convolutions of {kernel_size}×{kernel_size} with pooling; "
                "use fewer `channels` or a smaller `kernel`",
                code="image_too_small",
            )
    return layers + build_dense_layers(math.prod(shape), hidden_widths, output_count)
