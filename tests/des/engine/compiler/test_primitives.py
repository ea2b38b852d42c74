"""Each primitive of each compiler backend against NumPy, for random shapes, layouts and dtypes.

Each array is a view inside a larger buffer. Entire buffers are compared, so that a write out of
bounds fails the test too.
"""

import math
from operator import itemgetter

import numpy as np
import pytest

from des.engine.backend import Backend
from des.engine.compiler.cuda.executable import CudaExecutable
from des.engine.compiler.ir import COMPARISONS, UFUNCS
from des.engine.compiler.llvm.executable import LlvmExecutable
from des.engine.compiler.tracer import trace_function
from workloads.models.array_backend import ArrayBackend

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])
AXIS_LENGTHS = [1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33]


class CaseBatch:
    """Test cases that are compiled as one function of all their buffers, to save time.

    A case is array code, with a getter for each of its arrays: a function of the list of buffers.
    """

    def __init__(self, seed, dtype):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(dtype)
        self.buffers = [np.zeros(1, dtype)]  # the first argument determines the program's dtype
        self.cases = []

    def sample_shape(self, min_ndim, max_ndim, max_size=3000):
        while True:
            ndim = self.rng.integers(min_ndim, max_ndim + 1)
            shape = self.rng.choice(AXIS_LENGTHS, ndim).tolist()
            if math.prod(shape) <= max_size:
                return tuple(shape)

    def add_buffer(self, buffer):
        """Add `buffer` as an argument, and return its getter."""
        self.buffers.append(buffer)
        return itemgetter(len(self.buffers) - 1)

    def add_random_array(self, shape, dtype=None, choices=None):
        """Return the getter of an array whose axes may be permuted, strided and reversed.

        Its elements are sampled from `choices`, or by default uniformly from 0.5 to 2.
        """
        rng = self.rng
        is_contiguous = rng.random() < 0.4
        axis_order = np.arange(len(shape)) if is_contiguous else rng.permutation(len(shape))
        steps = [1 if is_contiguous else int(rng.choice([1, 1, 1, 2, -1])) for _ in shape]
        margins = [
            1 if axis == 0 or (not is_contiguous and rng.random() < 0.3) else 0
            for axis in axis_order
        ]
        extents = [shape[axis] * abs(step) for axis, step in zip(axis_order, steps, strict=True)]
        buffer_shape = [
            extent + 2 * margin for extent, margin in zip(extents, margins, strict=True)
        ]
        if choices is None:
            values = rng.uniform(0.5, 2, buffer_shape)
        else:
            values = rng.choice(choices, buffer_shape)
        get_buffer = self.add_buffer(values.astype(dtype or self.dtype))

        interior = tuple(
            slice(margin, margin + extent) for margin, extent in zip(margins, extents, strict=True)
        )
        strided = tuple(slice(None, None, step) for step in steps)
        inverse_order = np.argsort(axis_order).tolist()
        return lambda buffers: get_buffer(buffers)[interior][strided].transpose(*inverse_order)

    def add_case(self, function, *getters):
        self.cases.append((function, getters))

    def __call__(self, backend, *buffers):
        for function, getters in self.cases:
            function(backend, *(get_array(buffers) for get_array in getters))


@pytest.fixture(params=["llvm", "fake_cupy", pytest.param("gpu", marks=pytest.mark.gpu)])
def assert_matches_numpy(request):
    """Return the check of a `CaseBatch` with LLVM, with the fake CuPy, and with a real GPU."""
    if request.param == "llvm":
        executable_class = LlvmExecutable
        backend = ArrayBackend()
    else:
        request.getfixturevalue(request.param)
        executable_class = CudaExecutable
        backend = Backend("cupy").array_backend

    def check_batch(batch):
        expected_buffers = [buffer.copy() for buffer in batch.buffers]
        with np.errstate(all="ignore"):
            batch(ArrayBackend(), *expected_buffers)
        actual_buffers = [backend.upload(buffer.copy()) for buffer in batch.buffers]
        program = trace_function(batch, actual_buffers)
        assert len(program.output_indices) >= len(batch.cases) > 0
        executable_class(program)(*actual_buffers)
        tolerance = 100 * np.finfo(batch.dtype).eps
        for actual, expected in zip(actual_buffers, expected_buffers, strict=True):
            np.testing.assert_allclose(backend.download(actual), expected, tolerance, tolerance)

    return check_batch


