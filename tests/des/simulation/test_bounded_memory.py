"""A simulation's memory does not grow with its updates, jobs in flight or cancelled jobs."""

import tracemalloc

import pytest

from des.algorithms import BUILT_IN_ALGORITHMS
from des.simulation.simulation import Simulation
from tests.helpers import (
    RANDOM_WORKERS,
    TWO_QUADRATICS,
    build_task,
    make_constant_workers,
    run_to_completion,
)


def create_simulation(scenario, mode="plain"):
    return Simulation(build_task(scenario, mode), None, lambda: None)


def measure_peak_bytes(update_count):
    scenario = {
        "workers": RANDOM_WORKERS,
        "workload": {"kind": "quadratic"},
        "step_size": 0.01,
        "stop": {"updates": update_count},
    }
    simulation = create_simulation(scenario, "compiled")
    # Segment lengths adapt to the host's speed, and would make the peak depend on its load.
    simulation._min_segment_event_count = simulation._max_segment_event_count = 512
    simulation.advance(0)
    tracemalloc.start()
    while not simulation.advance(0).result:
        pass
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


@pytest.mark.slow
def test_peak_memory_is_independent_of_update_count():
    assert measure_peak_bytes(30_000) < 1.2 * measure_peak_bytes(3_000)


class ContinuousAsgd(BUILT_IN_ALGORITHMS["asgd"]):
    """Its workers compute without waiting, and get a new model every 50 updates."""

    continuous = True

    def on_arrival(self, job):
        self.server.step(job.gradient)
        if self.server.version % 50 == 0:
            self.server.send_all()


def test_jobs_delayed_by_latency_occupy_no_slots():
    step_size = 1e-4
    simulation = create_simulation(
        {
            "workers": make_constant_workers(1, 1, uplink=1000),
            "algorithm": ContinuousAsgd,
            "workload": TWO_QUADRATICS,
            "step_size": step_size,
            "stop": {"time": 1030},
        }
    )
    result = run_to_completion(simulation)
    assert (result.events["outcome"] == "unfinished").sum() > 1900
    assert simulation._timeline.tape.slot_count < 100  # a few for each model sent, not for each job

    expected_models = [TWO_QUADRATICS["start"]]  # by version
    for job in result.events.query("outcome == 'used'").itertuples():
        curvature = TWO_QUADRATICS["curvatures"][job.worker]
        center = TWO_QUADRATICS["centers"][job.worker]
        gradient = curvature * (expected_models[job.model_version] - center)
        expected_models.append(expected_models[-1] - step_size * gradient)
    assert result.w[0] == pytest.approx(expected_models[-1], abs=1e-12)


def test_cancelled_jobs_do_not_accumulate_in_event_queue(monkeypatch):
    monkeypatch.setattr("des.simulation.timeline._MAX_CANCELLED_EVENTS", 100)
    simulation = create_simulation(
        {
            "workers": make_constant_workers("1ms", 1000),
            "algorithm": {"kind": "sync", "wait_for": 1, "deadline": "1h"},
            "stop": {"updates": 5000},
        }
    )
    assert run_to_completion(simulation).run["ended_at"] == 5
    environment = simulation._timeline._environment
    assert len(environment._queue) + len(environment._deferred_queue._deferred_events) < 250
