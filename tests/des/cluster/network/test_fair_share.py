"""Max-min fair sharing against two reference implementations."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from des.cluster.environment import PROGRESS_PRIORITY, SimulationEnvironment
from des.cluster.network.fair_share import FairShareLink
from des.cluster.timed_job import TimedJob
from tests.coverage_counter import require_coverage
from tests.des.cluster.scenario_strategies import HYPOTHESIS_SETTINGS
from tests.helpers import make_constant_workers, simulate


def simulate_transfers(
    start_times, cancel_times, caps, region_indices, region_bandwidths, server_bandwidth
):
    """Transfer one byte per worker on a `FairShareLink`, and return completion times by worker."""
    environment = SimulationEnvironment(1000)
    completion_times = {}

    def record_completion(job):
        completion_times[job.worker] = environment.now / 1e9

    server_link = FairShareLink(environment, server_bandwidth, 1, caps, record_completion)
    region_links = [server_link.add_region_link(bandwidth) for bandwidth in region_bandwidths]

    def schedule_call(seconds, function, job):
        environment.schedule_after(round(seconds * 1e9), PROGRESS_PRIORITY, lambda _: function(job))

    def cancel_transfer(job):
        if job.current_link:
            job.current_link.remove_transfer(job)

    for worker_id, region_index in enumerate(region_indices):
        job = TimedJob()
        job.worker = worker_id
        schedule_call(start_times[worker_id], region_links[region_index].add_transfer, job)
        if cancel_times[worker_id] < math.inf:
            schedule_call(cancel_times[worker_id], cancel_transfer, job)
    environment.run()
    return completion_times


def compute_water_filling_rates(caps, region_indices, region_bandwidths, server_bandwidth):
    """Return the max-min fair rates: raise all together, and freeze those on each full link."""
    # Each link is its bandwidth and a mask of the transfers that use it.
    links = [(server_bandwidth, np.ones(len(caps), bool))]
    links += [(rate, region_indices == index) for index, rate in enumerate(region_bandwidths)]
    links += [(cap, np.arange(len(caps)) == index) for index, cap in enumerate(caps)]
    rates = np.zeros(len(caps))
    is_rising = np.ones(len(caps), bool)
    while is_rising.any():
        headrooms = [
            ((bandwidth - rates[mask].sum()) / (mask & is_rising).sum(), mask)
            for bandwidth, mask in links
            if is_rising[mask].any()
        ]
        increment, saturated_mask = min(headrooms, key=lambda headroom: headroom[0])
        rates[is_rising] += increment
        is_rising &= ~saturated_mask
    return rates


def compute_water_filling_completions(
    start_times, cancel_times, caps, region_indices, region_bandwidths, server_bandwidth
):
    """Return the expected result of `simulate_transfers`, with new rates at every change."""
    remaining_bytes = np.ones(len(caps))
    has_ended = np.zeros(len(caps), bool)
    completion_times = {}
    now = 0.0
    while not has_ended.all():
        active_ids = np.flatnonzero((start_times <= now) & ~has_ended)
        rates = compute_water_filling_rates(
            caps[active_ids], region_indices[active_ids], region_bandwidths, server_bandwidth
        )
        delays = [time - now for time in (*start_times, *cancel_times) if time > now]
        elapsed = min([*(remaining_bytes[active_ids] / rates), *delays])
        remaining_bytes[active_ids] -= rates * elapsed
        now += elapsed
        for worker_id in active_ids:
            if remaining_bytes[worker_id] < 1e-12:
                completion_times[worker_id] = now
            has_ended[worker_id] = worker_id in completion_times or cancel_times[worker_id] <= now
    return completion_times


@pytest.mark.parametrize("seed", range(60))
def test_region_and_server_links_match_water_filling(seed):
    rng = np.random.default_rng(seed)
    worker_count = 14
    link_count = worker_count + 4  # three regions and the server
    if seed % 2:  # round numbers cause ties
        bandwidths = rng.choice([0.5, 1, 2, 4], link_count)
    else:
        bandwidths = rng.uniform(0.2, 4, link_count)
    bandwidths[rng.random(link_count) < 0.3] = math.inf
    region_indices = rng.integers(3, size=worker_count)
    start_times = rng.integers(8, size=worker_count) / 2
    arguments = {
        "start_times": start_times,
        "cancel_times": np.where(rng.random(worker_count) < 0.2, start_times + 0.37, math.inf),
        "caps": bandwidths[:worker_count],
        "region_indices": region_indices,
        "region_bandwidths": bandwidths[worker_count:-1],
        "server_bandwidth": min(2 * bandwidths[-1], 9),
    }
    expected = compute_water_filling_completions(**arguments)
    assert len(expected) > 5
    assert simulate_transfers(**arguments) == pytest.approx(expected, abs=1e-7)


def compute_single_link_completions(start_times, cancel_times, caps, bandwidth):
    """Return the completion times on one link, whose rates are assigned in order of cap."""
    remaining_bytes = dict.fromkeys(range(len(caps)), 1.0)
    completion_times = {}
    now = 0.0
    while remaining_bytes:
        active_ids = [worker_id for worker_id in remaining_bytes if start_times[worker_id] <= now]
        rates = {}
        available_bandwidth = bandwidth
        for worker_id in sorted(active_ids, key=caps.__getitem__):
            fair_rate = available_bandwidth / (len(active_ids) - len(rates))
            rates[worker_id] = min(caps[worker_id], fair_rate)
            available_bandwidth -= rates[worker_id]
        change_times = [
            time
            for worker_id in remaining_bytes
            for time in (start_times[worker_id], cancel_times[worker_id])
            if time > now
        ]
        change_times += [now + remaining_bytes[index] / rate for index, rate in rates.items()]
        next_time = min(change_times)
        for worker_id, rate in rates.items():
            remaining_bytes[worker_id] -= rate * (next_time - now)
            if remaining_bytes[worker_id] < 1e-12:
                completion_times[worker_id] = next_time
        now = next_time
        remaining_bytes = {
            worker_id: byte_count
            for worker_id, byte_count in remaining_bytes.items()
            if worker_id not in completion_times and cancel_times[worker_id] > now
        }
    return completion_times


# A cap, a start time in tenths of a second, and the timeout after which it is cancelled.
transfers = st.tuples(
    st.sampled_from([0.3, 1.0, 2.0, math.inf]) | st.floats(0.2, 6),
    st.integers(0, 30),
    st.sampled_from([0.3719, 1.113, 999.0]),
)


@require_coverage(has_completions_and_cancellations=40)
@settings(HYPOTHESIS_SETTINGS, max_examples=200)
@given(st.lists(transfers, min_size=1, max_size=25))
def test_single_link_matches_a_fluid_model(seen, sampled_transfers):
    caps = [cap for cap, _, _ in sampled_transfers]
    start_times = [tenths / 10 for _, tenths, _ in sampled_transfers]
    cancel_times = [tenths / 10 + timeout for _, tenths, timeout in sampled_transfers]
    expected = compute_single_link_completions(start_times, cancel_times, caps, 5.0)
    actual = simulate_transfers(start_times, cancel_times, caps, [0] * len(caps), [math.inf], 5.0)
    assert actual == pytest.approx(expected, abs=1e-7)
    if 1 < len(actual) < len(caps):
        seen["has_completions_and_cancellations"] += 1


def test_bandwidth_above_a_cap_goes_to_the_other_transfers():
    # The rates are 1, 4.5 and 4.5 B/s, so the 9 bytes take 9 s, 2 s and 2 s.
    workers = make_constant_workers(100, 100, 100, downlink={"bandwidth": ["1B/s", "8B/s", "8B/s"]})
    result = simulate(
        workers=workers, server={"egress": "10B/s", "message_size": 9}, stop={"time": 10}
    )
    assert result.events["delivered_at"].tolist() == [9, 2, 2]
