const {{ scalar }}4 box = {{ box }};
const uint image = {{ image }};
if (!(image < {{ images }}u && box.s0 <= box.s2 && box.s1 <= box.s3)) {
    {{ fault }};
    return 0;
}
const {{ scalar }}4 delta = {{ delta }};
const {{ scalar }}4 limits = ({{ size }}).s1010;
{% if is_float %}
const float2 sides = box.hi - box.lo;
const float2 centre = (box.lo + box.hi) / 2 + delta.lo * sides;
const float2 reach = exp(delta.hi) * sides / 2;
const float4 moved = (float4)(centre - reach, centre + reach);
{# Not clamp(), which would turn a NaN into a bound. #}
const float4 raised = moved < 0 ? (float4)0 : moved;
const float4 clipped = raised > limits || limits != limits ? limits : raised;
{% else %}
const long4 factors = {{ entries }};
const long2 sides = convert_long2(box.hi - box.lo);
const long2 doubled = (convert_long2(box.lo + box.hi + 1) << {{ delta_bits }}) + 2 * factors.lo * sides;
const long4 moved = (long4)(doubled - factors.hi * sides, doubled + factors.hi * sides) >> {{ delta_bits + 1 }};
const int4 clipped = clamp(convert_int4_sat(moved), (int4)0, limits);
{% endif %}
const {{ scalar }} corners[4] = {clipped.s0, clipped.s1, clipped.s2, clipped.s3};
return {{ result }};
