"""Rounding of sizes, and allocation of memory that starts on a cache line."""

import numpy as np

CACHE_LINE_BYTES = 64
# The arena pads vectors to a multiple of this many elements. Each then starts on a cache line and
# fills its last SIMD register, in float32 and in float64.
VECTOR_LENGTH_MULTIPLE = 16


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return divide_rounding_up(value, multiple) * multiple


def allocate_aligned(byte_count: int) -> np.ndarray:
    """Return `byte_count` zero bytes that start on a cache line.

    The operating system commits the pages of a large allocation only when they are first written.
    """
    memory = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[offset:][:byte_count]
