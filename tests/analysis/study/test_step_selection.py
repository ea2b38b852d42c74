"""Selection of each setting's best step size."""

import pandas as pd
import pytest

import analysis
from tests.analysis.helpers import get_only_row
from tests.analysis.result_builders import (
    INF,
    TARGET,
    make_grid_runs,
    make_results,
    make_run,
    make_seed_runs,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("losses", "expected_step_size", "expected_edge"),
    [
        ({0.1: [0.1, 0.9], 0.2: [0.4, 0.4], 0.4: [0.9, 0.1]}, 0.2, None),  # One for all seeds.
        ({0.1: [0.5, 0.5], 0.2: [0.4, 0.4], 0.4: [0.01, INF]}, 0.2, None),
        ({0.1: [0.5, 0.5], 0.2: [0.4, 0.4]}, 0.2, "largest"),
        ({0.1: [0.3, 0.3], 0.2: [0.4, 0.4]}, 0.1, "smallest"),
        ({0.1: [INF, INF], 0.2: [0.1, INF]}, 0.2, "largest"),
        ({0.1: [0.5, 0.5], 0.2: [0.1]}, 0.1, None),  # Only those with all seeds are eligible.
        ({0.1: [0.4, 0.6], 0.2: [0.4, 0.6]}, 0.1, None),  # A tie is not an edge.
        ({0.1: [INF, INF], 0.2: [INF, INF]}, 0.1, "smallest"),
    ],
)
def test_best_step_size_and_grid_edge(losses, expected_step_size, expected_edge):
    results = make_results(make_grid_runs("dude", losses))
    row = get_only_row(analysis.step_sizes(results).query("best"))
    assert row.step_size == expected_step_size
    assert (None if pd.isna(row.grid_edge) else row.grid_edge) == expected_edge
    assert set(analysis.best_runs(results).step_size) == {expected_step_size}


def test_grid_edge_is_per_algorithm():
    runs = make_grid_runs("dude", {0.1: [0.5], 0.2: [0.4]})
    runs += make_grid_runs("sync", {0.3: [0.3], 0.9: [0.9]})
    assert list(analysis.summary(make_results(runs)).grid_edge) == ["largest", "smallest"]


def test_theory_step_sizes_form_one_candidate():
    runs = make_seed_runs("dude", step_size=[0.01, 0.03], loss=[0.1, 0.3], theory_step=True)
    runs += make_grid_runs("dude", {0.1: [0.4, 0.4], 0.2: [0.5, 0.5]})
    table = analysis.step_sizes(make_results(runs))
    row = get_only_row(table.query("best"))
    assert len(table) == 3
    assert (row.seeds, row.step_size, row.loss, row.grid_edge) == (2, 0.02, 0.2, "smallest")


def test_tuning_rule_selects_by_loss_or_by_time():
    runs = [
        make_run(step_size=0.1, drop_time=50, loss=0.1),
        make_run(step_size=0.2, drop_time=10, loss=0.4),
    ]

    def select_step_size(scenario_rule, **options):
        results = make_results(runs, target=TARGET, tune=scenario_rule)
        return get_only_row(analysis.summary(results, **options)).step_size

    assert select_step_size("loss") == 0.1
    assert select_step_size("time_to_target") == 0.2
    assert select_step_size(None) == 0.2
    assert select_step_size(None, tune="loss") == 0.1
