"""Downloads and uploads over the links of workers, regions and the server."""

import numpy as np
import pytest
from hypothesis import given
from pytest import approx

from des.simulation.timeline import Timeline
from tests.coverage_counter import require_coverage
from tests.des.cluster.helpers import FAST_COMPUTE, get_job_outcomes
from tests.des.cluster.scenario_strategies import (
    HYPOTHESIS_SETTINGS,
    count_workers,
    get_message_bytes,
    is_ring,
    scenarios,
)
from tests.helpers import build_config, make_constant_workers, simulate

# A direction, the server's link in it, and the columns between which a message is in transit.
DIRECTIONS = [
    ("downlink", "egress", "sent_at", "delivered_at"),
    ("uplink", "ingress", "compute_ended_at", "arrived_at"),
]


@pytest.mark.parametrize("kind", ["dude", "sync", "ringleader", "malenia", "uniform"])
def test_worker_bandwidth_limits_the_gradient_count(kind):
    workers = {"a": {"count": 4, "compute": FAST_COMPUTE, "uplink": {"bandwidth": "100Mbit/s"}}}
    result = simulate(
        workers=workers, server={"message_size": "100MB"}, algorithm=kind, stop={"time": 600}
    )
    min_count = 150 if kind == "uniform" else 280
    assert min_count <= result.run["gradients"] <= 300  # an upload takes 8 s


def test_transfers_of_a_worker_are_serialized_and_latencies_overlap():
    """The 3 s transfers start at 1, 4 and 7 s. The third job starts when the first of them ends."""
    workers = make_constant_workers(1, uplink={"latency": 10, "bandwidth": "1B/s"})
    events = simulate(
        workers=workers, server={"message_size": 3}, algorithm="ringleader", stop={"time": 20}
    ).events
    assert list(events["arrived_at"][:3]) == [14, 17, 20]
    assert list(events["compute_started_at"][:4]) == [0, 1, 4, 7]


def test_cancellation_frees_the_link():
    # From 2 s both upload, the first with 1 of its 2 bytes left. At 4 s the round starts again.
    result = simulate(
        workers=make_constant_workers(1, 2),
        server={"ingress": "1B/s", "message_size": 2},
        algorithm={"kind": "sync", "wait_for": 1},
        stop={"updates": 2},
    )
    assert get_job_outcomes(result)[:3] == [(4, "used"), (4, "cancelled"), (8, "used")]


def test_region_link_is_shared_and_combines_with_worker_links():
    """Of the region's 4 B/s, the capped worker uploads at 1 B/s and the other at 3 B/s."""
    remote_group = {
        "count": 2,
        "compute": 1,
        "uplink": {"bandwidth": ["1B/s", "9B/s"], "latency": 0.25},
        "region": "asia",
        "price_per_hour": 36,
    }
    result = simulate(
        workers={"remote": remote_group, "local": {"compute": 20}},
        regions={"asia": {"latency": 0.5, "bandwidth": "4B/s", "price_per_gb": 1e9}},
        server={"message_size": 6},
        algorithm="sync",
        stop={"updates": 1},
    )
    events = result.events.sort_values("worker")
    assert list(events["delivered_at"]) == approx([3.5, 3.5, 0])
    assert list(events["arrived_at"]) == approx([5.25 + 6, 5.25 + 2, 20])
    assert list(result.workers["cost"]) == approx([12.2, 12.2, 0])
    assert result.workers["region_time"].sum() == approx(2 * 3 + 2 + 4 * 0.5)


def record_message_counts(scenario):
    """Return the event times, and cumulative message counts of shape (times, 2, workers)."""
    timeline = Timeline(build_config(scenario), scenario["seed"])
    cluster = timeline._cluster
    counts_by_time = {}
    while not timeline.stop_signal:
        timeline.advance(1)
        counts_by_time[cluster.now / 1e9] = cluster._traffic.count_messages(
            cluster._worker_pool.iter_jobs_in_flight(), cluster.now
        )
    initial_counts = np.zeros((2, count_workers(scenario)))
    return np.array([0, *counts_by_time]), np.array([initial_counts, *counts_by_time.values()])


def list_limited_links(scenario, direction, server_link):
    """Return the bandwidth of each limited link, with the ids of the workers that use it."""
    groups = [group for group in scenario["workers"].values() for _ in range(group["count"])]
    links = [(group[direction].get("bandwidth"), [index]) for index, group in enumerate(groups)]
    for name, region in scenario["regions"].items():
        worker_ids = [index for index, group in enumerate(groups) if group.get("region") == name]
        links.append((region.get("bandwidth"), worker_ids))
    links.append((scenario["server"].get(server_link), list(range(len(groups)))))
    return [(float(text.removesuffix("B/s")), worker_ids) for text, worker_ids in links if text]


def assert_messages_fit_bandwidth(starts, ends, message_bytes, bandwidth):
    """Assert that the messages within each interval from a start to an end fit `bandwidth`."""
    enclosed_counts = (starts >= starts[:, None]).astype(int) @ (ends[:, None] <= ends)
    durations = np.maximum(ends - starts[:, None], 0)
    assert (message_bytes * enclosed_counts <= bandwidth * durations + 1e-7).all()


@pytest.mark.slow
@require_coverage(saturated=40)
@HYPOTHESIS_SETTINGS
@given(scenarios(is_interference_free=False).filter(lambda scenario: not is_ring(scenario)))
def test_no_link_exceeds_its_bandwidth(seen, scenario):
    times, message_counts = record_message_counts(scenario)
    events = simulate(**scenario).events
    message_bytes = get_message_bytes(scenario)
    is_saturated = False
    for index, (direction, server_link, start_column, end_column) in enumerate(DIRECTIONS):
        transfers = events[events[end_column] > events[start_column]]
        for bandwidth, worker_ids in list_limited_links(scenario, direction, server_link):
            link_bytes = message_bytes * np.diff(message_counts[:, index, worker_ids].sum(axis=1))
            capacities = bandwidth * np.diff(times)
            assert (link_bytes >= -1e-7).all()
            assert (link_bytes <= capacities + 1e-7).all()
            is_saturated |= ((link_bytes > 0.1) & (link_bytes > 0.999 * capacities)).any()
            # The same property from the job log, which is independent of the traffic counter.
            link_transfers = transfers[transfers["worker"].isin(worker_ids)]
            starts = link_transfers[start_column].to_numpy()
            ends = link_transfers[end_column].to_numpy()
            assert_messages_fit_bandwidth(starts, ends, message_bytes, bandwidth)
    if is_saturated:
        seen["saturated"] += 1
