"""Client sampling under `concurrency`, in algorithms with rounds."""

import math

import pytest

from tests.helpers import make_constant_workers, simulate


def test_mifa_samples_each_round_from_workers_that_are_up():
    events = simulate(
        workers=make_constant_workers(1, 2, 3, 4),
        incidents=[{"at": 100.5, "duration": 100, "workers": 0, "down": True}],
        algorithm={"kind": "mifa", "concurrency": 2, "deadline": 6},
        stop={"time": 299},
    ).events
    round_sizes = events.groupby("sent_at")["worker"].nunique().to_dict()
    assert round_sizes == dict.fromkeys(range(0, 300, 6), 2)
    assert set(events.query("101 < sent_at < 200")["worker"]) == {1, 2, 3}
    assert set(events.query("sent_at > 201")["worker"]) == {0, 1, 2, 3}


def test_sampling_is_independent_of_worker_speed():
    result = simulate(
        workers=make_constant_workers(*[1] * 10, *[10] * 10),
        algorithm={"kind": "sync", "concurrency": 4},
        stop={"updates": 1000},
    )
    used_jobs = result.workers["used_jobs"]
    assert used_jobs.sum() == 4000
    assert (used_jobs - 200).abs().max() < 50
    assert used_jobs[10:].sum() / 4000 == pytest.approx(0.5, abs=0.025)
    all_fast_probability = math.comb(10, 4) / math.comb(20, 4)
    expected_round_time = 10 - 9 * all_fast_probability
    assert result.run["ended_at"] / 1000 == pytest.approx(expected_round_time, abs=0.2)


def test_over_selection_round_time_is_order_statistic():
    result = simulate(
        workers={"phones": {"count": 100, "compute": {"kind": "exponential", "mean": 10}}},
        algorithm={"kind": "sync", "concurrency": 13, "wait_for": 10},
        stop={"updates": 500},
    )
    rounds = result.events.query("model_version < 500").groupby("model_version")["outcome"]
    assert set(rounds.size()) == {13}
    assert set(rounds.agg(lambda outcomes: sum(outcomes == "used"))) == {10}
    # The mean of the 10th smallest of 13 exponential variables.
    expected_round_time = sum(10 / running_count for running_count in range(4, 14))
    assert result.run["ended_at"] / 500 == pytest.approx(expected_round_time, rel=0.05)
