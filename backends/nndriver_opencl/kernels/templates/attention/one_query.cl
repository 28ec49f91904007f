{# A group takes one query of one head. Neighbouring lanes share a key and its value, and each such
   team keeps a softmax of its own keys. The teams' results meet at the end.

   The largest score starts finite, so that a score of -inf has the power 0 and not NaN. A row of
   only those ends as 0 / 0. #}
{% set quads, value_quads = shape.depth // 4, shape.value_depth // 4 %}
{% set turns, value_turns = ceil_div(quads, lanes), ceil_div(value_quads, lanes) %}
const uint part = group % {{ shape.parts }}, row = group / {{ shape.parts }} % {{ shape.queries }};
const uint head = group / {{ shape.parts * shape.queries }};
const uint lane = thread % {{ lanes }}, team = thread / {{ lanes }};
const uint first_key = part * {{ shape.part_keys }}, end = min(first_key + {{ shape.part_keys }}, {{ shape.keys }}u);

float4 q[{{ turns }}], sums[{{ value_turns }}] = {0};
float largest = -FLT_MAX, total = 0;
#pragma unroll
for (uint turn = 0; turn < {{ turns }}; ++turn) {
    const uint quad = turn * {{ lanes }} + lane;
    q[turn] = {{ query }}(TENSORS, head, row, min(quad, {{ quads - 1 }}u));
}

#pragma unroll 1
for (uint chunk = 0; chunk < {{ chunks }}; ++chunk) {
    const uint own = first_key + chunk * {{ key_threads * keys_per_thread }} + team;
    float4 k[{{ keys_per_thread }}][{{ turns }}], v[{{ keys_per_thread }}][{{ value_turns }}];
    float scores[{{ keys_per_thread }}];
    #pragma unroll
    for (uint each = 0; each < {{ keys_per_thread }}; ++each) {
        const uint key = min(own + each * {{ key_threads }}, end - 1);
{% for turn in range(turns) %}
        k[each][{{ turn }}] = {{ key }}(TENSORS, head, key, min(lane + {{ turn * lanes }}, {{ quads - 1 }}u));
{% endfor %}
{% for turn in range(value_turns) %}
        v[each][{{ turn }}] = {{ value }}(TENSORS, head, key, min(lane + {{ turn * lanes }}, {{ value_quads - 1 }}u));
{% endfor %}
        scores[each] = {{ mask }}(TENSORS, head, row, key);
    }
    #pragma unroll
    for (uint each = 0; each < {{ keys_per_thread }}; ++each) {
        float product = 0;
{% for turn in range(turns) %}
        if (lane + {{ turn * lanes }} < {{ quads }}) product += dot(q[{{ turn }}], k[each][{{ turn }}]);
{% endfor %}
        products[each * {{ group_size }} + thread] = product;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const float earlier = largest;
    #pragma unroll
    for (uint each = 0; each < {{ keys_per_thread }}; ++each) {
        float product = 0;
        {{ writer.unroll(lanes) }}
        for (uint other = 0; other < {{ lanes }}; ++other) product += products[each * {{ group_size }} + team * {{ lanes }} + other];
        scores[each] = own + each * {{ key_threads }} < end ? scores[each] + {{ score }}(TENSORS, product) : -INFINITY;
        largest = fmax(largest, scores[each]);
    }
{% if chunks > 1 %}
    const float factor = exp(earlier - largest);
    total *= factor;
{% for turn in range(value_turns) %}
    sums[{{ turn }}] *= factor;
{% endfor %}
{% endif %}
    #pragma unroll
    for (uint each = 0; each < {{ keys_per_thread }}; ++each) {
        const float power = exp(scores[each] - largest);
        total += power;
{% for turn in range(value_turns) %}
        sums[{{ turn }}] += power * v[each][{{ turn }}];
{% endfor %}
    }
{% if chunks > 1 %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}

if (lane == 0 && team < {{ key_threads }}) maxima[team] = largest;
barrier(CLK_LOCAL_MEM_FENCE);
float overall = -FLT_MAX;
{{ writer.unroll(32) }}
for (uint other = 0; other < {{ key_threads }}; ++other) overall = fmax(overall, maxima[other]);
if (team < {{ key_threads }}) {
    const float factor = exp(largest - overall);
{% for turn in range(value_turns) %}
    if (lane + {{ turn * lanes }} < {{ value_quads }}) partial_sums[team * {{ value_quads + 1 }} + lane + {{ turn * lanes }}] = sums[{{ turn }}] * factor;
{% endfor %}
    if (lane == 0) partial_sums[team * {{ value_quads + 1 }} + {{ value_quads }}] = total * factor;
}
barrier(CLK_LOCAL_MEM_FENCE);

const __local float* columns = (const __local float*)partial_sums;
const uint start = {{ place }}(TENSORS, head, row, part);
#pragma unroll 1
for (uint column = thread; column < {{ shape.value_depth }}; column += {{ group_size }}) {
    float sum = 0, powers = 0;
    {{ writer.unroll(32) }}
    for (uint other = 0; other < {{ key_threads }}; ++other) {
        sum += columns[other * {{ shape.value_depth + 4 }} + column];
        powers += columns[other * {{ shape.value_depth + 4 }} + {{ shape.value_depth }}];
    }
    const uint i = start + column;
{% if shape.parts > 1 %}
    {{ writer.store(1, "i", "sum") }}
    if (column == 0) {{ writer.store(2, "start + %d" % shape.value_depth, "(float2)(overall, powers)") }}
{% else %}
    const float result = sum / powers;
    {{ writer.store(1, "i") }}
{% endif %}
}
