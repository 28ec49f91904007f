"""A model of tensor cores in plain OpenCL C, for devices that have none."""

import re

# The fragments of mma.m16n8k16 and m16n8k32, as NVIDIA's PTX manual lays them out.
PLAIN_MMA = """
#define SHARE(low, high, terms) \\
    __local int16* lanes = (__local int16*)(tile + TILE_LENGTH) + thread / 32 * 32; \\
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
COLUMN(of_halves, float4, HALVES)
COLUMN(of_bytes, int4, BYTES)
#define ADD(of, even, odd, part) \\
    *(even) += of(lanes, thread % 32, 0)part; *(odd) += of(lanes, thread % 32, 1)part;
#define mma_halves(low, high, terms, e, o) { SHARE(low, high, terms) ADD(of_halves, e, o,) }
#define mma_bytes(low, high, terms, e, o) { SHARE(low, high, terms) ADD(of_bytes, e, o,) }
#define add_row_sums(terms, e, o) { SHARE((int4)0x01010101, 0, terms) ADD(of_bytes, e, o, .x) }
"""


def with_plain_mma(source):
    if "long4 tile" not in source:
        return source[: source.index("#define MMA(")] + source[source.index("#define OWN") :]
    length = re.search(r"long4 tile\[(\d+)\]", source)[1]
    source = source.replace(f"tile[{length}]", f"tile[{length} + 512]")
    start, end = source.index("#define MMA("), source.index("#define OWN")
    return source[:start] + PLAIN_MMA.replace("TILE_LENGTH", length) + source[end:]
