{# Writes `box` with its `label` and `score` to row `slot`, or zeros if there is no box. #}
{% macro put_detection(is_counted) %}
int4 corners = 0;
if (box >= 0) corners = as_int4({{ boxes.box("(image * %d + box) * 4" % boxes.shape[1]) }});
{% set parts = {
    "corners": ["corners.s0", "corners.s1", "corners.s2", "corners.s3"],
    "score": ["box < 0 ? 0 : as_int(score)"],
    "label": ["box < 0 ? 0 : label + %d" % options.first_label],
    "real label": ["box < 0 ? 0 : as_int((float)label)"],
} %}
{% set values = [] %}
{% for name in columns %}{{ values.extend(parts[name]) or "" }}{% endfor %}
{{ put_row("image * %d + slot" % output.shape[1], *values + ["box >= 0 && " ~ is_counted]) }}
{%- endmacro %}
