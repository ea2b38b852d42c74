"""Function calls on the tape: which are compiled, and that all give the same results as NumPy."""

import math
from functools import partial

import numpy as np
import pytest

from des.optim.compression import clip_by_norm
from des.tape import primitives
from des.tape.errors import AlgorithmError
from tests.des.engine.compiler.function_harness import (
    RUN_COUNT,
    EngineHarness,
    apply_with_engine,
    apply_with_numpy,
    make_inputs,
)
from tests.helpers import RANDOM_WORKERS, ROOT, raises_error, simulate
from workloads.common.counter_rng import derive_key


@pytest.fixture(params=["llvm", "fake_cupy", pytest.param("gpu", marks=pytest.mark.gpu)])
def mode(request):
    """Run the test with LLVM, with the fake CuPy, and with a real GPU."""
    if request.param == "llvm":
        return "compiled"
    request.getfixturevalue(request.param)
    return "cupy"


def combine_supported_operations(x, y, r):
    spread = np.sqrt(np.mean((x - x.mean()) ** 2)) + np.linalg.norm(y) / math.sqrt(len(y))
    total = np.sign(x) * np.maximum(abs(x) - r, 0) + np.where(y <= 0, -y, np.floor(y) ** 2)
    total += np.clip(y, -r, 1 / r) * (x @ y / x.size) + np.zeros_like(x) + np.ones_like(y).copy()
    return total / spread * (np.max(x) - y.min()) + (x < r) * np.square(y).astype(y.dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "dtype"), [(1, "f8"), (37, "f4"), (2048, "f8"), (5003, "f4")])
def test_function_is_compiled_once_for_all_scalar_values(mode, eager_calls, length, dtype):
    inputs = make_inputs(2, length, dtype)
    harness = EngineHarness(mode, inputs)
    scalars = [0.5, 2, np.float32(0.25), *range(3, 20)]
    results = [harness.record_call(combine_supported_operations, scalar) for scalar in scalars]
    for actual, scalar in zip(harness.evaluate_vectors(results), scalars, strict=True):
        expected = apply_with_numpy(combine_supported_operations, inputs, scalar)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    assert not eager_calls


def test_scalar_arithmetic_is_in_double_precision(mode, eager_calls):
    ones = np.ones((1, RUN_COUNT, 3), np.float32)
    actual = apply_with_engine(mode, lambda x, beta, t: x / (1 - beta**t), ones, 1 - 1e-9, 2)
    np.testing.assert_allclose(actual, 5e8, rtol=1e-6)
    assert not eager_calls


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("length", "count"), [(1, 1), (7, 7), (50, 11), (3000, 1), (3000, 1700)])
def test_top_k_mask_matches_stable_sort(mode, eager_calls, length, count, dtype):
    function = partial(lambda x, count: primitives.mask_top_k(x, count), count=count)
    distinct = make_inputs(1, length, dtype)
    tied = distinct.round()
    tiny_and_tied = distinct.round(1) * 1e-30
    for inputs in (distinct, tied, tiny_and_tied, np.zeros_like(distinct)):
        expected = inputs[0].copy()
        for vector in expected:
            vector[np.argsort(-abs(vector), kind="stable")[count:]] = 0
        np.testing.assert_array_equal(apply_with_engine(mode, function, inputs), expected)
        np.testing.assert_array_equal(apply_with_numpy(function, inputs), expected)
    assert not eager_calls


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_samples_match_counter_rng(mode, eager_calls, dtype):
    key = np.uint64(2**64 - 12345)
    expected = derive_key(key, np.arange(1, 38, dtype=np.uint64)) / 2.0**64
    actual = apply_with_engine(
        mode, lambda x, key: primitives.sample_uniform(x, key), make_inputs(1, 37, dtype), key
    )
    np.testing.assert_allclose(actual, [expected] * RUN_COUNT, atol=np.finfo(dtype).eps)
    assert not eager_calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("elements", "max_norm", "expected"),
    [
        ([3e30, 4e30], 1, [0.6, 0.8]),
        ([3e-30, 4e-30], 1e-30, [6e-31, 8e-31]),
        ([0, 0], 1, [0, 0]),
        ([3, 4], 1e30, [3, 4]),
    ],
)
def test_clipping_neither_overflows_nor_underflows(mode, elements, max_norm, expected):
    inputs = np.array([[elements] * RUN_COUNT], np.float32)
    for execution_mode in (mode, "plain"):
        with np.errstate(all="ignore"):
            actual = apply_with_engine(execution_mode, clip_by_norm, inputs, max_norm)
        np.testing.assert_allclose(actual, [expected] * RUN_COUNT, rtol=1e-6)


def handle_exception(x, limit):
    try:
        return x if x.max() < limit else x * 0
    except Exception:
        return x


def select_by_vector_value(x, limit):
    return x if x.max() < limit else -x


def select_by_type(x, factor):
    return x * (factor - 99) if type(factor) is int else x * 1  # equal for the example, 100


def sort_elements(x, _):
    return np.sort(x)


@pytest.mark.parametrize(
    "function", [handle_exception, select_by_vector_value, select_by_type, sort_elements]
)
def test_unsupported_function_runs_eagerly(eager_calls, function):
    inputs = 1e6 * abs(make_inputs(1, 5))
    actual = apply_with_engine("compiled", function, inputs, 100)
    np.testing.assert_allclose(actual, apply_with_numpy(function, inputs, 100))
    assert len(eager_calls) == 1


def test_array_constant_is_passed_to_function():
    inputs = make_inputs(1, 5)
    harness = EngineHarness("compiled", inputs)
    factors = [2, np.arange(5.0)]
    results = [harness.record_call(np.multiply, factor) for factor in factors]
    expected = [inputs[0] * factor for factor in factors]
    np.testing.assert_array_equal(harness.evaluate_vectors(results), expected)


def scale_argument(x):
    x *= 2
    return x


def test_mutating_an_argument_raises_as_in_eager_mode():
    with pytest.raises(ValueError, match="read-only"):
        apply_with_engine("compiled", scale_argument, make_inputs(1, 5))


def test_returning_a_scalar_raises_as_in_eager_mode():
    with raises_error("invalid_apply_result", mentions="(5,)", error_type=AlgorithmError):
        apply_with_engine("compiled", lambda x: x.sum(), make_inputs(1, 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        {"kind": "dude", "clip": 0.05, "local_steps": 3},
        {"kind": "asgd", "compress": {"kind": "top_k", "fraction": 0.1}},
        {"kind": "asgd", "compress": {"kind": "quantize", "bits": 3}},
        {"kind": "dc_asgd", "compensation": 2},
        "fedadam",
        f"{ROOT}/scenarios/clipped_dude.py:ClippedDuDe",
    ],
)
def test_all_calls_of_shipped_algorithms_are_compiled(
    mode, eager_calls, executor_threads, algorithm
):
    scenario = {
        "workers": RANDOM_WORKERS,
        "workload": {"kind": "mlp", "data": "digits", "hidden": [60], "dtype": "float64"},
        "algorithm": algorithm,
        "step_size": [0.01, 0.03],
        "stop": {"updates": 30},
        "evaluate": {"points": 2},
    }
    actual = simulate(mode, 2, **scenario)
    assert not eager_calls
    np.testing.assert_allclose(actual.models, simulate(**scenario).models, atol=1e-11)
