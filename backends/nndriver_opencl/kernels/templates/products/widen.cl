{# One term of each of four words. `term` is a constant wherever this is inlined. #}
{% if encoding.name == "FLOAT16" %}
const uint4 bits = cell >> 16 * term;
return (float4)(from_half(bits.s0), from_half(bits.s1), from_half(bits.s2), from_half(bits.s3));
{% elif encoding.name == "BFLOAT16" %}
return as_float4(term ? cell & 0xffff0000u : cell << 16);
{% else %}
{# A GPU converts integers at a fraction of the rate at which it adds. So the field becomes the
   last whole bits of a large float, and that float's own value is subtracted. #}
const uint shift = term * {{ encoding.bits }} % 16, large = (150 - shift) << 23;
const uint4 field = (term * {{ encoding.bits }} < 16 ? cell : cell >> 16) & {{ 2**encoding.bits - 1 }}u << shift;
return as_float4(field | large) - (as_float(large) + {{ offset }}.0f);
{% endif %}
