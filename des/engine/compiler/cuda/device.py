"""The array backend for a GPU, and probes of the GPU's state."""

import weakref
from typing import override

import numpy as np

from des.engine.compiler.jit import JitBackend
from workloads.common.type_aliases import Array

_device_array_cache: dict[int, Array] = {}  # keyed by the `id` of the host array


class CudaBackend(JitBackend):
    """A `JitBackend` whose arrays are CuPy's."""

    @override
    def upload_shared(self, array: np.ndarray) -> Array:
        """Return a device copy of `array`, which is cached until `array` is garbage-collected."""
        if id(array) not in _device_array_cache:
            _device_array_cache[id(array)] = self.upload(array)
            weakref.finalize(array, _device_array_cache.pop, id(array), None)
        return _device_array_cache[id(array)]


def probe_gpu() -> tuple[int, str, int]:
    """Return the number of GPUs, and the name and the free bytes of the first.

    Raises:
        Exception: Whatever CuPy raises, if it is not installed or cannot compute.
    """
    import cupy

    gpu_count = cupy.cuda.runtime.getDeviceCount()
    # The sum checks that kernels compile, and the product that cuBLAS loads.
    ones = cupy.ones((2, 2), np.float32)
    actual = cupy.asnumpy((ones + ones) @ ones).tolist()
    expected = [[4, 4], [4, 4]]
    if actual != expected:
        raise RuntimeError(f"a test matrix product returned {actual}, expected {expected}")
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    release_memory()
    free_bytes = cupy.cuda.runtime.memGetInfo()[0]
    return gpu_count, name, free_bytes


def release_memory() -> None:
    """Release the unused blocks in CuPy's memory pool, which the driver counts as allocated."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()


def is_context_corrupted() -> bool:
    """Return whether CUDA rejects all work of this process, as it does after a kernel fault."""
    try:
        probe_gpu()
    except Exception:
        return True
    return False
