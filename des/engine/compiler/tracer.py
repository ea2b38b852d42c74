"""Tracing: running array code once on abstract arrays, to record its primitives as a `Program`.

Compiled code reads and writes raw memory. So any operation whose primitive would not behave exactly
as NumPy does is rejected here, before code is generated.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import EllipsisType, NoneType
from typing import Any, NoReturn, Self, override

import numpy as np
from numpy.lib.array_utils import byte_bounds, normalize_axis_index
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from des.engine.compiler.alignment import CACHE_LINE_BYTES, round_up
from des.engine.compiler.ir import (
    BATCH_AXIS_COUNT,
    COMPARISONS,
    SCRATCH_ARGUMENT,
    UFUNCS,
    Axis,
    DotGeneral,
    Elementwise,
    Gather,
    Primitive,
    Program,
    RandomNormal,
    Reduce,
    View,
)
from workloads.common.errors import CodedError
from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend

# A key for NumPy's basic indexing, which returns a view.
type _BasicIndex = int | slice | EllipsisType | None
type _BasicKey = _BasicIndex | tuple[_BasicIndex, ...]

_BASIC_INDEX_TYPES = (int, slice, EllipsisType, NoneType)
_FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
_TABLE_DTYPES = (np.dtype(np.uint8), *_FLOAT_DTYPES)

# The errors that were created during the current trace.
_tracing_errors: ContextVar[list[Exception]] = ContextVar("tracing_errors")


class UnsupportedOperationError(CodedError):
    """A function cannot be compiled. The caller falls back to running it eagerly."""

    def __init__(self, message: str = "", *, code: str = "error") -> None:
        super().__init__(message, code=code)
        _tracing_errors.get([]).append(self)


class _Buffer:
    """The memory behind one or more tracers. Scratch memory is reused once it is unreferenced."""

    def __init__(self, argument: int, offset: int, layout: np.ndarray) -> None:
        """Map the first element of `layout` to byte `offset` of the program's `argument`."""
        self.argument = argument
        self.base_address = layout.ctypes.data - offset
        self.is_mask = False  # whether it is a comparison's result, which NumPy stores as bool


