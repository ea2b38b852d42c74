"""The queue of a server with a handling time."""

from tests.helpers import make_constant_workers, simulate


def test_arrivals_are_served_in_order_with_ties_broken_by_worker_id():
    events = simulate(
        workers=make_constant_workers(2, 1, 1),
        server={"handling_time": 2},
        algorithm="asgd",
        stop={"time": 7},
    ).events
    actual = events[["worker", "arrived_at", "handled_at", "staleness"]][:3].to_numpy().tolist()
    assert actual == [[1, 1, 3, 0], [2, 1, 5, 1], [0, 2, 7, 2]]


def test_cancelling_the_job_in_service_frees_the_server():
    # The deadline cancels the second job at 12 s, 1 s into its handling.
    events = simulate(
        workers=make_constant_workers(1, 1),
        server={"handling_time": 10},
        algorithm={"kind": "sync", "deadline": 12},
        stop={"updates": 2},
    ).events
    assert events["handled_at"].dropna().tolist() == [11, 23]
