{% macro share_in_row(array, value, combine) %}
{% if slices > 1 %}
{{ array }}[thread] = {{ value }};
barrier(CLK_LOCAL_MEM_FENCE);
{% for level in range(1, slices.bit_length()) %}
{% set active = slices // 2 ** level %}
if (slice < {{ active }}) {{ array }}[thread] = {{ combine.format(array ~ "[thread]", array ~ "[thread + " ~ active ~ "]") }};
barrier(CLK_LOCAL_MEM_FENCE);
{% endfor %}
{{ value }} = {{ array }}[thread - slice];
{% endif %}
{% endmacro %}
const uint slice = thread % {{ slices }};
const uint item = group * {{ group_size // slices }} + thread / {{ slices }};
const uint row = min(item, {{ rows - 1 }}u);
const uint start = row / {{ stride }} * {{ depth * stride }} + row % {{ stride }};

{{ value_type }} largest = {{ writer.read(source, 1, "start") }};
for (uint k = slice; k < {{ depth }}; k += {{ slices }})
    largest = {{ larger }}(largest, {{ writer.read(source, 1, "start + k * " ~ stride) }});
{{ share_in_row("maxima", "largest", larger ~ "({}, {})") }}
{{ sum_type }} total = 0;
for (uint k = slice; k < {{ depth }}; k += {{ slices }}) {
    const {{ value_type }} value = {{ writer.read(source, 1, "start + k * " ~ stride) }};
    total += {{ power }};
}
{% if slices == group_size and sum_type == "float" and writer.hardware.subgroup_extension %}
total = group_sum(total, sums);
{% else %}
{{ share_in_row("sums", "total", "{} + {}") }}
{% endif %}
if (item < {{ rows }}) {
    for (uint k = slice; k < {{ depth }}; k += {{ slices }}) {
        const uint i = start + k * {{ stride }};
        const {{ value_type }} value = {{ writer.read(source, 1, "i") }};
        const {{ sum_type }} power = {{ power }};
        const {{ result_type }} result = {{ share }};
        {{ writer.store(1, "i") }}
    }
}
