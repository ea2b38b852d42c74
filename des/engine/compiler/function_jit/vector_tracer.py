"""Tracers for one run's vectors, with the subset of NumPy that algorithms use on them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast, override

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from des.engine.compiler.function_jit.scalar_tracer import ScalarTracer, get_example
from des.engine.compiler.ir import RandomUniform, TopKMask
from des.engine.compiler.tracer import TraceBuilder, Tracer, UnsupportedOperationError
from des.tape.primitives import PRIMITIVES
from workloads.common.type_aliases import Array

# A long vector is reduced in rows of this length, for GPU occupancy and less rounding error.
_REDUCTION_ROW_LENGTH = 1024
_TOP_K_LENGTH_LIMIT = 2**31  # the generated code counts in 32-bit integers
_MAX_SELECTED_INTEGER = 2**7  # arithmetic on such integers is the same in floating point


class ScalarArgument(NamedTuple):
    """A scalar expression that the host evaluates, and passes to the program as `dtype`."""

    tracer: ScalarTracer
    dtype: np.dtype[Any]


def _define_in_place_operator(ufunc: np.ufunc) -> Callable[..., Any]:
    def apply_in_place(self: VectorTracer, other: object) -> object:
        if self.ndim or self.is_array:
            return ufunc(self, other, out=(self,))
        return ufunc(self, other)  # a NumPy scalar is immutable

    return apply_in_place


class VectorTracer(Tracer):
    """A traced vector, or a zero-dimensional result of reducing one."""

    is_tracer = True  # tells the functions in `des.tape.primitives` to call `__array_function__`
    is_array = False  # whether NumPy's result is a mutable array even if it is zero-dimensional
    _builder: VectorTraceBuilder

    __iadd__ = _define_in_place_operator(np.add)
    __isub__ = _define_in_place_operator(np.subtract)
    __imul__ = _define_in_place_operator(np.multiply)
    __itruediv__ = _define_in_place_operator(np.divide)
    __ipow__ = _define_in_place_operator(np.power)

    def __len__(self) -> int:
        return len(self.layout)

    @property
    def size(self) -> int:
        return self.layout.size

    @override
    def reshape(self, *shape: Any) -> Self:
        result = super().reshape(*shape)
        if self.ndim == 0 or result.ndim == 0:  # NumPy copies a scalar, and returns an array
            raise UnsupportedOperationError(
                f"cannot reshape {self.shape} to {result.shape}", code="shape_mismatch"
            )
        return result

    def copy(self) -> Tracer:
        return self.astype(self.dtype)

    def astype(self, dtype: DTypeLike) -> Tracer:
        result = self._builder.record_fill(self.shape, dtype, self)
        return _mark_as_array(result) if self.is_array else result

    def sum(self) -> Tracer:  # type: ignore[override]
        return self._builder.reduce_all("add", self)

    def max(self) -> Tracer:  # type: ignore[override]
        return self._builder.reduce_all("maximum", self)

    def min(self) -> Tracer:
        return self._builder.reduce_all("minimum", self)

    def mean(self) -> Tracer:
        return self._builder.record_elementwise("divide", [self.sum(), self.size], None)

    def dot(self, other: VectorTracer) -> Tracer:
        if not self.shape == other.shape == (self.size,):
            raise UnsupportedOperationError(
                f"dot needs two vectors of one length, got shapes {self.shape} and {other.shape}",
                code="shape_mismatch",
            )
        return self._builder.reduce_all("add", self * other)

    def clip(self, low: ArrayLike, high: ArrayLike) -> Array:
        return _decompose_clip(self, low, high)

    @override
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any) -> Any:
        if ufunc in _DECOMPOSITIONS and method == "__call__" and not kwargs:
            return _DECOMPOSITIONS[ufunc](*inputs)
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    @override
    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        if function in _BUILDER_FUNCTIONS:
            return _mark_as_array(getattr(self._builder, function.__name__)(*args, **kwargs))
        if function in _DECOMPOSITIONS:
            return _DECOMPOSITIONS[function](*args, **kwargs)
        return super().__array_function__(function, types, args, kwargs)


class VectorTraceBuilder(TraceBuilder):
    """A `TraceBuilder` for a function of vectors and scalars.

    Attributes:
        scalar_arguments: The arguments of the program that follow its `vector_count` vectors.
    """

    tracer_class = VectorTracer

    def __init__(self, dtype: np.dtype[Any], vector_count: int) -> None:
        super().__init__(dtype)
        self._vector_count = vector_count
        self.scalar_arguments: list[ScalarArgument] = []

    def _add_scalar_argument(self, scalar: ScalarTracer, dtype: DTypeLike) -> Tracer:
        self.scalar_arguments.append(ScalarArgument(scalar, np.dtype(dtype)))
        argument = self._vector_count + len(self.scalar_arguments)
        return self.add_argument(argument, np.zeros((), dtype))

    def _convert_operand(self, operand: object) -> object:
        """Return `operand` as a tracer or a Python number.

        A NumPy scalar would promote a float32 operation to float64. Computing in `dtype` instead
        changes only the rounding, if the scalar `is_in_range`.
        """
        if isinstance(operand, ScalarTracer):
            return self._add_scalar_argument(operand, self.dtype)
        if isinstance(operand, np.floating | np.integer | np.bool_):
            is_narrow = operand.itemsize <= self.dtype.itemsize
            return float(operand) if is_narrow or is_in_range(operand, self.dtype) else operand
        return operand

    @override
    def record_elementwise(
        self, ufunc: str, inputs: Sequence[object], out: Tracer | None
    ) -> Tracer:
        if ufunc != "positive":
            _validate_result_type(inputs[1:] if ufunc == "where" else inputs, self.dtype)
        operands = [self._convert_operand(operand) for operand in inputs]
        return super().record_elementwise(ufunc, operands, out)

    def record_fill(self, shape: Sequence[int], dtype: DTypeLike, value: object) -> Tracer:
        """Return a new temporary that is filled with `value`, a scalar or a tracer."""
        return self.record_elementwise("positive", [value], self.allocate_temporary(shape, dtype))

    def reduce_all(self, ufunc: str, array: Tracer) -> Tracer:
        """Record the reduction of all elements of `array` by `ufunc`, as a tree of rows."""
        flat = Tracer.reshape(array, -1)
        (length,) = flat.shape
        full_rows_length = length - length % _REDUCTION_ROW_LENGTH
        if full_rows_length <= _REDUCTION_ROW_LENGTH:
            return Tracer.reshape(self.record_reduction(ufunc, flat, axis=0, keepdims=True), ())
        rows = flat[:full_rows_length].reshape(-1, _REDUCTION_ROW_LENGTH)
        rows_result = self.reduce_all(
            ufunc, self.record_reduction(ufunc, rows, axis=1, keepdims=True)
        )
        if full_rows_length == length:
            return rows_result
        remainder_result = self.reduce_all(ufunc, flat[full_rows_length:])
        return self.record_elementwise(ufunc, [rows_result, remainder_result], None)

    # The following methods implement _BUILDER_FUNCTIONS, and must have the same names as those.

    def where(self, condition: object, x: object, y: object) -> Tracer:
        selector = condition if isinstance(condition, Tracer) else bool(condition)
        choices = [x, y]
        if type(x) is type(y) is int and max(abs(x), abs(y)) < _MAX_SELECTED_INTEGER:
            choices = [float(x), float(y)]
        return self.record_elementwise("where", [selector, *choices], None)

    def full_like(self, array: Tracer, value: object) -> Tracer:
        return self.record_fill(array.shape, array.dtype, value)

    def mask_top_k(self, values: Tracer, count: int) -> Tracer:
        is_contiguous_vector = values.strides == (self.dtype.itemsize,)
        if not (is_contiguous_vector and 0 < count <= values.shape[0] < _TOP_K_LENGTH_LIMIT):
            raise UnsupportedOperationError(
                "mask_top_k needs a contiguous vector with 0 < count <= length < 2**31, "
                f"got shape {values.shape}, strides {values.strides} and count={count}",
                code="unsupported_argument",
            )
        out = self.allocate_temporary(values.shape, values.dtype)
        self._primitives.append(TopKMask(out.to_view(), values.to_view(), count))
        return out

    def sample_uniform(self, like: Tracer, key: ScalarTracer) -> Tracer:
        (length,) = like.shape
        out = self.allocate_temporary((length,), like.dtype)
        key_view = self._add_scalar_argument(key, np.uint64).to_view()
        self._primitives.append(RandomUniform(out.to_view(), key_view))
        return out


def is_in_range(values: np.ndarray | np.generic, dtype: np.dtype[Any]) -> np.ndarray:
    """Return whether `dtype` has the range for a product of two of `values`, as float64 has."""
    magnitudes = np.abs(np.asarray(values, np.float64))
    limit = np.inf if dtype == np.float64 else float(np.finfo(dtype).max) ** 0.5
    is_too_small = (magnitudes < 1 / limit) & (magnitudes > 0)
    result: np.ndarray = ~(is_too_small | (magnitudes > limit))
    return result


def _validate_result_type(operands: Sequence[object], dtype: np.dtype[Any]) -> None:
    """Raise unless NumPy computes on `operands` in floating point, with `dtype` or a wider one."""
    examples = [x.dtype if isinstance(x, Tracer) else get_example(x) for x in operands]
    result_type = np.result_type(*examples)
    if result_type.kind != "f" or result_type.itemsize < dtype.itemsize:
        raise UnsupportedOperationError(
            f"mixed dtypes are not supported: expected {dtype}, got {result_type}",
            code="mixed_dtypes",
        )


def _mark_as_array(tracer: Any) -> Tracer:  # noqa: ANN401 (the builder's results are VectorTracers)
    tracer.is_array = True
    return cast(Tracer, tracer)


def _decompose_clip(x: ArrayLike, low: ArrayLike, high: ArrayLike) -> Array:
    raised: Array = np.maximum(x, low)
    result: Array = np.minimum(raised, high)
    return result


def _decompose_power(x: Array, exponent: object) -> Array:
    if type(exponent) not in (int, float) or exponent not in (0.5, 2):
        raise UnsupportedOperationError(
            "exponent must be the constant 0.5 or 2", code="unsupported_argument"
        )
    result: Array = x * x if exponent == 2 else np.sqrt(x)
    return result


def _decompose_sign(x: Any) -> Array:  # noqa: ANN401
    result: Any = np.where(x > 0, 1.0, np.where(x < 0, -1.0, x))  # zeros and NaNs are unchanged
    result.is_array = False
    return cast(Array, result)


_BUILDER_FUNCTIONS = {np.where, np.full_like, *PRIMITIVES}
# NumPy functions that have no primitive, expressed by those that have one.
_DECOMPOSITIONS: dict[object, Callable[..., object]] = {
    np.sum: VectorTracer.sum,
    np.max: VectorTracer.max,
    np.min: VectorTracer.min,
    np.mean: VectorTracer.mean,
    np.copy: lambda x: _mark_as_array(x.copy()),
    np.clip: _decompose_clip,
    np.dot: VectorTracer.dot,
    np.matmul: VectorTracer.dot,
    np.linalg.norm: lambda x: np.sqrt(x.dot(x)),
    np.zeros_like: lambda x: np.full_like(x, 0.0),
    np.ones_like: lambda x: np.full_like(x, 1.0),
    np.negative: lambda x: x * -1.0,
    np.square: lambda x: x * x,
    np.power: _decompose_power,
    np.sign: _decompose_sign,
    np.less: lambda x, y: np.greater(y, x),
    np.less_equal: lambda x, y: np.greater_equal(y, x),
}
