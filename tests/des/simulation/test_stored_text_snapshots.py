"""Sentences that are stored in the `runs` table, where rewording them would change results."""

import pytest

from tests.des.cluster.helpers import RING, make_outage
from tests.helpers import make_constant_workers, simulate


def test_unreachable_deadline_stalls_with_the_worker_id():
    run = simulate(
        workers=make_constant_workers(1, 3),
        algorithm={"kind": "mifa", "deadline": 2},
        stop={"updates": 5},
    ).run
    assert run["stop_reason"] == "stalled"
    assert run["stop_detail"] == "worker 1 can never reply within the deadline"


def test_ring_warns_about_instant_failure_detection():
    run = simulate(
        workers=make_constant_workers(1, 1),
        incidents=[make_outage(0.5, duration=2)],
        algorithm=RING,
        stop={"time": 5},
    ).run
    assert "Noticing failures was free" in run["remarks"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "1 step of sgd"),
        ({"local_steps": 2000, "local_optimizer": "adamw"}, "2,000 steps of adamw"),
        ({"local_steps": 4, "balance_steps": True}, "1 to 4 steps of sgd"),
        ({"local_steps": 2, "local_optimizer": {"momentum": 0.9}}, "2 steps of sgd with momentum"),
    ],
)
def test_local_training_summary(options, expected):
    run = simulate(
        workers=make_constant_workers(1, 4), algorithm={"kind": "sync"} | options, stop={"time": 1}
    ).run
    assert run["local_training"] == expected
