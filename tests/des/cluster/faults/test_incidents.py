"""Slowdown incidents."""

from tests.des.cluster.helpers import get_job_outcomes
from tests.helpers import make_constant_workers, simulate


def test_slowdowns_multiply_and_apply_to_work_in_progress():
    # Each second of the first job's work takes, in order: 1 s, 2 s, 6 s and 2 s.
    incidents = [
        {"at": 1, "workers": "all", "slowdown": 2},
        {"at": 3, "duration": 6, "workers": [0], "slowdown": 3},
    ]
    result = simulate(workers=make_constant_workers(4), incidents=incidents, stop={"updates": 2})
    assert get_job_outcomes(result) == [(11, "used"), (19, "used")]
