{# Halves and bytes travel packed in words. #}
{% if hardware.has_ptx %}
FUNCTION float from_half(ushort bits)
{
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

FUNCTION ushort to_half(float x)
{
    ushort bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

FUNCTION float2 from_half2(int bits)
{
    float x, y;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(x), "=f"(y) : "r"(bits));
    return (float2)(x, y);
}

// Adds the dot product of two words of four signed bytes.
FUNCTION int dot_bytes(int a, int b, int sum)
{
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
{% else %}
{% if hardware.has_half %}
FUNCTION float from_half(ushort bits) { return convert_float(as_half(bits)); }
FUNCTION ushort to_half(float x) { return as_ushort(convert_half_rte(x)); }
{% else %}
FUNCTION float from_half(ushort bits) { return vload_half(0, (const half*)&bits); }

FUNCTION ushort to_half(float x)
{
    ushort bits;
    vstore_half_rte(x, 0, (half*)&bits);
    return bits;
}
{% endif %}

FUNCTION float2 from_half2(int bits) { return (float2)(from_half(bits), from_half(bits >> 16)); }

FUNCTION int dot_bytes(int a, int b, int sum)
{
{% if hardware.dot_extension == "cl_khr_integer_dot_product" %}
    const int total = dot_4x8packed_ss_int(as_uint(a), as_uint(b));
{% elif hardware.dot_extension %}
    const int total = arm_dot(as_char4(a), as_char4(b));
{% else %}
    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    const int total = products.s0 + products.s1 + products.s2 + products.s3;
{% endif %}
    return (int)((uint)sum + (uint)total);
}
{% endif %}

FUNCTION int to_half2(float2 x)
{
{% if hardware.has_ptx and hardware.has_tensor_cores %}
    int bits;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x.s0), "f"(x.s1));
    return bits;
{% else %}
    return to_half(x.s0) | (uint)to_half(x.s1) << 16;
{% endif %}
}

FUNCTION float4 from_half4(int2 bits) { return (float4)(from_half2(bits.s0), from_half2(bits.s1)); }
FUNCTION int2 to_half4(float4 x) { return (int2)(to_half2(x.lo), to_half2(x.hi)); }
FUNCTION float round_to_half(float x) { return from_half(to_half(x)); }
FUNCTION int to_bytes(int4 x) { return (x.s0 & 255) | (x.s1 & 255) << 8 | (x.s2 & 255) << 16 | x.s3 << 24; }

FUNCTION int4 dot_bytes4(int a, int4 b, int4 sum)
{
    return (int4)(dot_bytes(a, b.s0, sum.s0), dot_bytes(a, b.s1, sum.s1),
                  dot_bytes(a, b.s2, sum.s2), dot_bytes(a, b.s3, sum.s3));
}
{% for name, ptx, bytes in (("signed", "s32", "char4"), ("unsigned", "u32", "uchar4")) %}

// Adds each byte times its own weight. Odd weights are in the upper half of their words.
FUNCTION int4 add_{{ name }}_lanes(int bytes, int4 weights, int4 sums)
{
{% if hardware.has_ptx %}
    int s0 = sums.s0, s1 = sums.s1, s2 = sums.s2, s3 = sums.s3;
{% for lane in range(4) %}
    asm("dp2a.{{ "lo" if lane < 2 else "hi" }}.s32.{{ ptx }} %0, %1, %2, %0;" : "+r"(s{{ lane }}) : "r"(weights.s{{ lane }}), "r"(bytes));
{% endfor %}
    return (int4)(s0, s1, s2, s3);
{% else %}
    return sums + convert_int4(as_{{ bytes }}(bytes)) * ((weights << (int4)(16, 0, 16, 0)) >> 16);
{% endif %}
}
{% endfor %}
