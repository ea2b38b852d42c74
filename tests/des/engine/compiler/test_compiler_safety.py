"""The checks that keep compiled code from computing wrong results or writing out of bounds."""

import numpy as np
import pytest

from des.engine.compiler.jit import JitBackend
from des.engine.compiler.llvm.executable import LlvmExecutable
from des.engine.compiler.tracer import UnsupportedOperationError, trace_function
from des.engine.compiler.verify import compile_and_verify
from tests.helpers import raises_error
from workloads.models.array_backend import ArrayBackend
from workloads.models.layers import Dense
from workloads.models.losses import SquaredLoss
from workloads.models.network import Network
from workloads.models.objective import Objective

ROW_INDICES = np.array([3, 1, 2, 0, 5, 4])
# A statement, the code of the error that tracing it raises, and a name that the message contains.
UNSUPPORTED_STATEMENTS = [
    ("np.add(x, doubles, out=out)", "mixed_dtypes", "float64"),
    ("out[...] = x * np.float64(1 / 3)", "mixed_dtypes", "float64"),
    ("out[...] = x + rows", "mixed_dtypes", "int64"),
    ("out[...] = (x > 1.5) + (x > 1.2)", "mixed_dtypes", "bool"),  # for bools, `+` is `or`
    ("out[...] = (x > 1.5).sum(axis=3)", "mixed_dtypes", "bool"),
    ("out[...] = backend.take(x[0, 0], rows, np.float64)", "mixed_dtypes", "float64"),
    ("out[...] = x; out[..., 1:] += out[..., :-1]", "output_overlaps_input", "add"),
    ("out[...] = x; out += out.swapaxes(2, 3)", "output_overlaps_input", "add"),
    ("out[...] = x; out -= out[..., :1]", "output_overlaps_input", "subtract"),
    ("out[...] = x; backend.tensordot(out, x, out=out)", "output_overlaps_input", "tensordot"),
    (
        "backend.as_strided(out, (3, 3), (4, 4))[...] = x[0, 0, :3, :3]",
        "output_not_writable",
        "(4, 4)",
    ),
    (
        "out[...] = backend.as_strided(x[..., :1, :], (6, 6), (24, 4))",
        "view_out_of_bounds",
        "(24, 4)",
    ),
    ("out[...] = x[..., [1, 0, 2, 3, 4, 5]]", "advanced_indexing", "list"),
    ("out[...] = x * x[0, 0, 0, 0]", "scalar_indexing", "(0, 0, 0, 0)"),
    ("out[...] = x + global_array", "untraced_operand", "ndarray"),
    ("out[...] = backend.take(x[0, 0], rows[::-1], x.dtype)", "unsupported_row_indices", "(-8,)"),
    ("out[...] = x if x[..., :1, :1] > 5 else 7.0", "traced_value_access", "(1, 1, 1, 1)"),
    ("out[...] = np.where(x > 1.5, x, 0)", "unsupported_function", "where"),
    ("out[...] = np.cbrt(x)", "unsupported_function", "cbrt"),
    ("out[...] = np.add.reduce(x)", "unsupported_function", "add.reduce"),
    ("np.add(x, x, out=out, where=x > 1.5)", "tracing_failed", "where"),
    ("out[...] = x.sum()", "tracing_failed", "axis"),
    ("out[...] = x.swapaxes(2, 3).reshape(36).reshape(6, 6)", "tracing_failed", "copy"),
    ("out[..., :0] = 1.0", "empty_array", "(1, 1, 6, 0)"),
]


def make_random_array(*shape, dtype=np.float32):
    """Return values from 1 to 2, which depend only on `shape`."""
    return np.random.default_rng(shape).uniform(1, 2, shape).astype(dtype)


def make_function(statement):
    """Return array code that executes `statement` on the arrays from `make_arguments`."""

    def execute_statement(backend, x, out, doubles, rows):
        exec(statement, {"np": np, "global_array": make_random_array(6)}, dict(locals()))

    return execute_statement


