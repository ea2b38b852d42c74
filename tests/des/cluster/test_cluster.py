"""The life cycle of jobs: staleness, retries, continuous workers and lost work."""

import numpy as np
import pytest
from hypothesis import given
from pytest import approx

from des.simulation.timeline import Timeline
from tests.coverage_counter import require_coverage
from tests.des.cluster.scenario_strategies import HYPOTHESIS_SETTINGS, count_workers, scenarios
from tests.helpers import build_config, make_constant_workers, simulate


def test_staleness_counts_from_the_sent_version():
    events = simulate(
        workers=make_constant_workers(*[1] * 9),
        algorithm={"kind": "asgd", "concurrency": 2},
        stop={"updates": 400},
    ).events
    assert set(events["staleness"][2:400]) <= {0, 1, 2}
    assert events["staleness"].mean() == approx(1, abs=0.01)
    assert events["worker"].nunique() == 9
    assert (events.groupby("sent_at").size() <= 2).all()


def test_dropped_message_is_retried_after_retry_after():
    workers = make_constant_workers(1, uplink={"latency": 1, "drop_probability": 0.25})
    events = simulate(workers=workers, server={"retry_after": 5}, stop={"updates": 3000}).events
    is_lost = events["outcome"] == "lost"
    assert is_lost.mean() == approx(0.25, abs=0.02)
    expected_intervals = np.where(is_lost, 7, 2)[:-1]
    assert (events["sent_at"].diff()[1:].to_numpy() == expected_intervals).all()


def test_continuous_worker_computes_during_its_upload():
    events = simulate(
        workers=make_constant_workers(2, uplink=1), algorithm="ringleader", stop={"updates": 3}
    ).events
    assert events["compute_started_at"][:3].tolist() == [0, 2, 4]
    assert events["model_version"][:3].tolist() == [0, 0, 1]


@pytest.mark.slow
@require_coverage(has_lost_and_used_jobs=25)
@HYPOTHESIS_SETTINGS
@given(scenarios(is_interference_free=False))
def test_lost_jobs_are_never_applied(seen, scenario):
    centers = np.arange(count_workers(scenario)) ** 2.0
    workload = {"kind": "quadratic", "centers": centers, "start": 5}
    result = simulate(
        **scenario | {"algorithm": {"kind": "asgd"}}, workload=workload, step_size=0.1
    )
    expected_models = [5.0]  # by version, from the used jobs alone
    for job in result.events.query("outcome == 'used'").itertuples():
        gradient = expected_models[job.model_version] - centers[job.worker]
        expected_models.append(expected_models[-1] - 0.1 * gradient)
    np.testing.assert_allclose(result.w[0], expected_models[-1], atol=1e-12)
    if {"lost", "used"} <= set(result.events["outcome"]):
        seen["has_lost_and_used_jobs"] += 1


def measure_load(scenario, stop_time):
    """Return the SimPy event count, the peak number of jobs in flight, and the stop reason."""
    timeline = Timeline(build_config(scenario | {"stop": {"time": stop_time}}), scenario["seed"])
    peak_job_count = 0
    while not timeline.stop_signal:
        timeline.advance(23)
        jobs_in_flight = list(timeline._cluster._worker_pool.iter_jobs_in_flight())
        peak_job_count = max(peak_job_count, len(jobs_in_flight))
    return timeline.event_count, peak_job_count, timeline.stop_signal.reason


@pytest.mark.slow
@require_coverage(compared=25, continuous=2)
@HYPOTHESIS_SETTINGS
@given(scenarios(is_interference_free=False))
def test_event_count_is_linear_in_time_and_jobs_in_flight_are_bounded(seen, scenario):
    for group in scenario["workers"].values():
        group.pop("leaves_at", None)
    scenario["incidents"] = []
    short_event_count, short_peak, _ = measure_load(scenario, 80)
    long_event_count, long_peak, stop_reason = measure_load(scenario, 800)
    if stop_reason == "time" and short_event_count > 200:
        assert 6 < long_event_count / short_event_count < 15
        # A longer run samples longer latencies, during which a few more jobs are in flight.
        assert long_peak <= 2 * short_peak + 8
        seen["compared"] += 1
        if scenario["algorithm"]["kind"] in ("malenia", "ringleader"):
            seen["continuous"] += 1
