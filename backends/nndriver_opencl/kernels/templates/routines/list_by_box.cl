{# Each chosen box has `stride` slots, for its best classes. #}
{% from "detection_row.cl" import put_detection with context %}
{% set rows, depth = output.shape[1], scores.shape[2] %}
const uint image = item / {{ rows }}, slot = item % {{ rows }};
const uint detection = slot / {{ stride }}, rank = slot % {{ stride }};
int box = -1, label = 0;
float score = 0;
if (detection < {{ rounds }} && rank < {{ options.class_count }})
    box = {{ chosen("image * %d + detection" % chosen.shape[1]) }};
if (box >= 0) {
    const uint start = (image * {{ scores.shape[1] }} + box) * {{ depth }} + {{ depth - options.class_count }};
    long before = LONG_MAX;
    for (uint round = 0; round <= rank; ++round) {
        long best = LONG_MIN;
        for (uint other = 0; other < {{ options.class_count }}; ++other) {
            const float value = {{ scores("start + other") }};
            const long key = upsample(sort_key(value), ~other);
            if (round == 0 || key < before) best = max(best, key);
        }
        before = best;
    }
    label = ~(uint)before;
    score = {{ scores("start + label") }};
}
{{ put_detection("true" if counts_classes else "rank == 0") }}
