"""A worker's samples depend only on the seed, its group, its rank and the purpose."""

import numpy as np
import pytest
from hypothesis import given

from tests.coverage_counter import require_coverage
from tests.des.cluster.scenario_strategies import HYPOTHESIS_SETTINGS, algorithms, scenarios
from tests.helpers import RANDOM_WORKERS, simulate


def get_first_compute_times(result, worker_id):
    jobs = result.events.query(f"worker == {worker_id} and outcome == 'used'")
    return (jobs["compute_ended_at"] - jobs["compute_started_at"]).to_numpy()[:100]


def test_samples_depend_on_group_and_rank_and_not_on_worker_id():
    original = simulate(workers=RANDOM_WORKERS, algorithm="asgd", stop={"time": 2000})
    # Rank 1 of `slow` changes from worker 4 to worker 1, and its slowdown doubles.
    workers = {"slow": RANDOM_WORKERS["slow"] | {"count": 4, "slowdown": 8}, "new": {"compute": 1}}
    modified = simulate(workers=workers, algorithm="sync", stop={"updates": 100})
    original_times = get_first_compute_times(original, 4)
    np.testing.assert_allclose(get_first_compute_times(modified, 1), 2 * original_times, atol=1e-8)
    assert not np.allclose(get_first_compute_times(original, 3), original_times)


def simulate_compute_times(scenario):
    """Return the compute times by worker and job index, without those that the log cannot give."""
    events = simulate(**scenario).events.sort_values(["sent_at", "compute_started_at", "sequence"])
    compute_times = events["compute_ended_at"] - events["compute_started_at"]
    # The log does not record the order of the jobs that a worker was sent simultaneously.
    has_ambiguous_index = events.duplicated(["worker", "sent_at"], keep=False)
    index = [events["worker"], events.groupby("worker").cumcount()]
    return compute_times.mask(has_ambiguous_index).set_axis(index).dropna()


@pytest.mark.slow
@require_coverage(has_random_times=5)
@HYPOTHESIS_SETTINGS
@given(
    scenarios(is_interference_free=False),
    algorithms.filter(lambda algorithm: "transport" not in algorithm),
)
def test_samples_do_not_depend_on_the_algorithm(seen, scenario, other_algorithm):
    scenario["incidents"] = [incident for incident in scenario["incidents"] if "down" in incident]
    original_times = simulate_compute_times(scenario)
    other_times = simulate_compute_times(scenario | {"algorithm": other_algorithm})
    expected, actual = original_times.align(other_times, join="inner")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)
    if other_algorithm != scenario["algorithm"] and expected.round(6).nunique() > 4:
        seen["has_random_times"] += 1
