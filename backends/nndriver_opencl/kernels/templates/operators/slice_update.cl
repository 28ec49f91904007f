const uint i = item * {{ width }};
{% if fault %}
// A run that has a fault or a stall must leave its variables as they were.
const long failed = *(volatile __global long*){{ fault }};
const uint place = {{ index }};
const {{ kind }} value = {{ writer.read(update, width, "i") }};
if (!failed) {{ writer.store(width, "place", "value") }}
{% else %}
{{ kind }} value;
if ({{ inside }}) value = {{ writer.read(update, width, index) }};
else value = {{ writer.read(operand, width, "i") }};
{{ writer.store(width, "i", "value") }}
{% endif %}
