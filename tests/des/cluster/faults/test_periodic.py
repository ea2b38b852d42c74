"""Periodic availability."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from des.cluster.faults.periodic import OutageIntervals, PeriodicAvailability
from tests.coverage_counter import require_coverage
from tests.des.cluster.helpers import DAILY_FAILURES, make_outage, make_phone_scenario
from tests.des.cluster.scenario_strategies import HYPOTHESIS_SETTINGS, algorithms, incidents
from tests.helpers import simulate


def test_worked_example():
    failures = {"period": 10, "uptime": 5, "offset": [1, 8]}
    result = simulate(**make_phone_scenario(2, failures, stop_time=17))
    send_times = result.events.sort_values("sent_at").groupby("worker")["sent_at"].agg(list)
    assert send_times.tolist() == [[1, 3, 5, 11, 13, 15], [0, 2, 8, 10, 12]]
    assert result.events.query("outcome == 'lost'")["ended_at"].tolist() == [3, 6, 13, 16]
    assert result.workers["down_time"].tolist() == [7, 9]


@st.composite
def periodic_groups(draw):
    period = draw(st.integers(1, 12))
    count = draw(st.integers(1, 4))

    def make_time_strategy(low, high):
        times = st.integers(low, high)
        return times | st.lists(times, min_size=count, max_size=count)

    failures = {
        "period": period,
        "uptime": draw(st.integers(1, period)),
        "offset": draw(make_time_strategy(0, 30)),
    }
    membership = {"joins_at": make_time_strategy(0, 9), "leaves_at": make_time_strategy(10, 35)}
    group = {"count": count, "compute": 2, "failures": failures}
    return group | draw(st.fixed_dictionaries({}, optional=membership))


@pytest.mark.slow
@require_coverage(lost=20, stalled=2)
@HYPOTHESIS_SETTINGS
@given(
    periodic_groups(), st.lists(incidents, max_size=3), algorithms, st.sampled_from([0, 2, "never"])
)
def test_periodic_outages_match_equivalent_incidents(
    seen, group, sampled_incidents, algorithm, give_up_after
):
    # Another group comes first, so that the periodic group's ids start at 1.
    first_group = {"count": 1, "compute": 3, "leaves_at": 20}
    other_incidents = [
        incident | {"workers": 1} if incident["workers"] == 0 else incident
        for incident in sampled_incidents
    ]
    scenario = {
        "workers": {"first": first_group, "a": group},
        "algorithm": algorithm,
        "server": {"give_up_after": give_up_after},
        "stop": {"time": 40},
    }
    with mock.patch("des.cluster.faults.periodic._CHANGES_PER_WINDOW", 3):
        actual = simulate(**scenario, incidents=other_incidents)

    failures = group.pop("failures")
    equivalent_incidents = [
        make_outage(second, duration=1, workers=1 + rank)
        for rank, offset in enumerate(np.broadcast_to(failures["offset"], group["count"]))
        for second in range(55)
        if (second - offset) % failures["period"] >= failures["uptime"]
    ]
    expected = simulate(**scenario, incidents=other_incidents + equivalent_incidents)
    assert actual.events.equals(expected.events)
    assert actual.workers.equals(expected.workers)
    assert actual.run == expected.run
    seen.update({*expected.events["outcome"], expected.run["stop_reason"]})


def simulate_down_times(worker_count, seed):
    scenario = make_phone_scenario(worker_count, DAILY_FAILURES, stop_time=1)
    return simulate(**scenario, seed=seed).workers["down_time"].tolist()


def test_offsets_depend_on_distribution_and_seed_but_not_on_worker_count():
    down_times = simulate_down_times(3000, seed=1)
    assert np.mean(down_times) == approx(2 / 3, abs=0.03)
    assert simulate_down_times(99, seed=1) == down_times[:99]
    assert simulate_down_times(99, seed=2) != down_times[:99]


def test_changes_over_many_periods_match_a_loop_over_time():
    rng = np.random.default_rng(0)
    for _ in range(30):
        offsets = rng.integers(0, 7, 3)
        ranks = rng.integers(0, 3, 3)
        starts = rng.integers(0, 300, 3)
        ends = starts + rng.integers(1, 60, 3)
        expected = []
        was_down = [False] * 3
        for time, rank in itertools.product(range(400), range(3)):
            is_covered = ((ranks == rank) & (starts <= time) & (time < ends)).any()
            is_down = bool(is_covered or (time - offsets[rank]) % 7 >= 4)
            if is_down != was_down[rank]:
                expected.append((time, rank, is_down, False))
            was_down[rank] = is_down
        changes = PeriodicAvailability(7, 4, offsets, OutageIntervals(ranks, starts, ends))
        actual = itertools.islice(changes.iter_changes(0), len(expected))
        assert list(actual) == sorted(expected, key=lambda change: (change[0], not change[2]))
