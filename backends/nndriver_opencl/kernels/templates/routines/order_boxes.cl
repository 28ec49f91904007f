{# An entry is one round of one class. Its key is the first row of its image, or INT_MAX if it is
   not among that image's best, and then its own number. The background has entries too, so that
   there is a thread to check every box. #}
{% macro place(label, round) %}({{ label }} - 1) * {{ chosen.shape[1] }} + {{ round }}{% endmacro %}
const float4 checked = {{ boxes.box("item * 4") }};
if (!(all(checked.lo <= checked.hi) && {{ images("item / %d" % classes) }} >= 0)) {{ fault(cause) }};

const uint label = item / {{ count }}, round = item % {{ count }};
const int box = label > 0 ? {{ chosen(place("label", "round")) }} : -1;
int first = INT_MAX;
if (box >= 0) {
    const int image = {{ images("box") }};
    for (first = 0; first < box && {{ images("first") }} != image;) ++first;
{% if limit is not none %}
    const float score = as_float({{ chosen(place("label", "round + %d" % count)) }});
    uint better = 0;
    for (uint other = 1; other < {{ classes }} && better < {{ limit }}; ++other) {
        for (uint turn = 0; turn < {{ count }}; ++turn) {
            const int its_box = {{ chosen(place("other", "turn")) }};
            if (its_box < 0) break;
            const float its_score = as_float({{ chosen(place("other", "turn + %d" % count)) }});
            const bool is_before = its_score > score || (its_score == score && other * {{ count }} + turn < item);
            better += is_before && {{ images("its_box") }} == image;
        }
    }
    if (better >= {{ limit }}) first = INT_MAX;
{% endif %}
}
{{ put("item", "upsample(first, item)") }}
