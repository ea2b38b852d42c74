"""Throttling of continuous workers by bandwidth and by the server."""

import pytest

from tests.des.cluster.helpers import FAST_COMPUTE
from tests.helpers import make_constant_workers, simulate


@pytest.mark.parametrize("kind", ["ringleader", "malenia"])
def test_continuous_workers_saturate_the_ingress(kind):
    result = simulate(
        workers={"a": {"count": 10, "compute": FAST_COMPUTE}},
        server={"message_size": "100MB", "ingress": "10Gbit/s"},
        algorithm=kind,
        stop={"time": 120},
    )
    assert 10.5 < result.run["gradients"] / 120 <= 12.5
    assert result.run["updates"] > 100


def test_latency_does_not_throttle():
    result = simulate(
        workers=make_constant_workers(1, uplink={"latency": 10, "bandwidth": "1GB/s"}),
        server={"message_size": 1, "handling_time": 0.01},
        algorithm="ringleader",
        stop={"time": 50},
    )
    assert result.workers["compute_time"][0] == 50


def test_slow_server_queues_at_most_two_jobs_per_worker():
    result = simulate(
        workers=make_constant_workers(*[0.1] * 10),
        server={"handling_time": 0.05},
        algorithm="ringleader",
        stop={"time": 200},
    )
    assert result.run["gradients"] == pytest.approx(200 / 0.05, abs=3)
    assert (result.events["outcome"] == "unfinished").sum() <= 20
