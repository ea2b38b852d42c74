"""The intermediate representation: array code as a list of generic primitives on raw memory.

It is independent of any model or algorithm. Functions with equal programs compute the same result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from des.engine.compiler.alignment import divide_rounding_up
from workloads.common.type_aliases import Array

SCRATCH_ARGUMENT = 0  # the memory for temporaries; the function's arguments are numbered from 1
UFUNCS = (
    *("positive", "add", "subtract", "multiply", "divide", "maximum", "minimum"),
    *("exp", "log", "log1p", "sqrt", "absolute", "floor"),
)
COMPARISONS = ("greater", "greater_equal", "equal")  # their results are stored as 0.0 or 1.0
# Bounds `np.shares_memory`, which solves an NP-hard problem. NumPy's stubs allow only 0 and -1.
_MAX_OVERLAP_WORK: Any = 10_000
_PLACEHOLDER_ADDRESS = 2**48


class View(NamedTuple):
    """A strided array inside one of the program's arguments. `offset` and `strides` are bytes."""

    argument: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def has_overlap(self, other: View) -> bool:
        """Return whether this view may share memory with `other`."""
        if self.argument != other.argument:
            return False
        try:
            return np.shares_memory(
                _make_placeholder_array(self),
                _make_placeholder_array(other),
                max_work=_MAX_OVERLAP_WORK,
            )
        except np.exceptions.TooHardError:
            return True

    def has_partial_overlap(self, other: View) -> bool:
        """Return whether this view may share memory with `other` without being identical to it."""
        return self != other and self.has_overlap(other)

    @property
    def has_internal_overlap(self) -> bool:
        """Whether two elements of this view may share memory."""
        extent = self.dtype.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride < extent:
                return True
            extent += stride * (length - 1)
        return False


