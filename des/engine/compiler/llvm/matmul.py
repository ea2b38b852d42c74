"""LLVM IR for the product of two strided arrays, with register tiling.

Unlike BLAS it does not pack its operands, which is the main cost for thin matrices, and it reads
sliding windows in place.
"""

from collections.abc import Sequence

from llvmlite import ir

from des.engine.compiler.ir import DotGeneral, LoopNest, compute_tile_length
from des.engine.compiler.llvm.builder import Emitter
from des.engine.compiler.llvm.elementwise import emit_horizontal_sums

_MAX_ACCUMULATORS = 12  # of 16 SIMD registers; the others hold operands
_MAX_INNER_PRODUCT_TILE_WIDTH = 8
_MAX_OUTER_PRODUCT_TILE_HEIGHT = 6


def emit_matmul(emitter: Emitter, primitive: DotGeneral) -> None:
    """Emit `primitive` as loops over tiles of its output."""
    nest = primitive.loop_nest
    row_axis = nest.rows[-1]
    column_axis = nest.columns[-1]
    depth_axis = nest.depth[-1]
    is_depth_contiguous = depth_axis.strides[:2] == (emitter.itemsize, emitter.itemsize)
    if is_depth_contiguous and depth_axis.length >= emitter.simd_width:
        emit_tile = _emit_inner_product_tile
        tile_height, tile_width = _choose_inner_product_tile(row_axis.length, column_axis.length)
    else:
        emit_tile = _emit_outer_product_tile
        tile_height, tile_width = _choose_outer_product_tile(row_axis.length, emitter.simd_width)

    outer_axes = [*nest.batch, *nest.columns[:-1], *nest.rows[:-1]]
    views = primitive.a, primitive.b, primitive.out
    base_pointers = [emitter.load_view_pointer(view) for view in views]
    with emitter.emit_loop_nest(outer_axes, base_pointers) as matrix_pointers:
        for first_row, row_count in emitter.iter_chunks(row_axis.length, tile_height):
            row_pointers = emitter.advance_pointers(matrix_pointers, row_axis, first_row)
            for first_column, column_count in emitter.iter_chunks(column_axis.length, tile_width):
                tile_pointers = emitter.advance_pointers(row_pointers, column_axis, first_column)
                emit_tile(emitter, nest, tile_pointers, row_count, column_count)


def _choose_inner_product_tile(row_count: int, column_count: int) -> tuple[int, int]:
    """Return the height and width of a tile that has one accumulator for each element."""
    if row_count % 5 == 0:
        max_height = 5  # leaves no partial tile
    elif column_count == 4:
        max_height = 3  # lets one tile span all columns
    else:
        max_height = 4
    height = compute_tile_length(row_count, max_height)
    max_width = min(_MAX_ACCUMULATORS // height, _MAX_INNER_PRODUCT_TILE_WIDTH)
    return height, compute_tile_length(column_count, max_width)


def _choose_outer_product_tile(row_count: int, simd_width: int) -> tuple[int, int]:
    """Return the height and width of a tile that has one accumulator for `simd_width` columns."""
    height = compute_tile_length(row_count, _MAX_OUTER_PRODUCT_TILE_HEIGHT)
    max_vectors_per_row = 4 if height < 3 else 3  # each also needs a register for its part of b
    return height, min(_MAX_ACCUMULATORS // height, max_vectors_per_row) * simd_width


def _emit_accumulate(emitter: Emitter, accumulator: ir.Value, x: ir.Value, y: ir.Value) -> None:
    """Emit `*accumulator += x * y`."""
    total = emitter.emit_multiply_add(x, y, emitter.builder.load(accumulator))
    emitter.builder.store(total, accumulator)


def _emit_outer_product_tile(
    emitter: Emitter,
    nest: LoopNest,
    pointers: Sequence[ir.Value],
    row_count: int,
    column_count: int,
) -> None:
    """Emit a tile that is vectorized along the columns: elements of a times row chunks of b."""
    a_row_stride, _, out_row_stride = nest.rows[-1].strides
    _, b_column_stride, out_column_stride = nest.columns[-1].strides
    *_, out = pointers
    starts = range(0, column_count, emitter.simd_width)
    widths = [min(emitter.simd_width, column_count - start) for start in starts]
    accumulators = [
        [emitter.create_variable(emitter.splat(0, width)) for width in widths]
        for _ in range(row_count)
    ]
    with emitter.emit_loop_nest(nest.depth, pointers) as (a, b, _):
        b_chunks = [
            emitter.load_vector(
                emitter.index_pointer(b, start, b_column_stride), width, b_column_stride
            )
            for start, width in zip(starts, widths, strict=True)
        ]
        for i, row in enumerate(accumulators):
            a_pointer = emitter.index_pointer(a, i, a_row_stride)
            a_element = emitter.load_scalar(a_pointer, emitter.dtype)
            for accumulator, b_chunk in zip(row, b_chunks, strict=True):
                a_broadcast = emitter.splat(a_element, b_chunk.type.count)
                _emit_accumulate(emitter, accumulator, a_broadcast, b_chunk)
    for i, row in enumerate(accumulators):
        for accumulator, start in zip(row, starts, strict=True):
            sums = emitter.builder.load(accumulator)
            target = emitter.offset_pointer(out, i * out_row_stride + start * out_column_stride)
            emitter.store_vector(sums, target, out_column_stride)


def _emit_inner_product_tile(
    emitter: Emitter,
    nest: LoopNest,
    pointers: Sequence[ir.Value],
    row_count: int,
    column_count: int,
) -> None:
    """Emit a tile that is vectorized along the depth: dot products of rows of a, columns of b."""
    a_row_stride, _, out_row_stride = nest.rows[-1].strides
    _, b_column_stride, out_column_stride = nest.columns[-1].strides
    *_, out = pointers
    *outer_depth_axes, depth_axis = nest.depth
    simd_width = emitter.simd_width

    def load_padded_chunk(pointer: ir.Value, offset: int, width: int) -> ir.Value:
        chunk = emitter.load_vector(emitter.offset_pointer(pointer, offset), width)
        return emitter.pad_vector(chunk, simd_width)

    accumulators = [
        [emitter.create_variable(emitter.splat(0, simd_width)) for _ in range(column_count)]
        for _ in range(row_count)
    ]
    with emitter.emit_loop_nest(outer_depth_axes, pointers) as depth_pointers:
        for start, width in emitter.iter_chunks(depth_axis.length, simd_width):
            a, b, _ = emitter.advance_pointers(depth_pointers, depth_axis, start)
            b_chunks = [
                load_padded_chunk(b, j * b_column_stride, width) for j in range(column_count)
            ]
            for i, row in enumerate(accumulators):
                a_chunk = load_padded_chunk(a, i * a_row_stride, width)
                for accumulator, b_chunk in zip(row, b_chunks, strict=True):
                    _emit_accumulate(emitter, accumulator, a_chunk, b_chunk)
    for i, row in enumerate(accumulators):
        partial_sums = [emitter.builder.load(accumulator) for accumulator in row]
        sums = emit_horizontal_sums(emitter, partial_sums)
        target = emitter.index_pointer(out, i, out_row_stride)
        emitter.store_vector(sums, target, out_column_stride)
