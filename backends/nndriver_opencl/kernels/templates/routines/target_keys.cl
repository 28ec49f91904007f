{# An update that is left out, or is illegal, gets a target past all others. #}
uint target = 0;
bool is_inside = true;
int index;
{% for extent in extents %}
index = {{ indexes("item * %d + %d" % (extents | length, loop.index0)) }};
is_inside = is_inside && (uint)index < {{ extent }}u;
target = target * {{ extent }}u + index;
{% endfor %}
{% if is_sorted %}
if (item > 0 ? target - {{ indexes("item - 1") }} > 1 : target != 0) {{ fault(cause) }};
{% else %}
if (!is_inside{{ " && index >= 0" if skips_negative }}) {{ fault(cause) }};
{% endif %}
{{ put("item", "upsample(is_inside ? (int)target : INT_MAX, item)") }}
