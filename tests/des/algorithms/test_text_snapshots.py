"""The wording that algorithms store in the columns `remarks` and `stop_detail`."""

import pytest

from tests.helpers import make_constant_workers, simulate


def simulate_departure(**scenario):
    incidents = [{"at": 5.5, "workers": 1, "down": True}]
    workers = make_constant_workers(1, 1)
    return simulate(workers=workers, incidents=incidents, stop={"time": 50}, **scenario).run


@pytest.mark.parametrize(
    ("options", "ending"),
    [({}, "frozen, which `patience` would drop"), ({"patience": 5}, "frozen or dropped")],
)
def test_absence_remark(options, ending):
    run = simulate_departure(algorithm={"kind": "dude", **options})
    expected = f"Worker 1 (all) spent over 20% of the run down, with cached entries {ending}"
    assert run["remarks"] == expected


def test_stall_detail():
    run = simulate_departure(algorithm="sync", server={"give_up_after": "never"})
    assert run["stop_detail"] == "the next update waits for workers that never return (gone: 1)"
