"""Elastic barriers: no algorithm waits for a worker that the server has given up on."""

import numpy as np
import pytest
from hypothesis import given

from tests.coverage_counter import require_coverage
from tests.des.cluster.scenario_strategies import HYPOTHESIS_SETTINGS, scenarios
from tests.helpers import make_constant_workers, simulate

BARRIER_ALGORITHMS = [
    {"kind": "sync"},
    {"kind": "malenia"},
    {"kind": "ringleader"},
    {"kind": "mifa"},
    {"kind": "dude"},
    {"kind": "sync", "transport": "ring"},
    {"kind": "dude", "wait_for": 3},
    {"kind": "malenia", "threshold": 2},
]
KINDS_WITH_DEFAULTS_FROM_ALL_WORKERS = ("ringmaster", "rennala", "async_diloco", "mifa")
# The optimum is 8 with all three workers, and 2 without worker 2.
THREE_QUADRATICS = {"kind": "quadratic", "centers": [1, 3, 20]}


def make_outage(at, duration, workers=2):
    return {"at": at, "duration": duration, "workers": workers, "down": True}


def simulate_update_times(**scenario):
    result = simulate(**scenario, evaluate={"every_updates": 1})
    return result.metrics.drop_duplicates("version")["evaluated_at"].to_numpy()[1:]


@pytest.mark.parametrize("algorithm", BARRIER_ALGORITHMS, ids=str)
def test_barrier_opens_after_give_up_after(algorithm):
    for give_up_after, earliest, latest in ((0, 1, 2.01), (7, 7.5, 8.01), ("never", 51.5, 53)):
        update_times = simulate_update_times(
            workers=make_constant_workers(1, 1, 1),
            incidents=[make_outage(0.5, 50)],
            algorithm=algorithm,
            server={"give_up_after": give_up_after},
            stop={"time": 60},
        )
        assert earliest <= update_times[0] <= latest


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", BARRIER_ALGORITHMS, ids=str)
def test_mean_excludes_evicted_worker_until_it_recovers(algorithm):
    def train(step_size, **stop):
        return simulate(
            workers=make_constant_workers(1, 1, 1),
            workload=THREE_QUADRATICS,
            algorithm=algorithm,
            incidents=[make_outage(0.5, 200)],
            step_size=step_size,
            stop=stop,
        ).w[0]

    assert train(0.5, updates=1) == pytest.approx(0.5 * 2)
    assert train(0.1, time=199) == pytest.approx(2, abs=1e-3)
    assert train(0.1, time=500) == pytest.approx(8, abs=1e-3)


@pytest.mark.parametrize("algorithm", BARRIER_ALGORITHMS, ids=str)
def test_empty_round_restarts_with_all_workers_that_recover_together(algorithm):
    result = simulate(
        workers=make_constant_workers(1, 1, 1.5),
        workload=THREE_QUADRATICS,
        algorithm=algorithm,
        incidents=[make_outage(0.5, 10, "all")],
        step_size=0.5,
        stop={"updates": 1},
    )
    assert result.w[0] == pytest.approx(0.5 * 8)
    assert 12 <= result.run["ended_at"] <= 13.51


@pytest.mark.parametrize(("kind", "expected"), [("sync", 4), ("malenia", 4), ("ringleader", 8)])
def test_recovered_worker_joins_next_round(kind, expected):
    events = simulate(
        workers=make_constant_workers(4, 4, 1),
        incidents=[make_outage(0.5, 1)],
        algorithm=kind,
        stop={"time": 20},
    ).events
    assert events.query("worker == 2 and sent_at > 0")["sent_at"].min() == expected


@pytest.mark.slow
@require_coverage(compared=25)
@HYPOTHESIS_SETTINGS
@given(scenarios(is_interference_free=False))
def test_worker_that_never_joins_changes_no_event(seen, scenario):
    options = scenario["algorithm"]
    if options["kind"] in KINDS_WITH_DEFAULTS_FROM_ALL_WORKERS or "concurrency" in options:
        return
    scenario["server"].pop("give_up_after", None)
    absent_group = {"absent": {"compute": 1, "joins_at": 1000}}
    expected = simulate(**scenario)
    actual = simulate(**scenario | {"workers": scenario["workers"] | absent_group})
    # A worker that is yet to join prevents a stall, and reorders the set that `uniform` draws from.
    if expected.run["stop_reason"] == "stalled" or options["kind"] == "uniform":
        return
    assert actual.events.equals(expected.events)
    assert actual.run["updates"] == expected.run["updates"]
    if expected.run["updates"]:
        seen["compared"] += 1


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", BARRIER_ALGORITHMS, ids=str)
@pytest.mark.parametrize("give_up_after", [0, 3])
def test_time_between_updates_is_bounded_while_one_worker_stays_up(algorithm, give_up_after):
    failures = {
        "uptime": {"kind": "exponential", "mean": 4},
        "downtime": {"kind": "exponential", "mean": 60},
    }
    update_times = simulate_update_times(
        workers={"spot": {"count": 4, "compute": 1, "failures": failures}, "home": {"compute": 1}},
        server={"give_up_after": give_up_after},
        algorithm=algorithm,
        stop={"time": 2000},
    )
    assert np.diff([0, *update_times, 2000]).max() <= 3 * (give_up_after + 1) + 2
