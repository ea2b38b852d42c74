"""A counter-based random number generator (SplitMix64).

Each sample is a pure function of a key and a counter, so it does not depend on the order of calls.
"""

from typing import overload

import numpy as np

from workloads.common.type_aliases import Array

SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
# The (shift, multiplier) of each xorshift-multiply round. The compiled backends emit the same.
SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


@overload
def derive_key(keys: np.uint64, counters: np.uint64) -> np.uint64: ...
@overload
def derive_key(keys: Array, counters: Array | np.uint64) -> Array: ...
@overload
def derive_key(keys: np.uint64, counters: Array) -> Array: ...
def derive_key(keys: Array | np.uint64, counters: Array | np.uint64) -> Array | np.uint64:
    """Return the output at index `counters` of the generator seeded with `keys`.

    The arguments are broadcast against each other. All values are uint64.
    """
    with np.errstate(over="ignore"):
        bits = keys + (counters + np.uint64(1)) * SPLITMIX_INCREMENT
        for shift, multiplier in SPLITMIX_ROUNDS:
            bits ^= bits >> np.uint64(shift)
            if multiplier > 1:
                bits *= np.uint64(multiplier)
    return bits


def to_uniform(bits: Array) -> Array:
    """Convert the high 53 bits of each uint64 in `bits` to a float in [0, 1)."""
    return (bits >> np.uint64(11)) * 2.0**-53


def _generate_bits(keys: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` outputs for each of `keys`, with shape (len(keys), count)."""
    return derive_key(keys[:, None], np.arange(count, dtype=np.uint64))


def sample_integers(keys: np.ndarray, count: int, limits: np.ndarray) -> np.ndarray:
    """Return `count` integers in [0, limit) for each key and its limit, which is below 2**32."""
    # Multiply-shift range reduction, in place to avoid temporary arrays.
    bits = _generate_bits(keys, count)
    bits >>= np.uint64(32)
    bits *= limits.astype(np.uint64)[:, None]
    bits >>= np.uint64(32)
    return bits.view(np.int64)


def sample_normals(keys: np.ndarray, count: int) -> np.ndarray:
    """Return `count` standard normal samples for each of `keys`, by the Box-Muller transform."""
    pair_count = (count + 1) // 2
    uniforms = to_uniform(_generate_bits(keys, 2 * pair_count))
    radius = np.sqrt(-2 * np.log1p(-uniforms[:, :pair_count]))
    angle = 2 * np.pi * uniforms[:, pair_count:]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)], axis=1)[:, :count]
