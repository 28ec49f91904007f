{# A row's running sums of its classes' shares, in fixed point. A logit that is not finite has none. #}
{% set classes = logits.shape[1] %}
float largest = -INFINITY;
for (uint at = item * {{ classes }}; at < (item + 1) * {{ classes }}; ++at) {
    const float logit = {{ logits("at") }};
    if (isfinite(logit)) largest = fmax(largest, logit);
}
if (!isfinite(largest)) {{ fault(cause) }};
long total = 0;
for (uint at = item * {{ classes }}; at < (item + 1) * {{ classes }}; ++at) {
    const float logit = {{ logits("at") }};
    if (isfinite(logit)) total += (long)(exp(logit - largest) * {{ literal(2**32) }});
    {{ put("at", "total") }}
}
