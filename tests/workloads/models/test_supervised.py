"""The supervised objective under `weights: samples`, and when several workers share a shard."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

import des
from des.simulation.problem_factory import build_problem
from tests.helpers import build_config, load_data, raises_error, simulate
from workloads.models.array_backend import ArrayBackend

TWO_SITE_WORKLOAD = {
    "kind": "linear",
    "data": {"kind": "table", "path": "sites.csv", "label": "y"},
    "partition": {"kind": "by_column", "column": "site"},
    "test_fraction": 0,
    "dtype": "float64",
}
L2 = 0.01
DEFAULT_BATCH_SIZE = 32
DIRICHLET = {"kind": "dirichlet", "alpha": 0.5}
NON_IID_LOGISTIC = {
    "kind": "logistic",
    "partition": DIRICHLET,
    "dtype": "float64",
    "l2": L2,
    "gap": False,
}


def make_scenario(worker_count, workload, **group_options):
    return {
        "workers": {"all": {"count": worker_count, "compute": 1, **group_options}},
        "workload": workload,
        "algorithm": "sync",
        "step_size": 0.5,
        "stop": {"updates": 60},
    }


def make_problem(worker_count, workload):
    config = build_config(make_scenario(worker_count, workload))
    return build_problem(config, 1, load_data(config), ArrayBackend())


@pytest.fixture
def two_site_table(working_directory):
    """Write a site with nine targets of 0 and a site with one of 10. The feature is constant."""
    (working_directory / "sites.csv").write_text("site,x,y\n" + "big,0,0\n" * 9 + "small,0,10\n")


@pytest.mark.parametrize(
    ("worker_count", "options", "small_site_weight"),
    [
        (2, {}, 1 / 2),
        (2, {"weights": "samples"}, 1 / 10),
        (3, {"shards": 2}, 1 / 3),
        (3, {"shards": 2, "weights": "samples"}, 1 / 19),
    ],
)
def test_training_and_metrics_use_same_objective(
    two_site_table, worker_count, options, small_site_weight
):
    result = simulate(**make_scenario(worker_count, TWO_SITE_WORKLOAD | options))
    optimal_bias = 10 * small_site_weight
    initial_metrics = result.metrics.loc[0, ["loss", "gap", "grad_norm_sq"]].tolist()
    expected = [50 * small_site_weight, optimal_bias**2 / 2, optimal_bias**2]
    assert initial_metrics == pytest.approx(expected)
    assert result.w[-1] == pytest.approx(optimal_bias)


def test_worker_tables_with_more_workers_than_rows(two_site_table):
    results = des.run(make_scenario(13, TWO_SITE_WORKLOAD | {"shards": 2}), out="out", jobs=1)
    metrics = results.worker_metrics
    assert results.workers["samples"].tolist() == [9, 1] * 6 + [9]
    assert metrics["site"].tolist() == ["big", "small"] * 6 + ["big"]
    optimal_bias = 10 * 6 / 13
    residuals = np.where(metrics["worker"] % 2, 10 - optimal_bias, optimal_bias)
    np.testing.assert_allclose(metrics["loss"], residuals**2 / 2)


def compute_reference_shards(problem, worker_count, weighting):
    """Return each worker's rows, and its weight in the objective, normalized to a mean of 1."""
    shards = problem.shards.row_indices
    worker_rows = [shards[worker % len(shards)] for worker in range(worker_count)]
    weights = np.array([len(rows) if weighting == "samples" else 1 for rows in worker_rows])
    return worker_rows, weights / weights.mean()


