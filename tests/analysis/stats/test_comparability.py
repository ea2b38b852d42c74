"""Untuned step sizes and unequal budgets prevent a winner."""

import re

import pytest

import analysis
from tests.analysis.helpers import get_messages, get_only_row
from tests.analysis.result_builders import (
    add_diverging_neighbors,
    make_grid_runs,
    make_results,
    make_seed_runs,
)

TUNING_WARNINGS = {"single_step_size", "grid_edge", "search_edge", "untuned_server_rate"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sync_losses", "columns", "code"),
    [
        ({0.1: 0.5}, {}, "single_step_size"),
        ({0.1: 0.5}, {"theory_step": True}, "single_step_size"),
        ({0.1: 0.6, 0.2: 0.5}, {}, "grid_edge"),
        ({0.1: 0.6, 0.2: 0.5, 0.4: 0.6}, {"untuned_rate": True}, "untuned_server_rate"),
        ({0.1: 0.6, 0.2: 0.5}, {"searched": True}, "search_edge"),
        ({0.1: 0.6, 0.2: 0.5, 0.4: 0.6}, {}, None),
        ({0.1: 0.6, 0.2: 0.5, 0.4: 0.5}, {}, None),
    ],
)
def test_tuning_defect_gives_verdict_untuned(sync_losses, columns, code):
    runs = add_diverging_neighbors(make_seed_runs("dude", loss=[0.1] * 3))
    grid = {step_size: [loss] * 3 for step_size, loss in sync_losses.items()}
    results = make_results(runs + make_grid_runs("sync", grid, **columns))
    row = get_only_row(analysis.winners(results))
    messages = get_messages(results)
    assert (row.leader, row.verdict) == ("dude", "untuned" if code else "clear")
    if code:
        assert TUNING_WARNINGS & messages.keys() == {code}
        assert "sync" in messages[code]
        assert "dude" not in messages[code]
        assert ("largest" in messages[code]) == code.endswith("_edge")
    else:
        assert "winner" in messages
    # Tuning does not affect the throughput.
    assert analysis.winners(results, "throughput").verdict[0] == "tie"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sync_duration", "stop_reason", "target", "verdict"),
    [
        (100.9, "updates", None, "clear"),
        (102, "updates", None, "unequal budgets"),
        (102, "updates", {"loss": 0.2}, "clear"),
        (50, "stalled", None, "clear"),
    ],
)
def test_unequal_durations_give_verdict_unequal_budgets(
    sync_duration, stop_reason, target, verdict
):
    runs = make_seed_runs("dude", loss=[0.1] * 3, drop_time=10, stop_reason="updates")
    sync_curve = {0: 1.0, sync_duration: 0.5}
    runs += make_seed_runs("sync", curve=[sync_curve] * 3, stop_reason=stop_reason)
    results = make_results(add_diverging_neighbors(runs), target=target)
    assert analysis.winners(results).verdict[0] == verdict
    messages = get_messages(results)
    if verdict == "clear":
        assert "unequal_budgets" not in messages
    else:
        assert re.search("sync 102 s.*dude 100 s", messages["unequal_budgets"])


def test_untuned_sweep_reports_no_crossover():
    losses = {("dude", 1): 0.1, ("dude", 2): 0.9, ("sync", 1): 0.5, ("sync", 2): 0.5}
    runs = []
    for (label, k), loss in losses.items():
        runs += make_seed_runs(label, loss=[loss] * 3, k=float(k))
    assert "crossover" in get_messages(make_results(add_diverging_neighbors(runs), varied=["k"]))
    assert "crossover" not in get_messages(make_results(runs, varied=["k"]))
