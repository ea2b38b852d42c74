"""Local training, against equivalent algorithms and closed-form results."""

import numpy as np
import pytest

from tests.helpers import RANDOM_WORKERS, make_constant_workers, simulate

NOISY_QUADRATIC = {"kind": "quadratic", "dim": 3, "noise": 0.5}
SINGLE_WORKER = {"one": {"compute": {"kind": "exponential", "mean": 1}}}
FIVE_STEPS = {"local_steps": 5}
STEP_SIZE = 0.02

CURVATURES = [1, 4, 9]
CENTERS = [4, -3, 1]
THREE_QUADRATICS = {"kind": "quadratic", "curvatures": CURVATURES, "centers": CENTERS, "start": 5}
OPTIMUM = np.average(CENTERS, weights=CURVATURES)


def train(algorithm, workers, update_count=20, workload=NOISY_QUADRATIC):
    return simulate(
        workers=workers,
        workload=workload,
        algorithm=algorithm,
        step_size=STEP_SIZE,
        stop={"updates": update_count},
    )


def assert_same_model_and_duration(actual, expected):
    assert actual.run["loss"] < 0.99 * actual.metrics["loss"][0]
    np.testing.assert_allclose(actual.w, expected.w, rtol=0, atol=1e-12)
    assert actual.run["ended_at"] == pytest.approx(expected.run["ended_at"], abs=1e-6)


@pytest.mark.parametrize("kind", ["sync", "asgd", "dude"])
def test_local_steps_of_single_worker_equal_server_steps(kind):
    actual = train({"kind": kind} | FIVE_STEPS, SINGLE_WORKER, update_count=20)
    expected = train(kind, SINGLE_WORKER, update_count=100)
    assert_same_model_and_duration(actual, expected)


@pytest.mark.parametrize(
    ("algorithm", "equivalent", "workers"),
    [
        ("fedavg", "sync", RANDOM_WORKERS),
        (
            {"kind": "fedprox", "proximal": 0} | FIVE_STEPS,
            {"kind": "fedavg"} | FIVE_STEPS,
            RANDOM_WORKERS,
        ),
        ({"kind": "fedprox", "local_steps": 1}, "fedavg", RANDOM_WORKERS),
        (
            {"kind": "diloco", "local_optimizer": "sgd", "server_rate": 1, "momentum": 0}
            | FIVE_STEPS,
            {"kind": "sync"} | FIVE_STEPS,
            RANDOM_WORKERS,
        ),
        ({"kind": "async_diloco"} | FIVE_STEPS, {"kind": "diloco"} | FIVE_STEPS, SINGLE_WORKER),
        ({"kind": "dc_asgd", "compensation": 0}, "asgd", RANDOM_WORKERS),
    ],
)
def test_special_case_equals_other_algorithm(algorithm, equivalent, workers):
    assert_same_model_and_duration(train(algorithm, workers), train(equivalent, workers))


def test_fedavg_with_one_step_on_equal_shards_equals_sync():
    workers = make_constant_workers(1, 2, 3)
    workload = {
        "kind": "softmax",
        "data": "digits",
        "dtype": "float64",
        "gap": False,
        "test_fraction": 0,
    }
    fedavg = train(
        {"kind": "fedavg", "local_steps": 1}, workers, workload=workload | {"weights": "samples"}
    )
    assert fedavg.workers["samples"].nunique() == 1
    assert_same_model_and_duration(fedavg, train("sync", workers, workload=workload))


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}])
def test_scaffold_converges_to_optimum(options):
    algorithm = {"kind": "scaffold"} | FIVE_STEPS | options
    result = train(algorithm, make_constant_workers(1, 2, 3), 300, THREE_QUADRATICS)
    assert result.w[0] == pytest.approx(OPTIMUM, abs=1e-10)


def test_fedavg_converges_to_biased_fixed_point():
    algorithm = {"kind": "fedavg"} | FIVE_STEPS
    result = train(algorithm, make_constant_workers(1, 2, 3), 300, THREE_QUADRATICS)
    # The fraction of the distance to its center that each worker covers in one job.
    contractions = 1 - (1 - STEP_SIZE * np.array(CURVATURES)) ** 5
    assert result.w[0] == pytest.approx(np.average(CENTERS, weights=contractions), abs=1e-10)
    assert abs(result.w[0] - OPTIMUM) > 0.01


@pytest.mark.parametrize("local_steps", [1, 10, 100])
def test_loss_of_single_worker_at_fixed_time_is_independent_of_local_steps(local_steps):
    result = simulate(
        workers=make_constant_workers(1),
        workload={"kind": "quadratic", "centers": [1], "start": 0},
        algorithm={"kind": "sync", "local_steps": local_steps},
        step_size=0.01,
        stop={"time": 200},
    )
    assert result.run["loss"] == pytest.approx(0.99**400 / 2, rel=1e-10)


@pytest.mark.parametrize(("local_steps", "expected"), [(1, 0.56), (100, 0.94)])
def test_utilization_rises_as_jitter_averages_over_local_steps(local_steps, expected):
    # The slowest of 32 workers is 2.07 standard deviations above the mean, and a sum of 100 steps
    # has a relative deviation of 3%, so the utilization is 1 / 1.062.
    result = simulate(
        workers={"all": {"count": 32, "compute": {"kind": "lognormal", "mean": 1, "std": 0.3}}},
        algorithm={"kind": "sync", "local_steps": local_steps},
        stop={"updates": 300},
    )
    utilization = result.workers["compute_time"].mean() / result.run["ended_at"]
    assert utilization == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("kind", ["diloco", "async_diloco"])
def test_diloco_defaults_to_500_local_steps(kind):
    result = simulate(workers=make_constant_workers(1), algorithm=kind, stop={"updates": 1})
    assert result.run["ended_at"] == 500


def test_local_step_uses_schedule_factor_from_time_of_sending():
    # The jobs are sent at progress 0 and 1/2, so they remove half of w = 8, and then a quarter.
    result = simulate(
        workers=make_constant_workers(1),
        workload={"kind": "quadratic", "centers": [0], "start": 8},
        algorithm={"kind": "fedasync", "mixing": 1},
        optimizer={"schedule": "linear"},
        step_size=0.5,
        stop={"time": 2},
    )
    assert result.w[0] == 3
