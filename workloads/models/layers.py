"""Neural network layers with explicit backward passes, as array code."""

import math

import numpy as np

from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend

# The activations that a layer's forward pass saves for its backward pass.
type SavedActivations = tuple[Array, ...]


class Layer:
    """A layer whose weights, followed by its biases, are a contiguous segment of the flat model.

    The attributes that end in `_size` count elements per example, for memory estimates.

    Attributes:
        weight_shape: The shape of the weights, with the outputs first.
        offset: The index of the layer's first parameter in the model. `Network` sets it.
        flops: The floating-point operations of one example's forward pass.
        input_size: The input, with any copy that the layer makes of it.
        activation_size: The saved activations and their gradients.
        im2col_size: The temporary copy of the image patches that NumPy's matrix product makes.
    """

    weight_shape: tuple[int, ...]
    offset = 0
    flops: float
    input_size: int
    activation_size: float
    im2col_size = 0

    @property
    def parameter_count(self) -> int:
        return math.prod(self.weight_shape) + self.weight_shape[0]

    def split_parameters(self, w: Array) -> tuple[Array, Array]:
        """Return views of the layer's weights and biases in the models or gradients `w`."""
        bias_start = self.offset + math.prod(self.weight_shape)
        bias_end = self.offset + self.parameter_count
        weights = w[:, :, self.offset : bias_start].reshape(*w.shape[:2], *self.weight_shape)
        return weights, w[:, :, bias_start:bias_end]

    def forward(self, backend: ArrayBackend, w: Array, x: Array) -> tuple[Array, SavedActivations]:
        """Return the output for the input `x`, and the activations that `backward` needs."""
        raise NotImplementedError

    def backward(
        self,
        backend: ArrayBackend,
        w: Array,
        saved: SavedActivations,
        grad_output: Array,
        out: Array,
    ) -> Array | None:
        """Write the layer's segment of the gradient into `out`, and return the input's gradient.

        The first layer returns None. `saved` and `grad_output` may be overwritten.
        """
        raise NotImplementedError


class Dense(Layer):
    """A fully connected layer, optionally followed by ReLU."""

    def __init__(self, input_count: int, output_count: int, has_relu: bool) -> None:
        self.has_relu = has_relu
        self.weight_shape = (output_count, input_count)
        self.flops = 2.0 * input_count * output_count
        self.input_size = input_count
        self.activation_size = 2.0 * output_count

    def forward(self, backend: ArrayBackend, w: Array, x: Array) -> tuple[Array, SavedActivations]:
        weights, biases = self.split_parameters(w)
        flat_x = x if x.ndim == 4 else x.reshape(*x.shape[:2], -1, x.shape[-1])
        z = backend.tensordot(weights, flat_x)
        z += biases[..., None]
        if self.has_relu:
            np.maximum(z, 0.0, out=z)
        return z, (x, flat_x, z)

    def backward(
        self,
        backend: ArrayBackend,
        w: Array,
        saved: SavedActivations,
        grad_output: Array,
        out: Array,
    ) -> Array | None:
        x, flat_x, z = saved
        if self.has_relu:
            grad_output *= z > 0.0
        grad_weights, grad_biases = self.split_parameters(out)
        backend.tensordot(grad_output, flat_x.swapaxes(2, 3), out=grad_weights)
        grad_biases[...] = grad_output.sum(axis=3)
        if self.offset == 0:
            return None
        weights, _ = self.split_parameters(w)
        grad_input = backend.tensordot(weights.swapaxes(2, 3), grad_output)
        return grad_input.reshape(*grad_input.shape[:2], *x.shape[2:])


