{% set kind, turns = vector_of("float", width), ceil_div(depth, width * slices) %}
{% from "across_slices.cl" import across_slices with context %}
{% macro for_each_vector(statements) %}
{{ writer.unroll([turns, 4] | min) }}
for (uint turn = 0; turn < {{ turns }}; ++turn) {
    const uint column = (turn * {{ slices }} + slice) * {{ width }}, i = row * {{ depth }} + column;
    if (has_row && column < {{ depth }}) {
        const {{ kind }} x = {{ writer.read(source, width, "i") }} - mean;
        {{ statements | indent(8) }}
    }
}
{%- endmacro %}
{% macro mean_in_row(array, term) %}
total = 0;
{{ for_each_vector("total += %s;" % term) }}
{% if slices == group_size and writer.hardware.subgroup_extension %}
total = group_sum(total, {{ array }});
{% else %}
{{ across_slices(array, "total", "{} + {}", slices) }}
{% endif %}
total /= {{ depth }};
{%- endmacro %}
{% macro finish() %}
const {{ kind }} result = x * factor
{{- " * " ~ writer.read(gain, width, "column") if gain }}{{ " + " ~ writer.read(bias, width, "column") if bias }};
{{ writer.store(width, "i") }}
{%- endmacro %}
const uint slice = thread % {{ slices }}, row = group * {{ rows_per_group }} + thread / {{ slices }};
const bool has_row = thread < {{ rows_per_group * slices }} && row < {{ rows }};
float mean = 0, total;
{% if centres %}
{{ mean_in_row("sums", "dot(x, (%s)1)" % kind) }}
mean = total;
{% endif %}
{{ mean_in_row("squares", "dot(x, x)") }}
const float factor = rsqrt(total + {{ epsilon }});
{{ for_each_vector(finish()) }}
