"""The sends, used jobs and update times of `Rounds`, against a time-stepped reference."""

import numpy as np
import pytest

from tests.des.algorithms.reference.history import simulate_timing
from tests.des.algorithms.reference.rounds import ReferenceRounds
from tests.helpers import build_config, make_constant_workers, simulate

DURATION = 300
WORKER_COUNT = 4


def generate_outages(rng):
    for worker in range(WORKER_COUNT):
        start_time = int(rng.integers(1, 20))
        while start_time < DURATION:
            duration = int(rng.integers(1, 12))
            yield {"at": start_time, "duration": duration, "workers": worker, "down": True}
            start_time += duration + int(rng.integers(1, 20))


def make_integer_time_scenario(seed, algorithm, give_up_after, handling_time=0, drop_probability=0):
    """Return a scenario in which arrivals, timers, crashes and recoveries often coincide."""
    rng = np.random.default_rng(seed)
    compute_times = rng.integers(1, 5, WORKER_COUNT).tolist()
    link = {"latency": 1, "drop_probability": drop_probability}
    return {
        "seed": seed,
        "workers": make_constant_workers(*compute_times, link=link),
        "incidents": list(generate_outages(rng)),
        "server": {
            "give_up_after": give_up_after,
            "handling_time": handling_time,
            "retry_after": 2,
        },
        "algorithm": algorithm,
        "stop": {"time": DURATION},
        "evaluate": {"every_updates": 1},
    }


def list_jobs(events, time_column):
    return sorted(zip(events["worker"], events[time_column], events["model_version"], strict=True))


def assert_matches_reference(scenario):
    events, update_times = simulate_timing(build_config(scenario))
    expected = ReferenceRounds(scenario, events)
    expected.run()
    assert list_jobs(events, "sent_at") == sorted(expected.sent_jobs)
    assert list_jobs(events.query("outcome == 'used'"), "handled_at") == sorted(expected.used_jobs)
    assert update_times == expected.update_times
    # The scenario must exercise the rules.
    assert len(update_times) >= 3
    assert (events["outcome"] == "lost").any()


@pytest.mark.slow
@pytest.mark.parametrize("cluster_options", [{}, {"handling_time": 1, "drop_probability": 0.15}])
@pytest.mark.parametrize("give_up_after", [0, 3, "never"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"wait_for": 3},
        {"deadline": 5},
        {"concurrency": 1},
        {"concurrency": 3, "wait_for": 2},
        {"concurrency": 2, "deadline": 5},
    ],
)
def test_sync_matches_reference(options, give_up_after, cluster_options):
    algorithm = {"kind": "sync"} | options
    for seed in (1, 2):
        scenario = make_integer_time_scenario(seed, algorithm, give_up_after, **cluster_options)
        assert_matches_reference(scenario)


@pytest.mark.parametrize("kind", ["fedavg", "fedprox", "fedadam", "scaffold", "diloco"])
def test_local_training_subclass_matches_reference(kind):
    algorithm = {"kind": kind, "local_steps": 2, "concurrency": 3, "wait_for": 2, "deadline": 7}
    scenario = make_integer_time_scenario(3, algorithm, 3, handling_time=1, drop_probability=0.1)
    assert_matches_reference(scenario)


def test_empty_round_restarts_at_first_recovery():
    # The last member is evicted at 70 s. Worker 0 was up from 62 s to 63 s, so it is still counted
    # in, but no round may start with only workers that are down. Worker 1 recovers at 71 s.
    outages = [(0, 1, 61), (0, 63, 999), (1, 1, 70), (2, 10, 999)]
    events = simulate(
        workers=make_constant_workers(20, 20, 20),
        incidents=[
            {"workers": worker, "at": start_time, "duration": duration, "down": True}
            for worker, start_time, duration in outages
        ],
        server={"give_up_after": 60},
        algorithm="sync",
        stop={"time": 150},
    ).events
    assert events.query("worker == 1")["sent_at"].tolist()[:2] == [0, 71]
