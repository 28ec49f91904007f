{% include "region.cl" +%}
{% for axis in axes %}
{% set n = axis.name %}
const uint2 {{ n }}_ends = convert_uint2(round({{ n }}_span));
const ulong {{ n }}_length = {{ n }}_ends.s1 - {{ n }}_ends.s0 + 1;
const uint {{ n }}_start = {{ n }}_ends.s0 + {{ axis.bin }} * {{ n }}_length / {{ axis.bins }};
const uint {{ n }}_past = {{ n }}_ends.s0 + (({{ axis.bin }} + 1) * {{ n }}_length - 1) / {{ axis.bins }} + 1;
const uint {{ n }}_stop = min({{ n }}_past, {{ axis.extent }}u);
{% endfor %}
if (y_start >= y_stop || x_start >= x_stop) return ({{ kind }})({{ zero_point }});

{{ kind }} largest = {{ "-INFINITY" if is_float else "INT_MIN" }};
for (uint y = y_start; y < y_stop; ++y) {
    for (uint x = x_start; x < x_stop; ++x) {
        const {{ kind }} value = {{ pixel("y", "x") }};
        largest = {{ "value > largest || value != value ? value : largest" if is_float else "max(value, largest)" }};
    }
}
return {{ result }};
