"""Eviction of idle workers in large clusters."""

import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from des.cluster.worker import Worker
from des.simulation.timeline import Timeline
from tests.coverage_counter import require_coverage
from tests.des.cluster.helpers import DAILY_FAILURES, make_phone_scenario
from tests.des.cluster.scenario_strategies import HYPOTHESIS_SETTINGS, scenarios
from tests.helpers import build_config, simulate


@pytest.mark.slow
@require_coverage(restarted=15)
@settings(HYPOTHESIS_SETTINGS, max_examples=60)
@given(st.booleans().flatmap(scenarios), st.sampled_from([1, 3]))
def test_eviction_preserves_results(seen, scenario, local_steps):
    scenario["workers"]["a"]["count"] = 6
    kind = scenario["algorithm"]["kind"]
    if kind in ("asgd", "dude", "fedbuff", "sync", "mifa", "fedasync"):
        scenario["algorithm"] = {"kind": kind, "concurrency": 2, "local_steps": local_steps}
    expected = simulate(**scenario)
    with (
        mock.patch("des.cluster.worker_pool._MAX_RESIDENT_CLUSTER_SIZE", 0),
        mock.patch("des.cluster.worker_pool._IDLE_PROCESS_RESERVE", 0),
        mock.patch("des.cluster.worker_pool.Worker", side_effect=Worker) as worker_constructor,
    ):
        actual = simulate(**scenario)
    assert actual.events.equals(expected.events)
    assert actual.workers.equals(expected.workers)
    if worker_constructor.call_count > len(expected.workers):
        seen["restarted"] += 1


@pytest.mark.slow
def test_idle_worker_takes_under_400_bytes():
    worker_count = 17_000
    failures = DAILY_FAILURES | {"period": 2400, "uptime": 2300}
    scenario = make_phone_scenario(worker_count, failures, stop_time=200)
    config = build_config(scenario | {"algorithm": {"kind": "asgd", "concurrency": 20}})
    tracemalloc.start()
    try:
        timeline = Timeline(config, 1)
        timeline.advance(10**6)
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    version, _ = timeline.version_and_time_ns
    assert version > 1900
    assert allocated_bytes < 400 * worker_count
