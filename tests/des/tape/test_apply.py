"""`server.apply` gives the result of a direct call at that moment, or names the state written."""

import io
import itertools
import pickle
import random
from collections import deque
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
import pytest

import des
from des.engine.engine import Engine
from des.simulation.simulation import Simulation
from des.simulation.trainer import Trainer
from des.tape.errors import AlgorithmError
from des.tape.function_state import FunctionState
from tests.des.server.scripted_algorithm import QUADRATIC, run_script
from tests.helpers import build_task, make_constant_workers, raises_error, run_to_completion

UPDATE_COUNT = 4
STEP_SIZES = [0.25, 0.5]
SETTINGS = {}
global_factor = None
global_velocity = 0.0


def compute_expected_models(get_factor):
    """Return the models after steps along `get_factor(version) * w`, from (3, 4)."""
    factors = np.array([get_factor(version) for version in range(UPDATE_COUNT)])
    return np.outer([np.prod(1 - step_size * factors) for step_size in STEP_SIZES], [3, 4])


def make_scenario(algorithm):
    return {
        "algorithm": algorithm,
        "workers": make_constant_workers(1),
        "workload": QUADRATIC,
        "step_size": STEP_SIZES,
        "stop": {"updates": UPDATE_COUNT},
        "evaluate": {"points": 1},
    }


def run_algorithm(algorithm, mode="plain"):
    task = build_task(make_scenario(algorithm), mode, 1)
    return run_to_completion(Simulation(task, None, lambda: None)).models


def scale_by_global(gradient):
    return gradient * global_factor


class ChangingFactor(des.Algorithm):
    """Scales each gradient by 1 / (1 + version), which its function reads from `source`."""

    def __init__(self, source: str, is_jitted: bool):
        self.source = source
        self.decorate = des.jit if is_jitted else lambda function: function
        self.factors = np.ones(1)
        self.functions = {}

    def scale_by_attribute(self, gradient):
        return gradient * self.factor

    def scale_by_version(self, gradient):
        return gradient / (1 + self.server.version)

    def set_factor(self, factor):
        global global_factor
        self.factor = self.factors[0] = global_factor = SETTINGS["factor"] = factor

    def on_arrival(self, job):
        factor = 1 / (1 + self.server.version)
        self.set_factor(factor)
        factor_list = [factor]
        function, *constants = {
            "attribute": [self.scale_by_attribute],
            "server": [self.scale_by_version],
            "global": [scale_by_global],
            "global dict": [lambda g: g * SETTINGS["factor"]],
            "closure": [lambda g: g * factor],
            "array argument": [lambda g, factors: g * factors[0], self.factors],
            "list argument": [lambda g, factors: g * factors[0], factor_list],
        }[self.source]
        if self.source == "closure" or not self.functions:
            self.functions[self.source] = self.decorate(function)
        direction = self.server.apply(self.functions[self.source], job.gradient, *constants)
        factor = factor_list[0] = np.nan
        self.set_factor(np.nan)
        self.server.step(direction)
        self.server.send(job.worker)


@pytest.mark.parametrize(
    ("source", "is_jitted"),
    [
        *itertools.product(["attribute", "global", "global dict", "closure"], [False]),
        *itertools.product(["server", "array argument", "list argument"], [False, True]),
    ],
)
@pytest.mark.parametrize("mode", ["plain", pytest.param("compiled", marks=pytest.mark.slow)])
def test_function_reads_values_at_time_of_apply(source, is_jitted, mode):
    models = run_algorithm({"kind": ChangingFactor, "source": source, "is_jitted": is_jitted}, mode)
    np.testing.assert_allclose(models, compute_expected_models(lambda version: 1 / (1 + version)))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("attribute", "self.factor"),
        ("global", "global_factor"),
        ("global dict", "SETTINGS"),
        ("closure", "factor"),
    ],
)
@pytest.mark.parametrize("mode", ["plain", pytest.param("compiled", marks=pytest.mark.slow)])
def test_jitted_function_must_read_constants(source, name, mode):
    with raises_error("jit_state_changed", key=name, mentions=name, error_type=AlgorithmError):
        run_algorithm({"kind": ChangingFactor, "source": source, "is_jitted": True}, mode)


