"""Under `des.jit`, numbers keep Python's meaning: the engine's results equal a direct call's."""

import random
from contextlib import suppress

import numpy as np
import pytest

from tests.des.engine.compiler.function_harness import (
    EngineHarness,
    apply_with_numpy,
    make_inputs,
)

pytestmark = pytest.mark.slow

FUNCTION_COUNT = 30
INTEGERS = [0, 1, 2, 5, -3, 2**62 + 1]
NUMBERS = [*INTEGERS, 0.5, -2.25, True, False, np.int64(3), np.uint8(200), np.float32(1.5)]
NUMBER_STATEMENTS = [
    "{0} = {1} + {2}",
    "{0} -= {1}",
    "{0} *= {1}",
    "{0} = {1} // 3",
    "{0} = ({1} * 6364136223846793005 + 1) % 1000",
    "{0} = ({1} > 1) + ({2} > 3)",
    "{0} = {1} if ({2} < 2) is True else -1",
    "{0} = 2 if {1} is True else {2}",
    "{0} = max({1}, {2})",
    "{0} = np.minimum({1}, 4)",
    "{0} = abs({1}) / (1 + abs({2}))",
    "{0} = not {1}",
]
VECTOR_STATEMENTS = [
    "y = y * ({0} % 7)",
    "y += {0} % 5",
    "y -= x * ({0} >= {1})",
    "y = y + np.where({0} > 0, x, -y)",
    "alias = y; alias *= 0.5",
    "total = norm; total += {0} % 3; y = y * (norm / total)",
    "norm *= 2",
    "y = y * ((x > 0) + (x > 1))",
    "y = y + np.where(x > 0, x > 1, y > 0)",
]


def generate_source(rng):
    """Return the source of a random function `f(x, a, b)` of a vector and two numbers."""
    lines = ["y = x.copy()", "norm = np.linalg.norm(x)", "c = a"]
    for templates in [NUMBER_STATEMENTS, NUMBER_STATEMENTS, VECTOR_STATEMENTS] * 2:
        lines.append(rng.choice(templates).format(*rng.choices("abc", k=3)))
    return "\n    ".join(["def f(x, a, b):", *lines, "return y + c % 11"])


def assert_matches_direct_calls(function, argument_lists, dtype="float64", mode="compiled"):
    """Record all calls in one segment, without those that raise when they are made directly."""
    inputs = make_inputs(1, 5, dtype)
    harness = EngineHarness(mode, inputs)
    results = []
    expected = []
    with np.errstate(all="ignore"):
        for arguments in argument_lists:
            with suppress(ArithmeticError, TypeError):
                expected.append(apply_with_numpy(function, inputs, *arguments))
                results.append(harness.record_call(function, *arguments))
        actual = harness.evaluate_vectors(results)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-9)
    return len(results)


def test_random_functions_match_direct_calls(eager_calls):
    rng = random.Random(0)
    call_count = 0
    for _ in range(FUNCTION_COUNT):
        source = generate_source(rng)
        namespace = {"np": np}
        exec(source, namespace)
        argument_lists = [rng.choices(INTEGERS, k=2) for _ in range(3)]
        argument_lists.append(rng.choices(NUMBERS, k=2))
        print(source, argument_lists)  # shown if the test fails
        call_count += assert_matches_direct_calls(namespace["f"], argument_lists)
    assert len(eager_calls) < call_count / 2


def divide_unless_zero(x, count):
    try:
        return x * (1 / count)
    except ZeroDivisionError:
        return -x


def add_to_array_of_no_dimensions(x, count):
    factor = alias = np.where(x.max() > 0, x.max(), 1.0)
    alias += count
    return x * factor


@pytest.mark.parametrize(
    ("function", "values", "eager_count"),
    [
        (lambda x, k: x * (k % 2), [2**62 + 1, 2**62, 2**200 + 1], 0),
        (lambda x, k: x * (1 / k) if k else -x, [2, 0, 3], 0),
        (lambda x, k: x * {None: 1, "a": 2, True: 3}[k], [None, "a", True, None], 0),
        (lambda x, k: x * (k + k), [np.uint8(200), 200], 0),
        (lambda x, k: x * 2 if isinstance(k, int) else x, [0, 1], 2),
        (lambda x, k: x * ((x > 0).copy() + (x > k)), [0, -1], 2),
        (lambda x, k: x * k / k, [np.float64(2), np.float64(1e-60)], 1),
        (divide_unless_zero, [1, 2, 0, 4], 1),
        (add_to_array_of_no_dimensions, [0, 1], 0),
    ],
)
def test_call_is_compiled_only_if_exact(eager_calls, function, values, eager_count):
    argument_lists = [[value] for value in values]
    assert assert_matches_direct_calls(function, argument_lists, "float32") == len(values)
    assert len(eager_calls) == eager_count


def test_function_is_verified_even_if_its_program_is_cached():
    assert_matches_direct_calls(lambda x: x * 2, [[]])
    assert_matches_direct_calls(lambda x: x * (3 if isinstance(x, np.ndarray) else 2), [[]])
