"""DuDe as an idiomatic SimPy and NumPy loop: float32, in-place updates, and no output files.

`w` is a flat parameter vector, `x` a batch of inputs and `y` its labels.
"""

import math
import random
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType

import numpy as np
import simpy

from benchmarks.harness.cases import (
    LINK_SECONDS,
    BenchmarkCase,
    Cluster,
    load_training_arrays,
    scale_step_size,
)
lazy from workloads.models.array_backend import ArrayBackend
lazy from workloads.models.network import Network, build_convolutional_layers

PARAMETER_COUNTS = {"logistic": 123, "softmax": 7850, "mlp": 101770, "cnn": 44426}
INITIAL_WEIGHT_STD = 0.03
_UPDATES_PER_YIELD = 20


def compute_logistic_gradient(w: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    grad_logits = (1 / (1 + np.exp(-(x @ w))) - y) / len(y)
    return grad_logits @ x


def compute_cross_entropy_gradient(
    logits: np.ndarray, y: np.ndarray, losses: list[float] | None
) -> np.ndarray:
    """Return the gradient of the mean loss by `logits`, and append the loss to `losses`."""
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    if losses is not None:
        losses.append(-np.log(probabilities[np.arange(len(y)), y]).mean())
    probabilities[np.arange(len(y)), y] -= 1
    probabilities /= len(y)
    return probabilities


def compute_softmax_logits(w: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x @ w[:7840].reshape(10, 784).T + w[7840:]


def compute_softmax_gradient(
    w: np.ndarray, x: np.ndarray, y: np.ndarray, losses: list[float] | None = None
) -> np.ndarray:
    grad_logits = compute_cross_entropy_gradient(compute_softmax_logits(w, x), y, losses)
    gradient = np.empty_like(w)
    np.matmul(grad_logits.T, x, out=gradient[:7840].reshape(10, 784))
    gradient[7840:] = grad_logits.sum(axis=0)
    return gradient


def split_mlp_parameters(w: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return views of the weights and biases of both layers of the 784-128-10 MLP."""
    return w[:100352].reshape(784, 128), w[100352:100480], w[100480:-10].reshape(128, 10), w[-10:]


def compute_mlp_logits(w: np.ndarray, x: np.ndarray, xp: ModuleType = np) -> np.ndarray:
    w1, b1, w2, b2 = split_mlp_parameters(w)
    return xp.maximum(x @ w1 + b1, 0) @ w2 + b2


def compute_mlp_gradient(
    w: np.ndarray, x: np.ndarray, y: np.ndarray, losses: list[float] | None = None
) -> np.ndarray:
    gradient = np.empty_like(w)
    w1, b1, w2, b2 = split_mlp_parameters(w)
    grad_w1, grad_b1, grad_w2, grad_b2 = split_mlp_parameters(gradient)
    hidden = np.maximum(x @ w1 + b1, 0)
    grad_logits = compute_cross_entropy_gradient(hidden @ w2 + b2, y, losses)
    grad_hidden = grad_logits @ w2.T * (hidden > 0)
    np.matmul(x.T, grad_hidden, out=grad_w1)
    np.matmul(hidden.T, grad_logits, out=grad_w2)
    grad_b1[:] = grad_hidden.sum(axis=0)
    grad_b2[:] = grad_logits.sum(axis=0)
    return gradient


@cache
def get_lenet() -> Network:
    return Network(build_convolutional_layers((1, 28, 28), [6, 16], 5, [120, 84], 10))


def compute_cnn_gradient(w: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Use the simulator's NumPy layers, since few would write a CNN in NumPy themselves.

    Those layers take two leading axes, which have length 1 here, and the batch axis last.
    """
    gradient = np.empty_like(w)
    backend = ArrayBackend()
    weights = w[None, None]
    logits, activations = get_lenet().forward(backend, weights, x.T[None, None])
    grad_logits = compute_cross_entropy_gradient(logits[0, 0].T, y, None)
    get_lenet().backward(
        backend, weights, activations, grad_logits.T[None, None], gradient[None, None]
    )
    return gradient


GRADIENT_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "logistic": compute_logistic_gradient,
    "softmax": compute_softmax_gradient,
    "mlp": compute_mlp_gradient,
    "cnn": compute_cnn_gradient,
}


def train(
    case: BenchmarkCase, cluster: Cluster, data: tuple[np.ndarray, np.ndarray] | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the update count and the model about every 20 updates. `data` is inputs and labels."""
    x, y = data or load_training_arrays(case.kind)
    if case.kind == "logistic":
        y = y.astype(np.float32)
    compute_gradient = GRADIENT_FUNCTIONS[case.kind]
    worker_count = cluster.worker_count
    step_size = scale_step_size(case, cluster)
    sigma = cluster.compute_sigma
    rng = np.random.default_rng(0)
    env = simpy.Environment()
    shards = np.array_split(rng.permutation(len(y)), worker_count)
    w = rng.normal(0, INITIAL_WEIGHT_STD, PARAMETER_COUNTS[case.kind]).astype(np.float32)
    latest_gradients = [np.zeros_like(w) for _ in range(worker_count)]
    gradient_sum = np.zeros_like(w)
    update_count = 0

    def run_worker(worker: int, mean_seconds: float) -> Iterator[simpy.Event]:
        nonlocal w, gradient_sum, update_count
        shard = shards[worker]
        mu = math.log(mean_seconds) - sigma**2 / 2
        while True:
            # Computing the gradient when the model is sent avoids a copy of the model.
            rows = shard[rng.integers(len(shard), size=case.batch_size)]
            gradient = compute_gradient(w, x.take(rows, axis=0), y[rows])
            yield env.timeout(random.expovariate(1 / LINK_SECONDS))
            yield env.timeout(random.lognormvariate(mu, sigma))
            yield env.timeout(random.expovariate(1 / LINK_SECONDS))
            old_gradient = latest_gradients[worker]
            latest_gradients[worker] = gradient
            gradient_sum += gradient
            gradient_sum -= old_gradient
            w -= np.multiply(gradient_sum, step_size / worker_count, out=old_gradient)
            update_count += 1

    mean_times = cluster.mean_compute_times
    for worker, mean_seconds in enumerate(mean_times):
        env.process(run_worker(worker, mean_seconds))
    yield_interval = _UPDATES_PER_YIELD / sum(1 / seconds for seconds in mean_times)
    while True:
        env.run(env.now + yield_interval)
        yield update_count, w
