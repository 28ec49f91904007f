{# Each thread keeps the scores of its own boxes, as NaN once they are out. In a round it lowers
   them against the last choice, and the group finds the best that is left. #}
{% set count, columns = scores.shape[1:] %}
{% set lanes = [16, group_size] | min %}
{% macro given_score(box) %}{{ scores.real("(image * %d + %s) * %d + column" % (count, box, columns)) }}{% endmacro %}
{% macro declare_box(name, box) %}
float4 {{ name }} = {{ boxes.box("(image * %d + %s) * %d%s" % (count, box, boxes.shape[2], " + column * 4" if rule.own_boxes else "")) }};
{% if rule.requeues %}
{{ name }} = (float4)(fmin({{ name }}.lo, {{ name }}.hi), fmax({{ name }}.lo, {{ name }}.hi));
{% endif %}
const float {{ name }}_area = ({{ name }}.s2 - {{ name }}.s0) * ({{ name }}.s3 - {{ name }}.s1);
{%- endmacro %}
{
// An overlap may equal its threshold, so each product must be rounded as it is on a CPU.
#pragma OPENCL FP_CONTRACT OFF
const uint image = group / {{ rule.classes | length }}, column = {{ rule.classes.start }} + group % {{ rule.classes | length }};
__global int* const chosen = {{ writer.pointer(output) }} + group * {{ output.shape[1] }};
__global int* const current = chosen + {{ 2 * rule.rounds }};
for (uint slot = thread; slot < {{ 2 * rule.rounds }}; slot += {{ group_size }}) chosen[slot] = slot < {{ rule.rounds }} ? -1 : 0;
long admitted = 0;
for (uint box = thread; box < {{ count }}; box += {{ group_size }}) {
    const float score = {{ given_score("box") }};
    current[box] = as_int({{ rule.admits }} ? score : NAN);
    admitted += {{ rule.admits }};
}
ranks[thread] = admitted;
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
uint rounds = 0;
for (uint other = 0; other < {{ group_size }}; ++other) rounds += ranks[other];
rounds = min(rounds, {{ rule.rounds }}u);
barrier(CLK_LOCAL_MEM_FENCE);

uint last = 0;
#pragma unroll 1
for (uint round = 0; round < rounds; ++round) {
    {{ declare_box("kept", "last") | indent(4) }}
    long best = LONG_MIN;
    for (uint box = thread; box < {{ count }}; box += {{ group_size }}) {
        float score = as_float(current[box]);
        if (round > 0 && score == score{{ " && %s == %s" % (images("box"), images("last")) if images.size }}) {
            {{ declare_box("own", "box") | indent(12) }}
            const float2 sides = fmax(fmin(own.hi, kept.hi) - fmax(own.lo, kept.lo), 0.0f);
            const float shared = sides.s0 * sides.s1, both = own_area + kept_area - shared;
            const float overlap = !(own_area > 0 && kept_area > 0) ? 0 : min_or_nan(exact_quotient(shared, both), 1);
            score = {{ rule.lowered }};
            if (!({{ rule.stays }})) score = NAN;
            current[box] = as_int(score);
        }
{% if rule.requeues %}
        // LiteRT's queue learns that a negative score has risen only when it gets to that box.
        if (score == score) score = fmin(score, {{ given_score("box") }});
{% endif %}
        if (score == score) best = max(best, upsample(sort_key(score), ~box));
    }
    ranks[thread] = best;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (thread < {{ lanes }}) {
        for (uint other = {{ lanes }}; other < {{ group_size }}; other += {{ lanes }}) best = max(best, ranks[other + thread]);
        ranks[thread] = best;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint other = 0; other < {{ lanes }}; ++other) best = max(best, ranks[other]);
    if (best == LONG_MIN) rounds = 0;
    else last = ~(uint)best;
    if (best != LONG_MIN && thread == last % {{ group_size }}) {
        chosen[round] = last;
        chosen[{{ rule.rounds }} + round] = current[last];
{% if not rule.requeues %}
        current[last] = as_int(NAN);
{% endif %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
}
