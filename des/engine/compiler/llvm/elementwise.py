"""LLVM IR for the elementwise, reduction and gather primitives."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from llvmlite import ir

from des.engine.compiler.alignment import CACHE_LINE_BYTES
from des.engine.compiler.ir import FusedElementwise, Gather, Reduce, View, compute_common_axes
from des.engine.compiler.llvm.builder import I32, Emitter, Integer

# The SIMD registers that a maximum or minimum accumulates in, to hide a comparison's latency.
_EXTREMUM_ACCUMULATOR_COUNT = 4
_MAX_PREFETCH_BYTES_PER_ROW = 1024


def _emit_extremum(operator: str, emitter: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Return `x if x <operator> y else y`, and NaN if either is NaN."""
    builder = emitter.builder
    selected = builder.select(builder.fcmp_ordered(operator, x, y), x, y)
    is_nan = builder.fcmp_unordered("uno", x, x)
    return builder.select(is_nan, x, selected)


def _emit_comparison(operator: str, emitter: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Return `1.0 if x <operator> y else 0.0`."""
    width = x.type.count
    condition = emitter.builder.fcmp_ordered(operator, x, y)
    return emitter.builder.select(condition, emitter.splat(1, width), emitter.splat(0, width))


def _emit_log1p(emitter: Emitter, x: ir.Value) -> ir.Value:
    """Return log(u)·x/(u − 1) with u = 1 + x, which cancels the rounding error of u."""
    builder = emitter.builder
    one = emitter.splat(1, x.type.count)
    u = builder.fadd(x, one)
    log_u = emitter.call_intrinsic("log", u)
    corrected = builder.fmul(log_u, builder.fdiv(x, builder.fsub(u, one)))
    is_tiny = builder.fcmp_ordered("==", u, one)
    is_infinite = builder.fcmp_ordered("==", u, emitter.splat(math.inf, x.type.count))
    return builder.select(builder.or_(is_tiny, is_infinite), x, corrected)


def _emit_where(emitter: Emitter, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    is_nonzero = emitter.builder.fcmp_unordered("!=", condition, condition.type(None))
    return emitter.builder.select(is_nonzero, x, y)


# Each function takes the emitter and one vector for each operand.
UFUNC_EMITTERS: dict[str, Callable[..., ir.Value]] = {
    "positive": lambda emitter, x: x,
    "add": lambda emitter, x, y: emitter.builder.fadd(x, y),
    "subtract": lambda emitter, x, y: emitter.builder.fsub(x, y),
    "multiply": lambda emitter, x, y: emitter.builder.fmul(x, y),
    "divide": lambda emitter, x, y: emitter.builder.fdiv(x, y),
    "maximum": partial(_emit_extremum, ">"),
    "minimum": partial(_emit_extremum, "<"),
    "greater": partial(_emit_comparison, ">"),
    "greater_equal": partial(_emit_comparison, ">="),
    "equal": partial(_emit_comparison, "=="),
    "exp": lambda emitter, x: emitter.call_intrinsic("exp", x),
    "log": lambda emitter, x: emitter.call_intrinsic("log", x),
    "log1p": _emit_log1p,
    "sqrt": lambda emitter, x: emitter.call_intrinsic("sqrt", x),
    "absolute": lambda emitter, x: emitter.call_intrinsic("fabs", x),
    "floor": lambda emitter, x: emitter.call_intrinsic("floor", x),
    "where": _emit_where,
}


def emit_elementwise(emitter: Emitter, fused: FusedElementwise) -> None:
    """Emit one loop nest for `fused`, vectorized along its innermost axis."""
    views = fused.views
    *outer_axes, inner_axis = compute_common_axes(views)
    strides = dict(zip(views, inner_axis.strides, strict=True))
    base_pointers = [emitter.load_view_pointer(view) for view in views]
    with emitter.emit_loop_nest(outer_axes, base_pointers) as row_pointers:
        for start, width in emitter.iter_chunks(inner_axis.length, emitter.simd_width):
            chunk_pointers = emitter.advance_pointers(row_pointers, inner_axis, start)
            pointers = dict(zip(views, chunk_pointers, strict=True))
            _emit_elementwise_chunk(emitter, fused, pointers, strides, width)


def _emit_elementwise_chunk(
    emitter: Emitter,
    fused: FusedElementwise,
    pointers: Mapping[View, ir.Value],
    strides: Mapping[View, int],
    width: int,
) -> None:
    """Compute `width` elements. Each view is loaded at most once and stored at most once."""
    values: dict[View, ir.Value] = {}
    for primitive in fused.primitives:
        for view in primitive.input_views:
            if view not in values:
                values[view] = emitter.load_vector(pointers[view], width, strides[view])
        operands = [
            values[operand] if isinstance(operand, View) else emitter.splat(operand, width)
            for operand in primitive.operands
        ]
        values[primitive.out] = UFUNC_EMITTERS[primitive.ufunc](emitter, *operands)
    for view in fused.output_views:
        emitter.store_vector(values[view], pointers[view], strides[view])


def emit_reduction(emitter: Emitter, primitive: Reduce) -> None:
    """Emit `primitive`, vectorized along the reduced axis if that is contiguous."""
    axes = compute_common_axes([primitive.out, primitive.first_slice])
    pointers = [emitter.load_view_pointer(view) for view in (primitive.out, primitive.first_slice)]
    length = primitive.axis.length
    is_contiguous = primitive.axis.strides == (emitter.itemsize,)
    if is_contiguous and primitive.ufunc == "add":
        with emitter.emit_loop_nest(axes, pointers) as (target, source):
            emitter.store_vector(_emit_contiguous_sum(emitter, source, length), target)
    elif is_contiguous and length >= _EXTREMUM_ACCUMULATOR_COUNT * emitter.simd_width:
        with emitter.emit_loop_nest(axes, pointers) as (target, source):
            extremum = _emit_contiguous_extremum(emitter, primitive.ufunc, source, length)
            emitter.store_vector(extremum, target)
    else:
        *outer_axes, inner_axis = axes
        target_stride, source_stride = inner_axis.strides
        with emitter.emit_loop_nest(outer_axes, pointers) as row_pointers:
            for start, width in emitter.iter_chunks(inner_axis.length, emitter.simd_width):
                target, source = emitter.advance_pointers(row_pointers, inner_axis, start)
                results = _emit_strided_reduction(emitter, primitive, source, width, source_stride)
                emitter.store_vector(results, target, target_stride)


def _emit_contiguous_sum(emitter: Emitter, source: ir.Value, length: int) -> ir.Value:
    """Return the sum of `length` elements from `source` on, as a vector of one element."""
    builder = emitter.builder
    accumulator = emitter.create_variable(emitter.splat(0, emitter.simd_width))
    for start, width in emitter.iter_chunks(length, emitter.simd_width):
        chunk = emitter.load_vector(emitter.index_pointer(source, start, emitter.itemsize), width)
        padded_chunk = emitter.pad_vector(chunk, emitter.simd_width)
        builder.store(builder.fadd(builder.load(accumulator), padded_chunk), accumulator)
    return emit_horizontal_sums(emitter, [builder.load(accumulator)])


def _emit_contiguous_extremum(
    emitter: Emitter, ufunc: str, source: ir.Value, length: int
) -> ir.Value:
    """Return the maximum or minimum of `length` elements, as a vector of one element."""
    builder = emitter.builder
    combine = UFUNC_EMITTERS[ufunc]
    width = _EXTREMUM_ACCUMULATOR_COUNT * emitter.simd_width
    # The last chunk may overlap the one before it, which does not change an extremum.
    last_start = length - width
    last_chunk_pointer = emitter.index_pointer(source, last_start, emitter.itemsize)
    accumulator = emitter.create_variable(emitter.load_vector(last_chunk_pointer, width))
    with emitter.emit_loop(last_start, step=width) as start:
        chunk = emitter.load_vector(emitter.index_pointer(source, start, emitter.itemsize), width)
        builder.store(combine(emitter, builder.load(accumulator), chunk), accumulator)
    return _emit_horizontal_reduction(emitter, ufunc, builder.load(accumulator))


def _emit_strided_reduction(
    emitter: Emitter, primitive: Reduce, source: ir.Value, width: int, source_stride: int
) -> ir.Value:
    """Return `width` independent reductions, whose operands are `source_stride` bytes apart."""
    builder = emitter.builder
    combine = UFUNC_EMITTERS[primitive.ufunc]
    (slice_stride,) = primitive.axis.strides
    accumulator = emitter.create_variable(emitter.load_vector(source, width, source_stride))
    with emitter.emit_loop(primitive.axis.length, start=1) as index:
        slice_pointer = emitter.index_pointer(source, index, slice_stride)
        chunk = emitter.load_vector(slice_pointer, width, source_stride)
        builder.store(combine(emitter, builder.load(accumulator), chunk), accumulator)
    return builder.load(accumulator)


def _emit_horizontal_reduction(emitter: Emitter, ufunc: str, vector: ir.Value) -> ir.Value:
    """Reduce `vector`, whose width is a power of 2, to one element by combining its halves."""
    while vector.type.count > 1:
        half = vector.type.count // 2
        low_half = emitter.shuffle(vector, range(half))
        high_half = emitter.shuffle(vector, range(half, 2 * half))
        vector = UFUNC_EMITTERS[ufunc](emitter, low_half, high_half)
    return vector


def emit_horizontal_sums(emitter: Emitter, vectors: Sequence[ir.Value]) -> ir.Value:
    """Return the vector whose element i is the sum of the elements of `vectors[i]`."""
    builder = emitter.builder
    sums = ir.VectorType(vectors[0].type.element, len(vectors))(ir.Undefined)
    for i, vector in enumerate(vectors):
        total = builder.extract_element(_emit_horizontal_reduction(emitter, "add", vector), I32(0))
        sums = builder.insert_element(sums, total, I32(i))
    return sums


def emit_gather(emitter: Emitter, primitive: Gather) -> None:
    """Emit a loop that prefetches all selected rows, and one that converts and copies them."""
    table = primitive.table
    index_dtype = primitive.row_indices.dtype
    row_count = math.prod(primitive.row_indices.shape)
    row_length = table.shape[1]
    row_stride, column_stride = table.strides
    out_pointer = emitter.load_view_pointer(primitive.out)
    table_pointer = emitter.load_view_pointer(table)
    indices_pointer = emitter.load_view_pointer(primitive.row_indices)

    def load_row_pointer(position: Integer) -> ir.Value:
        index_pointer = emitter.index_pointer(indices_pointer, position, index_dtype.itemsize)
        row_index = emitter.load_scalar(index_pointer, index_dtype)
        return emitter.index_pointer(table_pointer, row_index, row_stride)

    # The rows are random, so the hardware prefetcher cannot predict them.
    row_extent = row_length * column_stride + CACHE_LINE_BYTES - 1  # a row may be unaligned
    prefetch_bytes = min(row_extent, _MAX_PREFETCH_BYTES_PER_ROW)
    with (
        emitter.emit_loop(row_count) as position,
        emitter.emit_loop(prefetch_bytes, step=CACHE_LINE_BYTES) as offset,
    ):
        emitter.prefetch(emitter.offset_pointer(load_row_pointer(position), offset))

    with emitter.emit_loop(row_count) as position:
        source = load_row_pointer(position)
        target = emitter.index_pointer(out_pointer, position, row_length * emitter.itemsize)
        for start, width in emitter.iter_chunks(row_length, emitter.simd_width):
            chunk_pointer = emitter.index_pointer(source, start, column_stride)
            chunk = emitter.load_vector(chunk_pointer, width, column_stride, table.dtype)
            values = emitter.convert_to_dtype(chunk)
            if primitive.scale != 1:
                values = emitter.builder.fmul(values, emitter.splat(primitive.scale, width))
            if primitive.shift:
                values = emitter.builder.fadd(values, emitter.splat(primitive.shift, width))
            emitter.store_vector(values, emitter.index_pointer(target, start, emitter.itemsize))
