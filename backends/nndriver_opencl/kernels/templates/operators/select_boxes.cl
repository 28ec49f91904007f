{# Each thread holds a few boxes. In each round the group finds the best that is left, and drops
   those that overlap it. A rank is a box's score and then its number, or LONG_MIN once it is out. #}
{% from "across_slices.cl" import across_slices with context %}
{% set unroll = writer.unroll(held if held <= 8 else 1) %}
{# Where this group's image begins, among the boxes and among the detections. #}
{% set own_box = "(group * %d + box)" % count if images > 1 else "box" %}
{% set own_detection = "(group * %d + detection)" % options.max_detections if images > 1 else "detection" %}
const uint slice = thread;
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
    {{ across_slices("ranks", "best", "max({}, {})", group_size) | indent(4) }}
    if (thread == 0) kept_ranks[detection] = best;
    if (thread == 0 && best == LONG_MIN) kept_boxes[detection] = 0;
    {{ unroll }}
    for (uint each = 0; each < {{ held }}; ++each) {
        if (own_ranks[each] == best && best != LONG_MIN) {
            own_ranks[each] = LONG_MIN;
            kept_boxes[detection] = boxes[each];
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const float4 kept = kept_boxes[detection];
    const float kept_area = (kept.s2 - kept.s0) * (kept.s3 - kept.s1);
    {{ unroll }}
    for (uint each = 0; each < {{ held }}; ++each) {
        const float4 box = boxes[each];
        const float2 sides = fmax(fmin(box.hi, kept.hi) - fmax(box.lo, kept.lo), 0.0f);
        const float area = (box.s2 - box.s0) * (box.s3 - box.s1), shared = sides.s0 * sides.s1;
        // Most boxes share nothing, and a GPU is slow to divide 0. Rounding may take it past 1.
        if (shared > 0 && area > 0 && kept_area > 0
            && min_or_nan(shared / (area + kept_area - shared), 1) > {{ overlap_threshold }})
            own_ranks[each] = LONG_MIN;
    }
}

#pragma unroll 1
for (uint slot = thread; slot < {{ options.max_detections * 7 }}; slot += {{ group_size }}) {
    const uint detection = slot / 7, column = slot % 7, i = {{ own_detection }} * 7 + column;
    const bool is_used = kept_ranks[detection] != LONG_MIN;
    const uint box = is_used ? ~(uint)kept_ranks[detection] : 0;
    const float label = {{ writer.read(labels, 1, own_box) }}, score = {{ writer.read(scores, 1, own_box) }};
    const float corner = ((__local float*)(kept_boxes + detection))[column % 4];
    const float result = !is_used ? 0 : column < 4 ? corner : column == 4 ? label : column == 5 ? score : 1;
    {{ writer.store(1, "i") }}
}
