const float4 code = {{ encodings.box("item * %d" % encodings.shape[2]) }};
const float4 anchor = {{ anchors.box("item %% %d * 4" % anchors.shape[0]) }};
{% include "decode_box.cl" %}
{{ put_row("item", "decoded.s0", "decoded.s1", "decoded.s2", "decoded.s3") }}
