{# A group takes one query of one head, or of a few heads that have the same keys. Neighbouring lanes
   share a key and its value, and each such team keeps a softmax of its own keys. The teams' results
   meet at the end.

   The largest score starts finite, so that a score of -inf has the power 0 and not NaN. A row of
   only those ends as 0 / 0. #}
{% set lanes, teams, heads, keys = division.lanes, division.teams, division.heads, division.keys_per_team %}
{% set quads, value_quads = shape.depth // 4, shape.value_depth // 4 %}
{% set turns, value_turns = ceil_div(quads, lanes), ceil_div(value_quads, lanes) %}
{% set shuffles = writer.hardware.has_ptx and group_size % 32 == 0 %}
{% macro for_each_head() %}
{{ writer.unroll(heads) }}
for (uint head = 0; head < {{ heads }}; ++head)
{%- endmacro %}
const uint part = group % {{ shape.parts }}, row = group / {{ shape.parts }} % {{ shape.queries }};
const uint first_head = group / {{ shape.parts * shape.queries }} * {{ heads }};
const uint lane = thread % {{ lanes }}, team = thread / {{ lanes }};
const uint first_key = part * {{ shape.part_keys }}, end = min(first_key + {{ shape.part_keys }}, {{ shape.keys }}u);
{% if shuffles %}
float products[{{ heads }}][{{ keys }}];
{% else %}
__local float* products = (__local float*)partial_sums;
{% endif %}

float4 q[{{ heads }}][{{ turns }}], sums[{{ heads }}][{{ value_turns }}] = {0};
float largest[{{ heads }}], totals[{{ heads }}] = {0};
{{ for_each_head() }} {
    largest[head] = -FLT_MAX;
{% for turn in range(turns) %}
    q[head][{{ turn }}] = {{ query }}(TENSORS, first_head + head, row, min(lane + {{ turn * lanes }}, {{ quads - 1 }}u));
{% endfor %}
}

#pragma unroll 1
for (uint chunk = 0; chunk < {{ division.chunks }}; ++chunk) {
    const uint own = first_key + chunk * {{ teams * keys }} + team;
    float4 k[{{ keys }}][{{ turns }}], v[{{ keys }}][{{ value_turns }}];
    float scores[{{ heads }}][{{ keys }}];
    #pragma unroll
    for (uint each = 0; each < {{ keys }}; ++each) {
        const uint key = min(own + each * {{ teams }}, end - 1);
{% for turn in range(turns) %}
        k[each][{{ turn }}] = {{ key }}(TENSORS, first_head, key, min(lane + {{ turn * lanes }}, {{ quads - 1 }}u));
{% endfor %}
{% for turn in range(value_turns) %}
        v[each][{{ turn }}] = {{ value }}(TENSORS, first_head, key, min(lane + {{ turn * lanes }}, {{ value_quads - 1 }}u));
{% endfor %}
        {{ for_each_head() | indent(8) }} scores[head][each] = {{ mask }}(TENSORS, first_head + head, row, key);
    }
    {{ for_each_head() | indent(4) }} {
        #pragma unroll
        for (uint each = 0; each < {{ keys }}; ++each) {
            float product = 0;
{% for turn in range(turns) %}
            if (lane + {{ turn * lanes }} < {{ quads }}) product += dot(q[head][{{ turn }}], k[each][{{ turn }}]);
{% endfor %}
{% if shuffles %}
{% for level in range(lanes.bit_length() - 1) %}
            product += from_lane_xor(product, {{ 2**level }});
{% endfor %}
            products[head][each] = product;
{% else %}
            products[(head * {{ keys }} + each) * {{ group_size }} + thread] = product;
{% endif %}
        }
    }
    {{ "barrier(CLK_LOCAL_MEM_FENCE);" if not shuffles }}

    {{ for_each_head() | indent(4) }} {
        const float earlier = largest[head];
        #pragma unroll
        for (uint each = 0; each < {{ keys }}; ++each) {
{% if shuffles %}
            const float product = products[head][each];
{% else %}
            const __local float* parts = products + (head * {{ keys }} + each) * {{ group_size }} + team * {{ lanes }};
            float product = 0;
            {{ writer.unroll(lanes) }}
            for (uint other = 0; other < {{ lanes }}; ++other) product += parts[other];
{% endif %}
            scores[head][each] = own + each * {{ teams }} < end ? scores[head][each] + {{ score }}(TENSORS, product) : -INFINITY;
            largest[head] = fmax(largest[head], scores[head][each]);
        }
{% if division.chunks > 1 %}
        const float factor = exp(earlier - largest[head]);
        totals[head] *= factor;
{% for turn in range(value_turns) %}
        sums[head][{{ turn }}] *= factor;
{% endfor %}
{% endif %}
        #pragma unroll
        for (uint each = 0; each < {{ keys }}; ++each) {
            const float power = exp(scores[head][each] - largest[head]);
            totals[head] += power;
{% for turn in range(value_turns) %}
            sums[head][{{ turn }}] += power * v[each][{{ turn }}];
{% endfor %}
        }
    }
{% if division.chunks > 1 and not shuffles %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}

{{ for_each_head() }} {
    if (lane == 0 && team < {{ teams }}) maxima[head * {{ teams }} + team] = largest[head];
}
barrier(CLK_LOCAL_MEM_FENCE);
{{ for_each_head() }} {
    float overall = -FLT_MAX;
    {{ writer.unroll(32) }}
    for (uint other = 0; other < {{ teams }}; ++other) overall = fmax(overall, maxima[head * {{ teams }} + other]);
    if (team < {{ teams }}) {
        const float factor = exp(largest[head] - overall);
        __local float4* own = partial_sums + (head * {{ teams }} + team) * {{ value_quads + 1 }};
{% for turn in range(value_turns) %}
        if (lane + {{ turn * lanes }} < {{ value_quads }}) own[lane + {{ turn * lanes }}] = sums[head][{{ turn }}] * factor;
{% endfor %}
        if (lane == 0) own[{{ value_quads }}] = (float4)(totals[head] * factor, overall, 0, 0);
    }
}
barrier(CLK_LOCAL_MEM_FENCE);

#pragma unroll 1
for (uint slot = thread; slot < {{ heads * shape.value_depth }}; slot += {{ group_size }}) {
    const uint head = {{ "slot / %d" % shape.value_depth if heads > 1 else 0 }}, column = slot - head * {{ shape.value_depth }};
    const __local float* columns = (const __local float*)(partial_sums + head * {{ teams * (value_quads + 1) }});
    float sum = 0, powers = 0;
    {{ writer.unroll(32) }}
    for (uint other = 0; other < {{ teams }}; ++other) {
        sum += columns[other * {{ shape.value_depth + 4 }} + column];
        powers += columns[other * {{ shape.value_depth + 4 }} + {{ shape.value_depth }}];
    }
    const uint start = {{ place }}(TENSORS, first_head + head, row, part), i = start + column;
{% if shape.parts > 1 %}
    {{ writer.store(1, "i", "sum") }}
    if (column == 0) {{ writer.store(2, "start + %d" % shape.value_depth, "(float2)(columns[%d], powers)" % (shape.value_depth + 1)) }}
{% else %}
    const float result = near_quotient(sum, powers);
    {{ writer.store(1, "i") }}
{% endif %}
}
