{# Queries, and then the powers of their scores, are mma's left operand, so both stay in registers.
   A float4 here is one value for each of a thread's four queries. Of every 32 keys a lane takes 8
   neighbours, and of every 8 columns of the values it takes 2. #}
{% from "tile_parts.cl" import for_each_slot, store %}
{% set quads, value_quads = shape.depth // 4, shape.value_depth // 4 %}
{% set steps, rounds, octets = ceil_div(shape.depth, 32), tile.keys // 32, ceil_div(shape.value_depth, 8) %}
{% set key_stride, value_stride = 4 * (steps // 2 * 2 + 1), 4 * (rounds // 2 * 2 + 1) %}
{% macro halves(first, second) %}to_half2((float2)({{ first }}, {{ second }})){% endmacro %}
{% macro padded(function, row, quad) %}
{% set loaded = "%s(TENSORS, head, %s, min(%s, %du))" % (function, row, quad, quads - 1) %}
{{ "(%s < %d ? %s : (float4)0)" % (quad, quads, loaded) if quads % 8 else loaded }}
{%- endmacro %}
{% include "tile_start.cl" %}
const uint team = thread % 32 / 4;
uint rows[4];
#pragma unroll
for (uint each = 0; each < 4; ++each) rows[each] = min(first_row + row_thread * 4 + each, {{ shape.queries - 1 }}u);

int4 q[{{ 2 * steps }}][2] = {0};
if (works) {
    #pragma unroll
    for (uint each = 0; each < {{ 4 * steps }}; ++each) {
        const uint quad = each / 4 * 8 + lane * 2 + each / 2 % 2;
        const int2 a = to_half4({{ padded(query, "rows[each % 2 * 2]", "quad") }});
        const int2 b = to_half4({{ padded(query, "rows[each % 2 * 2 + 1]", "quad") }});
        q[each / 2][each % 2] = (int4)(a.s0, b.s0, a.s1, b.s1);
    }
}
float4 sums[{{ 2 * octets }}] = {0}, largest = -FLT_MAX, total = 0;

#pragma unroll 1
for (uint chunk = 0; chunk < {{ tile.chunks }}; ++chunk) {
    const uint first_key = part_start + chunk * {{ tile.keys }};
{% filter indent(4, first=true) %}
{% call for_each_slot(writer, tile.keys * steps * 8, group_size, 6) %}
    const uint row = slot / {{ steps * 8 }}, quad = slot % {{ steps * 8 }};
    ((__local int2*)keys)[row * {{ 2 * key_stride }} + quad] = to_half4({{ padded(key, "min(first_key + row, end - 1)", "quad") }});
{% endcall +%}
{% call for_each_slot(writer, rounds * octets * 8, group_size, 1) %}
    const uint octet = slot / {{ octets * 8 }} * 4 + slot % 4, quad = slot / 4 % {{ octets * 2 }};
    float4 v[8];
    #pragma unroll
    for (uint each = 0; each < 8; ++each)
        v[each] = {{ value }}(TENSORS, head, min(first_key + octet * 8 + each, end - 1), min(quad, {{ value_quads - 1 }}u));
{% for column in range(4) %}
    ((__local int4*)values)[(quad * 4 + {{ column }}) * {{ value_stride }} + octet] = (int4)(
{% for pair in range(4) %}
        {{ halves("v[%d].s%d" % (2 * pair, column), "v[%d].s%d" % (2 * pair + 1, column)) }}{{ ");" if loop.last else "," }}
{% endfor %}
{% endfor %}
{% endcall +%}
{% endfilter %}
    barrier(CLK_LOCAL_MEM_FENCE);

    #pragma unroll 1
    for (uint round = 0; round < {{ rounds }}; ++round) {
        __local float4* maxima = exchanged + round % 2 * {{ tile.threads }};
        float4 scores[8] = {0}, most = largest;
        if (works) {
            #pragma unroll
            for (uint step = 0; step < {{ steps }}; ++step) {
                #pragma unroll
                for (uint each = 0; each < 8; each += 2) {
                    const uint row = round * 32 + team / 2 * 8 + each + team % 2;
                    const int4 k = ((const __local int4*)keys)[row * {{ key_stride }} + step * 4 + lane];
                    mma_halves(q[2 * step][0], q[2 * step][1], k.lo, &scores[each], &scores[each + 1]);
                    mma_halves(q[2 * step + 1][0], q[2 * step + 1][1], k.hi, &scores[each], &scores[each + 1]);
                }
            }
            #pragma unroll
            for (uint each = 0; each < 8; ++each) {
                const uint key = first_key + round * 32 + lane * 8 + each;
                const float4 score = (float4)(
{% for row in range(4) %}
                    {{ score }}(TENSORS, scores[each].s{{ row }}) + {{ mask }}(TENSORS, head, rows[{{ row }}], min(key, end - 1)){{ ");" if loop.last else "," }}
{% endfor %}
                scores[each] = key < end ? score : (float4)(-INFINITY);
                most = fmax(most, scores[each]);
            }
            maxima[thread] = most;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (works) {
{% for other in range(1, 4) %}
            most = fmax(most, maxima[thread ^ {{ other }}]);
{% endfor %}
            const float4 factor = native_exp(largest - most);
            largest = most;
            total *= factor;
            #pragma unroll
            for (uint each = 0; each < 8; ++each) {
                scores[each] = native_exp(scores[each] - most);
                total += scores[each];
            }
            const int4 powers[2][2] = {
{% for first in (0, 4) %}
                {
{% for rows in ((0, 1), (2, 3)) %}
                    (int4)({% for pair in (first, first + 2) %}{% for row in rows %}{{ halves("scores[%d].s%d" % (pair, row), "scores[%d].s%d" % (pair + 1, row)) }}{{ ", " if pair == first or not loop.last }}{% endfor %}{% endfor %}),
{% endfor %}
                },
{% endfor %}
            };
            #pragma unroll
            for (uint each = 0; each < {{ 2 * octets }}; each += 2) {
                const int4 v = ((const __local int4*)values)[(each * 4 + team) * {{ value_stride }} + round * 4 + lane];
                sums[each] *= factor;
                sums[each + 1] *= factor;
                mma_halves(powers[0][0], powers[0][1], v.lo, &sums[each], &sums[each + 1]);
                mma_halves(powers[1][0], powers[1][1], v.hi, &sums[each], &sums[each + 1]);
            }
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

if (works) exchanged[thread] = total;
barrier(CLK_LOCAL_MEM_FENCE);
if (works) {
{% for other in range(1, 4) %}
    total += exchanged[thread ^ {{ other }}];
{% endfor %}
{% for row in range(4) %}
    if (first_row + row_thread * 4 + {{ row }} < {{ shape.queries }}) {
        const uint start = {{ place }}(TENSORS, head, rows[{{ row }}], part);
        #pragma unroll
        for (uint each = 0; each < {{ 2 * octets }}; each += 2) {
            const uint column = each * 4 + lane * 2;
            if (column < {{ shape.value_depth }}) {
                {{ store(writer, shape, 2, "(float2)(sums[each].s%d, sums[each + 1].s%d)" % (row, row), "largest.s%d" % row, "total.s%d" % row) | trim | indent(16) }}
            }
        }
    }
{% endfor %}
}
