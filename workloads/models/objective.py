"""A network's loss and gradient on rows of a dataset: the array code that the engine compiles."""

from dataclasses import dataclass

from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend
from workloads.models.layers import SavedActivations
from workloads.models.losses import Loss
from workloads.models.network import Network


@dataclass(frozen=True)
class Objective:
    """The loss of `network` on the inputs `features * scale + shift`, with an L2 penalty.

    Each method's `inputs` start with the row indices, of shape (jobs, batch). They end with the
    dataset's features, its targets, and the `class_indices` that the loss takes.
    """

    network: Network
    loss: Loss
    l2: float
    scale: float
    shift: float

    def compute_gradients(
        self, backend: ArrayBackend, w: Array, out: Array, *inputs: Array
    ) -> None:
        """Write each mini-batch's mean gradient, including the L2 term, into `out`."""
        rows, features, targets, class_indices = inputs
        z, activations, y = self._run_forward(backend, w, rows, features, targets)
        grad_output = self.loss.compute_gradient(z, y, class_indices)
        grad_output *= 1 / rows.shape[1]
        self.network.backward(backend, w, activations, grad_output, out)
        if self.l2:
            out += w * self.l2

    def accumulate_slice_gradient(
        self, backend: ArrayBackend, w: Array, gradient_sum: Array, losses: Array, *inputs: Array
    ) -> None:
        """Write each row's loss, and add the gradient of their weighted sum to `gradient_sum`.

        Neither includes the L2 term.
        """
        rows, row_weights, features, targets, class_indices = inputs
        z, activations, y = self._run_forward(backend, w, rows, features, targets)
        losses[...] = self.loss.compute_loss(z, y, class_indices)
        grad_output = self.loss.compute_gradient(z, y, class_indices)
        grad_output *= row_weights
        gradient = backend.empty(w.shape, w.dtype)
        self.network.backward(backend, w, activations, grad_output, gradient)
        gradient_sum += gradient

    def evaluate_slice(
        self, backend: ArrayBackend, w: Array, outputs: Array, losses: Array, *inputs: Array
    ) -> None:
        """Write each row's network outputs and its loss, without the L2 term."""
        rows, features, targets, class_indices = inputs
        z, _, y = self._run_forward(backend, w, rows, features, targets)
        outputs[...] = z
        losses[...] = self.loss.compute_loss(z, y, class_indices)

    def _run_forward(
        self, backend: ArrayBackend, w: Array, rows: Array, features: Array, targets: Array
    ) -> tuple[Array, list[SavedActivations], Array]:
        """Return the outputs, the saved activations and the targets of `rows`."""
        x = backend.take(features, rows, w.dtype, self.scale, self.shift)
        y = backend.take(targets, rows, w.dtype).reshape(rows.shape[0], 1, 1, -1)
        z, activations = self.network.forward(backend, w, x[:, None].swapaxes(2, 3))
        return z, activations, y
