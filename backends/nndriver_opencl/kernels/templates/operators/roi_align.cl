{% include "region.cl" +%}
{% set one = 2**position_bits %}
{% set weight, whole = ("float", "1.0f") if is_float else ("long", 2**weight_bits) %}
{% set sum = vector_of(weight, width) %}
{# The region lies in the map, which bounds the number of samples. #}
{% for axis in axes %}
{% set n = axis.name %}
const long2 {{ n }}_ends = convert_long2({{ n }}_span * {{ one }}.0f);
const long {{ n }}_length = max((long)convert_float_rte({{ n }}_ends.s1 - {{ n }}_ends.s0), {{ one }}L);
const uint {{ n }}_samples = {{ axis.samples or "(uint)((%s_length - 1) >> %d) / %du + 1" % (n, position_bits, axis.bins) }};
const long {{ n }}_half_step = {{ n }}_length / ({{ 2 * axis.bins }}L * {{ n }}_samples);
const long {{ n }}_first = {{ n }}_ends.s0 + {{ n }}_half_step * (2L * {{ axis.bin }} * {{ n }}_samples + 1);
{% endfor %}
{% macro neighbours(axis) %}
{% set n = axis.name %}
const long {{ n }}_place = min({{ n }}_first + 2 * {{ n }}_half_step * {{ n }}, {{ (axis.extent - 1) * one }}L);
const uint {{ n }}_lower = {{ n }}_place >> {{ position_bits }}, {{ n }}_upper = min({{ n }}_lower + 1, {{ axis.extent - 1 }}u);
{% if is_float %}
const float {{ n }}_weight = (uint)({{ n }}_place & {{ one - 1 }}L) * 0x1p-{{ position_bits }}f;
{% else %}
const long {{ n }}_weight = (({{ n }}_place & {{ one - 1 }}L) + {{ one // whole // 2 }}) >> {{ position_bits - weight_bits }};
{% endif %}
{% endmacro %}

{{ sum }} total = 0;
for (uint y = 0; y < y_samples; ++y) {
    {{ neighbours(axes[0]) | trim | indent(4) }}
    {{ sum }} row = 0;
    for (uint x = 0; x < x_samples; ++x) {
        {{ neighbours(axes[1]) | trim | indent(8) }}
{% for side in ("lower", "upper") %}
        const {{ sum }} {{ side }} =
            convert_{{ sum }}({{ pixel("y_" ~ side, "x_lower") }} - ({{ zero_point }})) * ({{ whole }} - x_weight)
            + convert_{{ sum }}({{ pixel("y_" ~ side, "x_upper") }} - ({{ zero_point }})) * x_weight;
{% endfor %}
        row += lower * ({{ whole }} - y_weight) + upper * y_weight;
    }
    total += row;
}
const {{ weight }} count = y_samples * x_samples;
return {{ result }};
