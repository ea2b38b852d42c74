"""The empirical checks of DuDe's lemmas and theorem."""

import numpy as np
import pytest

from des.theory.bounds import (
    MeasuredRun,
    NormSeries,
    check_bounds,
    compute_bound_sides,
    measure_run,
    validate_theory_assumptions,
)
from des.theory.step_size import TheoremConstants
from tests.helpers import RANDOM_WORKERS, build_config, load_data, raises_error


def build_theory_config(**overrides):
    scenario = {
        "workers": RANDOM_WORKERS,
        "workload": "quadratic",
        "step_size": 0.01,
        "stop": {"updates": 50},
    }
    return build_config(scenario | overrides)


def run_checks(workload, update_count, step_size="theory", seed_count=3):
    """Return the check of each statement, by name."""
    config = build_theory_config(
        workload=workload, step_size=step_size, stop={"updates": update_count}
    )
    runs = [measure_run(config, seed, load_data(config), step_size) for seed in range(seed_count)]
    return {check.name: check for check in check_bounds(runs)}


def test_right_sides_match_worked_example():
    constants = TheoremConstants(
        worker_count=2,
        smoothness=2,
        variance=4,
        initial_gap=3,
        tau_max=2,
        update_count=3,
        has_additive_noise=True,
    )
    series = NormSeries(
        noise_sq=None,
        drift_sq=None,
        direction_sq=None,
        exact_direction_sq=np.array([1.0, 2, 4]),
        gradient_sq=np.array([8.0, 8, 16]),
        inner_product=None,
    )
    sides = compute_bound_sides(MeasuredRun(constants, 0.5, series))
    bounds = {name: right for name, (_, right) in sides.items()}
    # At the third update, `exact_direction_sq` sums to 6 over the last τ updates and to 7 over the
    # last 2τ, and `gradient_sq` sums to 24 over the last τ.
    assert bounds["Lemma S.1"] == 2
    assert bounds["Lemma S.2"][2] == 4 + 6
    assert bounds["Lemma S.3"][2] == 68 + 64 + 96
    assert bounds["Proposition 1"][2] == 2 - 48 - 12 + 2 - 84
    assert bounds["Theorem 1"] == 64 + 512 + 1024


@pytest.mark.slow
def test_bounds_hold_and_lemma_s1_is_equality_under_additive_noise():
    checks = run_checks({"kind": "quadratic", "noise": 2, "heterogeneity": 100}, 2000)
    assert all(check.is_satisfied and check.is_applicable for check in checks.values())
    lemma = checks["Lemma S.1"]
    assert lemma.relation == "="
    assert lemma.bound == pytest.approx(4 / 5)  # σ²/n
    assert lemma.measured == pytest.approx(4 / 5, rel=0.04)
    assert not lemma._replace(measured=1.0).is_satisfied


def test_bounds_hold_for_softmax_regression():
    checks = run_checks({"kind": "softmax", "data": "digits", "l2": 0.1}, 150, seed_count=2)
    assert len(checks) == 5
    assert all(check.is_satisfied and check.measured > 0 for check in checks.values())


def test_large_step_size_makes_conditional_statements_inapplicable():
    checks = run_checks({"kind": "quadratic", "noise": 1}, 300, step_size=0.02)
    inapplicable = [name for name, check in checks.items() if not check.is_applicable]
    assert inapplicable == ["Proposition 1", "Theorem 1"]


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"workload": {"kind": "mlp", "data": "digits"}}, "workload"),
        ({"optimizer": "adam"}, "optimizer"),
        (
            {"workload": {"kind": "softmax", "data": "digits", "weights": "samples"}},
            "workload.weights",
        ),
    ],
)
def test_scenario_outside_assumptions_is_rejected(overrides, key):
    with raises_error("theory_not_applicable", key=key):
        validate_theory_assumptions(build_theory_config(**overrides))


@pytest.mark.parametrize(
    ("overrides", "step_size", "code"),
    [
        ({"stop": {"time": "1us"}}, 0.01, "no_updates"),
        ({"stop": {"updates": 500}}, 1e9, "diverged"),
        (
            {"workers": {"all": {"count": 2, "compute": 1, "joins_at": [0, 5]}}},
            0.01,
            "missing_first_gradient",
        ),
    ],
)
def test_unmeasurable_run_is_rejected(overrides, step_size, code):
    with raises_error(code):
        measure_run(build_theory_config(**overrides), 1, None, step_size)
