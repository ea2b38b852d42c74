"""LLVM IR for the top-k mask: a bitwise search for the smallest magnitude that is kept."""

from collections.abc import Iterator

import numpy as np
from llvmlite import ir

from des.engine.compiler.ir import TopKMask
from des.engine.compiler.llvm.builder import I64, Emitter, Integer, get_scalar_type


class _Magnitudes:
    """A vector of floats, read as integers without the sign bit, which order as magnitudes do."""

    def __init__(self, emitter: Emitter, primitive: TopKMask) -> None:
        self._emitter = emitter
        self._integer_dtype = np.dtype(f"i{emitter.itemsize}")
        self._pointer = emitter.load_view_pointer(primitive.values)
        self._chunk_length = 2 * emitter.simd_width
        self.integer_type = get_scalar_type(self._integer_dtype)
        self.length = primitive.values.shape[0]

    def load_chunk(self, start: Integer, width: int) -> tuple[ir.Value, ir.Value]:
        """Return the bit patterns and the magnitudes of `width` elements from `start` on."""
        emitter = self._emitter
        pointer = emitter.index_pointer(self._pointer, start, emitter.itemsize)
        bits = emitter.load_vector(pointer, width, dtype=self._integer_dtype)
        magnitude_mask = bits.type([np.iinfo(self._integer_dtype).max] * width)
        return bits, emitter.builder.and_(bits, magnitude_mask)

    def iter_comparisons(self, threshold: ir.Value) -> Iterator[tuple[Integer, ir.Value, ir.Value]]:
        """Loop over chunks, and yield their start, bit patterns and `magnitudes >= threshold`."""
        emitter = self._emitter
        for start, width in emitter.iter_chunks(self.length, self._chunk_length):
            bits, magnitudes = self.load_chunk(start, width)
            is_kept = emitter.builder.icmp_signed(">=", magnitudes, emitter.splat(threshold, width))
            yield start, bits, is_kept

    def count_at_least(self, threshold: ir.Value) -> ir.Value:
        """Return the number of magnitudes that are at least `threshold`."""
        emitter = self._emitter
        builder = emitter.builder
        counts_type = ir.VectorType(self.integer_type, self._chunk_length)
        counts = emitter.create_variable(counts_type(None))
        for _, bits, is_kept in self.iter_comparisons(threshold):
            increments = emitter.pad_vector(builder.zext(is_kept, bits.type), self._chunk_length)
            builder.store(builder.add(builder.load(counts), increments), counts)
        name = f"llvm.vector.reduce.add.v{self._chunk_length}{self.integer_type}"
        reduce_add = emitter.declare_function(name, self.integer_type, counts_type)
        return builder.call(reduce_add, [builder.load(counts)])


def emit_top_k_mask(emitter: Emitter, primitive: TopKMask) -> None:
    """Emit `primitive`. It finds the threshold one bit at a time, as SIMD counts very quickly."""
    builder = emitter.builder
    magnitudes = _Magnitudes(emitter, primitive)
    out = emitter.load_view_pointer(primitive.out)
    integer_type = magnitudes.integer_type
    magnitude_bit_count = 8 * emitter.itemsize - 1
    k = integer_type(primitive.count)

    # Invariant: `kept_count` magnitudes are at least `threshold`, and `kept_count >= k`.
    threshold = emitter.create_variable(integer_type(0))
    kept_count = emitter.create_variable(integer_type(magnitudes.length))
    bit = emitter.create_variable(integer_type(1 << (magnitude_bit_count - 1)))
    with (
        emitter.emit_loop(magnitude_bit_count),
        builder.if_then(builder.icmp_signed(">", builder.load(kept_count), k)),
    ):
        candidate = builder.or_(builder.load(threshold), builder.load(bit))
        candidate_count = magnitudes.count_at_least(candidate)
        with builder.if_then(builder.icmp_signed(">=", candidate_count, k)):
            builder.store(candidate, threshold)
            builder.store(candidate_count, kept_count)
        builder.store(builder.lshr(builder.load(bit), integer_type(1)), bit)

    for start, bits, is_kept in magnitudes.iter_comparisons(builder.load(threshold)):
        masked = builder.select(is_kept, bits, bits.type(None))
        emitter.store_value(masked, emitter.index_pointer(out, start, emitter.itemsize))
    final_threshold = builder.load(threshold)
    excess_count = builder.sub(builder.load(kept_count), k)
    _emit_tie_breaking(emitter, magnitudes, out, final_threshold, excess_count)


def _emit_tie_breaking(
    emitter: Emitter,
    magnitudes: _Magnitudes,
    out: ir.Value,
    threshold: ir.Value,
    excess_count: ir.Value,
) -> None:
    """Zero the last `excess_count` elements of `out` whose magnitude equals `threshold`."""
    builder = emitter.builder
    zero = magnitudes.integer_type(0)
    has_excess = builder.icmp_signed(">", excess_count, zero)
    are_ties_nonzero = builder.icmp_signed(">", threshold, zero)
    with builder.if_then(builder.and_(has_excess, are_ties_nonzero)):
        remaining_count = emitter.create_variable(excess_count)
        with emitter.emit_loop(I64(magnitudes.length)) as reverse_index:
            index = builder.sub(I64(magnitudes.length - 1), reverse_index)
            _, magnitude = magnitudes.load_chunk(index, 1)
            is_tied = builder.icmp_signed("==", builder.extract_element(magnitude, zero), threshold)
            has_remaining = builder.icmp_signed(">", builder.load(remaining_count), zero)
            with builder.if_then(builder.and_(is_tied, has_remaining)):
                emitter.store_value(zero, emitter.index_pointer(out, index, emitter.itemsize))
                decremented = builder.sub(builder.load(remaining_count), magnitudes.integer_type(1))
                builder.store(decremented, remaining_count)
