#define SETTING(value) ((int)(value))
#define FUNCTION static inline __attribute__((always_inline))
{# A CPU compiler takes seconds over a kernel in which everything is inlined. #}
#define LARGE_FUNCTION {{ "FUNCTION" if hardware.is_gpu else "static __attribute__((noinline))" }}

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

// x * mantissa * 2^(exponent - 31) for exponent <= 0. The product rounds up from a tie, and the
// shift away from zero.
FUNCTION int scale_down(int x, int mantissa, int exponent)
{
    const int high = (int)(((long)x * mantissa + (1L << 30)) >> 31);
    const int mask = (int)((1u << -exponent) - 1u);
    return (high >> -exponent) + ((high & mask) > (mask >> 1) + (high < 0));
}

// The same for exponent < 0, with both roundings in one addition.
FUNCTION int scale_well_down(int x, int mantissa, int exponent)
{
    const long halves = (long)((1u << -exponent) + (x < 0 ? -1 : 1)) << 30;
    return (int)(((long)x * mantissa + halves) >> 32) >> (-1 - exponent);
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

{% include "narrow_types.cl" %}
{% if hardware.has_tensor_cores %}

{% include "tensor_cores.cl" %}
{% endif %}
