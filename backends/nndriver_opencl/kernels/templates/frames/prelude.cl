{% for extension in ("cl_khr_fp16" if hardware.has_half, hardware.dot_extension, hardware.subgroup_extension) if extension %}
#pragma OPENCL EXTENSION {{ extension }} : enable
{% endfor %}
#define SETTING(value) ((int)(value))
#define FUNCTION static inline __attribute__((always_inline))
{# A CPU compiler takes seconds over a kernel in which everything is inlined. #}
#define LARGE_FUNCTION {{ "FUNCTION" if hardware.is_gpu else "static __attribute__((noinline))" }}

FUNCTION float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
FUNCTION float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
FUNCTION int round_to_int(float x) { return x != x ? 0 : convert_int_sat(round(x)); }

// For a quotient whose last two bits do not matter. NVIDIA's exact division has a branch, and so
// the lanes of a vector take turns.
FUNCTION float near_quotient(float a, float b)
{
{% if hardware.has_ptx %}
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
{% else %}
    return a / b;
{% endif %}
}

// For a quotient that is then rounded to a whole number, where the last bit decides.
{% if hardware.divides_exactly %}
FUNCTION float exact_quotient(float a, float b) { return a / b; }
{% else %}
FUNCTION float exact_quotient(float a, float b)
{
    if (!isfinite(a) || !isfinite(b) || a == 0 || b == 0) return a / b;
    int top_exponent, bottom_exponent;  // Set aside, so that no remainder underflows.
    const float top = frexp(fabs(a), &top_exponent), bottom = frexp(fabs(b), &bottom_exponent);
    const float estimate = top / bottom;
    const float near = estimate + fma(-estimate, bottom, top) / bottom;
    // The answer is `near` or its neighbour, and both their remainders are exact.
    const float rest = fma(-near, bottom, top), other = as_float(as_int(near) + (rest > 0 ? 1 : -1));
    const float nearest = fabs(fma(-other, bottom, top)) < fabs(rest) ? other : near;
    return ldexp((a < 0) != (b < 0) ? -nearest : nearest, top_exponent - bottom_exponent);
}
{% endif %}

FUNCTION float floor_divide(float a, float b)
{
    const float quotient = floor(exact_quotient(a, b));  // The division may have rounded up to a whole number.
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

{% if hardware.has_ptx %}
// The value of the lane whose number differs in those bits. The whole warp must call it.
FUNCTION float from_lane_xor(float value, uint bits)
{
    float other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(bits));
    return other;
}

{% endif %}
{% if hardware.subgroup_extension %}
// The sum of a value over all threads of a group, with one barrier. It assumes nothing of how
// they are dealt to subgroups. `parts` needs an element for each thread.
FUNCTION float group_sum(float value, __local float* parts)
{
    const float own = sub_group_reduce_add(value);
    if (get_sub_group_local_id() == 0) parts[get_sub_group_id()] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    float total = 0;
    for (uint part = 0; part < get_num_sub_groups(); ++part) total += parts[part];
    return total;
}

{% endif %}
{% include "narrow_types.cl" %}
{% if hardware.has_tensor_cores %}

{% include "tensor_cores.cl" %}
{% endif %}
