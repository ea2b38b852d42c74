"""End-to-end training of the built-in models, on synthetic and on public data."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegression

import des
from tests.helpers import RANDOM_WORKERS, ROOT, make_constant_workers, simulate


@pytest.mark.slow
def test_logistic_regression_on_a9a_reaches_scikit_learn_optimum(real_data_directory):
    features, y = load_svmlight_file(real_data_directory / "a9a")
    x = np.c_[features.toarray(), np.ones(len(y))]
    l2 = 1e-3
    reference = LogisticRegression(alpha=l2 * len(y), fit_intercept=False, tol=1e-10, max_iter=999)

    def compute_loss(w):
        return np.logaddexp(0, -y * (x @ w)).mean() + l2 / 2 * w @ w

    min_loss = compute_loss(reference.fit(x, y).coef_[0])
    result = simulate(
        "compiled",
        workers=RANDOM_WORKERS,
        workload={
            "kind": "logistic",
            "data": {"kind": "libsvm", "path": real_data_directory / "a9a"},
            "l2": l2,
            "test_fraction": 0,
        },
        optimizer={"schedule": "linear"},
        step_size=0.05,
        stop={"updates": 30_000},
        evaluate={"points": 1},
    )
    assert 0 < compute_loss(result.w) - min_loss < 1e-3
    assert result.run["loss"] - result.run["gap"] == pytest.approx(min_loss, abs=1e-5)


def test_optimum_weights_workers_equally(working_directory):
    # Two sites have 1 and 3 rows, with targets 0 and 4. The feature is constant, so the optimal
    # prediction is 2.
    (working_directory / "table.csv").write_text("site,x,y\na,1,0\nb,1,4\nb,1,4\nb,1,4\n")
    result = simulate(
        workers=make_constant_workers(1, 3),
        workload={
            "kind": "linear",
            "data": {"kind": "table", "path": "table.csv", "label": "y"},
            "partition": {"kind": "by_column", "column": "site"},
            "test_fraction": 0,
        },
        step_size=0.05,
        stop={"updates": 500},
    )
    assert result.metrics.loc[0, ["loss", "gap"]].tolist() == pytest.approx([4, 2])
    assert result.run["loss"] == pytest.approx(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_name", "kind", "table_options", "min_accuracy"),
    [
        ("a1a", "logistic", {}, 0.78),
        ("a9a", "logistic", {}, 0.83),
        ("w8a", "logistic", {}, 0.97),
        ("mushrooms", "logistic", {}, 0.98),
        ("penguins.csv", "softmax", {"label": "species"}, 0.95),
        ("heart_disease.csv", "mlp", {"label": "num", "drop": ["id"]}, 0.5),
    ],
)
def test_public_dataset_trains_without_preprocessing(
    real_data_directory, file_name, kind, table_options, min_accuracy
):
    data = {"kind": "table" if table_options else "libsvm", "path": real_data_directory / file_name}
    workload = {"kind": kind, "data": data | table_options}
    if kind != "mlp":
        workload["gap"] = False
    result = simulate(
        workers=RANDOM_WORKERS,
        workload=workload,
        step_size=0.1,
        stop={"updates": 1000},
        evaluate={"points": 1},
    )
    assert result.run["test_accuracy"] > min_accuracy
    assert result.run["loss"] < 0.7 * result.metrics["loss"][0]


def test_hospitals_scenario_reports_per_site_metrics(real_data_directory, working_directory):
    overrides = {
        "workload.data.path": real_data_directory / "heart_disease.csv",
        "replicates": 1,
        "stop.time": 300,
        "step_size": 0.03,
        "algorithm": "dude",
    }
    results = des.run(des.Scenario.load(ROOT / "scenarios/hospitals.yaml", overrides), "out")
    sites = results.worker_metrics.merge(results.workers).set_index("site")
    row_counts = pd.read_csv(real_data_directory / "heart_disease.csv")["dataset"].value_counts()
    assert (sites["samples"] == (row_counts - (0.2 * row_counts).round())[sites.index]).all()
    assert sites["jobs"].idxmin() == "Switzerland"
    assert (sites["test_accuracy"] > 0.6).all()
    test_row_counts = row_counts - sites["samples"]
    pooled_accuracy = (sites["test_accuracy"] * test_row_counts).sum() / test_row_counts.sum()
    assert pooled_accuracy == pytest.approx(results.runs["test_accuracy"][0])


def test_shard_smaller_than_batch_size_trains(working_directory):
    np.savez("data.npz", x=np.eye(3), y=np.arange(3))
    result = simulate(
        workers=make_constant_workers(1, 1, 1),
        workload={
            "kind": "softmax",
            "data": {"kind": "npz", "path": "data.npz"},
            "test_fraction": 0,
            "batch_size": 64,
        },
        step_size=1,
        stop={"updates": 99},
    )
    assert result.run["loss"] < 0.1


def test_mlp_regression_fits_nonlinear_function(working_directory):
    x = np.random.default_rng(0).uniform(-2, 2, (400, 1))
    np.savez("data.npz", x=x, y=np.abs(x))
    result = simulate(
        workers=make_constant_workers(1, 2, 3),
        workload={
            "kind": "mlp",
            "hidden": 8,
            "task": "regression",
            "data": {"kind": "npz", "path": "data.npz"},
            "test_fraction": 0,
        },
        step_size=0.05,
        stop={"updates": 1500},
    )
    w = result.w
    predictions = np.maximum(x * w[:8] + w[8:16], 0) @ w[16:24] + w[24]
    expected_loss = np.mean((predictions - np.abs(x[:, 0])) ** 2) / 2
    assert result.run["loss"] == pytest.approx(expected_loss, rel=0.02)
    assert result.run["loss"] < np.abs(x).var() / 100
