"""The times at which the model is evaluated."""

import pytest

from tests.helpers import make_constant_workers, raises_error, simulate


@pytest.mark.parametrize(
    ("stop", "evaluate", "expected_times"),
    [
        ({"time": 8}, {"points": 4}, [0, 2, 4, 6, 8]),
        ({"time": 8}, {"every": 3}, [0, 3, 6, 8]),
        ({"time": 8}, {"every_updates": 5}, [0, 5, 8]),
        ({"time": 1000, "updates": 8}, {"points": 2}, [0, 4, 8]),
        ({"time": 1000}, {"points": 4, "spacing": "log"}, [0, 1, 10, 100, 1000]),
    ],
)
def test_evaluation_times_follow_the_config(stop, evaluate, expected_times):
    metrics = simulate(workers=make_constant_workers(1), stop=stop, evaluate=evaluate).metrics
    assert metrics["evaluated_at"].tolist() == expected_times
    assert metrics["version"].tolist() == expected_times  # there is one update per second


def test_evaluation_count_is_limited(monkeypatch):
    monkeypatch.setattr("des.simulation.evaluation_schedule.MAX_EVALUATIONS", 5)
    with raises_error("limit_exceeded", key="evaluate"):
        simulate(workers=make_constant_workers(1), stop={"updates": 9}, evaluate={"every": 1})
