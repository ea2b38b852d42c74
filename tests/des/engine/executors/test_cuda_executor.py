"""Whole simulations in the mode "cupy": always on the fake CuPy, and on a GPU if there is one."""

import numpy as np
import pytest

import des
from des.algorithms import BUILT_IN_ALGORITHMS
from des.simulation.simulation import Simulation
from tests.des.engine.fake_cupy import operation_counts
from tests.helpers import RANDOM_WORKERS, build_task, load_data, run_to_completion, simulate

DIGITS = {"data": "digits", "batch_size": 8, "l2": 0.01}
QUADRATIC = {"kind": "quadratic", "noise": 1}
LINEAR = DIGITS | {"kind": "linear", "gap": False}
LOGISTIC = DIGITS | {"kind": "logistic", "data": {"kind": "digits", "positive": 3}}
SOFTMAX = DIGITS | {"kind": "softmax", "gap": False}
MLP = DIGITS | {"kind": "mlp", "hidden": [12, 6]}
CNN = DIGITS | {"kind": "cnn", "channels": [3, 4], "kernel": 2, "hidden": 8}


def make_scenario(workload=QUADRATIC, **overrides):
    return {
        "workers": RANDOM_WORKERS,
        "workload": workload,
        "step_size": [0.01, 0.03],
        "stop": {"updates": 40},
        "evaluate": {"points": 2},
        **overrides,
    }


def assert_matches_numpy(scenario, tolerance):
    actual = simulate("cupy", **scenario)
    expected = simulate("plain", **scenario)
    assert actual.events.equals(expected.events)
    assert actual.run["computed_by"] == "cupy"
    assert expected.run["computed_by"] == "plain"
    assert expected.metrics["loss"].nunique() > 2
    assert np.isfinite(expected.models).all()
    np.testing.assert_allclose(actual.models, expected.models, atol=tolerance)
    for column in ("loss", "grad_norm_sq"):
        np.testing.assert_allclose(
            actual.metrics[column], expected.metrics[column], rtol=100 * tolerance
        )


def count_device_operations(scenario):
    """Return the launches, uploads and downloads of `scenario` on the fake CuPy."""
    task = build_task(scenario, "cupy")
    simulation = Simulation(task, load_data(task.config), lambda: None)
    # Use a single tape segment, regardless of the host's speed.
    simulation._segment_event_count = simulation._max_segment_event_count
    simulation._previous_segment_event_count = simulation._max_segment_event_count
    operation_counts.clear()
    run_to_completion(simulation)
    return operation_counts.copy()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-11)])
@pytest.mark.parametrize("workload", [QUADRATIC, LINEAR, LOGISTIC, SOFTMAX, MLP, CNN])
def test_workload_matches_numpy(cupy, workload, dtype, tolerance):
    assert_matches_numpy(make_scenario(workload | {"dtype": dtype}), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        *BUILT_IN_ALGORITHMS,
        {"kind": "dude", "clip": 0.5, "local_steps": 2},
        {"kind": "asgd", "compress": {"kind": "top_k", "fraction": 0.3}},
        {"kind": "asgd", "compress": {"kind": "quantize", "bits": 3}},
    ],
)
def test_algorithm_matches_numpy(cupy, algorithm):
    optimizer = "adam" if isinstance(algorithm, dict) else "sgd"
    assert_matches_numpy(make_scenario(algorithm=algorithm, optimizer=optimizer), 1e-11)


@pytest.mark.slow
def test_device_checkpoint_resumes_on_host(cupy, tmp_path):
    scenario = make_scenario(
        stop={"updates": 200}, step_size=[0.01, 50], evaluate={"every_updates": 20}
    )
    checkpoint_path = tmp_path / "checkpoint.npz"
    device_simulation = Simulation(build_task(scenario, "cupy"), None, lambda: None)
    device_simulation.advance(0)
    with checkpoint_path.open("wb") as file:
        device_simulation.save_checkpoint(file)

    host_simulation = Simulation(build_task(scenario), None, lambda: None)
    host_simulation.load_checkpoint(checkpoint_path)
    actual = run_to_completion(host_simulation)
    assert actual.run["computed_by"] == "cupy, plain"
    np.testing.assert_allclose(actual.models, simulate(**scenario).models, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dude", "ringleader", {"kind": "asgd", "clip": 1}])
def test_host_transfers_do_not_grow_with_updates(fake_cupy, algorithm):
    scenario = make_scenario(MLP, algorithm=algorithm)
    count_device_operations(scenario)  # uploads the dataset, which is then cached on the device
    short_counts = count_device_operations(scenario | {"stop": {"updates": 20}})
    long_counts = count_device_operations(scenario | {"stop": {"updates": 200}})
    assert long_counts["downloads"] == short_counts["downloads"] > 0
    assert long_counts["uploads"] == short_counts["uploads"] > 0
    assert long_counts["launches"] > short_counts["launches"]


@pytest.mark.slow
def test_gradient_batch_and_its_updates_take_two_launches(fake_cupy):
    def count_launches(update_count):
        scenario = make_scenario(CNN, stop={"updates": update_count})
        return count_device_operations(scenario)["launches"]

    count_launches(1)  # compiles and verifies the kernels
    baseline_count = count_launches(20)
    assert 200 / 5 < count_launches(220) - baseline_count <= 2 * 200


HOST_MASK = np.arange(10) % 2


class HostArrayAlgorithm(des.Algorithm):
    """Combines vectors with NumPy arrays: a global, and an argument of `server.apply`."""

    def on_arrival(self, job):
        masked = self.server.apply(lambda gradient: gradient * HOST_MASK, job.gradient)
        scaled = self.server.apply(np.multiply, masked, np.linspace(1, 2, 10))
        self.server.step(scaled + self.server.noise() * 0.1)
        self.server.send(job.worker)


def test_applied_function_may_use_host_arrays(cupy):
    assert_matches_numpy(make_scenario(algorithm=HostArrayAlgorithm), 1e-11)


def clear_argument(model):
    model *= 0
    return model


class ArgumentMutatingAsgd(BUILT_IN_ALGORITHMS["asgd"]):
    def on_arrival(self, job):
        self.server.apply(clear_argument, self.server.model)
        super().on_arrival(job)


def test_applied_function_cannot_mutate_model(cupy):
    with pytest.raises(ValueError, match="read-only"):
        simulate("cupy", **make_scenario(algorithm=ArgumentMutatingAsgd))
