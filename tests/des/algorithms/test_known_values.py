"""Published results, independently computed results, and equivalences between algorithms."""

import numpy as np
import pytest

from tests.helpers import RANDOM_WORKERS, TWO_QUADRATICS, make_constant_workers, simulate


@pytest.mark.parametrize("mode", ["plain", "compiled"])
@pytest.mark.parametrize(
    ("algorithm", "expected", "digit_count"),
    [
        ("rescaled", [2.3922, 0.9808, 0.2174, -0.6699], 4),
        ("asgd", [1.7440, 0.8166, 0.5531, 0.4485], 4),
        ("dude", [0.722335, -0.349773, -0.594369, -0.666664], 6),
    ],
)
def test_trajectory_on_two_quadratics(algorithm, expected, digit_count, mode):
    scenario = {
        "workers": make_constant_workers(1, 2),
        "workload": TWO_QUADRATICS,
        "algorithm": algorithm,
        "step_size": 0.01,
    }
    results = [simulate(mode, **scenario, stop={"time": time}) for time in (30, 60, 90, 300)]
    assert [round(result.w[0], digit_count) for result in results] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [("asgd", 116_250), ("ringleader", 12_492), ("malenia", 1_875), ("sync", 1_875)],
)
def test_update_count_with_constant_compute_times(algorithm, expected):
    workers = make_constant_workers(1, 1, 2, 2, 4, 4, 8, 8, 16, 16)
    result = simulate(workers=workers, algorithm=algorithm, stop={"time": 30_000})
    assert result.run["updates"] == expected
    if algorithm == "ringleader":
        assert result.events["staleness"].max() <= 2 * 10 - 2  # its bound of 2n − 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "expected"), [("dude", 780_000), ("ringleader", 98_300), ("malenia", 1_738)]
)
def test_update_count_in_ringleader_paper_experiment(algorithm, expected):
    worker_range = {"from": 1, "to": 100}
    compute = {"kind": "half_normal", "scale": worker_range | {"power": 0.5}, "shift": worker_range}
    workers = {"all": {"count": 100, "compute": compute}}
    result = simulate(workers=workers, algorithm=algorithm, stop={"time": 40_000})
    # The expected counts are for 200,000 s, and the rate of updates is stationary.
    assert 5 * result.run["updates"] == pytest.approx(expected, rel=0.03)


def compute_final_model(algorithm, workers):
    result = simulate(
        workers=workers,
        algorithm=algorithm,
        workload={"kind": "quadratic", "dim": 4, "noise": 1},
        step_size=0.05,
        stop={"updates": 40},
    )
    assert result.run["stop_reason"] == "updates"
    assert result.w.all()  # every element has moved from its initial 0
    return result.w


@pytest.mark.parametrize(
    ("algorithm", "equivalent", "workers"),
    [
        ({"kind": "dude", "wait_for": 5}, "sync", RANDOM_WORKERS),
        ("malenia", "sync", make_constant_workers(2, 2, 2)),
        ({"kind": "fedbuff", "buffer": 1}, "asgd", RANDOM_WORKERS),
        ({"kind": "ringmaster", "threshold": 10**9}, "asgd", RANDOM_WORKERS),
        ({"kind": "sync", "transport": "ring"}, "sync", RANDOM_WORKERS),
        ({"kind": "dude", "max_age": 10**6}, "dude", RANDOM_WORKERS),
        ({"kind": "dude", "max_age": 0, "start": "zeros"}, "asgd", RANDOM_WORKERS),
    ],
)
def test_special_case_equals_other_algorithm(algorithm, equivalent, workers):
    actual = compute_final_model(algorithm, workers)
    expected = compute_final_model(equivalent, workers)
    np.testing.assert_allclose(actual, expected, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("heterogeneity", [1, 1e2, 1e4, 1e6])
def test_dude_reaches_optimum_where_asgd_is_biased(heterogeneity):
    centers = heterogeneity * np.array([3.0, -1.0, -2.0]) + 1
    compute_times = np.array([1, 2, 8])
    scenario = {
        "workers": make_constant_workers(*compute_times),
        "workload": {"kind": "quadratic", "centers": centers.tolist()},
        "step_size": 0.005,
        "stop": {"updates": 8000},
    }
    dude = simulate(**scenario, algorithm="dude")
    assert dude.w[0] == pytest.approx(1, abs=1e-12 + 1e-13 * heterogeneity)
    asgd = simulate(**scenario, algorithm="asgd")
    speed_weighted_center = np.average(centers, weights=1 / compute_times)
    assert asgd.w[0] == pytest.approx(speed_weighted_center, rel=0.02)


@pytest.mark.slow
def test_dude_noise_floor_is_inversely_proportional_to_worker_count():
    """With a small step size of rate / n, the stationary E‖w − w*‖² is rate·σ²/(2n)."""
    rate = 0.05
    scaled_errors = []
    for worker_count in (2, 8, 32):
        result = simulate(
            "compiled",
            workers=make_constant_workers(*[1] * worker_count),
            workload={"kind": "quadratic", "dim": 50, "condition": 1, "noise": 1},
            step_size=rate / worker_count,
            stop={"time": 2000},
            evaluate={"points": 100},
        )
        squared_error = 2 * result.metrics["gap"][20:].mean()
        scaled_errors.append(squared_error * worker_count)
    np.testing.assert_allclose(scaled_errors, rate / 2, rtol=0.12)