def test_resumed_run_equals_undisturbed_run():
    algorithm = {"kind": ChangingFactor, "source": "attribute", "is_jitted": False}
    task = build_task(make_scenario(algorithm), "plain", 1)
    interrupted = Simulation(task, None, lambda: None)
    interrupted._segment_event_count = 4
    interrupted.advance(0)
    assert 0 < interrupted._timeline.gradient_count < UPDATE_COUNT
    checkpoint = io.BytesIO()
    interrupted.save_checkpoint(checkpoint)
    resumed = Simulation(task, None, lambda: None)
    resumed.load_checkpoint(io.BytesIO(checkpoint.getvalue()))
    np.testing.assert_array_equal(run_to_completion(resumed).models, run_algorithm(algorithm))


class ConstantFactor(des.Algorithm):
    def __init__(self, factor: float = 0.5):
        self.factor = factor

    @des.jit
    def scale_gradient(self, gradient):
        return gradient * self.factor

    def on_arrival(self, job):
        self.last_worker = job.worker, self.server.version  # changes, but is not read
        self.server.step(self.server.apply(self.scale_gradient, job.gradient))
        self.server.send(job.worker)


def test_jitted_method_is_deferred(monkeypatch):
    monkeypatch.setattr(Trainer, "execute_call", None)
    expected = compute_expected_models(lambda _: 0.5)
    np.testing.assert_allclose(run_algorithm(ConstantFactor), expected)


@pytest.mark.slow
def test_jitted_method_is_compiled_for_each_instance(monkeypatch):
    monkeypatch.setattr(Engine, "execute_call", None)
    for factor in (0.5, 0.25):
        models = run_algorithm({"kind": ConstantFactor, "factor": factor}, "compiled")
        np.testing.assert_allclose(models, compute_expected_models(lambda _, c=factor: c))


@des.jit
def scale_vector(vector, factor=2.0):
    """Return the scaled vector."""
    return vector * factor


def test_jitted_function_of_its_arguments_needs_no_check():
    assert not FunctionState(des.jit(lambda g: g / np.linalg.norm(g))).variables


def test_jitted_function_is_an_ordinary_function():
    assert scale_vector(np.ones(2)).tolist() == [2, 2]
    assert scale_vector.__doc__ == "Return the scaled vector."
    assert pickle.loads(pickle.dumps(scale_vector)) is scale_vector
    assert pickle.loads(pickle.dumps(ConstantFactor(3).scale_gradient))(2) == 6
    assert pickle.loads(pickle.dumps(des.jit(np.negative)))(2) == -2
    with pytest.raises(TypeError):
        des.jit(3)


class Averager:
    __slots__ = ("total",)

    def __call__(self, gradient):
        self.total = gradient
        return gradient


def accumulate_globally(gradient):
    global global_velocity
    global_velocity = global_velocity + gradient
    return global_velocity


def accumulate_in_default(gradient, history=[]):  # noqa: B006
    history.append(gradient)
    return gradient


def make_accumulator():
    total = 0

    def accumulate(gradient):
        nonlocal total
        total = total + gradient
        return total

    return accumulate


class StatefulMethods:
    def __init__(self):
        self.velocity = 0.0
        self.total = np.zeros(2)
        self.nested = {"recent": [deque()]}
        self.rng = np.random.default_rng(0)

    @cached_property
    def mask(self):
        return np.ones(2)

    def rebind(self, gradient):
        self.velocity = self.velocity + gradient
        return self.velocity

    def define(self, gradient):
        self.first = getattr(self, "first", gradient)
        return self.first

    def add_in_place(self, gradient):
        self.total += gradient
        return self.total

    def append(self, gradient):
        self.nested["recent"][0].append(gradient)
        return gradient

    def set_on_class(self, gradient):
        type(self).shared = gradient
        return gradient

    def read_only(self, gradient):
        rng = np.random.default_rng(len(self.nested))
        return gradient * self.mask + self.total + 0 * rng.random()