def _make_placeholder_array(view: View) -> np.ndarray:
    """Return an array with the layout of `view` at an invalid address. It must never be read."""
    interface = {
        "version": 3,
        "data": (_PLACEHOLDER_ADDRESS + view.offset, True),
        "shape": view.shape,
        "strides": view.strides,
        "typestr": view.dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class Axis(NamedTuple):
    """One loop over several operands, with a stride in bytes for each operand."""

    length: int
    strides: tuple[int, ...]


UNIT_AXIS = Axis(1, (0, 0, 0))


def merge_axes(axes: Sequence[Axis]) -> list[Axis]:
    """Return the fewest axes that visit the same elements as `axes`, in the same order."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.length == 1:
            continue
        extents = tuple(axis.length * stride for stride in axis.strides)
        if merged and merged[-1].strides == extents:
            merged[-1] = Axis(merged[-1].length * axis.length, axis.strides)
        else:
            merged.append(axis)
    return merged


def compute_common_axes(views: Sequence[View]) -> list[Axis]:
    """Return one or more axes that iterate over `views`, which must all have the same shape."""
    strides_by_axis = zip(*(view.strides for view in views), strict=True)
    axes = list(map(Axis, views[0].shape, strides_by_axis, strict=True))
    return merge_axes(axes) or [Axis(1, (0,) * len(views))]


def compute_tile_length(length: int, max_tile_length: int) -> int:
    """Return the tile length that splits `length` into the fewest and most even tiles."""
    tile_count = divide_rounding_up(length, max_tile_length)
    return divide_rounding_up(length, tile_count)


@dataclass(frozen=True)
class Elementwise:
    """out = ufunc(*operands), with every view broadcast to `out`. "where" counts as a ufunc."""

    out: View
    ufunc: str
    operands: tuple[View | float, ...]

    @property
    def input_views(self) -> list[View]:
        return [operand for operand in self.operands if isinstance(operand, View)]

    @property
    def views(self) -> list[View]:
        return [self.out, *self.input_views]


@dataclass(frozen=True)
class Reduce:
    """out = the sum, maximum or minimum of `first_slice` and the slices after it along `axis`."""

    out: View
    ufunc: str
    first_slice: View
    axis: Axis

    @property
    def operand(self) -> View:
        """All slices as one view, whose last axis is the reduced one."""
        return self.first_slice._replace(
            shape=(*self.first_slice.shape, self.axis.length),
            strides=self.first_slice.strides + self.axis.strides,
        )


@dataclass(frozen=True)
class Gather:
    """out = table[row_indices] * scale + shift, for contiguous `out` and `row_indices`."""

    out: View
    table: View
    row_indices: View
    scale: float
    shift: float


@dataclass(frozen=True)
class TopKMask:
    """`des.tape.primitives.mask_top_k`, for contiguous vectors that do not overlap."""

    out: View
    values: View
    count: int


@dataclass(frozen=True)
class RandomUniform:
    """`des.tape.primitives.sample_uniform`, for a contiguous vector."""

    out: View
    key: View


@dataclass(frozen=True)
class RandomNormal:
    """`counter_rng.sample_normals`, for one key and a contiguous vector of even length."""

    out: View
    key: View


class LoopNest(NamedTuple):
    """The loops of a `DotGeneral`. Each axis has three strides: in `a`, in `b` and in `out`."""

    batch: list[Axis]  # the job and run axes that both operands have
    rows: list[Axis]  # the axes that only `a` has
    columns: list[Axis]  # the axes that only `b` has
    depth: list[Axis]  # the contracted axes


# The arrays of a model start with a job axis and a run axis.
BATCH_AXIS_COUNT = 2


@dataclass(frozen=True)
class DotGeneral:
    """`ArrayBackend.tensordot`: a matrix product for each job and run.

    It contracts the last `depth_axis_count` axes of `a` with those of `b` after the batch axes.
    """

    out: View
    a: View
    b: View
    depth_axis_count: int

    @property
    def loop_nest(self) -> LoopNest:
        """The merged axes. All groups but `batch` have at least one."""
        a, b, out = self.a, self.b, self.out
        batch: list[Axis] = []
        rows: list[Axis] = []
        columns: list[Axis] = []
        # A batch axis along which one operand is broadcast adds rows or columns to the other.
        for i, length in enumerate(out.shape[:BATCH_AXIS_COUNT]):
            a_stride, b_stride, out_stride = (
                view.strides[i] if view.shape[i] > 1 else 0 for view in (a, b, out)
            )
            axis = Axis(length, (a_stride, b_stride, out_stride))
            if b_stride == 0:
                rows.append(axis)
            elif a_stride == 0:
                columns.append(axis)
            else:
                batch.append(axis)

        rows_end = len(a.shape) - self.depth_axis_count  # in `a` and in `out`
        columns_start = BATCH_AXIS_COUNT + self.depth_axis_count  # in `b`
        rows += [
            Axis(a.shape[i], (a.strides[i], 0, out.strides[i]))
            for i in range(BATCH_AXIS_COUNT, rows_end)
        ]
        columns += [
            Axis(length, (0, b.strides[columns_start + i], out.strides[rows_end + i]))
            for i, length in enumerate(out.shape[rows_end:])
        ]
        depth = [
            Axis(length, (a.strides[rows_end + i], b.strides[BATCH_AXIS_COUNT + i], 0))
            for i, length in enumerate(a.shape[rows_end:])
        ]
        return LoopNest(
            merge_axes(batch),
            merge_axes(rows) or [UNIT_AXIS],
            merge_axes(columns) or [UNIT_AXIS],
            merge_axes(depth) or [UNIT_AXIS],
        )


@dataclass(frozen=True)
class FusedElementwise:
    """Consecutive elementwise primitives of one shape, which are computed in a single loop."""

    primitives: list[Elementwise]

    @property
    def views(self) -> list[View]:
        """The distinct views that are read or written, in order of appearance."""
        return list(dict.fromkeys(view for member in self.primitives for view in member.views))

    @property
    def output_views(self) -> list[View]:
        """The distinct views that are written, in order of appearance."""
        return list(dict.fromkeys(member.out for member in self.primitives))


type _UnfusablePrimitive = Reduce | Gather | DotGeneral | TopKMask | RandomUniform | RandomNormal
type Primitive = Elementwise | _UnfusablePrimitive
# What a backend emits as one loop nest or one kernel.
type FusedPrimitive = FusedElementwise | _UnfusablePrimitive


def fuse_elementwise(primitives: Sequence[Primitive]) -> Iterator[FusedPrimitive]:
    """Yield `primitives` in order, with consecutive elementwise ones fused where that is safe."""
    group: list[Elementwise] = []
    for primitive in primitives:
        if group and not all(_can_fuse(member, primitive) for member in group):
            yield FusedElementwise(group)
            group = []
        if isinstance(primitive, Elementwise):
            group.append(primitive)
        else:
            yield primitive
    if group:
        yield FusedElementwise(group)


def _can_fuse(first: Elementwise, second: Primitive) -> bool:
    """Return whether `first` and `second` can share a loop that visits indices in any order.

    That requires each to access the other's output at the current index only.
    """
    return (
        isinstance(second, Elementwise)
        and first.out.shape == second.out.shape
        and not any(map(second.out.has_partial_overlap, first.views))
        and not any(map(first.out.has_partial_overlap, second.views))
    )


@dataclass(frozen=True)
class Program:
    """A traced function. All of its arithmetic is in `dtype`."""

    dtype: np.dtype[Any]
    argument_count: int  # without the scratch memory
    primitives: list[Primitive]
    scratch_bytes: int

    @cached_property
    def output_indices(self) -> list[int]:
        """The zero-based indices of the arguments that the program writes."""
        arguments = {primitive.out.argument for primitive in self.primitives}
        return [argument - 1 for argument in sorted(arguments - {SCRATCH_ARGUMENT})]

    @cached_property
    def _row_index_limits(self) -> set[tuple[int, int]]:
        """For each gather, the index of the argument with its row indices, and its table's rows."""
        return {
            (primitive.row_indices.argument - 1, primitive.table.shape[0])
            for primitive in self.primitives
            if isinstance(primitive, Gather)
        }

    def has_valid_row_indices(self, arguments: Sequence[Array], first_index: int = 0) -> bool:
        """Return whether all row indices in `arguments` are within the bounds of their tables.

        `arguments` are consecutive arguments of the program, from `first_index` on. Row indices
        are the only values from which compiled code computes addresses, and it checks none.
        """
        for index, row_count in self._row_index_limits:
            if 0 <= index - first_index < len(arguments):
                row_indices = arguments[index - first_index]
                if not (row_indices.min() >= 0 and row_indices.max() < row_count):
                    return False
        return True
