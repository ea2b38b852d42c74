"""Speed-ups and crossovers."""

import re

import pytest
from pytest import approx

import analysis
from tests.analysis.helpers import get_messages, get_only_row
from tests.analysis.result_builders import (
    INF,
    NAN,
    TARGET,
    add_diverging_neighbors,
    make_results,
    make_run,
    make_seed_runs,
)

T_QUANTILE_3_SEEDS = 4.3027


def compute_speedups(runs, baseline=None, varied=()):
    table = analysis.speedup(make_results(runs, varied=varied, target=TARGET), baseline)
    return table.set_index("algorithm")[["speedup", "speedup_low", "speedup_high"]]


def test_speedup_is_a_geometric_mean_paired_by_seed():
    runs = make_seed_runs("dude", drop_time=[10, 20, 5])
    runs += reversed(make_seed_runs("sync", drop_time=[20, 80, 40]))
    factor = 2 ** (T_QUANTILE_3_SEEDS / 3**0.5)  # The ratios are 2, 4 and 8.
    table = compute_speedups(runs)
    assert list(table.loc["dude"]) == approx([4, 4 / factor, 4 * factor], rel=1e-4)
    assert list(table.loc["sync"]) == [1, 1, 1]


def test_censored_time_makes_the_speedup_a_one_sided_bound():
    runs = make_seed_runs("dude", drop_time=[25, 25, 25])
    runs += make_seed_runs("sync", drop_time=[100, 100, 100], loss=[0.5, 0.9, 0.9])
    runs += make_seed_runs("asgd", loss=[0.9] * 3)
    table = compute_speedups(runs)
    assert list(table.loc["dude"]) == approx([NAN, 4, INF], nan_ok=True)
    assert table.loc["asgd"].isna().all()
    assert list(compute_speedups(runs, "dude").loc["sync"]) == approx([NAN, 0, 0.25], nan_ok=True)


def test_diverged_run_is_censored_at_the_longest_duration():
    runs = [make_run("dude", drop_time=25), make_run("sync", curve={0: 1.0, 1: INF})]
    assert compute_speedups(runs).loc["dude", "speedup_low"] == approx(4)


@pytest.mark.parametrize("baseline", [{"n": 1}, "n=1"])
def test_baseline_may_be_a_value_of_a_varied_key(baseline):
    times = {("dude", 1): 80, ("dude", 4): 40, ("sync", 1): 90, ("sync", 4): 30}
    runs = [make_run(label, n=float(n), drop_time=time) for (label, n), time in times.items()]
    assert list(compute_speedups(runs, baseline, varied=["n"]).speedup) == approx([1, 1, 2, 3])


def test_timing_only_speedup_compares_throughput():
    runs = [
        make_run("a", loss=NAN, step_size=NAN, gradients=50),
        make_run("b", loss=NAN, step_size=NAN, gradients=150),
    ]
    assert list(analysis.speedup(make_results(runs, workload=None)).speedup) == approx([1, 3])


def test_crossover_is_interpolated_on_a_log_scale():
    runs = []
    # The speed-ups are 1/2, 4 and 8.
    for slowdown, dude_time, sync_time in [(1.0, 40, 20), (4.0, 20, 80), (16.0, 10, 80)]:
        runs += make_seed_runs("dude", drop_time=[dude_time] * 3, slowdown=slowdown)
        runs += make_seed_runs("sync", drop_time=[sync_time] * 3, slowdown=slowdown)
    results = make_results(add_diverging_neighbors(runs), varied=["slowdown"], target=TARGET)
    row = get_only_row(analysis.crossovers(results, "slowdown"))
    assert list(row) == ["dude", 1, 4, approx(4 ** (1 / 3)), True, True]
    assert re.search(r"dude.*sync.*slowdown = 1\D+4", get_messages(results)["crossover"])


def test_only_significant_points_bracket_a_clear_crossover():
    dude_times = {1.0: [40] * 3, 2.0: [15, 20, 30], 3.0: [10] * 3, 4.0: [15, 20, 30]}
    runs = []
    for k, times in dude_times.items():
        runs += make_seed_runs("dude", drop_time=times, k=k)
        runs += make_seed_runs("sync", drop_time=[20] * 3, k=k)
    table = analysis.crossovers(make_results(runs, varied=["k"], target=TARGET), "k")
    rows = table[["before", "after", "overtakes", "clear"]].to_numpy().tolist()
    assert rows == [[1, 3, True, True], [3, 4, False, False]]
