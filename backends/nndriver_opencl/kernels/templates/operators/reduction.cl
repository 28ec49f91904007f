{% set items_per_group = group_size // slices %}
{% set slice_stride = 1 if slices_adjacent else items_per_group %}
const uint slice = thread / {{ slice_stride }} % {{ slices }};
const uint item = group * {{ items_per_group }} + thread / {{ slices if slices_adjacent else 1 }} % {{ items_per_group }};
const uint i = min(item, {{ items - 1 }}u) * {{ width }};

{{ total_type }} total = {{ identity }};
{{ writer.unroll(4) }}
for (uint r = slice; r < {{ count }}; r += {{ slices }})
    total = {{ combine }}(TENSORS, i, 0, total, {{ term }}(TENSORS, i, r));

{% for level in range(1, slices.bit_length()) %}
{% set active = slices // 2 ** level %}
if (slice >= {{ active }} && slice < {{ 2 * active }}) totals[thread] = total;
barrier(CLK_LOCAL_MEM_FENCE);
if (slice < {{ active }}) total = {{ combine }}(TENSORS, i, 0, total, totals[thread + {{ active * slice_stride }}]);
{% endfor %}

if (slice == 0 && item < {{ items }}) {
    const {{ result_type }} result = {{ finish }}(TENSORS, i, 0, total);
    {{ writer.store(width, "i") }}
}
