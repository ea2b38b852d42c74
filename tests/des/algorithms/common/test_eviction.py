"""Cached gradients of workers that are down: frozen by default, evicted under DuDe's `patience`."""

import pytest

from tests.helpers import make_constant_workers, simulate

WORKER_AND_GROUP = "2 (all)"  # as the remarks identify the absent worker


@pytest.mark.parametrize("start", ["wait", "zeros"])
def test_timeout_evicts_entry_until_worker_reports_again(start):
    def run_dude(time, **options):
        # The optimum is 8 with all three workers, and 2 without worker 2.
        return simulate(
            workers=make_constant_workers(1, 1, 1),
            workload={"kind": "quadratic", "centers": [1, 3, 20]},
            incidents=[{"at": 1.5, "duration": 300, "workers": 2, "down": True}],
            algorithm={"kind": "dude", "start": start, **options},
            step_size=0.1,
            stop={"time": time},
        )

    frozen = run_dude(300)
    assert frozen.w[0] > 10  # the first gradient of worker 2 stays in the mean
    assert WORKER_AND_GROUP in frozen.run["remarks"]
    assert "`patience`" in frozen.run["remarks"]

    evicted = run_dude(300, patience=5)
    assert evicted.w[0] == pytest.approx(2)
    assert WORKER_AND_GROUP in evicted.run["remarks"]
    assert "`patience`" not in evicted.run["remarks"]

    # The timeout expires at 6.5 s.
    before_timeout = run_dude(6.4, patience=5).w
    after_timeout = run_dude(7, patience=5).w
    assert before_timeout == run_dude(6.4).w
    assert after_timeout != before_timeout
    assert after_timeout != run_dude(7).w

    recovered = run_dude(2000, patience=5)
    assert recovered.w[0] == pytest.approx(8)
    assert recovered.run["remarks"] is None


@pytest.mark.parametrize(("kind", "has_cache"), [("mifa", True), ("ca2fl", True), ("asgd", False)])
def test_remarks_identify_workers_with_frozen_entries(kind, has_cache):
    result = simulate(
        workers=make_constant_workers(1, 1, 1),
        incidents=[{"at": 5, "workers": 2, "down": True}],
        algorithm=kind,
        stop={"time": 50},
    )
    assert (WORKER_AND_GROUP in (result.run["remarks"] or "")) == has_cache
