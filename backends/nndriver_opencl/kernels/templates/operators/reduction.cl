{% from "across_slices.cl" import across_slices with context %}
{% set items_per_group = group_size // slices %}
{% set slice_stride = 1 if slices_adjacent else items_per_group %}
const uint slice = thread / {{ slice_stride }} % {{ slices }};
const uint item = group * {{ items_per_group }} + thread / {{ slices if slices_adjacent else 1 }} % {{ items_per_group }};
const uint i = min(item, {{ items - 1 }}u) * {{ width }};

{{ total_type }} total = {{ identity }};
{{ writer.unroll(8) }}
for (uint turn = 0; turn < {{ ceil_div(count, slices) }}; ++turn) {
    const uint r = turn * {{ slices }} + slice;
{% if count % slices %}
    // Past the end it reads the last term again, so that no load is behind a branch.
    const {{ total_type }} value = {{ term }}(TENSORS, i, min(r, {{ count - 1 }}u));
    if (r < {{ count }}) total = {{ combine }}(TENSORS, i, 0, total, value);
{% else %}
    total = {{ combine }}(TENSORS, i, 0, total, {{ term }}(TENSORS, i, r));
{% endif %}
}

{{ across_slices("totals", "total", combine ~ "(TENSORS, i, 0, {}, {})", slices, slice_stride, for_all=false) }}

if (slice == 0 && item < {{ items }}) {
    const {{ result_type }} result = {{ finish }}(TENSORS, i, 0, total);
    {{ writer.store(width, "i") }}
}
