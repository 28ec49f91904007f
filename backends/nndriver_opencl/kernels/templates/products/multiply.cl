{# One step: `sums` gains the products of `column` of the tile's rows and the weights `w`. #}
{% set quads = range(tiling.quads_per_thread) %}
{% if in_warp > 1 %}
{# A warp multiplies by the terms of each of its slices in turn, and each half keeps its own. #}
#pragma unroll
for (uint each = 0; each < {{ tiling.pixels_per_thread }}; each += 2) {
    float4 even[2] = {sums[each][0], sums[each][0]}, odd[2] = {sums[each + 1][0], sums[each + 1][0]};
{% for own in range(2) %}
    mma_halves(w[0][0], w[0][2], terms[held][each / 2][{{ own }}].lo, &even[{{ own }}], &odd[{{ own }}]);
    mma_halves(w[0][1], w[0][3], terms[held][each / 2][{{ own }}].hi, &even[{{ own }}], &odd[{{ own }}]);
{% endfor %}
    sums[each][0] = slice % 2 ? even[1] : even[0];
    sums[each + 1][0] = slice % 2 ? odd[1] : odd[0];
}
{% elif tiling.tensor_cores %}
{# The weights are mma's left operand, and 8 pixels its right. Any order of the depth will do
   that both share, so a lane simply takes 16 adjacent bytes. #}
{% set mma = "mma_bytes" if shape.bytewise else "mma_halves" %}
#pragma unroll
for (uint each = 0; each < {{ tiling.pixels_per_thread }}; each += 2) {
{% if layout.is_direct %}
    const int4 a = terms[held][each / 2][0]{{ " ^ (int)0x80808080" if flips_signs }};
{% else %}
    const uint row = {{ row_of_terms() }};
    const int4 a = ((const __local int4*)tile)[row * {{ layout.row_bytes // 16 }} + column * 4 + thread % 4];
{% endif %}
{% for part in ("lo", "hi") %}
{% set load = loop.index0 %}
{% for quad in quads %}
    {{ mma }}(w[{{ quad }}][{{ load }}], w[{{ quad }}][{{ load + 2 }}], a.{{ part }}, &sums[each][{{ quad }}], &sums[each + 1][{{ quad }}]);
{% endfor %}
{% if weight_zero %}
    add_row_sums(a.{{ part }}, &row_sums[each], &row_sums[each + 1]);
{% endif %}
{% endfor %}
}
{% else %}
{% if input_zero %}
{% for quad in quads %}
weight_sums[{{ quad }}] = dot_bytes4(0x01010101, w[{{ quad }}][0], weight_sums[{{ quad }}]);
{% endfor %}
{% endif %}
#pragma unroll
for (uint each = 0; each < {{ tiling.pixels_per_thread }}; ++each) {
    const uint row = each * {{ tiling.pixel_threads }} + pixel_thread;
    const {{ unit_type }} a = rows[row * {{ layout.row_units }} + column];
{% for quad in quads %}
{% if shape.bytewise %}
    sums[each][{{ quad }}] = dot_bytes4(a, w[{{ quad }}][0], sums[each][{{ quad }}]);
{% else %}
{% for term in range(4) %}
{% if shape.operands == "half" and not narrow %}
    sums[each][{{ quad }}] += a.s{{ term }} * from_half4(w[{{ quad }}][{{ term // 2 }}].{{ "hi" if term % 2 else "lo" }});
{% else %}
    sums[each][{{ quad }}] += a.s{{ term }} * {{ "convert_long4" if shape.operands == "wide" }}(w[{{ quad }}][{{ term }}]);
{% endif %}
{% endfor %}
{% endif %}
{% endfor %}
{% if weight_zero %}
    row_sums[each] = dot_bytes(a, 0x01010101, row_sums[each]);
{% endif %}
}
{% endif %}