class Tracer(NDArrayOperatorsMixin):
    """An abstract array, which records the operations on it in a `TraceBuilder`.

    Attributes:
        buffer: The memory that it is a view of.
        layout: A real array, on which NumPy computes shapes and strides. Its values are unused.
    """

    def __init__(self, builder: TraceBuilder, buffer: _Buffer, layout: np.ndarray) -> None:
        if layout.size == 0:
            raise UnsupportedOperationError(
                f"empty arrays are not supported, got shape {layout.shape}", code="empty_array"
            )
        self._builder = builder
        self.buffer = buffer
        self.layout = layout
        self.shape = layout.shape
        self.strides = layout.strides
        self.ndim = layout.ndim
        self.dtype = np.dtype(bool) if buffer.is_mask else layout.dtype

    def with_layout(self, layout: np.ndarray) -> Self:
        """Return a tracer of the same buffer for `layout`, which is a view of `self.layout`."""
        return type(self)(self._builder, self.buffer, layout)

    def to_view(self, shape: Sequence[int] | None = None) -> View:
        """Return the `View` of this array, broadcast to `shape` if that is given."""
        layout = self.layout if shape is None else np.broadcast_to(self.layout, shape)
        offset = layout.ctypes.data - self.buffer.base_address
        # The stride of an axis of length 1 is arbitrary: normalize it, so that views compare equal.
        strides = tuple(
            stride if length > 1 else 0
            for stride, length in zip(layout.strides, layout.shape, strict=True)
        )
        return View(self.buffer.argument, offset, layout.shape, strides, layout.dtype)

    def __getitem__(self, key: _BasicKey) -> Self:
        indices = key if isinstance(key, tuple) else (key,)
        index_types = [type(index) for index in indices]
        for index_type in index_types:
            if index_type not in _BASIC_INDEX_TYPES:
                raise UnsupportedOperationError(
                    f"only basic indexing is supported, got an index of type {index_type.__name__}",
                    code="advanced_indexing",
                )
        if index_types.count(int) >= self.ndim:
            raise UnsupportedOperationError(
                f"indexing a single element is not supported, got {key!r} for shape {self.shape}",
                code="scalar_indexing",
            )
        return self.with_layout(self.layout[key])

    def __setitem__(self, key: _BasicKey, value: object) -> None:
        self._builder.record_elementwise("positive", [value], self[key])

    def reshape(self, *shape: Any) -> Self:
        return self.with_layout(self.layout.reshape(*shape, copy=False))

    def transpose(self, *axes: Any) -> Self:
        return self.with_layout(self.layout.transpose(*axes))

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        return self.with_layout(self.layout.swapaxes(axis1, axis2))

    def sum(self, axis: int, keepdims: bool = False) -> Tracer:
        return self._builder.record_reduction("add", self, axis, keepdims)

    def max(self, axis: int, keepdims: bool = False) -> Tracer:
        return self._builder.record_reduction("maximum", self, axis, keepdims)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, out: tuple[Tracer | None] = (None,)
    ) -> Tracer:
        name = ufunc.__name__
        # Another library's ufunc may have the same name as NumPy's.
        is_supported = name in UFUNCS + COMPARISONS and ufunc is getattr(np, name)
        if not is_supported or method != "__call__":
            raise UnsupportedOperationError(
                f"the ufunc {name}.{method} is not supported", code="unsupported_function"
            )
        return self._builder.record_elementwise(name, inputs, out[0])

    def _reject_value_access(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedOperationError(
            f"the values of an array of shape {self.shape} are not known during tracing",
            code="traced_value_access",
        )

    __bool__ = __float__ = __int__ = __index__ = __iter__ = __array__ = _reject_value_access

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        raise UnsupportedOperationError(
            f"the function {function.__name__} is not supported", code="unsupported_function"
        )


class TraceBuilder(ArrayBackend):
    """An `ArrayBackend` on tracers, which records primitives. All arithmetic is in `dtype`.

    The overridden methods take and return tracers in place of arrays, hence their type `Any`.
    """

    tracer_class = Tracer

    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__()
        if dtype not in _FLOAT_DTYPES:
            raise UnsupportedOperationError(
                f"dtype must be float32 or float64, got {dtype}", code="unsupported_dtype"
            )
        self.dtype = dtype
        self._primitives: list[Primitive] = []
        self._scratch_bytes = 0
        self._free_offsets_by_size: dict[int, list[int]] = defaultdict(list)

    def build_program(self, argument_count: int) -> Program:
        return Program(self.dtype, argument_count, self._primitives, self._scratch_bytes)

    def add_argument(self, argument: int, example: Array) -> Tracer:
        """Return a tracer for the program's `argument`, numbered from 1, laid out as `example`.

        Only the layout of `example` is read, so it may be on a GPU.
        """
        _validate_strides(example.strides, example.dtype)
        layout = example if isinstance(example, np.ndarray) else ArrayBackend().empty_like(example)
        return self.tracer_class(self, _Buffer(argument, 0, layout), layout)

    def allocate_temporary(self, shape: Sequence[int], dtype: DTypeLike) -> Tracer:
        """Return a tracer in scratch memory, which is reused once no tracer refers to it."""
        self._validate_dtype(dtype)
        layout = np.empty(shape, dtype)
        byte_count = round_up(layout.nbytes, CACHE_LINE_BYTES)
        free_offsets = self._free_offsets_by_size[byte_count]
        if free_offsets:
            offset = free_offsets.pop()
        else:
            offset = self._scratch_bytes
            self._scratch_bytes += byte_count
        buffer = _Buffer(SCRATCH_ARGUMENT, offset, layout)
        weakref.finalize(buffer, free_offsets.append, offset)
        return self.tracer_class(self, buffer, layout)

    def record_elementwise(
        self, ufunc: str, inputs: Sequence[object], out: Tracer | None
    ) -> Tracer:
        """Record `ufunc(*inputs)`, and return `out`, or a new temporary if `out` is None."""
        operands = [_validate_operand(operand) for operand in inputs]
        tracers = [operand for operand in operands if isinstance(operand, Tracer)]
        for tracer in tracers:
            self._validate_dtype(tracer.layout.dtype)
        if ufunc not in ("positive", "where"):  # an assignment or a selection may cast its inputs
            scalars = [operand for operand in operands if not isinstance(operand, Tracer)]
            self._validate_dtype(np.result_type(*(tracer.dtype for tracer in tracers), *scalars))

        if out is None:
            shape = np.broadcast_shapes(*(tracer.shape for tracer in tracers))
            result = self.allocate_temporary(shape, self.dtype)
        else:
            result = out
        primitive = Elementwise(
            self._to_output_view(result),
            ufunc,
            tuple(
                operand.to_view(result.shape) if isinstance(operand, Tracer) else float(operand)
                for operand in operands
            ),
        )
        if any(map(primitive.out.has_partial_overlap, primitive.input_views)):
            raise UnsupportedOperationError(
                f"the output of {ufunc} partially overlaps an input", code="output_overlaps_input"
            )
        self._primitives.append(primitive)

        if out is None and ufunc in COMPARISONS:
            result.buffer.is_mask = True
            return result.with_layout(result.layout)  # a new tracer, whose dtype is bool
        return result

    def record_reduction(self, ufunc: str, array: Tracer, axis: int, keepdims: bool) -> Tracer:
        """Record `ufunc.reduce(array, axis, keepdims=keepdims)`, and return the result."""
        strides = self._to_input_view(array).strides
        axis_index = normalize_axis_index(axis, array.ndim)
        leading_slices = (slice(None),) * axis_index
        first_slice = array[*leading_slices, :1]
        out = self.allocate_temporary(first_slice.shape, self.dtype)
        reduced_axis = Axis(array.shape[axis_index], (strides[axis_index],))
        self._primitives.append(Reduce(out.to_view(), ufunc, first_slice.to_view(), reduced_axis))
        return out if keepdims else out[*leading_slices, 0]

    @override
    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Any:
        return self.allocate_temporary(shape, dtype)

    @override
    def take(
        self, table: Any, rows: Any, dtype: DTypeLike, scale: float = 1, shift: float = 0
    ) -> Any:
        if table.ndim != 2 or table.dtype not in _TABLE_DTYPES:
            raise UnsupportedOperationError(
                "table must be a matrix of uint8, float32 or float64, "
                f"got shape {table.shape} and dtype {table.dtype}",
                code="unsupported_table",
            )
        if rows.dtype != np.int64 or not rows.layout.flags.c_contiguous:
            raise UnsupportedOperationError(
                f"rows must be contiguous int64, got {rows.dtype} with strides {rows.strides}",
                code="unsupported_row_indices",
            )
        self._validate_dtype(np.result_type(self.dtype, scale, shift))
        out = self.allocate_temporary((*rows.shape, table.shape[1]), dtype)
        self._primitives.append(
            Gather(out.to_view(), table.to_view(), rows.to_view(), float(scale), float(shift))
        )
        return out

    @override
    def sample_normal(self, keys: Any, count: int, dtype: DTypeLike) -> Any:
        if keys.dtype != np.uint64 or keys.shape != (1,):
            raise UnsupportedOperationError(
                f"keys must be one job's uint64, got shape {keys.shape} and dtype {keys.dtype}",
                code="unsupported_keys",
            )
        out = self.allocate_temporary((round_up(count, 2),), dtype)  # samples come in pairs
        self._primitives.append(RandomNormal(out.to_view(), keys.to_view()))
        return out[None, None, :count]

    @override
    def as_strided(self, array: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        self._validate_tracer(array)
        layout = super().as_strided(array.layout, shape, strides)
        array_start, array_end = byte_bounds(array.layout)
        view_start, view_end = byte_bounds(layout)
        if view_start < array_start or view_end > array_end:
            raise UnsupportedOperationError(
                f"a view with shape {shape} and strides {strides} exceeds the bounds of its array",
                code="view_out_of_bounds",
            )
        _validate_strides(strides, self.dtype)
        return array.with_layout(layout)

    @override
    def tensordot(self, a: Any, b: Any, inner: int = 1, out: Any = None) -> Any:
        a_view = self._to_input_view(a)
        b_view = self._to_input_view(b)
        shape = _infer_tensordot_shape(a.shape, b.shape, inner)
        result = self.allocate_temporary(shape, self.dtype) if out is None else out
        out_view = self._to_output_view(result)
        if result.shape != shape:
            raise UnsupportedOperationError(
                f"out must have shape {shape}, got {result.shape}", code="shape_mismatch"
            )
        if out_view.has_overlap(a_view) or out_view.has_overlap(b_view):
            raise UnsupportedOperationError(
                "the output of tensordot overlaps an input", code="output_overlaps_input"
            )
        self._primitives.append(DotGeneral(out_view, a_view, b_view, inner))
        return result

    def _validate_dtype(self, dtype: DTypeLike) -> None:
        if dtype != self.dtype:
            raise UnsupportedOperationError(
                f"mixed dtypes are not supported: expected {self.dtype}, got {np.dtype(dtype)}",
                code="mixed_dtypes",
            )

    def _validate_tracer(self, array: object) -> None:
        """Raise unless `array` is a tracer with the program's dtype."""
        if not isinstance(array, Tracer):
            _reject_untraced_operand(array)
        self._validate_dtype(array.dtype)

    def _to_input_view(self, array: Tracer) -> View:
        self._validate_tracer(array)
        return array.to_view()

    def _to_output_view(self, array: Tracer) -> View:
        view = self._to_input_view(array)
        if not array.layout.flags.writeable or view.has_internal_overlap:
            raise UnsupportedOperationError(
                f"the output with shape {view.shape} and strides {view.strides} is read-only or "
                "overlaps itself",
                code="output_not_writable",
            )
        return view


def _reject_untraced_operand(operand: object) -> NoReturn:
    raise UnsupportedOperationError(
        f"an operand of type {type(operand).__name__} does not come from the function's arguments",
        code="untraced_operand",
    )


def _validate_operand(operand: object) -> Tracer | float | np.number:
    """Return `operand` if it is a tracer or a scalar, and raise otherwise."""
    if not isinstance(operand, Tracer | int | float | np.number):
        _reject_untraced_operand(operand)
    return operand


def _validate_strides(strides: Sequence[int], dtype: np.dtype[Any]) -> None:
    if any(stride % dtype.itemsize for stride in strides):
        raise UnsupportedOperationError(
            f"strides must be multiples of the itemsize {dtype.itemsize}, got {strides}",
            code="misaligned_strides",
        )


def _infer_tensordot_shape(
    a_shape: tuple[int, ...], b_shape: tuple[int, ...], depth_axis_count: int
) -> tuple[int, ...]:
    """Return the shape of `ArrayBackend.tensordot`'s result, and raise if the shapes mismatch."""
    columns_start = BATCH_AXIS_COUNT + depth_axis_count
    is_valid = (
        0 < depth_axis_count <= len(a_shape) - BATCH_AXIS_COUNT
        and a_shape[-depth_axis_count:] == b_shape[BATCH_AXIS_COUNT:columns_start]
        and a_shape[0] == b_shape[0]
    )
    if not is_valid:
        raise UnsupportedOperationError(
            f"cannot contract {depth_axis_count} axes of the shapes {a_shape} and {b_shape}",
            code="shape_mismatch",
        )
    batch_shape = np.broadcast_shapes(a_shape[:BATCH_AXIS_COUNT], b_shape[:BATCH_AXIS_COUNT])
    return (*batch_shape, *a_shape[BATCH_AXIS_COUNT:-depth_axis_count], *b_shape[columns_start:])


@contextmanager
def translate_tracing_errors() -> Iterator[None]:
    """Convert any exception to `UnsupportedOperationError`.

    If the exception comes from a bug in the traced function, the eager fallback raises it again.
    An `UnsupportedOperationError` that the traced function has caught is raised too.
    """
    errors: list[Exception] = []
    try:
        with _tracing_errors.set(errors):
            yield
        if errors:
            raise errors[0]
    except UnsupportedOperationError:
        raise
    except Exception as error:
        raise UnsupportedOperationError(
            f"tracing failed with {type(error).__name__}: {error}", code="tracing_failed"
        ) from error


def trace_function(function: Callable[..., None], examples: Sequence[Array]) -> Program:
    """Return the program of `function(array_backend, *arguments)` for the layouts of `examples`."""
    with translate_tracing_errors():
        builder = TraceBuilder(examples[0].dtype)
        tracers = [builder.add_argument(i, example) for i, example in enumerate(examples, 1)]
        function(builder, *tracers)
    return builder.build_program(len(examples))
