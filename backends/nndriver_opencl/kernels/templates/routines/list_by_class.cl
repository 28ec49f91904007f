{# An entry is one round of one class. Its slot is the number of entries that come before it.
   Entries without a box come last, and there are enough of those to clear every slot. #}
{% from "detection_row.cl" import put_detection with context %}
{% set real_entries = options.class_count * rounds %}
{% macro place(entry) %}(image * {{ options.class_count }} + {{ entry }} / {{ rounds }}) * {{ chosen.shape[1] }} + {{ entry }} % {{ rounds }}{% endmacro %}
const uint image = item / {{ entries }}, own = item % {{ entries }};
const int label = own / {{ rounds }};
int box = own < {{ real_entries }} ? {{ chosen(place("own")) }} : -1;
const float score = box < 0 ? 0 : as_float({{ chosen(place("own") ~ " + %d" % rounds) }});
uint slot = own < {{ real_entries }} ? 0 : own;
for (uint other = 0; own < {{ real_entries }} && other < {{ real_entries }} && slot < {{ output.shape[1] }}; ++other) {
    const float its_score = as_float({{ chosen(place("other") ~ " + %d" % rounds) }});
    if ({{ chosen(place("other")) }} < 0) slot += box < 0 && other < own;
    else slot += box < 0 || its_score > score || (its_score == score && other < own);
}
if (slot >= {{ options.max_detections }}) box = -1;
if (slot < {{ output.shape[1] }}) {
    {{ put_detection("true") | indent(4) }}
}
