"""Winners and verdicts. The tests use the released strings, not the members of `Verdict`."""

import pandas as pd
import pytest

import analysis
from tests.analysis.helpers import get_messages, get_only_row
from tests.analysis.result_builders import (
    INF,
    NAN,
    TARGET,
    add_diverging_neighbors,
    make_failed_run,
    make_results,
    make_run,
    make_seed_runs,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dude_times", "sync_times", "verdict"),
    [
        ([10, 40, 70], [12, 49, 85], "clear"),  # The ranges overlap, but every pair agrees.
        ([10, 20, 30], [15, 19, 40], "within the interval"),
        ([10, 10], [90, 90], "too few seeds"),
        ([10, 10, 10], [10, 10, 10], "within the resolution"),
    ],
)
def test_verdict_on_time_to_target(dude_times, sync_times, verdict):
    runs = make_seed_runs("dude", drop_time=dude_times)
    runs += make_seed_runs("sync", drop_time=sync_times)
    results = make_results(add_diverging_neighbors(runs), target=TARGET)
    row = get_only_row(analysis.winners(results))
    assert (row.leader, row.runner_up, row.verdict) == ("dude", "sync", verdict)
    assert (None if pd.isna(row.winner) else row.winner) == ("dude" if verdict == "clear" else None)
    assert ("no_winner" in get_messages(results)) == (verdict != "clear")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sync_losses", "verdict"),
    [
        ([0.21, 0.41, 0.611], "clear"),
        ([0.19, 0.41, 0.7], "within the interval"),
        ([0.2 + 1e-9, 0.4 + 1e-9, 0.6 + 1e-9], "tie"),
        ([INF, INF, INF], "untuned"),  # A smaller step size might not diverge.
        ([0.1, 0.3, INF], "within the interval"),
    ],
)
def test_verdict_on_final_loss(sync_losses, verdict):
    runs = make_seed_runs("dude", loss=[0.2, 0.4, 0.6]) + make_seed_runs("sync", loss=sync_losses)
    row = get_only_row(analysis.winners(make_results(add_diverging_neighbors(runs))))
    assert (row.leader, row.verdict) == ("dude", verdict)


def test_winner_must_beat_every_selected_algorithm():
    runs = make_seed_runs("a", loss=[0.2] * 3)
    runs += make_seed_runs("b", loss=[0.21] * 3)
    runs += make_seed_runs("c", loss=[0.1, 0.3, 0.9])
    results = make_results(add_diverging_neighbors(runs))
    assert get_only_row(analysis.winners(results)).verdict == "within the interval"
    assert get_only_row(analysis.winners(results, where={"algorithm": ["a", "b"]})).winner == "a"


def test_higher_accuracy_wins():
    runs = make_seed_runs("a", test_accuracy=[0.7] * 3)
    runs += make_seed_runs("b", test_accuracy=[0.8] * 3)
    results = make_results(add_diverging_neighbors(runs))
    assert get_only_row(analysis.winners(results, "test_accuracy")).winner == "b"


@pytest.mark.slow
def test_insufficient_evidence_gives_no_winner():
    fast_runs = make_seed_runs("dude", drop_time=[10] * 3)
    missing_runs = make_seed_runs("sync", loss=[0.9] * 3)
    coarse_runs = make_seed_runs("sync", curve=[{0: 1.0, 50: 0.5}] * 3)
    cases = [
        ("clear", fast_runs + missing_runs, True),
        ("unfinished study", fast_runs + missing_runs, False),
        ("within the resolution", fast_runs + coarse_runs, True),
        ("missing values", [*fast_runs, *missing_runs[:2], make_failed_run("sync", 3)], True),
        ("none got there", missing_runs + make_seed_runs("asgd", loss=[0.8] * 3), True),
        ("no rival", fast_runs, True),
    ]
    for expected, runs, is_complete in cases:
        results = make_results(
            add_diverging_neighbors(runs), target=TARGET, is_complete=is_complete
        )
        assert get_only_row(analysis.winners(results)).verdict == expected


@pytest.mark.slow
@pytest.mark.parametrize("case_count", [1, 4])
def test_equal_times_tie_only_at_zero_resolution(case_count):
    def evaluate_curve(curve):
        runs = [
            make_run(label, curve=curve, k=k)
            for label in ("dude", "sync")
            for k in range(case_count)
        ]
        results = make_results(add_diverging_neighbors(runs), varied=["k"], target=TARGET)
        return list(analysis.winners(results).verdict), get_messages(results)["no_winner"]

    verdicts, message = evaluate_curve({0: 1.0, 50: 0.5})
    assert verdicts == ["within the resolution"] * case_count
    assert "`evaluate.points`" in message
    # A summary of many cases does not credit either algorithm with a lead.
    assert ("dude" in message) == (case_count == 1)

    verdicts, message = evaluate_curve({0: 0.5, 50: 0.5})
    assert verdicts == ["tie"] * case_count
    assert "`evaluate.points`" not in message
    assert ("tie: 4" in message) == (case_count == 4)


def test_gap_decides_if_the_optimal_loss_is_large():
    runs = make_seed_runs("dude", loss=[1e6 + 0.1] * 3, gap=0.1)
    runs += make_seed_runs("sync", loss=[1e6 + 0.2] * 3, gap=0.2)
    runs = add_diverging_neighbors(runs)
    results = make_results([run | {"gap": NAN} if run["loss"] == INF else run for run in runs])
    for metric in (None, "loss"):
        assert analysis.winners(results, metric).winner[0] == "dude"
    assert "gap" in get_messages(results)["winner"]
