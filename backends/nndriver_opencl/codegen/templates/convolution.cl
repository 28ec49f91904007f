{# A group computes `tiling.pixels` pixels by one block of channels. It gathers the pixels' rows
   into local memory, a chunk of the depth at a time; each thread multiplies its slice of them by
   its quad of channels, in registers; and the slices' sums meet in local memory. #}
{% set blocks = tiling.channel_blocks(shape) %}
{% set each_count = tiling.pixels_per_thread %}
{% set weight_type = "int4" if shape.bytewise else quad_type %}
{% set chunks = ceil_div(shape.depth_quads, chunk) %}
{% set tile_quads = tiling.pixels * chunk %}
const uint block = group % {{ blocks }};
{% set tiles = ceil_div(shape.pixels, tiling.pixels) %}
const uint batch = {{ "group / " ~ blocks * tiles if shape.batches > 1 else 0 }};
const uint first_pixel = batch * {{ shape.pixels }} + (group / {{ blocks }} - batch * {{ tiles }}) * {{ tiling.pixels }};
const uint last_pixel = batch * {{ shape.pixels }} + {{ shape.pixels - 1 }};
const uint channel_thread = thread % {{ tiling.channel_threads }};
const uint pixel_thread = thread / {{ tiling.channel_threads }} % {{ tiling.pixel_threads }};
const uint slice = thread / {{ tiling.channel_threads * tiling.pixel_threads }};
const uint channel = (block * {{ tiling.channel_threads }} + channel_thread) * 4;

{{ sum_type }} sums[{{ each_count }}];
{% if weight_zero %}
int row_sums[{{ each_count }}] = {0};
{% endif %}
{% if input_zero %}
int4 weight_sums = 0;
{% endif %}
#pragma unroll
for (uint each = 0; each < {{ each_count }}; ++each) sums[each] = 0;

for (uint first_quad = 0; first_quad < {{ chunks * chunk }}; first_quad += {{ chunk }}) {
    {{ writer.unroll(1 if shape.loads_per_quad > 4 else 4) }}
    for (uint turn = 0; turn < {{ ceil_div(tile_quads, group_size) }}; ++turn) {
        const uint slot = turn * {{ group_size }} + thread;
        if ({{ "true" if tile_quads % group_size == 0 else "slot < " ~ tile_quads }}) {
            const uint pixel = min(first_pixel + slot / {{ chunk }}, last_pixel);
            rows[slot / {{ chunk }} * {{ row_length }} + slot % {{ chunk }}] =
                {{ gather }}(TENSORS, pixel, first_quad + slot % {{ chunk }});
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    {{ writer.unroll(8 if shape.bytewise else 4) }}
    for (uint turn = 0; turn < {{ chunk // tiling.slices }}; ++turn) {
        const uint column = turn * {{ tiling.slices }} + slice;
        const uint quad = first_quad + column;
{% if packed %}
        const __global {{ weight_type }}* w = (const __global {{ weight_type }}*){{ packed }} + channel_thread
            + (block * {{ padded_quads }} + quad) * {{ tiling.channel_threads * (1 if shape.bytewise else 4) }};
{% if shape.bytewise %}
        const int4 weights = *w;
{% else %}
{% for step in range(4) %}
        const {{ quad_type }} weights{{ step }} = w[{{ step * tiling.channel_threads }}];
{% endfor %}
{% endif %}
{% else %}
{% for offset in range(4) %}
        const {{ quad_type }} w{{ offset }} = {{ gather_weights }}(TENSORS, batch * {{ channels }} + min(channel + {{ offset }}, {{ channels - 1 }}u), quad);
{% endfor %}
{% if shape.bytewise %}
        const int4 weights = (int4)(w0, w1, w2, w3);
{% else %}
{% for step in range(4) %}
        const {{ quad_type }} weights{{ step }} = ({{ quad_type }})(w0.s{{ step }}, w1.s{{ step }}, w2.s{{ step }}, w3.s{{ step }});
{% endfor %}
{% endif %}
{% endif %}
{% if input_zero %}
        weight_sums = dot_bytes4(0x01010101, weights, weight_sums);
{% endif %}
        #pragma unroll
        for (uint each = 0; each < {{ each_count }}; ++each) {
            const uint row = each * {{ tiling.pixel_threads }} + pixel_thread;
{% if shape.bytewise %}
            const int a = rows[row * {{ row_length }} + column];
            sums[each] = dot_bytes4(a, weights, sums[each]);
{% if weight_zero %}
            row_sums[each] = dot_bytes(a, 0x01010101, row_sums[each]);
{% endif %}
{% else %}
            const {{ quad_type }} a = rows[row * {{ row_length }} + column];
{% for step in range(4) %}
            sums[each] += a.s{{ step }} * convert_{{ sum_type }}(weights{{ step }});
{% endfor %}
{% endif %}
        }
    }
{% if chunks > 1 %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}

{{ writer.unroll(each_count) }}
for (uint each = 0; each < {{ each_count }}; ++each) {
{% if weight_zero %}
    sums[each] -= ({{ weight_zero }}) * row_sums[each];
{% endif %}
{% if input_zero %}
    sums[each] -= ({{ input_zero }}) * (weight_sums - (slice == 0 ? {{ depth * weight_zero }} : 0));
{% endif %}
    const uint row = each * {{ tiling.pixel_threads }} + pixel_thread;
{% if tiling.slices == 1 %}
    if (first_pixel + row <= last_pixel) {{ store }}(TENSORS, first_pixel + row, channel, sums[each]);
{% else %}
    partial_sums[(slice * {{ tiling.pixels }} + row) * {{ tiling.channel_threads }} + channel_thread] = sums[each];
{% endif %}
}
{% if tiling.slices > 1 %}
{% set outputs = tiling.pixels * tiling.channel_threads %}
barrier(CLK_LOCAL_MEM_FENCE);

for (uint slot = thread; slot < {{ outputs }}; slot += {{ group_size }}) {
    {{ sum_type }} total = 0;
    {{ writer.unroll(8) }}
    for (uint part = 0; part < {{ tiling.slices }}; ++part) total += partial_sums[part * {{ outputs }} + slot];
    const uint pixel = first_pixel + slot / {{ tiling.channel_threads }};
    if (pixel <= last_pixel) {{ store }}(TENSORS, pixel, channel, total);
}
{% endif %}
