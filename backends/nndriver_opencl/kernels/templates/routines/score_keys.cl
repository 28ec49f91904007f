{# Keys that sort each image's anchors from the best score down. #}
const float4 anchor = {{ anchors.box("item %% %d * 4" % anchors.shape[0]) }};
if (!all(anchor.lo <= anchor.hi)) {{ fault(cause) }};
const float score = {{ scores.real("item") }};
{{ put("item", "upsample(score != score ? INT_MAX : ~sort_key(score), item)") }}
