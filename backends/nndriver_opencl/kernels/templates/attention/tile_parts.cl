{# What both kinds of tile do alike. #}
{% macro for_each_slot(writer, count, group_size, unroll) %}
{{ writer.unroll([ceil_div(count, group_size), unroll] | min) }}
for (uint turn = 0; turn < {{ ceil_div(count, group_size) }}; ++turn) {
    const uint slot = turn * {{ group_size }} + thread;
    if ({{ "slot < %d" % count if count % group_size else "true" }}) {
{{ caller() | trim | indent(4, first=true) }}
    }
}
{%- endmacro %}
{% macro store(writer, shape, width, sum, largest, total) %}
const uint i = start + column;
{% if shape.parts > 1 %}
{{ writer.store(width, "i", sum) }}
if (column == 0) {{ writer.store(2, "start + %d" % shape.value_depth, "(float2)(%s, %s)" % (largest, total)) }}
{% else %}
const {{ vector_of("float", width) }} result = {{ sum }} * (1.0f / {{ total }});
{{ writer.store(width, "i") }}
{% endif %}
{%- endmacro %}
