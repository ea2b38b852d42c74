"""When a job's vectors may be read, and the states of a job that `server.hold` defers."""

import pytest

from des.server.job import ResultState
from des.tape.errors import AlgorithmError
from tests.des.server.scripted_algorithm import run_script
from tests.helpers import raises_error


def read_previous_job(self, job):
    self.first_job = getattr(self, "first_job", job)
    self.server.step(self.first_job.gradient)


def read_then_hold(self, job):
    self.server.step(job.gradient)
    self.server.hold(job)


def resolve_twice(self, job):
    deferred_job = self.server.hold(job)
    deferred_job.use(lambda job: None)
    deferred_job.lose()


@pytest.mark.parametrize(
    ("on_arrival", "code", "mentions"),
    [
        (read_previous_job, "job_not_readable", "on_arrival"),
        (lambda self, job: job.model, "model_not_kept", "keeps_models"),
        (lambda self, job: job.uncorrected_gradient, "missing_local_correction", ()),
        (read_then_hold, "job_not_holdable", ()),
        (resolve_twice, "job_already_resolved", ()),
    ],
)
def test_invalid_job_access_raises(on_arrival, code, mentions):
    with raises_error(code, mentions=mentions, error_type=AlgorithmError):
        run_script(on_arrival)


@pytest.mark.parametrize(
    ("resolve", "final_state", "outcome", "gradient_count"),
    [
        (lambda deferred_job: deferred_job.use(lambda job: None), ResultState.USED, "used", 1),
        (lambda deferred_job: deferred_job.lose(), ResultState.UNREAD, "lost", 0),
    ],
)
def test_held_job_is_reserved_until_resolved(resolve, final_state, outcome, gradient_count):
    states = []

    def on_arrival(self, job):
        def on_timer():
            resolve(deferred_job)
            states.append(job.result_state)

        states.append(job.result_state)
        deferred_job = self.server.hold(job)
        states.append(job.result_state)
        self.server.after(0.25, on_timer)

    result = run_script(on_arrival, stop={"time": 1.5})
    assert states == [ResultState.UNREAD, ResultState.RESERVED, final_state]
    assert result.events["outcome"][0] == outcome
    assert result.run["gradients"] == gradient_count


@pytest.mark.parametrize(
    "resolve", [lambda held: None, lambda held: held.lose(), lambda held: held.use(lambda _: None)]
)
def test_held_job_is_unreadable_outside_its_action(resolve):
    def on_arrival(self, job):
        resolve(self.server.hold(job))
        self.server.step(job.gradient)

    with raises_error("job_not_readable", error_type=AlgorithmError):
        run_script(on_arrival)


def test_job_cannot_be_held_again_in_its_action():
    with raises_error("job_not_holdable", error_type=AlgorithmError):
        run_script(lambda self, job: self.server.hold(job).use(self.server.hold))


@pytest.mark.parametrize(
    ("resolve", "outcome", "gradient_count"),
    [(lambda held: held.lose(), "lost", 0), (lambda held: held.use(lambda _: None), "used", 2)],
)
def test_job_resolved_in_its_own_on_arrival_is_logged(resolve, outcome, gradient_count):
    result = run_script(lambda self, job: resolve(self.server.hold(job)))
    assert result.events["outcome"][:2].tolist() == [outcome] * 2
    assert result.run["gradients"] == gradient_count
