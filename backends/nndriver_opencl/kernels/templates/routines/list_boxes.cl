{% set count = images.size %}
const long key = {{ keys("item") }};
const int is_used = key >> 32 != INT_MAX, label = (uint)key / {{ count }};
int4 corners = 0;
int score = 0, image = 0;
if (is_used) {
    const uint place = (label - 1) * {{ chosen.shape[1] }} + (uint)key % {{ count }}, box = {{ chosen("place") }};
    score = {{ chosen("place + %d" % count) }};
    corners = as_int4({{ boxes.box("box * %d + label * 4" % boxes.shape[1]) }});
    image = {{ images("box") }};
}
{{ put_row("item", "score", "corners.s0", "corners.s1", "corners.s2", "corners.s3", "label", "image", "is_used") }}
