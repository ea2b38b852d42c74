"""Fragments of CUDA source: literals, addresses and loops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from des.engine.compiler.ir import SCRATCH_ARGUMENT, Axis, View

BLOCK_SIZE = 256  # threads per block
INT32_LIMIT = 2**31
C_TYPES = {
    "uint8": "unsigned char",
    "int32": "int",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}
UFUNC_TEMPLATES = {
    "positive": "{}",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "maximum": "max_or_nan({}, {})",
    "minimum": "min_or_nan({}, {})",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "exp": "exp({})",
    "log": "log({})",
    "log1p": "log1p({})",
    "sqrt": "sqrt({})",
    "absolute": "fabs({})",
    "floor": "floor({})",
    "where": "{} != 0 ? {} : {}",
}


class KernelBody(NamedTuple):
    """The statements of a kernel, which may use the variables of `codegen._KERNEL_TEMPLATE`."""

    blocks_per_job: int
    lines: list[str]


def format_literal(value: float) -> str:
    """Return `value` as an expression of the type `Real`."""
    if math.isfinite(value):
        return f"(Real)({value!r})"
    numerator = 0.0 if math.isnan(value) else math.copysign(1, value)
    return f"(Real)({numerator} / 0.0)"


def format_pointer(view: View) -> str:
    """Return the expression for a typed pointer to the first element of `view`."""
    is_scratch = view.argument == SCRATCH_ARGUMENT
    base = "scratch" if is_scratch else f"(char*)addresses[{view.argument - 1}]"
    return f"(({C_TYPES[view.dtype.name]}*)({base} + {view.offset}LL))"


def format_offset(axes: Sequence[Axis], operand: int, index: str, view: View) -> str:
    """Return the expression for the offset in `view`, in elements, at the flat `index` of `axes`.

    `operand` selects the strides of `view` among those of each axis.
    """
    itemsize = view.dtype.itemsize
    extent_bytes = sum(
        abs(stride) * length for stride, length in zip(view.strides, view.shape, strict=True)
    )
    offset_type = "int" if extent_bytes < INT32_LIMIT * itemsize else "long long"  # int is faster
    terms = []
    inner_size = 1
    for axis_index, axis in reversed(list(enumerate(axes))):
        stride = axis.strides[operand] // itemsize
        if stride:
            coordinate = f"{index} / {inner_size}"
            if axis_index > 0:
                coordinate += f" % {axis.length}"
            terms.append(f"({offset_type})({coordinate}) * {stride}")
        inner_size *= axis.length
    return " + ".join(terms) or "0"


def emit_thread_loop(count: int, lines: Sequence[str]) -> list[str]:
    """Wrap `lines` in a loop over `t` in `range(count)`, divided among a block's threads."""
    header = f"for (unsigned t = threadIdx.x; t < {count}; t += blockDim.x) {{"
    return [header, *(f"    {line}" for line in lines), "}"]
