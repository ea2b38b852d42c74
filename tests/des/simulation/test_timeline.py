"""How a timeline stops."""

import pytest

import des
from tests.helpers import make_constant_workers, simulate


class NonUpdatingAlgorithm(des.Algorithm):
    def on_arrival(self, job):
        self.server.send(job.worker)


def test_events_at_the_stop_time_are_processed():
    result = simulate(
        workers=make_constant_workers("100ms", "200ms"), algorithm="asgd", stop={"time": 30}
    )
    assert result.run["updates"] == 450
    assert result.events["handled_at"].max() == 30


def test_run_without_updates_stalls(monkeypatch):
    monkeypatch.setattr("des.simulation.timeline.MAX_EVENTS_WITHOUT_UPDATE", 1000)
    run = simulate(
        workers=make_constant_workers(1), algorithm=NonUpdatingAlgorithm, stop={"updates": 1}
    ).run
    assert run["stop_reason"] == "stalled"
    assert "1,100" in run["stop_detail"]  # the limit, plus 100 events for the worker


@pytest.mark.slow
def test_round_trip_of_zero_nanoseconds_stalls():
    workers = make_constant_workers(0, link={"bandwidth": "400Gbit/s"})
    run = simulate(workers=workers, server={"message_size": 8}, stop={"time": 1}).run
    assert (run["stop_reason"], run["ended_at"]) == ("stalled", 0)
    assert "0 ns" in run["stop_detail"]
