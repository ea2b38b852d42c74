"""Aggregation by ring all-reduce. test_rounds.py covers aggregation at the server."""

import numpy as np
import pytest

from tests.helpers import make_constant_workers, simulate


def test_ring_round_takes_slowest_compute_plus_all_reduce():
    link = {"latency": "10ms", "bandwidth": ["1GB/s", "1GB/s", "1GB/s", "100MB/s"]}
    result = simulate(
        workers=make_constant_workers(1, 2, 3, 4, link=link),
        server={"message_size": "200MB", "handling_time": 9},
        algorithm={"kind": "sync", "transport": "ring"},
        stop={"updates": 10},
    )
    all_reduce_time = 2 * 3 * 200 / (4 * 100) + 0.01  # six chunks through the slowest hop
    assert result.run["ended_at"] == pytest.approx(10 * (4 + all_reduce_time))
    np.testing.assert_allclose(result.workers["network_time"], 10 * all_reduce_time)
    np.testing.assert_allclose(result.workers["idle_time"], [30, 20, 10, 0], atol=1e-9)
