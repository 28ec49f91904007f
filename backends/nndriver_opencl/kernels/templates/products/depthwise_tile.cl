{# Unsigned coordinates wrap, so one comparison finds the padding on both sides. #}
{% set _, height, row_length, depth = source.shape %}
{{ sum_type }} sums[{{ columns }}] = {0};
const uint top = row * {{ window.stride[0] }} - {{ window.before[0] }}, left = column * {{ window.stride[1] }} - {{ window.before[1] }};
{% if stored %}
// From here each tap is at a constant distance, which costs no arithmetic.
const long corner = (long)(int)((image * {{ height }} + top) * {{ row_length }} + left) * {{ depth }} + channel;
{% endif %}
{{ writer.unroll(window.size[0] if window.size[0] * window.size[1] <= 25 else 1) }}
for (uint tap_row = 0; tap_row < {{ window.size[0] }}; ++tap_row) {
    const uint y = top + tap_row * {{ window.dilation[0] }};
    {{ kind }} weights[{{ window.size[1] }}];
    #pragma unroll
    for (uint tap = 0; tap < {{ window.size[1] }}; ++tap) {
        const long tap_start = (tap_row * {{ window.size[1] }} + tap) * {{ channels }};
        weights[tap] = {{ weight }};
    }
{% for offset, uses in taps_by_offset | dictsort %}
    {
        const uint x = left + {{ offset }};
        const bool inside = y < {{ height }} && x < {{ row_length }};
{% if stored %}
        const long at = corner + (long)tap_row * {{ window.dilation[0] * row_length * depth }} + {{ offset * depth }}L;
        {{ stored }} raw = {{ padding }};
        if (inside) raw = *(const __global {{ stored }}*)({{ writer.pointer(source) }} + at);
{% else %}
        const uint pixel = inside ? ((image * {{ height }} + y) * {{ row_length }} + x) * {{ depth }} : 0;
{% endif %}
{% if bytewise %}
{% for column, tap in uses %}
        sums[{{ column }}] = add_{{ "un" if source.dtype.kind == "u" }}signed_lanes(raw, weights[{{ tap }}], sums[{{ column }}]);
{% endfor %}
{% else %}
        const {{ kind }} loaded = {{ element }};
        const {{ kind }} element = {{ "loaded" if stored else "inside ? loaded : (" ~ kind ~ ")0" }};
{% for column, tap in uses %}
        sums[{{ column }}] += {{ "convert_" ~ sum_type if sum_type != kind }}(element * weights[{{ tap }}]);
{% endfor %}
{% endif %}
    }
{% endfor %}
}
{% for column in range(columns) %}
results[{{ column }}] = {{ finish }}(TENSORS, sums[{{ column }}], channel);
{% endfor %}
