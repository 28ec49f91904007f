{% macro for_each_value(count) %}
for (uint value = thread; value < {{ held }}; value += {{ group_size }}) {
    const uint line = group * {{ held // length }} + value / {{ length }}, position = value % {{ length }};
    const uint i = (line / {{ inner }} * {{ count }} + position) * {{ inner }} + line % {{ inner }};
    const bool is_inside = line < {{ lines }} && position < {{ count }};
    {{ caller() | trim | indent(4) }}
}
{%- endmacro %}
{% call for_each_value(samples) %}
float2 sample = 0;
{% if source.is_float %}
if (is_inside) sample.s0 = {{ writer.read(source, 1, "i") }};
{% else %}
if (is_inside) sample = as_float2({{ writer.read(source, 1, "i") }});
{% endif %}
values[value - position + {{ writer.read(reversal, 1, "position") }}] = sample;
{% endcall %}

barrier(CLK_LOCAL_MEM_FENCE);

#pragma unroll 1
for (uint level = 0; level < {{ length.bit_length() - 1 }}; ++level) {
    for (uint pair = thread; pair < {{ held // 2 }}; pair += {{ group_size }}) {
        const uint offset = pair & ((1u << level) - 1), low = 2 * pair - offset, high = low + (1u << level);
        const float2 factor = as_float2({{ writer.read(factors, 1, "offset * (%du >> level)" % (length // 2)) }});
        const float2 even = values[low], odd = values[high];
        const float2 turned = odd * factor.s0 + (float2)(-odd.s1, odd.s0) * factor.s1;
        values[low] = even + turned;
        values[high] = even - turned;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

{% call for_each_value(bins) %}
if (is_inside) {
    const long result = as_long(values[value]);
    {{ writer.store(1, "i") }}
}
{% endcall %}