def make_ufunc_case(ufunc, uses_scalar=False, uses_temporary=False):
    """Return a case for `ufunc`. With `uses_scalar`, a second operand is replaced by a constant."""

    def call_ufunc(backend, out, *arrays):
        operands = (arrays[0], 1.25) if uses_scalar and ufunc.nin == 2 else arrays
        if uses_temporary:
            out[...] = ufunc(*operands)
        else:
            ufunc(*operands, out=out)

    return call_ufunc


def make_scalar_maximum_case(scalar):
    return lambda backend, out, x: np.maximum(x, scalar, out=out)


def make_reduction_case(method_name, axis, keepdims):
    def reduce_array(backend, out, x):
        out[...] = getattr(x, method_name)(axis=axis, keepdims=keepdims)

    return reduce_array


def make_gather_case(scale, shift):
    def gather_rows(backend, out, table, rows):
        out[...] = backend.take(table, rows, out.dtype, scale, shift)

    return gather_rows


def make_tensordot_case(depth_axis_count, uses_temporary):
    def compute_product(backend, out, a, b):
        if uses_temporary:
            out[...] = backend.tensordot(a, b, depth_axis_count)
        else:
            backend.tensordot(a, b, depth_axis_count, out)

    return compute_product


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_ufuncs(assert_matches_numpy, dtype, seed):
    batch = CaseBatch(seed, dtype)
    for index, name in enumerate(3 * (UFUNCS + COMPARISONS)):
        ufunc = getattr(np, name)
        shape = batch.sample_shape(1, 4)
        trailing_shape = shape[index % len(shape) :]
        broadcast_shape = [length if batch.rng.random() < 0.7 else 1 for length in trailing_shape]
        choices = [0.5, 1.25, 2] if name in COMPARISONS else None  # so that there are ties
        operands = [
            batch.add_random_array(operand_shape, choices=choices)
            for operand_shape in (shape, broadcast_shape)[: ufunc.nin]
        ]
        case = make_ufunc_case(ufunc, uses_scalar=index % 3 == 0, uses_temporary=index % 2 == 1)
        batch.add_case(case, batch.add_random_array(shape), *operands)
    assert_matches_numpy(batch)