@pytest.mark.parametrize(
    ("make_function", "name"),
    [
        (lambda state: state.rebind, "self.velocity"),
        (lambda state: lambda g: state.rebind(g), "state.velocity"),
        (lambda state: partial(lambda g, owner: owner.rebind(g), owner=state), "owner.velocity"),
        (lambda state: state.define, "self.first"),
        (lambda state: state.add_in_place, "self.total"),
        (lambda state: state.append, "self.nested['recent'][0]"),
        (lambda state: state.set_on_class, "StatefulMethods.shared"),
        (lambda state: lambda g: g * state.rng.random(), "state.rng"),
        (lambda _: lambda g: g * np.random.random(), "numpy.random"),
        (lambda _: lambda g: g * random.random(), "random"),
        (lambda _: Averager(), "self.total"),
        (lambda _: accumulate_globally, "global_velocity"),
        (lambda _: accumulate_in_default, "history"),
        (lambda _: make_accumulator(), "total"),
    ],
)
def test_write_is_named(make_function, name):
    function = make_function(StatefulMethods())
    state = FunctionState(function)
    function(np.ones(2))
    assert state.find_write() == name


def test_reading_state_is_not_a_write():
    function = StatefulMethods().read_only
    state = FunctionState(function)
    function(np.ones(2))
    assert state.find_write() is None


def test_value_that_a_failed_run_wrote_fails_the_retry():
    cache = {}

    def on_arrival(self, job):
        self.server.apply(lambda g: cache.setdefault("first", g.copy()), job.gradient)

    for _ in range(2):
        with raises_error("apply_writes_state", key="cache", error_type=AlgorithmError):
            run_script(on_arrival)


def flip_sign(gradient, signs):
    signs[0] = -signs[0]  # an even number of runs restores it
    return gradient * signs[0]


@pytest.mark.parametrize("step_size", [1, [1, 2]])
@pytest.mark.parametrize("decorate", [des.jit, lambda function: function])
@pytest.mark.parametrize(
    ("make_arguments", "name"),
    [
        (lambda _: [flip_sign, [1]], "argument 2"),
        (lambda self: [lambda g: g * self.server.rng.random()], "self.server.rng"),
        (lambda self: [lambda g: self.server.send(0) or g], "self.server"),
        (lambda self: [lambda g: self.server.stall("too large")], "self.server"),
    ],
)
def test_write_fails_run_even_if_algorithm_catches_errors(
    make_arguments, name, decorate, step_size
):
    def on_arrival(self, job):
        function, *constants = make_arguments(self)
        with suppress(Exception):
            self.server.apply(decorate(function), job.gradient, *constants)

    with raises_error("apply_writes_state", key=name, error_type=AlgorithmError):
        run_script(on_arrival, step_size=step_size)


@pytest.mark.parametrize("mode", ["plain", pytest.param("compiled", marks=pytest.mark.slow)])
def test_write_of_jitted_function_fails_run(mode):
    def on_arrival(self, job):
        self.server.apply(des.jit(accumulate_globally), job.gradient)

    with raises_error("jit_state_changed", key="global_velocity", error_type=AlgorithmError):
        run_script(on_arrival, mode=mode)


def test_function_is_not_called_for_ended_run():
    def on_arrival(self, job):
        self.server.step(self.server.apply(lambda g: g * (1 / float(g[0])) * g[0], job.gradient))

    result = run_script(on_arrival, step_size=[0.5, 1e9], stop={"time": 4}, evaluate={"points": 4})
    assert [run["stop_reason"] for run in result.runs] == ["time", "diverged"]
