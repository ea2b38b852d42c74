"""DuDe as an optimized JAX loop: arrivals from a heap, one jitted scan, and vmap over runs."""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.baselines import numpy_loop
from benchmarks.harness.cases import (
    LINK_SECONDS,
    STEP_SIZE_DECAY,
    BenchmarkCase,
    Cluster,
    load_training_arrays,
    scale_step_size,
)

# A scan's length is inversely proportional to the parameter count of all runs, within limits.
_PARAMETER_UPDATES_PER_SCAN = 2**23
_MIN_SCAN_LENGTH = 16
_MAX_SCAN_LENGTH = 8192


class State(NamedTuple):
    """The training state. The gradient tables have axes (worker, run, parameter)."""

    w: Array
    gradient_sum: Array
    latest_gradients: Array
    pending_gradients: Array  # computed when the model is sent, and used at the worker's arrival


def compute_logistic_gradient(w: Array, x: Array, y: Array) -> Array:
    return (jax.nn.sigmoid(x @ w) - y) @ x / len(y)


def compute_cross_entropy(
    compute_logits: Callable[..., Array], w: Array, x: Array, y: Array
) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(compute_logits(w, x)), y[:, None], 1).mean()


_GRADIENT_FUNCTIONS = {
    "logistic": compute_logistic_gradient,
    "softmax": jax.grad(partial(compute_cross_entropy, numpy_loop.compute_softmax_logits)),
    "mlp": jax.grad(partial(compute_cross_entropy, partial(numpy_loop.compute_mlp_logits, xp=jnp))),
}


def generate_arrivals(cluster: Cluster, chunk_length: int) -> Iterator[np.ndarray]:
    """Yield the workers in order of arrival, in arrays of `chunk_length`."""
    rng = np.random.default_rng(0)
    mean_times = cluster.mean_compute_times
    sigma = cluster.compute_sigma
    heap = sorted(zip(mean_times, range(cluster.worker_count), strict=True))
    while True:
        jitters = rng.lognormal(-(sigma**2) / 2, sigma, chunk_length).tolist()
        latencies = rng.gamma(2, LINK_SECONDS, chunk_length).tolist()  # downlink plus uplink
        workers = []
        for jitter, latency in zip(jitters, latencies, strict=True):
            now, worker = heap[0]
            heapq.heapreplace(heap, (now + mean_times[worker] * jitter + latency, worker))
            workers.append(worker)
        yield np.array(workers, np.int32)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def scan_updates(
    kind: str, state: State, step_sizes: Array, workers: Array, rows: Array, x: Array, y: Array
) -> State:
    """Apply one update for each of `workers`, whose next batches are `rows` of `x` and `y`.

    The carry includes the table rows that the next update reads, which lets XLA update the tables
    in place.
    """
    compute_gradients = jax.vmap(_GRADIENT_FUNCTIONS[kind], (0, None, None))

    def apply_update(
        carry: tuple[Array, ...], job: tuple[Array, ...]
    ) -> tuple[tuple[Array, ...], None]:
        w, gradient_sum, latest, pending, new_gradient, old_gradient = carry
        worker, next_worker, batch = job
        gradient_sum += new_gradient - old_gradient
        w -= step_sizes * gradient_sum
        latest = latest.at[worker].set(new_gradient)
        pending = pending.at[worker].set(compute_gradients(w, x[batch], y[batch]))
        return (w, gradient_sum, latest, pending, pending[next_worker], latest[next_worker]), None

    first_worker = workers[0]
    carry = (*state, state.pending_gradients[first_worker], state.latest_gradients[first_worker])
    carry, _ = jax.lax.scan(apply_update, carry, (workers, jnp.roll(workers, -1), rows))
    return State(*carry[: len(state)])


def train(case: BenchmarkCase, cluster: Cluster, run_count: int = 1) -> Iterator[tuple[int, Array]]:
    """Yield the update count over all `run_count` runs, and their models, after each scan."""
    x, y = map(jnp.asarray, load_training_arrays(case.kind))
    worker_count = cluster.worker_count
    parameter_count = numpy_loop.PARAMETER_COUNTS[case.kind]
    rng = np.random.default_rng(0)
    initial_model = rng.normal(0, numpy_loop.INITIAL_WEIGHT_STD, parameter_count)
    w = jnp.tile(initial_model.astype(np.float32), (run_count, 1))
    table_shape = (worker_count, run_count, parameter_count)
    state = State(w, jnp.zeros_like(w), jnp.zeros(table_shape), jnp.zeros(table_shape))
    max_step_size = scale_step_size(case, cluster) / worker_count
    step_sizes = max_step_size * STEP_SIZE_DECAY ** jnp.arange(run_count)[:, None]
    scan_length = _PARAMETER_UPDATES_PER_SCAN // (parameter_count * run_count)
    scan_length = min(max(scan_length, _MIN_SCAN_LENGTH), _MAX_SCAN_LENGTH)
    shard_size = len(y) // worker_count
    for scan_count, workers in enumerate(generate_arrivals(cluster, scan_length)):
        rows = rng.integers(shard_size, size=(scan_length, case.batch_size), dtype=np.int32)
        rows += shard_size * workers[:, None]
        jax.block_until_ready(state)  # after sampling, so that sampling overlaps the previous scan
        yield scan_count * scan_length * run_count, state.w
        state = scan_updates(case.kind, state, step_sizes, workers, rows, x, y)
