"""The vectors, function calls, noise and timers that `Server` gives an algorithm."""

import numpy as np
import pytest

from des.tape.errors import AlgorithmError
from tests.des.server.scripted_algorithm import QUADRATIC, run_script
from tests.helpers import raises_error


@pytest.mark.parametrize("workload", [QUADRATIC, None])
@pytest.mark.parametrize(
    "on_arrival",
    [
        lambda self, job: 1 if job.gradient else 0,
        lambda self, job: job.gradient > 0,
        lambda self, job: job.gradient == 0,
        lambda self, job: job.gradient[0],
        lambda self, job: np.linalg.norm(job.gradient),
        lambda self, job: np.sign(self.server.model),
        lambda self, job: float(self.table.mean),
        lambda self, job: job.gradient * job.gradient,
        lambda self, job: np.multiply(job.gradient, job.gradient),
        lambda self, job: np.divide(2.0, job.gradient),
        lambda self, job: np.multiply(2.0, job.gradient, out=self.vector),
    ],
)
def test_reading_vector_value_raises(on_arrival, workload):
    with raises_error("vector_value_access", mentions="server.apply", error_type=AlgorithmError):
        run_script(on_arrival, workload=workload)


def test_temporary_vector_expires_when_callback_returns():
    def on_arrival(self, job):
        self.velocity = getattr(self, "velocity", job.gradient) * 0.5

    with raises_error("vector_expired", error_type=AlgorithmError):
        run_script(on_arrival)


def test_vector_arithmetic_and_apply_with_two_outputs():
    def on_arrival(self, job):
        previous_gradient = self.table[job.worker]
        self.table.replace(job)
        self.vector *= 2
        self.vector += np.float64(3) * job.gradient - previous_gradient / 2
        model, vector = self.server.apply(
            lambda first, second: (second, first), self.vector, self.server.model, outputs=2
        )
        self.server.update(-model + vector)

    # In units of the initial model: the vector is 3, so w = 3 - 1 = 2. Then the vector is
    # 6 + 6 - 1/2, so w = 11.5 - 2.
    assert run_script(on_arrival).w.tolist() == [3 * 9.5, 4 * 9.5]


def test_numpy_names_of_linear_operators_are_supported():
    def on_arrival(self, job):
        self.vector.set(np.add(np.multiply(job.gradient, 2.0), np.multiply(3, job.gradient)))
        self.vector /= 10
        self.server.step(np.subtract(self.vector, np.negative(np.divide(job.gradient, 4))))

    assert run_script(on_arrival).w.tolist() == [3 / 16, 4 / 16]


def test_apply_calls_function_separately_for_each_step_size():
    def on_arrival(self, job):
        self.server.step(self.server.apply(lambda g: g / np.linalg.norm(g), job.gradient))

    models = run_script(on_arrival, step_size=[1, 2]).models
    np.testing.assert_allclose(models, [[1.8, 2.4], [0.6, 0.8]])


def test_apply_rejects_scalar_result():
    with raises_error("invalid_apply_result", error_type=AlgorithmError):
        run_script(lambda self, job: self.server.apply(np.sum, job.gradient))


def test_after_rejects_zero_delay():
    with raises_error("invalid_value", key="seconds", mentions="1 ns", error_type=AlgorithmError):
        run_script(lambda self, job: self.server.after(0, print))


def test_timer_fires_unless_cancelled_and_noise_is_seeded():
    def on_arrival(self, job):
        self.server.after(0.25, lambda: self.server.step(self.server.noise()))
        self.server.after(0.5, lambda: self.server.stall("a cancelled timer fired")).cancel()

    workload = QUADRATIC | {"start": [0] * 4000}
    result, same_seed, other_seed = (
        run_script(on_arrival, workload=workload, seed=seed) for seed in (1, 1, 2)
    )
    assert (result.run["updates"], result.run["stop_reason"]) == (1, "time")
    assert (result.w == same_seed.w).all()
    assert (result.w != other_seed.w).all()
    assert result.w.std() == pytest.approx(1, rel=0.05)
