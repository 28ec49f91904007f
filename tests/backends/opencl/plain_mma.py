"""A model of tensor cores in plain OpenCL C, for devices that have none."""

import re

# The fragments of mma.m16n8k8, m16n8k16 and m16n8k32, as NVIDIA's PTX manual lays them out.
PLAIN_MMA = """
#define SHARE(low, high, terms) \\
    __local int16* lanes = (__local int16*)(SPARE) + thread / 32 * 32; \\
    barrier(CLK_LOCAL_MEM_FENCE); \\
    lanes[thread % 32] = (int16)(low, (int4)(high), terms, (int2)0, (int4)0); \\
    barrier(CLK_LOCAL_MEM_FENCE);
#define COLUMN(name, kind, DOT) \\
static __attribute__((noinline)) kind name(__local int16* lanes, uint lane, uint odd) { \\
    kind sum = 0; \\
    for (int t = 0; t < 4; ++t) { \\
        const int16 a = lanes[lane / 4 * 4 + t], b = lanes[(lane % 4 * 2 + odd) * 4 + t]; \\
        sum += (kind)(DOT(a.s0, b.s8), DOT(a.s1, b.s8), DOT(a.s4, b.s8), DOT(a.s5, b.s8)) \\
             + (kind)(DOT(a.s2, b.s9), DOT(a.s3, b.s9), DOT(a.s6, b.s9), DOT(a.s7, b.s9)); \\
    } \\
    return sum; }
#define HALVES(a, b) dot(from_half2(a), from_half2(b))
#define BYTES(a, b) dot_bytes(a, b, 0)
#define FLOATS(a, b) as_float(a) * as_float(b)
COLUMN(of_floats, float4, FLOATS)
COLUMN(of_halves, float4, HALVES)
COLUMN(of_bytes, int4, BYTES)
#define ADD(of, even, odd, part) \\
    *(even) += of(lanes, thread % 32, 0)part; *(odd) += of(lanes, thread % 32, 1)part;
#define mma_halves(low, high, terms, e, o) { SHARE(low, high, terms) ADD(of_halves, e, o,) }
#define mma_bytes(low, high, terms, e, o) { SHARE(low, high, terms) ADD(of_bytes, e, o,) }
#define PAIRS(first, second, half) as_int4((float4)(first.half, second.half))
#define mma_floats(a, b, x, e, o) \\
    { SHARE(PAIRS(a, b, lo), PAIRS(a, b, hi), as_int2(x)) ADD(of_floats, e, o,) }
#define from_lane_xor(x, bits) ({ SHARE((int4)as_int(x), 0, (int2)0) \\
    as_float(lanes[thread % 32 ^ bits].s0); })
#define add_row_sums(terms, e, o) { SHARE((int4)0x01010101, 0, terms) ADD(of_bytes, e, o, .x) }
"""


def with_plain_mma(source):
    """The lanes meet past the end of the kernel's local array, so every thread must multiply."""
    start, end = source.index("#define MMA("), source.index("#define OWN")
    if not (array := re.search(r"__local \w+4 (tile|partial_sums)\[(\d+)\]", source)):
        return source[:start] + source[end:]
    name, length = array[1], -(-int(array[2]) // 4) * 4
    spare = 512 if name == "tile" else 1024  # 64 bytes for each of 256 threads.
    kernel = source[end:].replace(array[0], array[0].replace(array[2] + "]", f"{length + spare}]"))
    return source[:start] + PLAIN_MMA.replace("SPARE", f"{name} + {length}") + kernel