def make_arguments():
    x = make_random_array(1, 1, 6, 6)
    return x, np.zeros_like(x), make_random_array(6, dtype=np.float64), ROW_INDICES


def multiply_by_two(backend, x, out):
    np.multiply(x, 2.0, out=out)


@pytest.mark.parametrize(("statement", "code", "mention"), UNSUPPORTED_STATEMENTS)
def test_unsupported_operation_is_rejected_and_runs_eagerly(statement, code, mention):
    function = make_function(statement)
    with raises_error(code, mentions=mention, error_type=UnsupportedOperationError) as caught:
        trace_function(function, make_arguments())

    backend = JitBackend(LlvmExecutable)
    x, actual, *other_arguments = make_arguments()
    expected = actual.copy()
    backend.compile_function(function)(x, actual, *other_arguments)
    function(ArrayBackend(), x, expected, *other_arguments)
    assert str(caught.value) in backend.fallback_reason
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "statement",
    [
        "backend.tensordot(x[..., :5], x, out=out)",
        "backend.tensordot(x, x, out=out[..., :5])",
        "out[..., :5] = x",
        "out[...] = x.sum(axis=4)",
    ],
)
def test_shape_mismatch_raises_numpys_error(statement):
    compiled = JitBackend(LlvmExecutable).compile_function(make_function(statement))
    with pytest.raises(ValueError, match="shape|dimension"):
        compiled(*make_arguments())


def test_each_layout_is_compiled_separately():
    backend = JitBackend(LlvmExecutable)
    compiled = backend.compile_function(multiply_by_two)
    guard_length = 400
    inputs = (
        make_random_array(8, 40),
        make_random_array(3, 5),
        make_random_array(5, 3).T,
        make_random_array(3, 5, dtype=np.float64),
    )
    for x in inputs:
        memory = np.zeros(x.size + guard_length, x.dtype)
        compiled(x, memory[: x.size].reshape(x.shape))
        np.testing.assert_array_equal(memory, np.r_[2 * x.ravel(), np.zeros(guard_length)])
    assert backend.fallback_reason is None


def test_aliasing_and_writability_are_checked_on_every_call():
    compiled = JitBackend(LlvmExecutable).compile_function(multiply_by_two)
    x = make_random_array(41)
    compiled(x[:40], np.empty(40, x.dtype))

    expected = np.r_[x[0], 2 * x[:40]]
    compiled(x[:40], x[1:])
    np.testing.assert_array_equal(x, expected)
    with pytest.raises(ValueError, match="read-only"):
        compiled(x[:40], np.frombuffer(bytes(160), x.dtype))


def test_row_indices_are_checked_on_every_call():
    function = make_function("out[...] = backend.take(x[0, 0], rows, 'f')")
    compiled = JitBackend(LlvmExecutable).compile_function(function)
    x, out, doubles, _ = make_arguments()
    for rows in (ROW_INDICES, -ROW_INDICES):
        compiled(x, out, doubles, rows)
        np.testing.assert_array_equal(out[0, 0], x[0, 0, rows])
    with pytest.raises(IndexError):
        compiled(x, out, doubles, ROW_INDICES * 10**9)


def test_cache_distinguishes_networks_that_differ_only_in_a_relu():
    w = make_random_array(1, 1, 16) - 1.7
    inputs = (
        np.array([[0, 1, 2]]),
        make_random_array(3, 3),
        make_random_array(3, 1),
        make_random_array(1, 1),
    )
    gradients = []
    for has_relu in (True, False):
        network = Network([Dense(3, 3, has_relu), Dense(3, 1, False)])
        compute_gradients = Objective(network, SquaredLoss(), 0.0, 1.0, 0.0).compute_gradients
        actual = np.empty_like(w)
        expected = np.empty_like(w)
        arguments = [w, actual, *inputs]
        executable = compile_and_verify(
            LlvmExecutable, ArrayBackend(), compute_gradients, arguments
        )
        executable(*arguments)
        compute_gradients(ArrayBackend(), w, expected, *inputs)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
        gradients.append(actual)
    assert not np.allclose(*gradients)
