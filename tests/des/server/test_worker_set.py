"""`WorkerSet`, whose internal order determines which worker a random number selects."""

from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from des.server.membership import WorkerSet


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5))), st.booleans())
def test_worker_set_matches_a_list_with_swap_removal(operations, is_initially_full):
    worker_set = WorkerSet(6, is_initially_full)
    expected = list(range(6)) if is_initially_full else []
    for is_addition, worker in operations:
        if is_addition:
            worker_set.add(worker)
            if worker not in expected:
                expected.append(worker)
        else:
            worker_set.discard(worker)
            if worker in expected:
                expected[expected.index(worker)] = expected[-1]
                expected.pop()
    for index, expected_worker in enumerate(expected):
        rng = mock.Mock(**{"random.return_value": (index + 0.5) / len(expected)})
        assert worker_set.draw(rng) == expected_worker
    assert [worker for worker in range(-2, 9) if worker in worker_set] == sorted(expected)