def assert_matches_logistic_reference(problem, x, worker_rows, weights):
    """Compare `problem` with a loop over the workers. `x` includes the column for the bias."""
    w = np.random.default_rng(0).normal(size=problem.parameter_count) / 10
    losses = []
    gradients = []
    for rows in worker_rows:
        logits = x[rows] @ w
        y = problem.data.train.y[rows]
        losses.append(np.mean(np.logaddexp(0, logits) - y * logits) + L2 / 2 * w @ w)
        gradients.append((1 / (1 + np.exp(-logits)) - y) @ x[rows] / len(rows) + L2 * w)
    gradient = np.average(gradients, axis=0, weights=weights)

    metrics = problem.evaluate(w[None])
    assert problem.shard_sizes.tolist() == [len(rows) for rows in worker_rows]
    np.testing.assert_allclose(metrics["loss"], np.average(losses, weights=weights))
    np.testing.assert_allclose(metrics["grad_norm_sq"], gradient @ gradient)
    np.testing.assert_allclose(problem.evaluate_per_worker(w[None])["loss"][0], losses)
    np.testing.assert_allclose(problem.compute_exact_gradient(w), gradient, atol=1e-12)
    last_worker = len(worker_rows) - 1
    np.testing.assert_allclose(
        problem.compute_exact_gradient(w, last_worker), gradients[last_worker], atol=1e-12
    )
    [batch_rows] = problem.sample_inputs(np.array([last_worker]), np.array([7], np.uint64))
    assert set(batch_rows[0]) <= set(worker_rows[last_worker])


def append_bias_column(features):
    return np.c_[features, np.ones(len(features))]


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 6), st.integers(0, 9), st.sampled_from(["equal", "samples"]))
def test_objective_and_constants_match_reference(shard_count, extra_worker_count, weighting):
    worker_count = shard_count + extra_worker_count
    options = {
        "data": {"kind": "digits", "positive": [1, 2]},
        "shards": shard_count,
        "weights": weighting,
    }
    problem = make_problem(worker_count, NON_IID_LOGISTIC | options)
    data = problem.data
    x = append_bias_column(data.train.x.astype(float) * data.scale + data.shift)
    worker_rows, weights = compute_reference_shards(problem, worker_count, weighting)
    assert_matches_logistic_reference(problem, x, worker_rows, weights)

    smoothness_bounds = []
    variance_bounds = []
    for rows, weight in zip(worker_rows, weights, strict=True):
        smoothness_bounds.append(weight * (np.linalg.norm(x[rows], 2) ** 2 / len(rows) / 4 + L2))
        variance_bounds.append(weight**2 * (x[rows] ** 2).sum() / len(rows) / DEFAULT_BATCH_SIZE)
    constants = problem.compute_theory_constants()
    assert constants.smoothness == pytest.approx(max(smoothness_bounds))
    assert constants.variance == pytest.approx(max(variance_bounds))


def test_sparse_objective_matches_reference(working_directory):
    rng = np.random.default_rng(0)
    features = (rng.random((60, 3000)) < 0.01).astype(float)
    dump_svmlight_file(features, rng.integers(2, size=60), str(working_directory / "wide"))
    options = {"data": {"kind": "libsvm", "path": "wide"}, "shards": 3, "weights": "samples"}
    problem = make_problem(5, NON_IID_LOGISTIC | options)
    x = append_bias_column(problem.data.train.x.toarray())
    assert_matches_logistic_reference(problem, x, *compute_reference_shards(problem, 5, "samples"))


@pytest.mark.parametrize("partition", ["iid", "by_label", DIRICHLET])
def test_one_shard_per_worker_equals_default(partition):
    workload = {"kind": "softmax", "data": "digits", "partition": partition}
    expected = make_problem(7, workload).shards
    actual = make_problem(7, workload | {"shards": 7}).shards
    np.testing.assert_array_equal(actual.row_shard_indices, expected.row_shard_indices)


@pytest.mark.parametrize(
    ("worker_count", "options", "group_options", "code", "mentions"),
    [
        (2, {"shards": 3}, {}, "unused_shards", ["workload.shards"]),
        (
            2,
            {"shards": 2},
            {"sites": ["big", "small"]},
            "conflicting_keys",
            ["workload.shards", "sites"],
        ),
        (20, {"shards": 11}, {}, "too_few_rows", ["`shards`", " 11", " 10 "]),
        (20, {}, {}, "too_few_rows", ["`workload.shards`", "20 ", " 10 "]),
    ],
)
def test_invalid_shard_count_is_rejected(
    two_site_table, worker_count, options, group_options, code, mentions
):
    scenario = make_scenario(worker_count, TWO_SITE_WORKLOAD | options, **group_options)
    with raises_error(code, mentions=mentions):
        des.run(scenario, out="out", jobs=1)
