"""Confidence intervals over seeds, against Student's t and against their nominal coverage."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import analysis
from tests.analysis.helpers import get_only_row
from tests.analysis.result_builders import NAN, TARGET, make_results, make_run, make_seed_runs

T_QUANTILE_3_SEEDS = 4.3027


def test_interval_is_students_t():
    runs = make_seed_runs("dude", loss=[0.1, 0.2, 0.3], test_accuracy=[0.9, 0.8, 0.7])
    row = get_only_row(analysis.summary(make_results(runs)))
    margin = T_QUANTILE_3_SEEDS * 0.1 / 3**0.5
    expected = approx([0.2, 0.2 - margin, 0.2 + margin, 0.8], abs=1e-4)
    assert list(row[["loss", "loss_low", "loss_high", "test_accuracy"]]) == expected


def test_single_seed_has_no_interval():
    row = get_only_row(analysis.summary(make_results([make_run(loss=0.25)])))
    assert row.loss == 0.25
    assert np.isnan(row.loss_low)
    assert pd.isna(row.grid_edge)


@pytest.mark.slow
def test_intervals_have_95_percent_coverage():
    case_count = 2000
    seed_count = 4
    rng = np.random.default_rng(0)
    keys = pd.MultiIndex.from_product(
        [np.arange(float(case_count)), ["dude", "sync"], range(seed_count)]
    )
    results = make_results([make_run(k=0.0)], varied=["k"], target=TARGET)
    runs = results.runs.iloc[[0] * len(keys)].reset_index(drop=True)
    runs[["k", "algorithm", "seed"]] = keys.to_frame(index=False)
    # Most of the noise is shared by both algorithms, and dude is twice as fast.
    shared_noise = rng.normal(0, 1, (case_count, 1, seed_count))
    noise = shared_noise + rng.normal(0, 0.2, (case_count, 2, seed_count))
    times = np.exp(noise + np.log([[1], [2]])).ravel()
    results.runs = runs.assign(run=runs.index.astype(str), loss=rng.normal(5, 1, len(runs)))
    results.metrics = pd.DataFrame(
        {"run": results.runs.run, "evaluated_at": times, "loss": 0.0, "cost": 0.0}
    )

    losses = analysis.summary(results)
    assert ((losses.loss_low < 5) & (losses.loss_high > 5)).mean() == approx(0.95, abs=0.012)
    ratios = analysis.speedup(results).query("algorithm == 'dude'")
    assert ((ratios.speedup_low < 2) & (ratios.speedup_high > 2)).mean() == approx(0.95, abs=0.015)
    results.runs["step_size"] = NAN  # Avoids the verdict `untuned`.
    false_winners = analysis.winners(results, "loss", where={"algorithm": ["dude", "sync"]}).winner
    assert false_winners.notna().mean() == approx(0.05, abs=0.015)
