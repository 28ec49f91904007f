{# A candidate's corners, and its score, which is NaN if it is too small. #}
{% set _, height, width, depth = scores.shape %}
const uint image = item / {{ output.shape[1] }};
const uint at = (uint){{ keys("image * %d + item %% %d" % (keys.shape[1], output.shape[1])) }};
const float2 shift = (float2)(at / {{ depth }} % {{ width }}, at / {{ depth * width }} % {{ height }})
    * (float2)({{ literal(options.stride[1]) }}, {{ literal(options.stride[0]) }});
const float4 anchor = {{ anchors.box("at %% %d * 4" % depth) }};
const float4 delta = {{ deltas.box("at * 4") }};
const float2 limits = (float2)({{ sizes.real("image * 2 + 1") }}, {{ sizes.real("image * 2") }});
const float2 sides = anchor.hi - anchor.lo, reach = exp(delta.hi) * sides / 2;
const float2 centre = (anchor.lo + anchor.hi) / 2 + delta.lo * sides + shift;
const float4 moved = (float4)(centre - reach, centre + reach);
const float4 box = fmin(fmax(moved, 0.0f), limits.s0101);
const float2 kept = box.hi - box.lo;
const bool is_large = all(kept >= {{ literal(options.min_size) }}) && all(kept > 0) && !any(isnan(moved));
const float score = is_large ? fmax({{ scores.real("at") }}, -INFINITY) : NAN;
{{ put_row("item", "box.s0", "box.s1", "box.s2", "box.s3", "score") }}
