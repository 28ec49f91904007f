{# For each chunk of keys: scores in registers, their powers through local memory, and weighted sums
   in registers. See one_query.cl for why the largest score starts finite. #}
{% from "tile_parts.cl" import for_each_slot, store %}
{% set rows, own_keys, lanes = tile.rows_per_thread, tile.keys_per_thread, tile.lanes %}
{% set quads, value_quads = shape.depth // 4, shape.value_depth // 4 %}
{% set stride, power_stride = quads // 2 * 2 + 1, tile.keys // 8 * 2 + 1 %}
{% set width, kind = tile.value_width, vector_of("float", tile.value_width) %}
{% set row = "(each * %d + row_thread)" % tile.row_threads %}
{% macro for_each_row() %}
{{ writer.unroll(rows) }}
for (uint each = 0; each < {{ rows }}; ++each)
{%- endmacro %}
{% include "tile_start.cl" %}
__local float4* queries = exchanged + {{ tile.areas[2] }};

{% call for_each_slot(writer, tile.rows * quads, group_size, 2) %}
    queries[slot / {{ quads }} * {{ stride }} + slot % {{ quads }}] =
        {{ query }}(TENSORS, head, min(first_row + slot / {{ quads }}, {{ shape.queries - 1 }}u), slot % {{ quads }});
{% endcall +%}
{{ kind }} sums[{{ rows }}][{{ tile.value_turns }}] = {0};
float totals[{{ rows }}] = {0}, largest[{{ rows }}];
{{ for_each_row() }} largest[each] = -FLT_MAX;

#pragma unroll 1
for (uint chunk = 0; chunk < {{ tile.chunks }}; ++chunk) {
    const uint first_key = part_start + chunk * {{ tile.keys }};
{% filter indent(4, first=true) %}
{% call for_each_slot(writer, tile.keys * quads, group_size, 8) %}
    keys[slot / {{ quads }} * {{ stride }} + slot % {{ quads }}] =
        {{ key }}(TENSORS, head, min(first_key + slot / {{ quads }}, end - 1), slot % {{ quads }});
{% endcall +%}
{% call for_each_slot(writer, tile.keys * value_quads, group_size, 8) %}
    values[slot] = {{ value }}(TENSORS, head, min(first_key + slot / {{ value_quads }}, end - 1), slot % {{ value_quads }});
{% endcall +%}
{% endfilter %}
    barrier(CLK_LOCAL_MEM_FENCE);

    float scores[{{ rows }}][{{ own_keys }}] = {0};
    if (works) {
        {{ writer.unroll(2) }}
        for (uint quad = 0; quad < {{ quads }}; ++quad) {
{% for key in range(own_keys) %}
            const float4 k{{ key }} = keys[(lane + {{ key * lanes }}) * {{ stride }} + quad];
{% endfor %}
            {{ for_each_row() | indent(12) }} {
                const float4 q = queries[{{ row }} * {{ stride }} + quad];
{% for term in range(4) %}
{% for key in range(own_keys) %}
                scores[each][{{ key }}] += q.s{{ term }} * k{{ key }}.s{{ term }};
{% endfor %}
{% endfor %}
            }
        }
        {{ for_each_row() | indent(8) }} {
            float most = largest[each];
            {{ writer.unroll(own_keys) }}
            for (uint own = 0; own < {{ own_keys }}; ++own) {
                const uint key = first_key + own * {{ lanes }} + lane;
                const float added = {{ mask }}(TENSORS, head, min(first_row + {{ row }}, {{ shape.queries - 1 }}u), min(key, end - 1));
                scores[each][own] = key < end ? {{ score }}(TENSORS, scores[each][own]) + added : -INFINITY;
                most = fmax(most, scores[each][own]);
            }
            ((__local float*)exchanged)[{{ row }} * {{ lanes }} + lane] = most;
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (works) {
        {{ for_each_row() | indent(8) }} {
            float4 four = exchanged[{{ row }} * {{ lanes // 4 }}];
{% for other in range(1, lanes // 4) %}
            four = fmax(four, exchanged[{{ row }} * {{ lanes // 4 }} + {{ other }}]);
{% endfor %}
            const float most = fmax(fmax(four.s0, four.s1), fmax(four.s2, four.s3));
{% if tile.chunks > 1 %}
            const float factor = exp(largest[each] - most);
            totals[each] *= factor;
{% for turn in range(tile.value_turns) %}
            sums[each][{{ turn }}] *= factor;
{% endfor %}
{% endif %}
            largest[each] = most;
            {{ writer.unroll(own_keys) }}
            for (uint own = 0; own < {{ own_keys }}; ++own) {
                const float power = exp(scores[each][own] - most);
                totals[each] += power;
                ((__local float*)keys)[{{ row }} * {{ 4 * power_stride }} + own * {{ lanes }} + lane] = power;
            }
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (works) {
        {{ writer.unroll(2) }}
        for (uint quad = 0; quad < {{ tile.keys // 4 }}; ++quad) {
{% for turn in range(tile.value_turns) %}
{% for term in range(4) %}
            const {{ kind }} v{{ turn }}_{{ term }} = ((const __local {{ kind }}*)values)[
                (quad * 4 + {{ term }}) * {{ shape.value_depth // width }} + min(lane + {{ turn * lanes }}, {{ shape.value_depth // width - 1 }}u)];
{% endfor %}
{% endfor %}
            {{ for_each_row() | indent(12) }} {
                const float4 powers = keys[{{ row }} * {{ power_stride }} + quad];
{% for term in range(4) %}
{% for turn in range(tile.value_turns) %}
                sums[each][{{ turn }}] += powers.s{{ term }} * v{{ turn }}_{{ term }};
{% endfor %}
{% endfor %}
            }
        }
        {{ for_each_row() | indent(8) }} ((__local float*)exchanged)[{{ row }} * {{ lanes }} + lane] = totals[each];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

{{ for_each_row() }} {
    if (works && first_row + {{ row }} < {{ shape.queries }}) {
        float total = 0;
{% for other in range(lanes // 4) %}
        total += dot(exchanged[{{ row }} * {{ lanes // 4 }} + {{ other }}], (float4)1);
{% endfor %}
        const uint start = {{ place }}(TENSORS, head, first_row + {{ row }}, part);
        {{ writer.unroll(tile.value_turns) }}
        for (uint turn = 0; turn < {{ tile.value_turns }}; ++turn) {
            const uint column = (turn * {{ lanes }} + lane) * {{ width }};
            if (column < {{ shape.value_depth }}) {
                {{ store(writer, shape, width, "sums[each][turn]", "largest[each]", "total") | trim | indent(16) }}
            }
        }
    }
}
