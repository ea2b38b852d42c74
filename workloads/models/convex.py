"""The minimum loss of a linear model, and bounds on its smoothness and gradient variance."""

import hashlib
import weakref
from collections.abc import Iterator
from typing import Protocol

import numpy as np
lazy from scipy.optimize import minimize

from workloads.common.type_aliases import Array
from workloads.data import Dataset
from workloads.data.shards import Shards
from workloads.models.array_backend import ArrayBackend
from workloads.models.objective import Objective

_MAX_GRAM_FEATURES = 2048
_BLOCK_ELEMENTS = 2**21  # of the features that are converted to float64 at a time
_LBFGS_OPTIONS = {"maxiter": 2000, "ftol": 1e-12, "gtol": 1e-9, "maxcor": 20}
# At its optimum, a classifier's curvature is typically far below the loss's upper bound.
_TYPICAL_CLASSIFIER_CURVATURE = 0.05
_MIN_RELATIVE_EIGENVALUE = 1e-10

# Keyed by id(dataset), and then by (loss class, l2, hash of the row weights), so that the timelines
# of one seed share a result.
_min_loss_cache: dict[int, dict[tuple[type, float, bytes], float]] = {}


class LinearProblem(Protocol):
    """A supervised problem whose network is a single dense layer."""

    array_backend: ArrayBackend
    data: Dataset
    shards: Shards
    objective: Objective
    supports_batching: bool  # False if the features are sparse

    def compute_loss_and_gradient(self, w: Array) -> tuple[np.ndarray, Array]: ...


def compute_min_loss(problem: LinearProblem) -> float:
    """Return F*, the minimum of the objective. It is cached while the dataset is alive."""
    dataset_id = id(problem.data)
    if dataset_id not in _min_loss_cache:
        _min_loss_cache[dataset_id] = {}
        weakref.finalize(problem.data, _min_loss_cache.pop, dataset_id, None)
    min_losses = _min_loss_cache[dataset_id]
    weights_hash = hashlib.sha256(problem.shards.row_weights.tobytes()).digest()
    key = (type(problem.objective.loss), problem.objective.l2, weights_hash)
    if key not in min_losses:
        min_losses[key] = _minimize_loss(problem)
    return min_losses[key]


def compute_smoothness_and_variance(problem: LinearProblem, batch_size: int) -> tuple[float, float]:
    """Return upper bounds on the smoothness L and on the variance σ² of a mini-batch gradient.

    L follows from each shard's second-moment matrix, and σ² from the maximum norm of a row's
    gradient. Both refer to a worker's objective times its weight, which the server descends.
    """
    shards = problem.shards
    loss = problem.objective.loss
    mean_squared_norms = shards.compute_shard_means(_compute_squared_row_norms(problem))
    if _can_form_gram_matrix(problem):
        row_weights = 1 / shards.sizes[shards.row_shard_indices]
        matrices = (_compute_gram_matrix(problem, rows, row_weights) for rows in shards.row_indices)
        max_eigenvalues = np.array([np.linalg.eigvalsh(matrix)[-1] for matrix in matrices])
    else:
        max_eigenvalues = mean_squared_norms  # The trace bounds the largest eigenvalue.
    scales = shards.gradient_scales
    smoothness = (scales * (loss.max_curvature * max_eigenvalues + problem.objective.l2)).max()
    variance = loss.max_gradient_norm_sq * (scales**2 * mean_squared_norms).max() / batch_size
    return float(smoothness), float(variance)


def _minimize_loss(problem: LinearProblem) -> float:
    """Run L-BFGS in coordinates that whiten the features, where it needs far fewer iterations."""
    network = problem.objective.network
    output_count, feature_count = network.layers[0].weight_shape
    preconditioner = _compute_preconditioner(problem) if _can_form_gram_matrix(problem) else None

    def apply_preconditioner(vector: np.ndarray) -> np.ndarray:
        if preconditioner is None:
            return vector
        weights = vector[:-output_count].reshape(output_count, feature_count)
        biases = vector[-output_count:]
        matrix = np.c_[weights, biases] @ preconditioner
        return np.concatenate([matrix[:, :-1].ravel(), matrix[:, -1]])

    def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradients = problem.compute_loss_and_gradient(apply_preconditioner(point)[None])
        return losses[0], apply_preconditioner(gradients[0])

    initial_point = np.zeros(network.parameter_count)
    result = minimize(
        compute_loss_and_gradient,
        initial_point,
        jac=True,
        method="L-BFGS-B",
        options=dict(_LBFGS_OPTIONS),
    )
    return float(result.fun)


def _can_form_gram_matrix(problem: LinearProblem) -> bool:
    return problem.supports_batching and problem.data.train.x.shape[1] <= _MAX_GRAM_FEATURES


def _compute_preconditioner(problem: LinearProblem) -> np.ndarray:
    """Return the inverse square root of an estimate of the Hessian at the optimum."""
    all_rows = np.arange(len(problem.data.train))
    gram_matrix = _compute_gram_matrix(problem, all_rows, problem.shards.row_weights)
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix)
    is_least_squares = problem.objective.loss.max_curvature == 1
    curvature = 1.0 if is_least_squares else _TYPICAL_CLASSIFIER_CURVATURE
    clamped_eigenvalues = np.maximum(eigenvalues, _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1])
    hessian_eigenvalues = curvature * clamped_eigenvalues + problem.objective.l2
    preconditioner: np.ndarray = eigenvectors / np.sqrt(hessian_eigenvalues) @ eigenvectors.T
    return preconditioner


def _iter_feature_blocks(
    problem: LinearProblem, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of `rows` with their scaled float64 features, plus a 1 for the bias."""
    data = problem.data
    block_count = len(rows) * data.train.x.shape[1] // _BLOCK_ELEMENTS + 1
    for block_rows in np.array_split(rows, block_count):
        problem.array_backend.heartbeat()
        features = data.train.x[block_rows].astype(np.float64) * data.scale + data.shift
        yield block_rows, np.c_[features, np.ones(len(block_rows))]


def _compute_gram_matrix(
    problem: LinearProblem, rows: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """Return Xᵀ diag(weights) X over `rows`. `row_weights` covers the whole training set."""
    blocks = _iter_feature_blocks(problem, rows)
    return np.asarray(sum(x.T * row_weights[block_rows] @ x for block_rows, x in blocks))


def _compute_squared_row_norms(problem: LinearProblem) -> np.ndarray:
    """Return the squared norm of each training row's features, including the 1 for the bias."""
    x = problem.data.train.x
    if not problem.supports_batching:
        squared_norms: np.ndarray = x.multiply(x).sum(axis=1) * problem.data.scale**2 + 1
        return squared_norms
    blocks = _iter_feature_blocks(problem, np.arange(len(x)))
    return np.concatenate([(features**2).sum(axis=1) for _, features in blocks])
