{# A warp's 16 x 8 matrix product. A lane holds rows g and g + 8 of columns 2t and 2t + 1, where g is
   lane / 4 and t is lane % 4. Two of them make a quad of channels for each of two pixels. #}
{% raw %}
#define MMA(kind, constraint, a, b, c0, c1, c2, c3) \
    asm volatile("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : constraint(c0), constraint(c1), constraint(c2), constraint(c3) \
        : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s0), "r"(b.s1))
{% endraw %}
#define MMA_HALVES(a, b, c0, c1, c2, c3) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", a, b, c0, c1, c2, c3)
#define MMA_BYTES(a, b, c0, c1, c2, c3) MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", a, b, c0, c1, c2, c3)
#define MMA_TF32(a, b, c0, c1, c2, c3) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", a, b, c0, c1, c2, c3)
{% for name, scalar in (("halves", "float"), ("bytes", "int"), ("tf32", "float")) %}

FUNCTION void mma_{{ name }}(int4 low, int4 high, int2 terms, {{ scalar }}4* even, {{ scalar }}4* odd)
{
    {{ scalar }} e0 = (*even).s0, e1 = (*even).s1, e2 = (*even).s2, e3 = (*even).s3;
    {{ scalar }} o0 = (*odd).s0, o1 = (*odd).s1, o2 = (*odd).s2, o3 = (*odd).s3;
    MMA_{{ name | upper }}(low, terms, e0, o0, e1, o1);
    MMA_{{ name | upper }}(high, terms, e2, o2, e3, o3);
    *even = ({{ scalar }}4)(e0, e1, e2, e3);
    *odd = ({{ scalar }}4)(o0, o1, o2, o3);
}
{% endfor %}

// Two terms of a quad of channels, whose weights must fit the 11 bits of tf32. Each input is taken
// as its leading bits and then the rest, which makes the product as exact as float32's.
FUNCTION void mma_floats(float4 first, float4 second, float2 x, float4* even, float4* odd)
{
    const int4 low = as_int4((float4)(first.lo, second.lo)), high = as_int4((float4)(first.hi, second.hi));
    const int2 leading = as_int2(x) & (int)0xffffe000;
    const float2 rest = x - as_float2(leading);
    mma_tf32(low, high, as_int2((float2)(isinf(x.s0) ? 0 : rest.s0, isinf(x.s1) ? 0 : rest.s1)), even, odd);
    mma_tf32(low, high, leading, even, odd);
}

FUNCTION void add_row_sums(int2 terms, int* even, int* odd)
{
    const int4 ones = 0x01010101;
    int e0 = *even, o0 = *odd, e1 = 0, o1 = 0;
    MMA_BYTES(ones, terms, e0, o0, e1, o1);
    *even = e0;
    *odd = o0;
}
