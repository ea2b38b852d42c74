"""Crashes, recoveries, late joins and departures."""

import numpy as np
import pandas as pd
import pytest

from tests.des.cluster.helpers import get_job_outcomes, make_outage
from tests.helpers import make_constant_workers, simulate


@pytest.mark.parametrize(
    ("incidents", "expected_outcomes", "down_time"),
    [
        # The arrival precedes the simultaneous crash, which loses the job sent in reply.
        ([make_outage(2, 1)], [(2, "used"), (2, "lost"), (5, "used")], 1),
        ([make_outage(1, 0)], [(1, "lost"), (3, "used"), (5, "used")], 0),
        (
            [make_outage(1, 1), make_outage(1.5, 1), make_outage(2.5, 0.5)],
            [(1, "lost"), (5, "used")],
            2,
        ),
        ([make_outage(0, 3)], [(5, "used")], 3),
    ],
    ids=["simultaneous_arrival", "zero_length", "merged", "from_time_zero"],
)
def test_outage_loses_jobs_and_counts_as_down_time(incidents, expected_outcomes, down_time):
    result = simulate(workers=make_constant_workers(2), incidents=incidents, stop={"time": 5})
    assert get_job_outcomes(result) == [*expected_outcomes, (5, "unfinished")]
    actual_times = result.workers.loc[0, ["down_time", "compute_time"]].tolist()
    assert actual_times == [down_time, 5 - down_time]


def test_recovered_worker_at_a_barrier_gets_no_new_job():
    result = simulate(
        workers=make_constant_workers(1, 5),
        incidents=[make_outage(2, 1)],
        algorithm="sync",
        stop={"updates": 1},
    )
    assert get_job_outcomes(result) == [(1, "used"), (5, "used")]


def test_recovered_worker_with_a_job_at_the_server_gets_no_second_job():
    result = simulate(
        workers=make_constant_workers(1),
        server={"handling_time": 3},
        incidents=[make_outage(2, 1)],
        algorithm="asgd",
        stop={"time": 8},
    )
    assert result.events["sent_at"].tolist() == [0, 4, 8]


def test_worker_is_down_before_joining_and_after_leaving():
    workers = {
        "permanent": {"compute": 1},
        "temporary": {"compute": 1, "joins_at": 3, "leaves_at": 5.5},
    }
    result = simulate(workers=workers, algorithm="asgd", stop={"time": 10})
    assert result.events.query("worker == 1")["ended_at"].tolist() == [4, 5, 5.5]
    assert result.workers["down_time"].tolist() == [0, 7.5]


def test_deadline_still_updates_after_all_workers_have_left():
    run = simulate(
        workers=make_constant_workers(1, 9, leaves_at=2),
        algorithm={"kind": "sync", "deadline": 3},
        server={"give_up_after": "never"},
        stop={"time": 99},
    ).run
    assert (run["stop_reason"], run["updates"], run["ended_at"]) == ("stalled", 1, 3)


def test_random_failures_do_not_depend_on_the_algorithm():
    failures = {
        "uptime": {"kind": "exponential", "mean": 9},
        "downtime": {"kind": "exponential", "mean": 3},
    }
    workers = make_constant_workers(1, 5, failures=failures)
    asgd_down_times, sync_down_times = (
        simulate(workers=workers, algorithm=kind, stop={"time": 9000}).workers["down_time"]
        for kind in ("asgd", "sync")
    )
    pd.testing.assert_series_equal(asgd_down_times, sync_down_times)
    np.testing.assert_allclose(asgd_down_times / 9000, 0.25, atol=0.03)
