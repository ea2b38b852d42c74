"""Bytes and monetary costs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from tests.coverage_counter import require_coverage
from tests.des.cluster.helpers import RING
from tests.des.cluster.scenario_strategies import (
    HYPOTHESIS_SETTINGS,
    get_message_bytes,
    is_ring,
    scenarios,
)
from tests.helpers import make_constant_workers, simulate


def test_cancelled_transfer_counts_partially():
    result = simulate(
        workers=make_constant_workers(1, 1, uplink={"bandwidth": ["8B/s", "2B/s"]}),
        server={"message_size": 8},
        algorithm={"kind": "sync", "wait_for": 1},
        stop={"time": 4},
    )
    assert list(result.workers["bytes_up"]) == approx([16, 4])
    assert list(result.workers["bytes_down"]) == approx([16, 16])


def test_ring_crosses_a_region_link_four_times_and_pays_only_for_those_hops():
    group = {"count": 16, "compute": 1}
    result = simulate(
        workers={"a": group, "b": group | {"region": "far"}},
        regions={"far": {"latency": "100ms", "price_per_gb": 0.5}},
        server={"message_size": "16GB"},
        algorithm=RING,
        stop={"updates": 1},
    )
    assert result.run["ended_at"] == approx(1.4)
    assert list(result.workers["bytes_up"]) == approx([31e9] * 32)
    assert list(result.workers["cost"]) == approx([0] * 16 + [15.5] + [0] * 14 + [15.5])


@pytest.mark.slow
@require_coverage(has_traffic_cost=15, has_partial_upload=20)
@settings(HYPOTHESIS_SETTINGS, max_examples=200)
@given(scenarios(is_interference_free=False), st.booleans())
def test_costs_match_bytes_uptime_and_prices(seen, scenario, should_add_price):
    if should_add_price:  # few of the sampled groups are in a region that has a price
        scenario["workers"]["a"]["region"] = "far"
        scenario["regions"]["far"]["price_per_gb"] = 1e9
    result = simulate(**scenario, evaluate={"points": 7})
    workers = result.workers
    assert result.run["cost"] == approx(workers["cost"].sum())
    assert result.metrics["cost"].diff().min() >= -1e-9 or len(result.metrics) == 1

    groups = [scenario["workers"][name] for name in workers["group"]]
    regions = [scenario["regions"].get(group.get("region"), {}) for group in groups]
    prices_per_second = np.array([group.get("price_per_hour", 0) / 3600 for group in groups])
    prices_per_byte = np.array([region.get("price_per_gb", 0) for region in regions]) / 1e9
    uptimes = result.run["ended_at"] - workers["down_time"]
    traffic_costs = workers["cost"] - prices_per_second * uptimes
    full_traffic_costs = prices_per_byte * (workers["bytes_up"] + workers["bytes_down"])
    if is_ring(scenario):  # only the hops between regions are billed
        assert (workers["bytes_up"] == workers["bytes_down"]).all()
        assert ((traffic_costs > -1e-9) & (traffic_costs <= full_traffic_costs + 1e-9)).all()
        return
    np.testing.assert_allclose(traffic_costs, full_traffic_costs, atol=1e-9)

    # Each column counts the jobs that have reached that stage.
    job_counts = result.events.groupby("worker").count().reindex(workers["worker"], fill_value=0)
    stage_bytes = job_counts * get_message_bytes(scenario)
    assert (stage_bytes["arrived_at"] <= workers["bytes_up"] + 1e-9).all()
    assert (workers["bytes_up"] <= stage_bytes["compute_ended_at"] + 1e-9).all()
    assert (workers["bytes_down"] <= stage_bytes["sent_at"] + 1e-9).all()
    seen.update(
        has_traffic_cost=any(full_traffic_costs),
        has_partial_upload=any(workers["bytes_up"] % 1 > 1e-6),
    )