@pytest.mark.slow
def test_infinities_and_nans_propagate(assert_matches_numpy, dtype):
    batch = CaseBatch(0, dtype)
    special_values = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, -2, 1e-20], dtype)
    for name in UFUNCS + COMPARISONS:
        ufunc = getattr(np, name)
        operands = [batch.add_buffer(special_values), batch.add_buffer(special_values[:, None])]
        out = batch.add_random_array((8, 8))
        batch.add_case(make_ufunc_case(ufunc), out, *operands[: ufunc.nin])
    for scalar in (np.nan, np.inf, -np.inf):
        out = batch.add_random_array((8,))
        batch.add_case(make_scalar_maximum_case(scalar), out, batch.add_buffer(special_values))
    for axis in (0, 1):
        x = batch.add_random_array((9, 9), choices=[np.nan, -np.inf, *range(9)])
        out = batch.add_random_array((9,))
        batch.add_case(make_reduction_case("max", axis, keepdims=False), out, x)
    assert_matches_numpy(batch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_reductions(assert_matches_numpy, dtype, seed):
    batch = CaseBatch(seed, dtype)
    shapes = [(3, 2000), (2000, 3), *(batch.sample_shape(1, 4) for _ in range(24))]
    for shape in shapes:
        axis = int(batch.rng.integers(-len(shape), len(shape)))
        keepdims = len(shape) == 1 or batch.rng.random() < 0.5
        out = batch.add_random_array(np.zeros(shape).sum(axis, keepdims=keepdims).shape)
        case = make_reduction_case(batch.rng.choice(["sum", "max"]), axis, keepdims)
        batch.add_case(case, out, batch.add_random_array(shape))
    assert_matches_numpy(batch)


@pytest.mark.slow
def test_gather(assert_matches_numpy, dtype):
    batch = CaseBatch(0, dtype)
    for index in range(24):
        table_dtype = ("uint8", "float32", "float64")[index % 3]
        scale, shift = [(1, 0), (1 / 255, 0), (2.0, 0.5), (1, -1)][index % 4]
        row_count, row_length = batch.sample_shape(2, 2)
        index_shape = batch.sample_shape(1, 2)
        choices = np.arange(256) / (1 if table_dtype == "uint8" else 7)
        table = batch.add_random_array((row_count, row_length), table_dtype, choices)
        rows = batch.add_buffer(batch.rng.integers(row_count, size=index_shape))
        out = batch.add_random_array((*index_shape, row_length))
        batch.add_case(make_gather_case(scale, shift), out, table, rows)
    assert_matches_numpy(batch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_tensordot(assert_matches_numpy, dtype, seed):
    batch = CaseBatch(seed, dtype)
    # Each product has the shapes of its row axes, depth axes and column axes.
    large_products = [((130,), (70,), (131,)), ((6,), (3, 700), (5,)), ((7,), (5,), (9000,))]
    small_products = [[batch.sample_shape(1, 2, max_size=40) for _ in range(3)] for _ in range(11)]
    for index, (rows, depth, columns) in enumerate([large_products[seed], *small_products]):
        job_count = 1 + index % 2
        a_run_count, b_run_count = [(1, 1), (3, 3), (3, 1), (1, 3)][batch.rng.integers(4)]
        a = batch.add_random_array((job_count, a_run_count, *rows, *depth))
        b = batch.add_random_array((job_count, b_run_count, *depth, *columns))
        out = batch.add_random_array((job_count, max(a_run_count, b_run_count), *rows, *columns))
        batch.add_case(make_tensordot_case(len(depth), uses_temporary=index % 3 == 0), out, a, b)
    assert_matches_numpy(batch)


@pytest.mark.slow
def test_sliding_windows_and_shifted_updates(assert_matches_numpy, dtype):
    def convolve_and_update(backend, out, weights, x):
        *batch_strides, itemsize = x.strides
        windows = backend.as_strided(x, (1, 2, 5, 596), (*batch_strides, itemsize, itemsize))
        out[...] = backend.tensordot(weights, windows)
        # Each iteration reads what the previous one wrote at other indices, which prevents fusion.
        for shift in range(3):
            shifted = out[..., shift : 590 + shift]
            shifted += x[:, :, None, :590]
            shifted *= 0.5

    batch = CaseBatch(0, dtype)
    signal = batch.add_buffer(batch.rng.random((1, 2, 600)).astype(dtype))
    out = batch.add_random_array((1, 2, 3, 596))
    batch.add_case(convolve_and_update, out, batch.add_random_array((1, 2, 3, 5)), signal)
    assert_matches_numpy(batch)


@pytest.mark.slow
def test_random_normal(assert_matches_numpy, dtype):
    def fill_with_normals(backend, out, keys):
        out[...] = backend.sample_normal(keys, out.shape[-1], out.dtype)

    batch = CaseBatch(0, dtype)
    for count in (1, 2, 7, 32, 33, 20_001):
        keys = batch.add_buffer(batch.rng.integers(2**64, size=1, dtype=np.uint64))
        batch.add_case(fill_with_normals, batch.add_random_array((1, 2, count)), keys)
    assert_matches_numpy(batch)
