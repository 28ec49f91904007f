{# Each thread holds a few boxes. In each round the group finds the best that is left, and drops
   those that overlap it. A rank is a box's score and then its number, or LONG_MIN once it is out. #}
{% set unroll = writer.unroll(held if held <= 8 else 1) %}
{# Where this group's image begins, among the boxes and among the detections. #}
{% set own_box = "(group * %d + box)" % count if images > 1 else "box" %}
{% set own_detection = "(group * %d + detection)" % options.max_detections if images > 1 else "detection" %}
float4 boxes[{{ held }}];
long own_ranks[{{ held }}];
{{ unroll }}
for (uint each = 0; each < {{ held }}; ++each) {
    const uint number = each * {{ group_size }} + thread, box = min(number, {{ count - 1 }}u);
    const float4 code = (float4)(
{% for part in range(4) %}
        {{ writer.read(encodings, 1, "%s * %d + %d" % (own_box, encodings.shape[2], part)) }}{{ ");" if loop.last else "," }}
{% endfor %}
    const float4 anchor = {{ writer.read(anchors, 4, "box * 4") }};
    {% filter indent(4, first=true) %}{% include "decode_box.cl" %}{% endfilter %}
    const float score = {{ writer.read(scores, 1, own_box) }};
    boxes[each] = decoded;
    own_ranks[each] = number == box && score >= {{ score_threshold }} ? upsample(sort_key(score), ~box) : LONG_MIN;
}

#pragma unroll 1
for (uint detection = 0; detection < {{ options.max_detections }}; ++detection) {
    long best = LONG_MIN;
    {{ unroll }}
    for (uint each = 0; each < {{ held }}; ++each) best = max(best, own_ranks[each]);
    ranks[thread] = best;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (thread < 7) chosen[thread] = 0;
    if (thread < 16) {
        {{ writer.unroll(group_size // 16) }}
        for (uint other = 16; other < {{ group_size }}; other += 16) best = max(best, ranks[other + thread]);
        ranks[thread] = best;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    {{ writer.unroll(16) }}
    for (uint other = 0; other < {{ [16, group_size] | min }}; ++other) best = max(best, ranks[other]);
    {{ unroll }}
    for (uint each = 0; each < {{ held }}; ++each) {
        if (own_ranks[each] == best && best != LONG_MIN) {
            const uint box = ~(uint)best;
            own_ranks[each] = LONG_MIN;
            vstore4(boxes[each], 0, chosen);
            chosen[4] = {{ writer.read(labels, 1, own_box) }};
            chosen[5] = {{ writer.read(scores, 1, own_box) }};
            chosen[6] = 1;
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const float4 kept = vload4(0, chosen);
    const float kept_area = (kept.s2 - kept.s0) * (kept.s3 - kept.s1);
    {{ unroll }}
    for (uint each = 0; each < {{ held }}; ++each) {
        const float4 box = boxes[each];
        const float2 sides = fmax(fmin(box.hi, kept.hi) - fmax(box.lo, kept.lo), 0.0f);
        const float area = (box.s2 - box.s0) * (box.s3 - box.s1), shared = sides.s0 * sides.s1;
        const float overlap = shared / (area + kept_area - shared);  // Rounding may take it past 1.
        if (area > 0 && kept_area > 0 && min_or_nan(overlap, 1) > {{ overlap_threshold }})
            own_ranks[each] = LONG_MIN;
    }
    if (thread < 7) {
        const uint i = {{ own_detection }} * 7 + thread;
        const float result = chosen[thread];
        {{ writer.store(1, "i") }}
    }
}
