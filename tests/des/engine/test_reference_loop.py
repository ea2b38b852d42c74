"""The engine against a reference loop with its own event queue and one gradient at a time."""

import heapq

import numpy as np
import pytest

import des
from des.cluster.worker_profiles import WorkerProfiles, derive_batch_keys
from des.simulation.problem_factory import build_problem
from tests.helpers import RANDOM_WORKERS, build_config, load_data, simulate
from workloads.common.counter_rng import derive_key
from workloads.models.array_backend import ArrayBackend

SEED = 1
L2 = 0.01
BATCH_SIZE = 9
# The digits dataset.
FEATURE_COUNT = 64
CLASS_COUNT = 10
MAX_PIXEL_VALUE = 16
HIDDEN_SIZE = 7


def compute_logit_gradient(logits, labels):
    """Return the gradient of the mean cross-entropy with respect to `logits`."""
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    return (probabilities - np.eye(CLASS_COUNT)[labels]) / len(labels)


def compute_dense_gradient(inputs, grad_output):
    """Return the gradient of a dense layer's weights, followed by that of its biases."""
    return np.r_[(grad_output.T @ inputs).ravel(), grad_output.sum(axis=0)]


def compute_mlp_gradient(w, x, y):
    sizes = [HIDDEN_SIZE * FEATURE_COUNT, HIDDEN_SIZE, CLASS_COUNT * HIDDEN_SIZE]
    flat_weights1, biases1, flat_weights2, biases2 = np.split(w, np.cumsum(sizes))
    weights1 = flat_weights1.reshape(HIDDEN_SIZE, FEATURE_COUNT)
    weights2 = flat_weights2.reshape(CLASS_COUNT, HIDDEN_SIZE)
    hidden = np.maximum(x @ weights1.T + biases1, 0)
    grad_logits = compute_logit_gradient(hidden @ weights2.T + biases2, y)
    grad_hidden = np.where(hidden > 0, grad_logits @ weights2, 0)
    return np.r_[
        compute_dense_gradient(x, grad_hidden), compute_dense_gradient(hidden, grad_logits)
    ]


def compute_softmax_gradient(w, x, y):
    flat_weights, biases = np.split(w, [CLASS_COUNT * FEATURE_COUNT])
    logits = x @ flat_weights.reshape(CLASS_COUNT, FEATURE_COUNT).T + biases
    return compute_dense_gradient(x, compute_logit_gradient(logits, y))


def compute_logistic_gradient(w, x, y):
    logits = x @ w[:FEATURE_COUNT] + w[FEATURE_COUNT]
    grad_logits = (1 / (1 + np.exp(-logits)) - y) / len(y)
    return np.r_[grad_logits @ x, grad_logits.sum()]


# The options and the reference gradient of each kind of workload.
WORKLOADS = {
    "logistic": (
        {"data": {"kind": "digits", "positive": [1, 3, 5]}, "gap": False},
        compute_logistic_gradient,
    ),
    "softmax": ({"data": "digits", "gap": False}, compute_softmax_gradient),
    "mlp": ({"data": "digits", "hidden": HIDDEN_SIZE}, compute_mlp_gradient),
}


def run_reference_loop(scenario, compute_gradient, step_size):
    """Return the final model and the end time in seconds.

    It shares only the random samples and the data with the simulator.
    """
    config = build_config(scenario)
    algorithm = scenario["algorithm"]
    worker_count = config.worker_count
    dataset = load_data(config)
    problem = build_problem(config, SEED, dataset, ArrayBackend())
    profiles = WorkerProfiles(config, SEED, problem, des.Algorithm())
    worker_keys = derive_batch_keys(config, SEED)
    job_samples = [profiles.iter_job_samples(worker) for worker in range(worker_count)]
    w = problem.initial_model.copy()
    arrivals = []  # a heap of (time in nanoseconds, worker, gradient)

    def send_model(worker, now_ns):
        job_index, download_ns, compute_ns, upload_ns, _ = next(job_samples[worker])
        key = derive_key(worker_keys[[worker]], np.uint64(job_index))
        rows = problem.shards.sample_batches(np.array([worker]), key, BATCH_SIZE)[0]
        x = dataset.train.x[rows] / MAX_PIXEL_VALUE
        gradient = compute_gradient(w, x, dataset.train.y[rows]) + L2 * w
        heapq.heappush(arrivals, (now_ns + download_ns + compute_ns + upload_ns, worker, gradient))

    for worker in range(worker_count):
        send_model(worker, 0)
    latest_gradients = {}
    idle_workers = []
    update_count = 0
    while update_count < scenario["stop"]["updates"]:
        now_ns, worker, gradient = heapq.heappop(arrivals)
        latest_gradients[worker] = gradient
        idle_workers.append(worker)
        if algorithm == "dude" and len(latest_gradients) < worker_count:
            continue
        if algorithm == "sync" and len(idle_workers) < worker_count:
            continue
        if algorithm == "asgd":
            w = w - step_size * gradient
        else:
            w = w - step_size * np.mean(list(latest_gradients.values()), axis=0)
        update_count += 1
        while idle_workers:
            send_model(idle_workers.pop(), now_ns)
    return w, now_ns / 1e9


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "compiled"])
@pytest.mark.parametrize("step_sizes", [[0.05], [0.01, 0.05, 0.1]])
@pytest.mark.parametrize("algorithm", ["dude", "asgd", "sync"])
@pytest.mark.parametrize("kind", WORKLOADS)
def test_engine_matches_reference_loop(kind, algorithm, step_sizes, mode):
    options, compute_gradient = WORKLOADS[kind]
    scenario = {
        "workers": RANDOM_WORKERS,
        "workload": {"kind": kind, "dtype": "float64", "batch_size": BATCH_SIZE, "l2": L2}
        | options,
        "algorithm": algorithm,
        "step_size": step_sizes,
        "stop": {"updates": 60 if algorithm == "sync" else 300},
        "evaluate": {"points": 3},
    }
    actual = simulate(mode, **scenario)
    for run_index, step_size in enumerate(step_sizes):
        expected_model, expected_end = run_reference_loop(scenario, compute_gradient, step_size)
        np.testing.assert_allclose(actual.models[run_index], expected_model, rtol=0, atol=1e-12)
        assert actual.runs[run_index]["ended_at"] == expected_end
