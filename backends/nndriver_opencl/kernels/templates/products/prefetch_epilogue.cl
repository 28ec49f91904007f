{# The tile's part of each bias, table or residual, so that finishing waits for no load. #}
{% for tensor in prefetched %}
{% set terms = 32 // tensor.dtype.itemsize %}
{% set sectors, rows = ceil_div(4 * tiling.channel_quads, terms), tiling.pixels if tensor.size > channels else 1 %}
#pragma unroll
for (uint turn = 0; turn < {{ ceil_div(sectors * rows, group_size) }}; ++turn) {
    const uint slot = turn * {{ group_size }} + {{ group_size - 1 }} - thread;
    const uint pixel = {{ "min(first_pixel + slot / %d, last_pixel)" % sectors if tensor.size > channels else 0 }};
    const uint own = min(first_channel + slot % {{ sectors }} * {{ terms }}, {{ channels - 1 }}u);
    if (slot < {{ sectors * rows }}) prefetch_to_l1((ulong)({{ writer.pointer(tensor) }} + pixel * {{ channels }} + own));
}
{% endfor %}
