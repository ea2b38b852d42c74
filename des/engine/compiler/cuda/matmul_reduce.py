"""The CUDA kernel for a matrix product, and for a reduction: a product without the operand `a`.

Unlike cuBLAS, it reads sliding windows in place, and saturates the GPU even for a few long sums.
It uses split-K: a thread accumulates one tile of the output over one split of the depth. Its block
then combines the splits in a fixed order, so that the results are deterministic.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import product
from typing import NamedTuple

from des.engine.compiler.alignment import divide_rounding_up
from des.engine.compiler.cuda.expressions import (
    BLOCK_SIZE,
    UFUNC_TEMPLATES,
    KernelBody,
    emit_thread_loop,
    format_offset,
    format_pointer,
)
from des.engine.compiler.ir import (
    UNIT_AXIS,
    Axis,
    DotGeneral,
    LoopNest,
    Reduce,
    compute_common_axes,
    compute_tile_length,
)

_SATURATING_THREAD_COUNT = 2**14
_WARP_SIZE = 32
_SHARED_MEMORY_BANK_COUNT = 32
_MIN_DEPTH_PER_SPLIT = 4
# Heights and widths, in order of preference: a larger tile needs fewer loads per product.
_MAX_TILE_SHAPES = ((4, 4), (4, 2), (2, 2), (2, 1), (1, 1))


class _Operand(IntEnum):
    """An index into the strides of the axes of a `LoopNest`."""

    A = 0
    B = 1
    OUT = 2


class _Tiling(NamedTuple):
    """The division of the output into tiles, and of the depth into splits.

    A tile's rows are adjacent. Its columns are `tiles_per_row` apart, so that adjacent threads
    read adjacent elements.
    """

    tile_height: int
    tile_width: int
    tiles_per_column: int
    tiles_per_row: int
    tile_count: int  # in all matrices of the batch
    split_count: int


def _count_iterations(axes: Sequence[Axis]) -> int:
    return math.prod(axis.length for axis in axes)


def _choose_tiling(nest: LoopNest, is_depth_contiguous: bool) -> _Tiling:
    """Return the tiling with the largest tiles that saturates the GPU, or else with 1×1 tiles."""
    row_count = _count_iterations(nest.rows)
    column_count = _count_iterations(nest.columns)
    depth = _count_iterations(nest.depth)
    for max_height, max_width in _MAX_TILE_SHAPES:
        height = compute_tile_length(row_count, max_height)
        width = compute_tile_length(column_count, max_width)
        tiles_per_column = divide_rounding_up(row_count, height)
        tiles_per_row = divide_rounding_up(column_count, width)
        tile_count = _count_iterations(nest.batch) * tiles_per_column * tiles_per_row
        split_count = _choose_split_count(tile_count, depth, is_depth_contiguous)
        if tile_count * split_count >= _SATURATING_THREAD_COUNT:
            break
    return _Tiling(height, width, tiles_per_column, tiles_per_row, tile_count, split_count)


def _choose_split_count(tile_count: int, depth: int, is_depth_contiguous: bool) -> int:
    """Return the number of splits of `depth`, which is a power of 2."""
    limit = min(BLOCK_SIZE if is_depth_contiguous else _WARP_SIZE, depth // _MIN_DEPTH_PER_SPLIT)
    split_count = 1
    while 2 * split_count <= limit:
        needs_more_threads = tile_count * split_count < 2 * _SATURATING_THREAD_COUNT
        needs_coalescing = is_depth_contiguous and split_count < _WARP_SIZE
        if not (needs_more_threads or needs_coalescing):
            break
        split_count *= 2
    return split_count


class _MatmulEmitter:
    """The generator of one kernel's body."""

    def __init__(self, primitive: DotGeneral | Reduce) -> None:
        if isinstance(primitive, DotGeneral):
            self._nest = primitive.loop_nest
            self._ufunc = "add"
            self._views = {_Operand.A: primitive.a, _Operand.B: primitive.b}
        else:
            self._nest = _build_reduction_loop_nest(primitive)
            self._ufunc = primitive.ufunc
            self._views = {_Operand.B: primitive.operand}
        self._views[_Operand.OUT] = primitive.out
        # For coalesced loads, adjacent threads follow the axis along which `b` is contiguous.
        depth_stride = self._nest.depth[-1].strides[_Operand.B]
        self._is_depth_contiguous = depth_stride == primitive.out.dtype.itemsize
        self._tiling = _choose_tiling(self._nest, self._is_depth_contiguous)
        self._tiles_per_block = BLOCK_SIZE // self._tiling.split_count
        self._tile_elements = list(
            product(range(self._tiling.tile_height), range(self._tiling.tile_width))
        )

    def emit_body(self) -> KernelBody:
        tiles_per_block = self._tiles_per_block
        block_count = divide_rounding_up(self._tiling.tile_count, tiles_per_block)
        accumulation = self._emit_accumulation()
        if self._tiling.split_count == 1:
            stores = [self._emit_store(i, j, f"sum{i}_{j}") for i, j in self._tile_elements]
            return KernelBody(block_count, emit_thread_loop(BLOCK_SIZE, accumulation + stores))

        element_count = len(self._tile_elements)
        shared_stores = [
            f"partials[{element}][split * {tiles_per_block} + local_tile] = sum{i}_{j};"
            for element, (i, j) in enumerate(self._tile_elements)
        ]
        # The padding prevents bank conflicts when a warp reads the partial results.
        padded_length = BLOCK_SIZE + tiles_per_block % _SHARED_MEMORY_BANK_COUNT
        lines = [
            f"__shared__ Real partials[{element_count}][{padded_length}];",
            *emit_thread_loop(BLOCK_SIZE, accumulation + shared_stores),
            "__syncthreads();",
            *emit_thread_loop(tiles_per_block * element_count, self._emit_split_reduction()),
        ]
        return KernelBody(block_count, lines)

    def _emit_tile_coordinates(self) -> list[str]:
        """Return lines that define `batch`, `top` and `left` from `local_tile`."""
        tiling = self._tiling
        per_row = tiling.tiles_per_row
        per_column = tiling.tiles_per_column
        return [
            f"const unsigned tile = block * {self._tiles_per_block} + local_tile;",
            f"if (tile >= {tiling.tile_count}) continue;",
            f"const unsigned batch = tile / {per_row * per_column}, left = tile % {per_row};",
            f"const unsigned top = tile / {per_row} % {per_column} * {tiling.tile_height};",
        ]

    def _emit_accumulation(self) -> list[str]:
        """Return lines that accumulate `sum{i}_{j}`, for one tile and one split."""
        nest = self._nest
        tiling = self._tiling
        is_product = _Operand.A in self._views
        if self._is_depth_contiguous:
            split = f"t % {tiling.split_count}"
            local_tile = f"t / {tiling.split_count}"
        else:
            split = f"t / {self._tiles_per_block}"
            local_tile = f"t % {self._tiles_per_block}"
        lines = [
            f"const unsigned split = {split}, local_tile = {local_tile};",
            *self._emit_tile_coordinates(),
        ]

        # The columns of `b` and the rows of `a` that the tile reads.
        inputs = [
            (f"b{j}", _Operand.B, nest.columns, f"left + {j * tiling.tiles_per_row}")
            for j in range(tiling.tile_width)
        ]
        if is_product:
            inputs += [
                (f"a{i}", _Operand.A, nest.rows, f"top + {i}") for i in range(tiling.tile_height)
            ]
        for name, operand, axes, index in inputs:
            pointer = self._format_input_pointer(operand, axes, index)
            lines.append(f"const Real* {name} = {pointer};")
        for i, j in self._tile_elements:
            initial_value = "0" if self._ufunc == "add" else f"*b{j}"
            lines.append(f"Real sum{i}_{j} = {initial_value};")

        depth = _count_iterations(nest.depth)
        lines.append("#pragma unroll 4")
        lines.append(f"for (unsigned k = split; k < {depth}; k += {tiling.split_count}) {{")
        for name, operand, *_ in inputs:
            offset = self._format_offset(operand, nest.depth, "k")
            lines.append(f"    const Real {name}k = {name}[{offset}];")
        for i, j in self._tile_elements:
            term = f"a{i}k * b{j}k" if is_product else f"b{j}k"
            lines.append(f"    {self._emit_update(f'sum{i}_{j}', term)}")
        lines.append("}")
        return lines

    def _emit_split_reduction(self) -> list[str]:
        """Return lines that combine all splits of one output element, and store it."""
        tiles_per_block = self._tiles_per_block
        tile_width = self._tiling.tile_width
        term = f"partials[element][split * {tiles_per_block} + local_tile]"
        return [
            f"const unsigned local_tile = t % {tiles_per_block}, element = t / {tiles_per_block};",
            *self._emit_tile_coordinates(),
            "Real sum = partials[element][local_tile];",
            "#pragma unroll 16",
            f"for (unsigned split = 1; split < {self._tiling.split_count}; ++split)",
            f"    {self._emit_update('sum', term)}",
            self._emit_store(f"element / {tile_width}", f"element % {tile_width}", "sum"),
        ]

    def _emit_update(self, accumulator: str, term: str) -> str:
        return f"{accumulator} = {UFUNC_TEMPLATES[self._ufunc].format(accumulator, term)};"

    def _emit_store(self, i: int | str, j: int | str, value: str) -> str:
        """Return a statement that stores `value` at (`i`, `j`) of the tile, if within bounds."""
        nest = self._nest
        row = f"(top + {i})"
        column = f"(left + {j} * {self._tiling.tiles_per_row})"
        offset = " + ".join(
            self._format_offset(_Operand.OUT, axes, index)
            for axes, index in ((nest.batch, "batch"), (nest.rows, row), (nest.columns, column))
        )
        row_count = _count_iterations(nest.rows)
        column_count = _count_iterations(nest.columns)
        condition = f"{row} < {row_count} && {column} < {column_count}"
        return f"if ({condition}) {format_pointer(self._views[_Operand.OUT])}[{offset}] = {value};"

    def _format_offset(self, operand: _Operand, axes: Sequence[Axis], index: str) -> str:
        return format_offset(axes, operand, index, self._views[operand])

    def _format_input_pointer(self, operand: _Operand, axes: Sequence[Axis], index: str) -> str:
        """Return the pointer to the row or column `index` of `operand`.

        An index that is out of bounds is clamped, and `_emit_store` discards its results.
        """
        max_index = _count_iterations(axes) - 1
        clamped_index = f"({index} < {max_index} ? {index} : {max_index})"
        batch_offset = self._format_offset(operand, self._nest.batch, "batch")
        offset = self._format_offset(operand, axes, clamped_index)
        return f"{format_pointer(self._views[operand])} + ({batch_offset}) + ({offset})"


def _build_reduction_loop_nest(primitive: Reduce) -> LoopNest:
    """Return the loops of a product with one row, whose operand `b` is that of `primitive`."""
    output_axes = compute_common_axes([primitive.first_slice, primitive.out])
    columns = [Axis(axis.length, (0, *axis.strides)) for axis in output_axes]
    depth = Axis(primitive.axis.length, (0, *primitive.axis.strides, 0))
    return LoopNest(batch=[], rows=[UNIT_AXIS], columns=columns, depth=[depth])


def emit_matmul_or_reduction(primitive: DotGeneral | Reduce) -> KernelBody:
    return _MatmulEmitter(primitive).emit_body()
