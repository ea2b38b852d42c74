"""The CUDA source of a program, with one kernel for each primitive after fusion.

One launch serves a batch of jobs. Each job has separate blocks, separate scratch memory, and one
row of `addresses`, which holds the addresses of its arguments.
"""

import math
from typing import NamedTuple

from des.engine.compiler.alignment import divide_rounding_up
from des.engine.compiler.cuda.expressions import (
    BLOCK_SIZE,
    C_TYPES,
    INT32_LIMIT,
    UFUNC_TEMPLATES,
    KernelBody,
    emit_thread_loop,
    format_literal,
    format_offset,
    format_pointer,
)
from des.engine.compiler.cuda.matmul_reduce import emit_matmul_or_reduction
from des.engine.compiler.cuda.top_k import emit_top_k_mask
from des.engine.compiler.ir import (
    Axis,
    DotGeneral,
    FusedElementwise,
    FusedPrimitive,
    Gather,
    Program,
    RandomNormal,
    RandomUniform,
    Reduce,
    TopKMask,
    View,
    compute_common_axes,
    fuse_elementwise,
)
from workloads.common.counter_rng import SPLITMIX_INCREMENT, SPLITMIX_ROUNDS

_PREAMBLE_TEMPLATE = """
typedef {real_type} Real;
__device__ inline Real max_or_nan(Real x, Real y) {{ return x > y || x != x ? x : y; }}
__device__ inline Real min_or_nan(Real x, Real y) {{ return x < y || x != x ? x : y; }}
"""
_KERNEL_TEMPLATE = """
extern "C" __global__ void {name}(char* scratch, const long long* addresses) {{
    const unsigned job = blockIdx.x / {blocks_per_job}, block = blockIdx.x % {blocks_per_job};
    scratch += job * {scratch_bytes}LL;
    addresses += job * {argument_count};
    {body}
}}
"""


class Kernel(NamedTuple):
    """What is needed to look up and launch a generated kernel."""

    name: str
    blocks_per_job: int


def generate_source(program: Program) -> tuple[str, list[Kernel]]:
    """Return the CUDA source of `program`, and its kernels in launch order."""
    source = _PREAMBLE_TEMPLATE.format(real_type=C_TYPES[program.dtype.name])
    kernels = []
    for index, primitive in enumerate(fuse_elementwise(program.primitives)):
        body = _emit_kernel_body(primitive)
        kernel = Kernel(f"primitive{index}", body.blocks_per_job)
        kernels.append(kernel)
        source += _KERNEL_TEMPLATE.format(
            name=kernel.name,
            blocks_per_job=kernel.blocks_per_job,
            scratch_bytes=program.scratch_bytes,
            argument_count=program.argument_count,
            body="\n    ".join(body.lines),
        )
    return source, kernels


def _emit_kernel_body(primitive: FusedPrimitive) -> KernelBody:
    match primitive:
        case FusedElementwise():
            return _emit_elementwise(primitive)
        case DotGeneral() | Reduce():
            return emit_matmul_or_reduction(primitive)
        case Gather():
            return _emit_gather(primitive)
        case TopKMask():
            return emit_top_k_mask(primitive)
        case RandomUniform():
            return _emit_random_uniform(primitive)
        case RandomNormal():
            return _emit_random_normal(primitive)


def _emit_element_loop(element_count: int, lines: list[str]) -> KernelBody:
    """Return a body that runs `lines` in one thread for each `i` below `element_count`."""
    index_type = "unsigned" if element_count < INT32_LIMIT else "unsigned long long"
    prologue = [
        f"const {index_type} i = ({index_type})block * {BLOCK_SIZE} + t;",
        f"if (i >= {element_count}) break;",
    ]
    block_count = divide_rounding_up(element_count, BLOCK_SIZE)
    return KernelBody(block_count, emit_thread_loop(BLOCK_SIZE, prologue + lines))


def _emit_elementwise(fused: FusedElementwise) -> KernelBody:
    """Return the body for `fused`. Each view is loaded at most once and stored at most once."""
    views = fused.views
    axes = compute_common_axes(views)
    elements = {
        view: f"{format_pointer(view)}[{format_offset(axes, operand, 'i', view)}]"
        for operand, view in enumerate(views)
    }
    variables: dict[View, str] = {}  # the local variable with each view's current value
    lines: list[str] = []

    def define_variable(view: View, expression: str) -> None:
        variables[view] = f"v{len(lines)}"
        lines.append(f"const Real {variables[view]} = {expression};")

    for primitive in fused.primitives:
        for view in primitive.input_views:
            if view not in variables:
                define_variable(view, elements[view])
        operands = [
            variables[operand] if isinstance(operand, View) else format_literal(operand)
            for operand in primitive.operands
        ]
        define_variable(primitive.out, UFUNC_TEMPLATES[primitive.ufunc].format(*operands))
    stores = [f"{elements[view]} = {variables[view]};" for view in fused.output_views]
    return _emit_element_loop(math.prod(views[0].shape), lines + stores)


def _emit_uniform_sample(name: str, key: View, counter_offset: int) -> list[str]:
    """Return lines that define `name` in [0, 1), from SplitMix64's output `i + counter_offset`.

    The caller declares the variable `bits`.
    """
    counter = f"(i + {counter_offset + 1}ULL)"
    return [
        f"bits = *{format_pointer(key)} + {counter} * {SPLITMIX_INCREMENT}ULL;",
        *(
            f"bits = (bits ^ bits >> {shift}) * {multiplier}ULL;"
            for shift, multiplier in SPLITMIX_ROUNDS
        ),
        f"const double {name} = (bits >> 11) * {2.0**-53!r};",  # a double has 53 significant bits
    ]


def _emit_random_uniform(primitive: RandomUniform) -> KernelBody:
    """Return the body for `primitive`. Its counters start at 1, as those of `sample_uniform` do."""
    lines = [
        "unsigned long long bits;",
        *_emit_uniform_sample("u", primitive.key, 1),
        f"{format_pointer(primitive.out)}[i] = u;",
    ]
    return _emit_element_loop(primitive.out.shape[0], lines)


def _emit_random_normal(primitive: RandomNormal) -> KernelBody:
    """Return the Box-Muller transform. Cosines fill the first half of the output."""
    pair_count = primitive.out.shape[0] // 2
    out = format_pointer(primitive.out)
    lines = [
        "unsigned long long bits;",
        *_emit_uniform_sample("u", primitive.key, 0),
        *_emit_uniform_sample("turns", primitive.key, pair_count),
        f"const double radius = sqrt(-2 * log(1 - u)), angle = {2 * math.pi!r} * turns;",
        f"{out}[i] = radius * cos(angle);",
        f"{out}[i + {pair_count}] = radius * sin(angle);",
    ]
    return _emit_element_loop(pair_count, lines)


def _emit_gather(primitive: Gather) -> KernelBody:
    table = primitive.table
    row_length = table.shape[1]
    row_stride = table.strides[0] // table.dtype.itemsize
    row_offset = f"{format_pointer(primitive.row_indices)}[i / {row_length}] * {row_stride}"
    column_axis = Axis(row_length, table.strides[1:])
    column_offset = format_offset([column_axis], 0, f"(i % {row_length})", table)
    element = f"(Real){format_pointer(table)}[{row_offset} + {column_offset}]"
    value = f"{element} * {format_literal(primitive.scale)} + {format_literal(primitive.shift)}"
    store = f"{format_pointer(primitive.out)}[i] = {value};"
    return _emit_element_loop(math.prod(primitive.out.shape), [store])
