{# A product's steps where no two warps share a term. Each lane loads its own straight into
   registers, as it does its weights, and no warp waits for another. #}
{% macro load_terms(turn) %}
#pragma unroll
for (uint each = 0; each < {{ pixels }}; each += 2) {
    const uint row = {{ row_of_terms() }};
    const uint step = ({{ turn }}) * {{ tiling.slices }} + slice / {{ in_warp }} * {{ in_warp }};
{% for own in range(in_warp) %}
    terms[held][each / 2][{{ own }}] = {{ gather }}(TENSORS, min(first_pixel + row, last_pixel), (step + {{ own }}) * 4 + thread % 4);
{% endfor %}
}
{%- endmacro %}
int4 terms[{{ ahead }}][{{ pixels // 2 }}][{{ in_warp }}] = {0};
if ({{ multiplies }}) {
    #pragma unroll
    for (uint held = 0; held < {{ ahead }}; ++held) {
        {{ load_terms("held") | indent(8) }}
    }
}
{% include "prefetch_epilogue.cl" %}
if ({{ multiplies }}) {
    #pragma unroll
    for (uint turn = 0; turn < {{ layout.turns }}; ++turn) {
        const uint held = turn % {{ ahead }};
        {{ step_weights("(turn * %d + slice)" % tiling.slices) | trim | indent(8) }}
{% filter indent(8, first=true) %}{% include "multiply.cl" %}{% endfilter %}
        if (turn + {{ ahead }} < {{ layout.turns }}) {
            {{ load_weights("weights[held]", "turn + %d" % ahead) | indent(12) }}
            {{ load_terms("turn + %d" % ahead) | indent(12) }}
        }
    }
}
