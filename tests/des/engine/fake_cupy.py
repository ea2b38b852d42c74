"""A strict fake of CuPy on top of NumPy, which counts launches, uploads and downloads.

It rejects what a GPU rejects or silently miscomputes: host operands, implicit conversion to the
host, negative or duplicate indices, and functions that CuPy lacks. CUDA source is compiled as C++,
and one thread does all the work of each block, so only a real GPU can reveal a data race.
"""

import atexit
import ctypes
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

DEVICE_NAME = "Fake GPU"
DEVICE_BYTES = 8 * 10**9
_MAX_BLOCK_SIZE = 1024
# The NumPy functions that may be called on a device array, because CuPy implements them.
_FUNCTIONS = {"norm", "partition", "zeros_like", "ones_like", "cumsum", "where", "clip", "sort"}
_UNSUPPORTED_UFUNCS = {"vecdot", "matvec", "vecmat"}

# The keys are "launches", "uploads" and "downloads".
operation_counts = Counter()


def _unwrap(value):
    """Return `value` with each device array replaced by its NumPy array. Reject host arrays."""
    if isinstance(value, DeviceArray):
        return value._values
    if isinstance(value, tuple):
        return tuple(map(_unwrap, value))
    if isinstance(value, np.ndarray | list):
        raise TypeError(f"a host {type(value).__name__} was passed to a device operation")
    return value


def _launch_function(function, *args, **kwargs):
    """Call a NumPy function on device arrays, and count that as one kernel launch."""
    operation_counts["launches"] += 1
    result = function(*_unwrap(args), **{name: _unwrap(value) for name, value in kwargs.items()})
    return DeviceArray(np.asarray(result))


def _make_view_method(name):
    return lambda self, *args: DeviceArray(getattr(self._values, name)(*args))


def _make_reduction_method(function):
    # There is no parameter `out`, because some of CuPy's reductions assume that it is contiguous.
    def reduce_array(self, axis=None, keepdims=False):
        return _launch_function(function, self, axis=axis, keepdims=keepdims)

    return reduce_array


def _make_download_function(convert):
    def download_array(array):
        operation_counts["downloads"] += 1
        return convert(array._values)

    return download_array


def _validate_indices(indices):
    assert indices.dtype.kind in "iu", "a boolean mask would synchronize with the device"
    assert (_unwrap(indices) >= 0).all(), "the device would silently wrap a negative index"


class DeviceArray(NDArrayOperatorsMixin):
    """The fake of `cupy.ndarray`."""

    def __init__(self, values):
        self._values = values
        self.shape = values.shape
        self.strides = values.strides
        self.size = values.size
        self.ndim = values.ndim
        self.dtype = values.dtype
        self.data = SimpleNamespace(ptr=values.ctypes.data)

    swapaxes = _make_view_method("swapaxes")
    transpose = _make_view_method("transpose")
    sum = _make_reduction_method(np.sum)
    max = _make_reduction_method(np.max)
    min = _make_reduction_method(np.min)
    argmax = _make_reduction_method(np.argmax)
    __bool__ = _make_download_function(bool)
    __float__ = _make_download_function(float)
    __int__ = _make_download_function(int)

    def __len__(self):
        return len(self._values)

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if method != "__call__" or ufunc.__name__ in _UNSUPPORTED_UFUNCS:
            return NotImplemented
        if ufunc is np.matmul:
            for operand in _unwrap(inputs):
                if operand.ndim > 2 and not operand.flags.c_contiguous:  # CuPy copies it first
                    operation_counts["launches"] += 1
        return _launch_function(ufunc, *inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function.__name__ not in _FUNCTIONS:
            return NotImplemented
        return _launch_function(function, *args, **kwargs)

    def reshape(self, *shape):
        result = self._values.reshape(*shape)
        if not np.may_share_memory(result, self._values):
            operation_counts["launches"] += 1
        return DeviceArray(result)

    def copy(self):
        return _launch_function(np.copy, self)

    def astype(self, dtype, copy=True):
        if dtype == self.dtype and not copy:
            return self
        return _launch_function(np.ndarray.astype, self, dtype)

    def take(self, indices, axis=None):
        _validate_indices(indices)
        return _launch_function(np.take, self, indices, axis=axis)

    def __getitem__(self, key):
        if isinstance(key, DeviceArray):
            return self.take(key, axis=0)
        return DeviceArray(np.asarray(self._values[_unwrap(key)]))

    def __setitem__(self, key, value):
        if isinstance(key, DeviceArray):
            _validate_indices(key)
            assert len(np.unique(key._values)) == key.size, "duplicate indices are a data race"
        operation_counts["launches"] += 1
        self._values[_unwrap(key)] = _unwrap(value)


def _upload_array(values):
    if isinstance(values, DeviceArray):
        return values
    operation_counts["uploads"] += 1
    return DeviceArray(np.array(values, order="C"))


def _allocate_poisoned_array(shape, dtype):
    """Return an array with values that reveal a read of uninitialized memory."""
    return DeviceArray(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 255, dtype))


def _make_strided_view(array, shape, strides):
    return DeviceArray(np.lib.stride_tricks.as_strided(_unwrap(array), shape, strides))


