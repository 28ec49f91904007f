FUNCTION float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
FUNCTION float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
FUNCTION int round_to_int(float x) { return x != x ? 0 : convert_int_sat(round(x)); }

FUNCTION float floor_divide(float a, float b)
{
    const float quotient = floor(a / b);  // The division may have rounded up to a whole number.
    const float rest = fma(-quotient, b, a);
    return (b > 0 ? rest < 0 : rest > 0) && isfinite(rest) ? quotient - 1 : quotient;
}

FUNCTION float floor_modulo(float a, float b)
{
    const float rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

FUNCTION float round_to_half(float x)
{
    ushort bits;
    vstore_half_rte(x, 0, (half*)&bits);
    return vload_half(0, (const half*)&bits);
}

// x * mantissa * 2^(exponent - 31) for exponent <= 0. The product rounds up from a tie, and the
// shift away from zero.
FUNCTION int scale_down(int x, int mantissa, int exponent)
{
    const int high = (int)(((long)x * mantissa + (1L << 30)) >> 31);
    const int mask = (int)((1u << -exponent) - 1u);
    return (high >> -exponent) + ((high & mask) > (mask >> 1) + (high < 0));
}

FUNCTION int rescale(int x, int mantissa, int exponent)
{
    const int raised = exponent > 0 ? convert_int_sat((long)x * (1L << exponent)) : x;
    return scale_down(raised, mantissa, min(exponent, 0));
}

FUNCTION int rescale_wide(long x, int mantissa, int exponent)
{
    return convert_int_sat((x * mantissa + (1L << (14 - exponent))) >> (15 - exponent));
}

// An integer that sorts as the float does, with -0 as 0 and NaN above all.
FUNCTION int sort_key(float x)
{
    const int bits = as_int(x) & INT_MAX;
    return x != x ? INT_MAX : x < 0 ? -bits : bits;
}

// Adds the dot product of two words of four signed bytes.
FUNCTION int dot_bytes(int a, int b, int sum)
{
{% if writer.hardware.has_dp4a %}
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
{% else %}
    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return (int)((uint)sum + (uint)(products.s0 + products.s1 + products.s2 + products.s3));
{% endif %}
}

FUNCTION int4 dot_bytes4(int a, int4 b, int4 sum)
{
    return (int4)(dot_bytes(a, b.s0, sum.s0), dot_bytes(a, b.s1, sum.s1),
                  dot_bytes(a, b.s2, sum.s2), dot_bytes(a, b.s3, sum.s3));
}
