"""Two vector operations that NumPy lacks, in their reference implementations.

Each compiler has its own implementation, which `VectorTraceBuilder` selects by the function's name.
"""

from collections.abc import Callable
from functools import wraps

import numpy as np

from workloads.common.counter_rng import derive_key, to_uniform
from workloads.common.type_aliases import Array


def _add_tracer_dispatch[T](function: Callable[[Array, T], Array]) -> Callable[[Array, T], Array]:
    """Wrap `function` so that a tracer intercepts it through `__array_function__`."""

    @wraps(function)
    def dispatch_call(array: Array, argument: T) -> Array:
        if getattr(array, "is_tracer", False):
            traced: Array = array.__array_function__(dispatch_call, (), (array, argument), {})
            return traced
        return function(array, argument)

    return dispatch_call


@_add_tracer_dispatch
def mask_top_k(values: Array, count: int) -> Array:
    """Return `values` with all but the `count` elements of largest magnitude set to zero.

    Ties go to the lowest indices. A NaN is always kept.
    """
    magnitudes = np.abs(values)
    dropped_count = len(values) - count
    threshold = np.partition(magnitudes, dropped_count)[dropped_count]
    is_above = ~(magnitudes <= threshold)  # unlike `>`, this is true for a NaN
    is_tied = magnitudes == threshold
    is_kept_tie = is_tied & (np.cumsum(is_tied) <= count - is_above.sum())
    return np.where(is_above | is_kept_tie, values, 0)


@_add_tracer_dispatch
def sample_uniform(like: Array, key: np.uint64) -> Array:
    """Return uniform samples from 0 to 1, shaped and typed as `like`, that depend only on `key`."""
    # Unlike `arange`, this creates the counters on the device that holds `like`.
    counters = np.cumsum(np.ones_like(like, dtype=np.uint64))
    samples: Array = to_uniform(derive_key(key, counters))
    return samples.astype(like.dtype)


PRIMITIVES = (mask_top_k, sample_uniform)
