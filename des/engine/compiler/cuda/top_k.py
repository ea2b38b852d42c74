"""The CUDA kernel for the top-k mask: a radix selection in a single block."""

from string import Template

from des.engine.compiler.cuda.expressions import KernelBody, format_pointer
from des.engine.compiler.ir import TopKMask

# The loads that each thread keeps in flight, since one block must hide their latency by itself.
_UNROLL_FACTOR = 16

# Without the sign bit, the bit patterns of floats order as their magnitudes do. Round 0 finds the
# smallest magnitude to keep, one byte at a time. If several elements have that magnitude, round 1
# finds the smallest distance from the end of the vector among those to keep, in the same way.
_BODY_TEMPLATE = Template("""
typedef $bits_type Bits;
const Bits* __restrict__ values = (const Bits*)$values;
Bits* __restrict__ out = (Bits*)$out;
__shared__ unsigned histogram[256], needed_count;
__shared__ Bits thresholds[2];
__shared__ bool is_done;
if (threadIdx.x == 0) { needed_count = $count; thresholds[0] = thresholds[1] = 0; is_done = false; }
for (int round = 0; round < 2; ++round)
    for (int shift = (round ? 32 : 8 * sizeof(Bits)) - 8; shift >= 0; shift -= 8) {
        __syncthreads();
        if (is_done) break;
        const Bits prefix = thresholds[round], tie = thresholds[0];
        for (unsigned t = threadIdx.x; t < 256; t += blockDim.x) histogram[t] = 0;
        __syncthreads();
        for (unsigned first = threadIdx.x; first < $length; first += $unroll * blockDim.x) {
            Bits magnitudes[$unroll];
            #pragma unroll
            for (unsigned k = 0, i = first; k < $unroll; ++k, i += blockDim.x)
                magnitudes[k] = i < $length ? values[i] << 1 >> 1 : 0;
            #pragma unroll
            for (unsigned k = 0, i = first; k < $unroll; ++k, i += blockDim.x) {
                const Bits key = round ? $length - i : magnitudes[k];
                if (i < $length && !((key ^ prefix) >> shift >> 8)
                    && (!round || magnitudes[k] == tie))
                    atomicAdd(histogram + (key >> shift & 255), 1u);
            }
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            unsigned digit = 255, remaining = needed_count;
            while (histogram[digit] < remaining) remaining -= histogram[digit--];
            thresholds[round] |= (Bits)digit << shift;
            is_done = histogram[digit] == remaining;
            needed_count = remaining;
        }
    }
__syncthreads();
const Bits min_magnitude = thresholds[0], min_distance = thresholds[1];
#pragma unroll $unroll
for (unsigned i = threadIdx.x; i < $length; i += blockDim.x) {
    const Bits bits = values[i], magnitude = bits << 1 >> 1;
    out[i] = magnitude > min_magnitude
        || (magnitude == min_magnitude && $length - i >= min_distance) ? bits : 0;
}
""")


def emit_top_k_mask(primitive: TopKMask) -> KernelBody:
    source = _BODY_TEMPLATE.substitute(
        bits_type="unsigned" if primitive.out.dtype.itemsize == 4 else "unsigned long long",
        values=format_pointer(primitive.values),
        out=format_pointer(primitive.out),
        count=primitive.count,
        length=primitive.out.shape[0],
        unroll=_UNROLL_FACTOR,
    )
    return KernelBody(blocks_per_job=1, lines=source.strip().splitlines())
