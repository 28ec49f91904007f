{% from "across_slices.cl" import across_slices with context %}
const uint slice = thread % {{ slices }};
const uint item = group * {{ group_size // slices }} + thread / {{ slices }};
const uint row = min(item, {{ rows - 1 }}u);
const uint start = row / {{ stride }} * {{ depth * stride }} + row % {{ stride }};

{{ value_type }} largest = {{ writer.read(source, 1, "start") }};
for (uint k = slice; k < {{ depth }}; k += {{ slices }})
    largest = {{ larger }}(largest, {{ writer.read(source, 1, "start + k * " ~ stride) }});
{{ across_slices("maxima", "largest", larger ~ "({}, {})", slices) }}
{{ sum_type }} total = 0;
for (uint k = slice; k < {{ depth }}; k += {{ slices }}) {
    const {{ value_type }} value = {{ writer.read(source, 1, "start + k * " ~ stride) }};
    total += {{ power }};
}
{% if slices == group_size and sum_type == "float" and writer.hardware.subgroup_extension %}
total = group_sum(total, sums);
{% else %}
{{ across_slices("sums", "total", "{} + {}", slices) }}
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
