"""LLVM IR for the random primitives, which compute in double precision as `counter_rng` does."""

import math

import numpy as np
from llvmlite import ir

from des.engine.compiler.ir import RandomNormal, RandomUniform
from des.engine.compiler.llvm.builder import I64, Emitter, Integer, to_int64
from workloads.common.counter_rng import SPLITMIX_INCREMENT, SPLITMIX_ROUNDS

_MANTISSA_BITS = 53
# For angles up to π/2, the first omitted term is below the precision of a double.
_TAYLOR_TERM_COUNT = 11


def _make_constant_like(vector: ir.Value, value: float) -> ir.Value:
    """Return a constant with the type of `vector`, whose elements all equal `value`."""
    return vector.type([value] * vector.type.count)


def _emit_uniform_samples(
    emitter: Emitter, key: ir.Value, index: Integer, counter_offset: int, width: int
) -> ir.Value:
    """Return `width` doubles in [0, 1): SplitMix64's outputs from `index + counter_offset` on."""
    builder = emitter.builder
    increment = int(SPLITMIX_INCREMENT)
    state = builder.add(key, builder.mul(to_int64(index), I64(increment)))
    state_offsets = [(counter_offset + i + 1) * increment % 2**64 for i in range(width)]
    bits = builder.add(emitter.splat(state, width), ir.VectorType(I64, width)(state_offsets))
    for shift, multiplier in SPLITMIX_ROUNDS:
        bits = builder.xor(bits, builder.lshr(bits, _make_constant_like(bits, shift)))
        bits = builder.mul(bits, _make_constant_like(bits, multiplier))
    high_bits = builder.lshr(bits, _make_constant_like(bits, 64 - _MANTISSA_BITS))
    mantissas = builder.uitofp(high_bits, ir.VectorType(ir.DoubleType(), width))
    return builder.fmul(mantissas, _make_constant_like(mantissas, 2.0**-_MANTISSA_BITS))


def emit_random_uniform(emitter: Emitter, primitive: RandomUniform) -> None:
    """Emit `primitive`. Its counters start at 1, as those of `sample_uniform` do."""
    key = emitter.load_scalar(emitter.load_view_pointer(primitive.key), np.int64)
    out = emitter.load_view_pointer(primitive.out)
    for start, width in emitter.iter_chunks(primitive.out.shape[0], emitter.simd_width):
        samples = emitter.convert_to_dtype(_emit_uniform_samples(emitter, key, start, 1, width))
        emitter.store_vector(samples, emitter.index_pointer(out, start, emitter.itemsize))


def emit_random_normal(emitter: Emitter, primitive: RandomNormal) -> None:
    """Emit the Box-Muller transform. Cosines fill the first half of the output, sines the rest."""
    builder = emitter.builder
    itemsize = emitter.itemsize
    key = emitter.load_scalar(emitter.load_view_pointer(primitive.key), np.int64)
    out = emitter.load_view_pointer(primitive.out)
    pair_count = primitive.out.shape[0] // 2
    for start, width in emitter.iter_chunks(pair_count, 2 * emitter.simd_width):
        u = _emit_uniform_samples(emitter, key, start, 0, width)
        turns = _emit_uniform_samples(emitter, key, start, pair_count, width)
        logarithm = emitter.call_intrinsic("log", builder.fsub(_make_constant_like(u, 1.0), u))
        squared_radius = builder.fmul(logarithm, _make_constant_like(u, -2.0))
        radius = emitter.call_intrinsic("sqrt", squared_radius)
        cosine, sine = _emit_cosine_and_sine(emitter, turns)
        for factor, offset in ((cosine, 0), (sine, pair_count * itemsize)):
            samples = emitter.convert_to_dtype(builder.fmul(radius, factor))
            emitter.store_vector(samples, emitter.index_pointer(out, start, itemsize, offset))


def _emit_cosine_and_sine(emitter: Emitter, turns: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return the cosine and sine of 2π·`turns`, for `turns` in [0, 1).

    It uses Taylor series, because the C library's functions are not vectorized.
    """
    builder = emitter.builder
    one = _make_constant_like(turns, 1.0)
    half = _make_constant_like(turns, 0.5)
    # Range reduction: subtract the nearest multiple of π, and negate the results if it is odd.
    half_turns = emitter.call_intrinsic("floor", builder.fadd(builder.fadd(turns, turns), half))
    reduced_turns = builder.fsub(turns, builder.fmul(half_turns, half))
    angle = builder.fmul(reduced_turns, _make_constant_like(turns, 2 * math.pi))
    sign = builder.select(builder.fcmp_ordered("==", half_turns, one), builder.fneg(one), one)
    squared_angle = builder.fmul(angle, angle)
    cosine = builder.fmul(_emit_taylor_series(emitter, squared_angle, 0), sign)
    sine_over_angle = builder.fmul(_emit_taylor_series(emitter, squared_angle, 1), sign)
    return cosine, builder.fmul(sine_over_angle, angle)


def _emit_taylor_series(emitter: Emitter, squared_angle: ir.Value, parity: int) -> ir.Value:
    """Return Σ (−squared_angle)ᵏ / (2k + parity)!, by Horner's method."""
    total = _make_constant_like(squared_angle, 0.0)
    for k in reversed(range(_TAYLOR_TERM_COUNT)):
        coefficient = _make_constant_like(total, (-1) ** k / math.factorial(2 * k + parity))
        total = emitter.emit_multiply_add(total, squared_angle, coefficient)
    return total
