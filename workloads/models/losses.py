"""Per-example loss functions and their gradients, as array code.

Every method takes the outputs `z`, of shape (jobs, runs, outputs, batch); the targets `y`, of shape
(jobs, 1, 1, batch); and `class_indices`, the column vector 0, 1, 2, ... with a row per output.
`compute_gradient` differentiates `compute_loss` with respect to `z`.

For the theory's constants, `max_curvature` bounds the second derivative with respect to `z`, and
`max_gradient_norm_sq` the squared norm of the gradient.
"""

import numpy as np

from workloads.common.type_aliases import Array


class SquaredLoss:
    """Half the squared error: ½(z − y)²."""

    max_curvature = 1.0
    max_gradient_norm_sq = np.inf

    def compute_loss(self, z: Array, y: Array, class_indices: Array) -> Array:
        residual = z - y
        loss: Array = residual * residual * 0.5
        return loss

    def compute_gradient(self, z: Array, y: Array, class_indices: Array) -> Array:
        residual: Array = z - y
        return residual


class LogisticLoss:
    """Binary cross-entropy with logits: log(1 + e^z) − yz, where y is 0 or 1."""

    max_curvature = 0.25
    max_gradient_norm_sq = 1.0

    def compute_loss(self, z: Array, y: Array, class_indices: Array) -> Array:
        exponent: Array = np.minimum(z, z * -1.0)  # −|z|, so that nothing overflows
        loss: Array = np.maximum(z, 0.0) - y * z + np.log1p(np.exp(exponent))
        return loss

    def compute_gradient(self, z: Array, y: Array, class_indices: Array) -> Array:
        gradient: Array = 1.0 / (np.exp(z * -1.0) + 1.0) - y
        return gradient


class CrossEntropyLoss:
    """Softmax cross-entropy: −log softmax(z)[y]."""

    max_curvature = 0.5
    max_gradient_norm_sq = 2.0

    def compute_loss(self, z: Array, y: Array, class_indices: Array) -> Array:
        logits = z - z.max(axis=2, keepdims=True)
        target_logits = (logits * np.equal(y, class_indices)).sum(axis=2, keepdims=True)
        loss: Array = np.log(np.exp(logits).sum(axis=2, keepdims=True)) - target_logits
        return loss

    def compute_gradient(self, z: Array, y: Array, class_indices: Array) -> Array:
        # This is softmax(z) − one_hot(y), computed in place.
        gradient: Array = np.exp(z - z.max(axis=2, keepdims=True))
        gradient /= gradient.sum(axis=2, keepdims=True)
        gradient -= np.equal(y, class_indices)
        return gradient


Loss = SquaredLoss | LogisticLoss | CrossEntropyLoss


def predict_classes(z: Array) -> Array:
    """Return the predicted classes for outputs `z` whose last two axes are (outputs, batch)."""
    return z[..., 0, :] > 0 if z.shape[-2] == 1 else z.argmax(axis=-2)
