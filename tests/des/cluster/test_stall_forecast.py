"""Ending a run early once its random streams show that it will make no update."""

import random
from unittest import mock

import pytest

import des
from des.algorithms import BUILT_IN_ALGORITHMS
from des.cluster.stall_forecast import StallForecaster
from des.simulation.timeline import Timeline
from tests.helpers import build_config

CHECK_INTERVAL = 128
EVENT_LIMIT = 3000
PERIODIC = {"period": 6, "uptime": 1}
SHORT_UPTIME = {"compute": 2, "failures": PERIODIC}
LOSSY = {"compute": 1, "link": {"drop_probability": 0.999999}}
HEALTHY = {"count": 2, "compute": 1}
LOGNORMAL = {"kind": "lognormal", "mean": 2, "std": 0.1}
RING = {"kind": "sync", "transport": "ring"}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr("des.simulation.timeline._STALL_CHECK_INTERVAL", CHECK_INTERVAL)
    monkeypatch.setattr("des.simulation.timeline.MAX_EVENTS_WITHOUT_UPDATE", EVENT_LIMIT)
    monkeypatch.setattr("des.simulation.timeline._STALL_EVENTS_PER_WORKER", 0)


def run_timeline(scenario):
    """Return the stop reason, the update count and the event count of `scenario`."""
    timeline = Timeline(build_config({"stop": {"updates": 5}} | scenario), scenario.get("seed", 1))
    while not timeline.stop_signal:
        timeline.advance(CHECK_INTERVAL)
    return timeline.stop_signal.reason, timeline.version_and_time_ns[0], timeline.event_count


def make_scenario(algorithm, *groups, **server):
    workers = {f"group{index}": group for index, group in enumerate(groups)}
    return {"workers": workers, "algorithm": algorithm, "server": {"message_size": 1, **server}}


def make_random_failures(uptime):
    return {"compute": 2, "failures": {"uptime": uptime, "downtime": 1}}


def assert_stalls_early(scenario, update_count=0):
    reason, actual_update_count, event_count = run_timeline(scenario)
    assert (reason, actual_update_count) == ("stalled", update_count)
    assert event_count < EVENT_LIMIT / 2


@pytest.mark.parametrize("kind", BUILT_IN_ALGORITHMS)
def test_every_algorithm_stalls_early_if_jobs_exceed_the_uptime(kind):
    assert_stalls_early(make_scenario({"kind": kind, "local_steps": 1}, SHORT_UPTIME))


@pytest.mark.parametrize(
    "scenario",
    [
        make_scenario("asgd", SHORT_UPTIME | {"compute": LOGNORMAL}),
        make_scenario("asgd", make_random_failures({"kind": "exponential", "mean": 0.1})),
        make_scenario("asgd", LOSSY),
        make_scenario("asgd", SHORT_UPTIME | {"compute": 0.1}, egress="1B/s"),
        make_scenario("asgd", SHORT_UPTIME, {"compute": 2, "leaves_at": 1}),
        make_scenario({"kind": "diloco", "local_steps": 20}, SHORT_UPTIME | {"compute": LOGNORMAL}),
        make_scenario({"kind": "mifa", "deadline": 1}, {"compute": LOGNORMAL}),
        make_scenario(RING, SHORT_UPTIME | {"count": 3, "compute": 0.1, "link": 0.3}),
        *(make_scenario(kind, LOSSY, HEALTHY) for kind in ("sync", "dude", "mifa", "ringleader")),
        make_scenario({"kind": "dude", "start": "zeros", "wait_for": 3}, LOSSY, HEALTHY),
        make_scenario("malenia", SHORT_UPTIME, HEALTHY, give_up_after=6),
        make_scenario(RING, SHORT_UPTIME, HEALTHY, give_up_after="never"),
    ],
)
def test_run_that_cannot_update_stalls_early(scenario):
    assert_stalls_early(scenario)


