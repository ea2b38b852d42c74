"""The duration of a ring all-reduce, and crashes during one."""

from typing import NamedTuple

import numpy as np
import pytest
from pytest import approx

from tests.des.cluster.helpers import RING, make_outage, simulate_update_times
from tests.helpers import make_constant_workers, simulate


class Link(NamedTuple):
    latency: float
    bandwidth: float


class Member(NamedTuple):
    region: str  # empty for the server's
    uplink_latency: float
    uplink_bandwidth: float
    downlink_bandwidth: float


def build_reference_hops(members, regions):
    """Return a `Link` for each hop of the ring, which visits the members region by region."""
    region_order = list(dict.fromkeys(member.region for member in members))
    ring = sorted(members, key=lambda member: region_order.index(member.region))
    hops = []
    for sender, receiver in zip(ring, ring[1:] + ring[:1], strict=True):
        bandwidth = min(sender.uplink_bandwidth, receiver.downlink_bandwidth)
        links = [Link(sender.uplink_latency, bandwidth)]
        if sender.region != receiver.region:
            links += [regions[name] for name in (sender.region, receiver.region) if name]
        hops.append(
            Link(sum(link.latency for link in links), min(link.bandwidth for link in links))
        )
    return hops


def compute_reference_duration(hops, message_bytes):
    """Return the duration of an all-reduce by the formula in the manual."""
    hop_count = len(hops)
    step_count = 2 * (hop_count - 1)
    chunk_bytes = message_bytes / hop_count
    hop_times = [hop.latency + chunk_bytes / hop.bandwidth for hop in hops]
    longest_path_time = max(
        sum(hop_times[(start + step) % hop_count] for step in range(step_count))
        for start in range(hop_count)
    )
    bottleneck = min(hops, key=lambda hop: (hop.bandwidth, -hop.latency))
    bottleneck_time = step_count * chunk_bytes / bottleneck.bandwidth + bottleneck.latency
    return max(longest_path_time, bottleneck_time)


@pytest.mark.parametrize("seed", range(25))
def test_duration_matches_the_reference_model(seed):
    rng = np.random.default_rng(seed)
    member_count = rng.integers(2, 8)
    message_bytes = float(rng.choice([1, 100]))
    regions = {name: Link(rng.uniform(0, 3), rng.uniform(1, 30)) for name in "xy"}
    members = [
        Member(str(rng.choice(["", "x", "y"])), rng.random(), *rng.uniform(5, 30, 2))
        for _ in range(member_count)
    ]
    [update_time] = simulate_update_times(
        workers={
            f"w{index}": {
                "compute": 1,
                "region": region or None,
                "downlink": {"latency": 9, "bandwidth": f"{downlink_bandwidth}B/s"},
                "uplink": {"latency": latency, "bandwidth": f"{uplink_bandwidth}B/s"},
            }
            for index, (region, latency, uplink_bandwidth, downlink_bandwidth) in enumerate(members)
        },
        regions={
            name: {"latency": link.latency, "bandwidth": f"{link.bandwidth}B/s"}
            for name, link in regions.items()
        },
        server={"message_size": message_bytes},
        algorithm=RING,
        stop={"updates": 1},
    )
    expected = compute_reference_duration(build_reference_hops(members, regions), message_bytes)
    assert update_time == approx(1 + expected, abs=1e-7)


def test_ring_continues_without_a_preempted_worker():
    result = simulate(
        workers=make_constant_workers(*[1] * 9, link={"latency": "50us", "bandwidth": "100Gbit/s"}),
        incidents=[make_outage(10, duration=300, workers=8)],
        server={"message_size": "2GB"},
        algorithm=RING,
        stop={"time": 360},
    )
    round_times = {count: 1 + 2 * (count - 1) * (50e-6 + 0.16 / count) for count in (8, 9)}
    expected = 300 * 8 / round_times[8] + 60 * 9 / round_times[9]
    assert result.run["gradients"] == approx(expected, abs=18)
    assert result.run["remarks"]  # a warning that failure detection took no time


@pytest.mark.parametrize(
    ("server", "outage_duration", "update_time", "member_count"),
    [
        ({}, None, 2 + 64 / 3, 3),
        ({"give_up_after": 5, "restart_time": 3}, None, 10 + 64 / 3, 3),
        # In these two the worker recovers before it is evicted, and computes its job again.
        ({"give_up_after": 5, "restart_time": 3}, 4, 2 + 4 + 1 + 3 + 24, 4),
        ({"give_up_after": "never"}, 50, 2 + 50 + 1 + 24, 4),
    ],
)
def test_crash_aborts_the_all_reduce_and_loses_the_gradient(
    server, outage_duration, update_time, member_count
):
    """The all-reduce of four workers would run from 1 s to 25 s. One of three takes 64/3 s."""
    centers = [1, 2, 3, 10]
    result = simulate(
        workers=make_constant_workers(1, 1, 1, 1, link={"bandwidth": "1Gbit/s"}),
        server={"message_size": "2GB"} | server,
        incidents=[make_outage(2, outage_duration, workers=3)],
        workload={"kind": "quadratic", "centers": centers},
        algorithm=RING,
        step_size=1,
        stop={"updates": 1},
    )
    assert result.run["ended_at"] == approx(update_time)
    assert result.w[0] == approx(np.mean(centers[:member_count]))
    assert list(result.events["outcome"][:4]) == ["used", "used", "used", "lost"]
    assert result.events.loc[3, ["handled_at", "staleness", "new_version"]].isna().all()
    assert result.run["gradients"] == result.workers["used_jobs"].sum() == member_count
    aborted_bytes = 3e9 / 24
    retry_bytes = 2e9 * 2 * (member_count - 1) / member_count
    assert result.workers["bytes_up"][0] == approx(aborted_bytes + retry_bytes)
    assert bool(result.run["remarks"]) == (not server)


def test_lost_gradient_does_not_change_the_local_optimizer_state():
    scenario = {
        "workers": make_constant_workers(1, 1, link={"latency": 1}),
        "workload": {"kind": "quadratic", "centers": [1, 5]},
        "algorithm": {"kind": "diloco", "transport": "ring", "local_steps": 3},
        "server": {"give_up_after": "never"},
        "step_size": [0.1, 0.3],
        "stop": {"updates": 3},
    }
    result = simulate(**scenario, incidents=[make_outage(9, duration=1, workers=1)])
    assert list(result.events["outcome"]).count("lost") == 1
    np.testing.assert_allclose(result.models, simulate(**scenario).models, rtol=1e-14)
