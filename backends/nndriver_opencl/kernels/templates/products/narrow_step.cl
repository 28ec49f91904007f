{# What the tiled product does with narrow weights. For a step of a quad of channels, a thread holds
   the cells of its terms, and after them their scales and zero points if the step needs those. #}
{% set terms = 8 if tiling.tensor_cores and not split else 4 %}
{% set cells = narrow and ceil_div(terms, narrow.word_terms) %}
{% macro first_term(step) %}
({{ "(%s) * 4 + thread %% 4" % step if tiling.tensor_cores else step }}) * {{ terms }}
{%- endmacro %}
{% macro load(target, step) %}
const uint term = {{ first_term(step) }};
{% for quad in range(tiling.quads_per_thread) %}
{
    const uint own = min(channel / 4 + {{ quad * tiling.channel_threads }}, {{ (narrow.rows - 1) // 4 }}u);
{% for cell in range(cells) %}
    {{ target }}[{{ quad }}][{{ cell }}] = {{ narrow.cell("own", "term / %du + %du" % (narrow.word_terms, cell)) }};
{% endfor %}
{% for table in (narrow.scales if narrow.blocks > 1 else none, narrow.zeros) if table %}
    {{ target }}[{{ quad }}][{{ cells + loop.index0 }}] = as_uint4({{ narrow.of_block(table, "own", "term") }});
{% endfor %}
}
{% endfor %}
{%- endmacro %}
{% macro widen(source, step) %}
{% set scaled = narrow.blocks > 1 %}
{{ "int4" if tiling.tensor_cores else "float4" }} w[{{ tiling.quads_per_thread }}][4];
{% for quad in range(tiling.quads_per_thread) %}
{
    const uint4* own = {{ source }}[{{ quad }}];
    const uint shift = {{ "(%s) %% %d * %d" % (first_term(step), narrow.word_terms, narrow.bits) if terms < narrow.word_terms else 0 }};
{% for term in range(terms) %}
    const float4 v{{ term }} = {{ narrow.widened("own[%d] >> shift" % (term // narrow.word_terms), term % narrow.word_terms,
        "as_float4(own[%d])" % (cells + scaled), "as_float4(own[%d])" % cells if scaled else none) }};
{% endfor %}
{% for term in range(4) if split %}
    const float4 v{{ term + 4 }} = v{{ term }};
{% endfor %}
{% for load in range(4) %}
{% if tiling.tensor_cores %}
    w[{{ quad }}][{{ load }}] = (int4)(
{% for word in range(4) %}
{% set term, lane = load % 2 * 4 + word // 2 * 2, load // 2 * 2 + word % 2 %}
        to_half2((float2)(v{{ term }}.s{{ lane }}, v{{ term + 1 }}.s{{ lane }})){{ ");" if loop.last else "," }}
{% endfor %}
{% else %}
    w[{{ quad }}][{{ load }}] = v{{ load }};
{% endif %}
{% endfor %}
}
{% endfor %}
{%- endmacro %}