def test_permanent_slowdown_stalls_early_after_the_last_update():
    scenario = make_scenario("asgd", SHORT_UPTIME | {"compute": 1})
    incident = {"at": 10, "workers": 0, "slowdown": 2}
    assert_stalls_early(scenario | {"incidents": [incident]}, update_count=2)


class LateTimerAlgorithm(des.Algorithm):
    def start(self):
        super().start()
        self.server.after(3000, lambda: self.server.step(self.server.vector()))

    def on_arrival(self, job):
        raise AssertionError


@pytest.mark.parametrize(
    "scenario",
    [
        make_scenario("asgd", SHORT_UPTIME, {"compute": 3000}),
        make_scenario("asgd", SHORT_UPTIME, {"compute": 1, "joins_at": 3000}),
        make_scenario("asgd", SHORT_UPTIME, {"compute": 1, "leaves_at": 2}, handling_time=3000),
        make_scenario("asgd", make_random_failures({"kind": "exponential", "mean": 0.4})),
        make_scenario("asgd", SHORT_UPTIME)
        | {"incidents": [{"at": 3000, "workers": 0, "slowdown": 0.5}]},
        make_scenario("sync", LOSSY | {"leaves_at": 500}, HEALTHY),
        make_scenario({"kind": "sync", "deadline": 500}, LOSSY, HEALTHY),
        make_scenario(LateTimerAlgorithm, SHORT_UPTIME),
    ],
)
def test_late_update_is_not_cut(scenario):
    reason, _, event_count = run_timeline(scenario | {"stop": {"updates": 1}})
    assert reason == "updates"
    assert event_count >= 2 * CHECK_INTERVAL


def sample_scenario(seed):
    """Return a scenario whose workers report rarely or never."""
    choose = random.Random(seed).choice
    algorithm = choose(
        [
            *({"kind": kind} for kind in ("asgd", "uniform", "fedbuff", "ringleader", "dude")),
            {"kind": "dude", "start": "zeros", "wait_for": 2},
            {"kind": "malenia", "threshold": choose([1, 3])},
            {"kind": "mifa", "deadline": choose([1.7, 900])},
            {"kind": "sync", **choose([{}, {"wait_for": 2}, {"deadline": 900}])},
            {"kind": "sync", "concurrency": 1},
            RING,
        ]
    )
    drop_probabilities = [0] if algorithm == RING else [0, 0, 0.998, 0.999999]

    def sample_group():
        uptime = {"kind": "exponential", "mean": choose([0.1, 0.3])}
        direction = choose(["downlink", "uplink"])
        return {
            "compute": choose([0.5, 2, LOGNORMAL, LOGNORMAL | {"std": 0.45}]),
            direction: {"drop_probability": choose(drop_probabilities), "bandwidth": "0.9kB/s"},
            "failures": choose([None, PERIODIC, PERIODIC, {"uptime": uptime, "downtime": uptime}]),
            **choose([{}, {}, {}, {"joins_at": 700}, {"leaves_at": choose([9, 800])}]),
        }

    give_up_after = choose([0, 2, 6, "never"])
    scenario = make_scenario(algorithm, sample_group(), sample_group(), give_up_after=give_up_after)
    scenario["server"]["message_size"] = choose([1, 1000])
    return scenario | {"seed": seed}


def check_forecast(seed):
    """Assert that the forecast costs a random scenario no update, and return whether it cut it."""
    scenario = sample_scenario(seed)
    result = run_timeline(scenario)
    if result[0] != "stalled" or result[2] > EVENT_LIMIT:
        return False
    with mock.patch.object(StallForecaster, "find_blocking_workers", return_value=set()):
        expected = run_timeline(scenario)
    assert result[:2] == expected[:2], scenario
    return result[2] < expected[2]


@pytest.mark.slow
def test_forecast_cuts_only_runs_that_reach_the_event_limit():
    assert sum(map(check_forecast, range(40))) >= 10
