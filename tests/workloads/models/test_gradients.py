"""The built-in models' gradients, against finite differences, NumPy and PyTorch's autograd."""

import numpy as np
import pytest

from des.engine.backend import Backend
from des.simulation.problem_factory import build_problem
from tests.helpers import build_config, load_data, make_constant_workers

ROW_COUNT = 23
MODES = ["plain", "compiled"]
SMALL_CNN = {"kind": "cnn", "channels": [3, 4], "kernel": 3, "hidden": [7]}
WORKLOADS_AND_DATASETS = [
    ({"kind": "linear", "l2": 0.1, "gap": False}, "table"),
    ({"kind": "logistic", "l2": 0.1, "gap": False}, "binary"),
    ({"kind": "softmax", "gap": False}, "table"),
    ({"kind": "mlp", "hidden": [9, 5], "l2": 0.01}, "table"),
    (SMALL_CNN | {"channels": [2, 3]}, "odd_sized"),
    ({"kind": "cnn"}, "grayscale"),
]


@pytest.fixture(scope="module")
def dataset_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    rng = np.random.default_rng(0)
    indices = np.arange(ROW_COUNT)
    shapes = {"table": (13,), "grayscale": (28, 28), "rgb": (3, 32, 32), "odd_sized": (2, 15, 13)}
    for name, shape in shapes.items():
        np.savez(directory / f"{name}.npz", x=rng.normal(size=(ROW_COUNT, *shape)), y=indices % 4)
    np.savez(directory / "binary.npz", x=rng.normal(size=(ROW_COUNT, 13)), y=indices % 2)
    # A constant background causes ties in max pooling.
    padded_images = np.pad(rng.normal(size=(ROW_COUNT, 8, 8)), ((0, 0), (10, 10), (10, 10)))
    np.savez(directory / "zero_padded.npz", x=padded_images, y=indices % 4)
    return {path.stem: path for path in directory.iterdir()}


def make_problem(workload, mode="plain", data_path=None, dtype="float64"):
    workload = workload | {"dtype": dtype}
    if data_path:
        workload |= {"data": {"kind": "npz", "path": data_path}, "test_fraction": 0}
    config = build_config(
        {
            "workers": make_constant_workers(1, 1, 1),
            "workload": workload,
            "step_size": 1,
            "stop": {"time": 1},
        }
    )
    backend = Backend(mode, 1, lambda: None).array_backend
    return build_problem(config, 1, load_data(config), backend)


def compute_gradients(problem, w, *job_inputs):
    gradients = np.full_like(w, np.nan)
    function = problem.array_backend.compile_function(problem.compute_gradients)
    function(w, gradients, *job_inputs, *problem.constant_inputs)
    assert not problem.array_backend.fallback_reason
    assert np.isfinite(gradients).all()  # `assert_allclose` treats NaN as equal to NaN.
    assert gradients.any()
    return gradients


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("workload", "dataset"), WORKLOADS_AND_DATASETS)
def test_gradient_matches_finite_differences(dataset_paths, workload, dataset, mode):
    problem = make_problem(workload, mode, dataset_paths[dataset])
    rng = np.random.default_rng(1)
    w = problem.initial_model + 0.05 * rng.normal(size=(2, problem.parameter_count))
    # A mini-batch that is a whole shard gives that worker's exact gradient.
    worker_gradients = [
        compute_gradients(problem, w[None], rows[None])[0] for rows in problem.shards.row_indices
    ]
    gradient = np.mean(worker_gradients, axis=0)
    np.testing.assert_allclose(problem.evaluate(w)["grad_norm_sq"], (gradient**2).sum(axis=1))
    for _ in range(4):
        step = 1e-7 * rng.normal(size=w.shape)
        expected = (problem.evaluate(w + step)["loss"] - problem.evaluate(w - step)["loss"]) / 2
        np.testing.assert_allclose((gradient * step).sum(axis=1), expected, rtol=1e-5, atol=1e-14)


@pytest.mark.parametrize("mode", MODES)
def test_quadratic_gradient_matches_finite_differences(mode):
    problem = make_problem({"kind": "quadratic", "dim": 5, "curvatures": [1, 2, 3]}, mode)
    rng = np.random.default_rng(0)
    w = rng.normal(size=(1, 5))
    step = 1e-6 * rng.normal(size=(1, 5))

    def compute_worker_losses(models):
        return problem.evaluate_per_worker(models)["loss"][0]

    expected = (compute_worker_losses(w + step) - compute_worker_losses(w - step)) / 2
    keys = np.zeros(1, np.uint64)
    for worker in range(3):
        gradient = compute_gradients(problem, w[None], np.array([[worker]]), keys)[0]
        assert (gradient * step).sum() == pytest.approx(expected[worker], rel=1e-6)
    assert problem.evaluate(w)["loss"] == pytest.approx(compute_worker_losses(w).mean())


@pytest.mark.slow
@pytest.mark.parametrize(("workload", "dataset"), WORKLOADS_AND_DATASETS)
@pytest.mark.parametrize("batch_size", [1, 3, 17])
def test_compiled_float32_gradient_matches_numpy(dataset_paths, workload, dataset, batch_size):
    eager_problem = make_problem(workload, "plain", dataset_paths[dataset], "float32")
    compiled_problem = make_problem(workload, "compiled", dataset_paths[dataset], "float32")
    rng = np.random.default_rng(batch_size)
    perturbation = 0.05 * rng.normal(size=(1, 3, eager_problem.parameter_count))
    w = (eager_problem.initial_model + perturbation).astype(np.float32)
    rows = rng.integers(ROW_COUNT, size=(1, batch_size))
    expected = compute_gradients(eager_problem, w, rows)
    assert expected.dtype == np.float32
    actual = compute_gradients(compiled_problem, w, rows)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dataset", ["grayscale", "rgb", "zero_padded"])
def test_cnn_gradient_matches_autograd(dataset_paths, dataset, mode):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    problem = make_problem({"kind": "cnn"}, mode, dataset_paths[dataset])
    channel_count, image_size, _ = problem.data.image_shape
    lenet = nn.Sequential(
        *(nn.Conv2d(channel_count, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(16 * (image_size // 4 - 3) ** 2, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, 4),
    ).double()
    w = problem.initial_model + 0.05 * np.random.default_rng(2).normal(size=problem.parameter_count)
    nn.utils.vector_to_parameters(torch.tensor(w), lenet.parameters())
    rows = np.arange(11)
    images = torch.tensor(problem.data.train.x[rows]).double().view(-1, *problem.data.image_shape)
    labels = torch.tensor(problem.data.train.y[rows]).long()
    nn.functional.cross_entropy(lenet(images), labels).backward()
    expected = torch.cat([parameter.grad.ravel() for parameter in lenet.parameters()]).numpy()
    actual = compute_gradients(problem, w[None, None], rows[None])[0, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_batched_gradients_match_individual_gradients(dataset_paths):
    problem = make_problem(SMALL_CNN, data_path=dataset_paths["odd_sized"])
    rng = np.random.default_rng(3)
    w = rng.normal(size=(4, 2, problem.parameter_count))
    rows = rng.integers(ROW_COUNT, size=(4, 5))
    expected = [
        [compute_gradients(problem, model[None, None], job_rows[None])[0, 0] for model in models]
        for models, job_rows in zip(w, rows, strict=True)
    ]
    np.testing.assert_allclose(compute_gradients(problem, w, rows), expected, atol=1e-10)
