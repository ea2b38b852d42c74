"""Means over seeds never drop a run, whatever its outcome."""

import numpy as np

import analysis
from tests.analysis.helpers import get_only_row
from tests.analysis.result_builders import (
    INF,
    TARGET,
    make_failed_run,
    make_results,
    make_run,
    make_seed_runs,
)


def test_diverged_seed_makes_the_mean_infinite():
    runs = make_seed_runs("dude", loss=[0.1, 0.2, INF], test_accuracy=[0.9, 0.8, 0.1])
    row = get_only_row(analysis.summary(make_results(runs)))
    assert (row.seeds, row.diverged, row.loss) == (3, 1, INF)
    assert np.isnan(row.test_accuracy)
    assert np.isnan(row.loss_high)


def test_failed_seed_makes_the_means_null():
    runs = [make_run(drop_time=5), make_failed_run(seed=2)]
    row = get_only_row(analysis.summary(make_results(runs, target=TARGET)))
    assert (row.seeds, row.failed, row.reached) == (2, 1, 1)
    assert row[["loss", "time_to_target", "throughput"]].isna().all()


def test_seed_that_misses_the_target_makes_the_time_infinite():
    runs = make_seed_runs("dude", drop_time=[10, 20, 30], loss=[0.5, 0.5, 0.6])
    # A saved scenario has every key of `target`, with None for those that are not set.
    target = TARGET | {"gap": None, "test_accuracy": None}
    row = get_only_row(analysis.time_to_target(make_results(runs, target=target)))
    assert (row.seeds, row.reached, row.time_to_target) == (3, 2, INF)