# Blocks run in reverse order, which reveals a kernel that depends on their order.
_CUDA_EMULATION_HEADER = """
#include <math.h>
#include <tuple>
#define __global__
#define __device__
#define __shared__ static thread_local
#define __syncthreads()
#define atomicAdd(address, value) (*(address) += (value))
static thread_local struct { unsigned x; } blockIdx, blockDim = {1}, threadIdx;
template <typename... T>
void run_grid(void (*kernel)(T...), long long block_count, long long* arguments) {
    for (long long block = block_count - 1; block >= 0; --block) {
        int next = 0;
        blockIdx.x = block;
        std::apply(kernel, std::tuple<T...>{(T)arguments[next++]...});
    }
}
"""
_LAUNCHER_TEMPLATE = """
extern "C" void launch_{name}(long long block_count, long long* arguments) {{
    run_grid({name}, block_count, arguments);
}}
"""
_COMPILE_COMMAND = ["c++", "-std=c++17", "-w", "-fPIC", "-fno-exceptions"]


@cache
def _precompile_header():
    """Return the path of the emulation header. Parsing it is most of the time of a compilation."""
    directory = tempfile.TemporaryDirectory()
    atexit.register(directory.cleanup)
    path = Path(directory.name) / "emulation.h"
    path.write_text(_CUDA_EMULATION_HEADER)
    subprocess.run([*_COMPILE_COMMAND, "-x", "c++-header", path, "-o", f"{path}.gch"], check=True)
    return path


@cache
def _compile_library(cuda_source):
    """Compile `cuda_source` as C++, with a function `launch_NAME` for each kernel."""
    kernel_names = re.findall(r"__global__ void (\w+)", cuda_source)
    launchers = "".join(_LAUNCHER_TEMPLATE.format(name=name) for name in kernel_names)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "kernels.so"
        input_options = ["-include", _precompile_header(), "-x", "c++", "-"]
        link_options = ["-shared", "-nodefaultlibs", "-lm", "-lc"]  # libstdc++ is slow to link
        subprocess.run(
            [*_COMPILE_COMMAND, *input_options, *link_options, "-o", path],
            input=cuda_source + launchers,
            text=True,
            check=True,
        )
        return ctypes.CDLL(path)


class RawModule:
    """The fake of `cupy.RawModule`."""

    def __init__(self, code):
        self._library = _compile_library(code)

    def get_function(self, name):
        return partial(_launch_kernel, self._library[f"launch_{name}"])


def _encode_kernel_argument(argument):
    if type(argument) is int:
        return argument
    assert _unwrap(argument).flags.c_contiguous
    return argument.data.ptr


def _launch_kernel(launcher, grid, block, arguments):
    assert grid[0] > 0
    assert block[0] <= _MAX_BLOCK_SIZE
    encoded = (ctypes.c_longlong * len(arguments))(*map(_encode_kernel_argument, arguments))
    Stream.submit_kernels(partial(launcher, ctypes.c_longlong(*grid), encoded))


class Stream(nullcontext):
    """The fake of `cupy.cuda.Stream`. A capture records launches and their arguments."""

    captured_kernels = None  # a list during a capture

    def __init__(self, non_blocking):
        super().__init__(self)

    @classmethod
    def submit_kernels(cls, *kernels):
        """Run `kernels` as a single launch, or only record them during a capture."""
        if cls.captured_kernels is not None:
            cls.captured_kernels.extend(kernels)
            return
        operation_counts["launches"] += 1
        for kernel in kernels:
            kernel()

    def begin_capture(self):
        Stream.captured_kernels = []

    def end_capture(self):
        graph = SimpleNamespace(launch=partial(Stream.submit_kernels, *Stream.captured_kernels))
        Stream.captured_kernels = None
        return graph


def make_module():
    """Return a new fake `cupy`. A test may set `pooled_bytes`, the unused memory in its pool."""
    cupy = ModuleType("cupy")
    cupy.__spec__ = SimpleNamespace(name="cupy")
    cupy.ndarray = DeviceArray
    cupy.RawModule = RawModule
    cupy.asarray = _upload_array
    cupy.asnumpy = _make_download_function(np.array)
    cupy.empty = _allocate_poisoned_array
    cupy.zeros = lambda shape, dtype: _launch_function(np.zeros, shape, dtype)
    cupy.ones = lambda shape, dtype: _launch_function(np.ones, shape, dtype)
    cupy.may_share_memory = lambda *arrays: np.may_share_memory(*_unwrap(arrays))
    cupy.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_make_strided_view))
    cupy.pooled_bytes = 0
    pool = SimpleNamespace(free_all_blocks=lambda: setattr(cupy, "pooled_bytes", 0))
    cupy.get_default_memory_pool = lambda: pool
    cupy.cuda = SimpleNamespace(
        Stream=Stream,
        get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
        runtime=SimpleNamespace(
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda _: {"name": DEVICE_NAME.encode()},
            memGetInfo=lambda: (DEVICE_BYTES - cupy.pooled_bytes, DEVICE_BYTES),
        ),
    )
    return cupy