class Convolution(Layer):
    """A convolution with a square kernel and no padding, followed by ReLU and 2×2 max pooling.

    Attributes:
        input_shape: The (channels, height, width) of the input.
        output_shape: The (channels, height, width) after pooling.
        height: The height of the feature map before pooling.
        width: Its width.
    """

    def __init__(
        self, input_shape: tuple[int, int, int], channel_count: int, kernel_size: int
    ) -> None:
        input_channel_count, input_height, input_width = input_shape
        self.input_shape = input_shape
        self.kernel_size = kernel_size
        self.weight_shape = (channel_count, input_channel_count, kernel_size, kernel_size)
        # Pooling would drop an odd last row or column, so it is never computed.
        self.height = (input_height - kernel_size + 1) // 2 * 2
        self.width = (input_width - kernel_size + 1) // 2 * 2
        self.output_shape = (channel_count, self.height // 2, self.width // 2)
        self.flops = 2.0 * math.prod(self.weight_shape) * self.height * self.width
        self.input_size = 2 * math.prod(input_shape)  # `_extract_patches` copies the input.
        self.activation_size = 2.0 * channel_count * self.height * self.width
        self.im2col_size = input_channel_count * kernel_size**2 * self.height * self.width

    def forward(self, backend: ArrayBackend, w: Array, x: Array) -> tuple[Array, SavedActivations]:
        weights, biases = self.split_parameters(w)
        patches = self._extract_patches(backend, x)
        z = backend.tensordot(weights, patches, inner=3)
        z = z.reshape(*z.shape[:3], self.height, self.width, -1)
        # Pooling commutes with the bias and ReLU, and leaves them a quarter of the elements.
        width_pooled = np.maximum(z[..., 0::2, :], z[..., 1::2, :])
        even_rows: Array = width_pooled[:, :, :, 0::2]
        odd_rows: Array = width_pooled[:, :, :, 1::2]
        pooled = np.maximum(even_rows, odd_rows)
        pooled += biases[..., None, None, None]
        np.maximum(pooled, 0.0, out=pooled)
        return pooled, (patches, z, width_pooled, pooled)

    def backward(
        self,
        backend: ArrayBackend,
        w: Array,
        saved: SavedActivations,
        grad_output: Array,
        out: Array,
    ) -> Array | None:
        patches, z, width_pooled, pooled = saved
        grad_weights, grad_biases = self.split_parameters(out)
        grad_output *= pooled > 0.0
        grad_biases[...] = grad_output.reshape(*grad_output.shape[:3], -1).sum(axis=3)
        # To save memory, `width_pooled` and then `z` are overwritten with their gradients.
        _unpool(grad_output, width_pooled[:, :, :, 0::2], width_pooled[:, :, :, 1::2])
        _unpool(width_pooled, z[..., 0::2, :], z[..., 1::2, :])
        grad_z = z.reshape(*z.shape[:4], -1)
        backend.tensordot(
            patches,
            grad_z.transpose(0, 1, 3, 4, 2),
            inner=2,
            out=grad_weights.transpose(0, 1, 3, 4, 5, 2),
        )
        if self.offset == 0:
            return None
        weights, _ = self.split_parameters(w)
        return self._compute_grad_input(backend, weights, grad_z)

    def _extract_patches(self, backend: ArrayBackend, x: Array) -> Array:
        """Return the image patches of `x` as a strided view (im2col without the copy).

        Its axes are (jobs, runs, channel, kernel row, kernel column, row, column × batch).
        """
        if x.ndim == 4:  # These are dataset rows, whose batch axis is not yet last in memory.
            contiguous_x = backend.empty(x.shape, x.dtype)
            contiguous_x[...] = x
            x = contiguous_x.reshape(*x.shape[:2], *self.input_shape, -1)
        *leading_strides, row_stride, column_stride, batch_stride = x.strides
        kernel_size = self.kernel_size
        shape = (*x.shape[:3], kernel_size, kernel_size, self.height, self.width * x.shape[-1])
        strides = (*leading_strides, row_stride, column_stride, row_stride, batch_stride)
        return backend.as_strided(x, shape, strides)

    def _compute_grad_input(self, backend: ArrayBackend, weights: Array, grad_z: Array) -> Array:
        """Return the input's gradient, accumulated over the kernel's positions (col2im)."""
        batch_size = grad_z.shape[-1] // self.width
        channel_count, input_height, input_width = self.input_shape
        shape = (*grad_z.shape[:2], channel_count, input_height, input_width * batch_size)
        grad_input = backend.empty(shape, grad_z.dtype)
        grad_input[...] = 0.0
        for row in range(self.kernel_size):
            grad_patches = backend.tensordot(weights[..., row, :].transpose(0, 1, 3, 4, 2), grad_z)
            for column in range(self.kernel_size):
                columns = slice(column * batch_size, (column + self.width) * batch_size)
                window = grad_input[:, :, :, row : row + self.height, columns]
                window += grad_patches[:, :, :, column]
        return grad_input.reshape(*grad_input.shape[:4], input_width, batch_size)


def _unpool(grad_output: Array, first: Array, second: Array) -> None:
    """Overwrite the operands of `maximum(first, second)` with their gradients.

    The larger operand receives all of `grad_output`; on a tie, `first` does.
    """
    np.multiply(grad_output, first >= second, out=first)
    np.subtract(grad_output, first, out=second)
