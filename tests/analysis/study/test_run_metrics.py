"""Per-run metrics: the time to the target, and rates."""

from pytest import approx

import analysis
from tests.analysis.helpers import get_only_row
from tests.analysis.result_builders import make_results, make_run

T_QUANTILE_2_SEEDS = 12.706


def test_time_to_target_is_the_first_passage():
    runs = [
        make_run(seed=1, curve={0: 1.0, 2: 0.6, 6: 0.3, 7: 0.9, 9: 0.2}),
        make_run(seed=2, curve={0: 1.0, 9: 0.31, 10: 0.1}),
    ]
    results = make_results(runs, target={"loss": 0.01})
    results.metrics = results.metrics[::-1]  # The table is not sorted by time.
    row = get_only_row(analysis.time_to_target(results, loss=0.3))
    assert (row.time_to_target, row.reached, row.resolution) == (8, 2, 4)
    assert row.time_to_target_high == approx(8 + T_QUANTILE_2_SEEDS * 2, abs=1e-2)


def test_accuracy_target_is_a_lower_bound():
    results = make_results([make_run(curve={0: 1.0, 1: 0.9, 2: 0.8})])
    results.metrics["test_accuracy"] = [0.1, 0.7, 0.9]
    assert get_only_row(analysis.time_to_target(results, test_accuracy=0.7)).time_to_target == 1


def test_throughput_of_stalled_run_uses_the_longest_duration():
    stalled_run = make_run("sync", curve={0: 1.0, 10: 0.9}, stop_reason="stalled", gradients=50)
    table = analysis.summary(make_results([make_run("dude", gradients=200), stalled_run]))
    assert list(table.throughput) == [2, 0.5]
    assert list(table.stalled) == [0, 1]
