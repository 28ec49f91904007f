{# Each image's boxes follow those of the image before it. #}
{% from "bisection.cl" import first_where %}
{% set image_count, count, _ = candidates.shape %}
uint image = 0, round = item;
for (; image < {{ image_count }}; ++image) {
    {{ first_where("found", rounds, chosen("image * %d + middle" % chosen.shape[1]) ~ " < 0") | indent(4) }}
    if (round < found) break;
    round -= found;
}
const int is_used = image < {{ image_count }};
int4 corners = 0;
int score = 0;
if (is_used) {
    const uint start = (image * {{ count }} + {{ chosen("image * %d + round" % chosen.shape[1]) }}) * 5;
    corners = as_int4({{ candidates.box("start") }});
    score = as_int({{ candidates("start + 4") }});
}
{{ put_row("item", "score", "corners.s0", "corners.s1", "corners.s2", "corners.s3", "(int)image", "is_used") }}
