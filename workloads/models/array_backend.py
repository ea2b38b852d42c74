"""The array operations that models need beyond NumPy's ufuncs, on NumPy or CuPy.

Models are written once, against `ArrayBackend`. The engine subclasses it to trace and compile them.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

from workloads.common.counter_rng import sample_normals
from workloads.common.type_aliases import Array

# Slice lengths fix the order of summation in evaluations, so these values affect results.
_HOST_SLICE_FLOPS = 1e8
_HOST_MAX_SLICE_LENGTH = 1024
_LARGE_SLICE_FLOPS = 2e9  # for a GPU or sparse data, where each call has more overhead
_LARGE_MAX_SLICE_LENGTH = 8192
_MIN_SLICE_LENGTH = 32
_SLICE_ALIGNMENT = 16

_MIN_ITEMS_PER_THREAD = 4


class ArrayBackend:
    """Eager array operations on the device of the array module `xp`.

    Attributes:
        xp: The array module, `numpy` or `cupy`.
        is_on_host: Whether arrays are in CPU memory.
        thread_count: The maximum number of threads that a problem may use.
        heartbeat: Called periodically during long computations, which it may cancel by raising.
        fallback_reason: Why a function passed to `compile_function` runs uncompiled, or None.
    """

    fallback_reason: str | None = None

    def __init__(
        self,
        xp: ModuleType = np,
        thread_count: int = 1,
        heartbeat: Callable[[], object] = lambda: None,
    ) -> None:
        self.xp = xp
        self.is_on_host = xp is np
        self.thread_count = thread_count
        self.heartbeat = heartbeat

    def upload(self, array: np.ndarray) -> Array:
        """Return `array` on the device. On the host it is not copied."""
        device_array: Array = self.xp.asarray(array)
        return device_array

    def upload_shared(self, array: np.ndarray) -> Array:
        """Upload read-only data, such as a dataset, that a subclass may cache for later runs."""
        return self.upload(array)

    def download(self, array: Array) -> np.ndarray:
        """Return `array` on the host. If it is there already, it is not copied."""
        return array if self.is_on_host else self.xp.asnumpy(array)

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """Allocate an uninitialized array on the device."""
        array: Array = self.xp.empty(shape, dtype)
        return array

    def empty_like(self, array: Array) -> Array:
        """Allocate an uninitialized array with the shape, dtype and exact strides of `array`."""
        itemsize = array.dtype.itemsize
        extents = [
            stride // itemsize * (length - 1)
            for stride, length in zip(array.strides, array.shape, strict=True)
        ]
        buffer = self.empty((sum(map(abs, extents)) + 1,), array.dtype)
        offset = -sum(extent for extent in extents if extent < 0)
        return self.as_strided(buffer[offset:], array.shape, array.strides)

    def take(
        self, table: Array, rows: Array, dtype: DTypeLike, scale: float = 1, shift: float = 0
    ) -> Array:
        """Return `table[rows] * scale + shift` as a new array of `dtype`."""
        result: Array = table.take(rows, axis=0).astype(dtype, copy=False)
        if scale != 1:
            result *= scale
        if shift:
            result += shift
        return result

    def sample_normal(self, keys: Array, count: int, dtype: DTypeLike) -> Array:
        """Return standard normal samples of shape (jobs, 1, `count`), one row for each key."""
        samples = sample_normals(self.download(keys), count).astype(dtype, copy=False)
        return self.upload(samples)[:, None]

    def as_strided(self, array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        """Return a view of the memory of `array` with `shape`, and `strides` in bytes."""
        view: Array = self.xp.lib.stride_tricks.as_strided(array, shape, strides)
        return view

    def tensordot(self, a: Array, b: Array, inner: int = 1, out: Array | None = None) -> Array:
        """Contract the last `inner` axes of `a` with the first of `b`, for each job and run.

        A run axis of length 1 in either operand is broadcast. If `out` is provided, read the
        result from it, because the returned array may then lack the run axis.
        """
        job_count = a.shape[0]
        run_count = max(a.shape[1], b.shape[1])
        row_shape = a.shape[2:-inner]
        inner_size = math.prod(a.shape[-inner:])
        result_shape = (job_count, run_count, *row_shape, *b.shape[2 + inner :])
        if b.shape[1] == 1:  # Folding the runs into the rows gives one larger, faster product.
            a = a.reshape(job_count, -1, inner_size)
            b = b.reshape(job_count, inner_size, -1)
        else:
            a = a.reshape(*a.shape[:2], -1, inner_size)
            b = b.reshape(job_count, run_count, inner_size, -1)
        if (
            out is not None
            and self.is_on_host
            and run_count == 1
            and out.ndim == 4
            and len(row_shape) == 1
        ):
            return np.matmul(a, b, out=out[:, 0])  # Writing in place saves a temporary array.
        result: Array = (a @ b).reshape(result_shape)
        if out is not None:
            out[...] = result
        return result

    def as_read_only(self, array: Array) -> Array:
        """Return the values of `array` in a form through which user code cannot modify it."""
        view = array.view()
        view.flags.writeable = False
        return view

    def compile_function(self, function: Callable[..., None]) -> Callable[..., None]:
        """Bind `function(backend, w, *arrays)` to this backend. A subclass may also compile it.

        `function` must be array code that writes its results into some of `arrays`.
        """
        return partial(function, self)

    def choose_slice_length(
        self, flops_per_row: float, row_count: int, is_dense: bool = True
    ) -> int:
        """Return the rows per slice in an evaluation of `row_count` rows.

        Slices are just long enough to amortize the overhead of a call, and need little padding.
        """
        if self.is_on_host and is_dense:
            slice_flops, max_length = _HOST_SLICE_FLOPS, _HOST_MAX_SLICE_LENGTH
        else:
            slice_flops, max_length = _LARGE_SLICE_FLOPS, _LARGE_MAX_SLICE_LENGTH
        target_length = min(max(slice_flops / flops_per_row, _MIN_SLICE_LENGTH), max_length)
        slice_count = math.ceil(row_count / target_length)
        return math.ceil(row_count / slice_count / _SLICE_ALIGNMENT) * _SLICE_ALIGNMENT

    def parallel_map[T](self, function: Callable[[range], T], item_count: int) -> list[T]:
        """Split `range(item_count)` among threads, and return `function` of each thread's part."""
        thread_count = max(1, min(self.thread_count, item_count // _MIN_ITEMS_PER_THREAD))
        if thread_count == 1:
            return [function(range(item_count))]

        def run_thread(thread_index: int) -> T:
            with np.errstate(all="ignore"):  # NumPy's error state is thread-local.
                return function(range(thread_index, item_count, thread_count))

        with ThreadPoolExecutor(thread_count) as executor:
            return list(executor.map(run_thread, range(thread_count)))
