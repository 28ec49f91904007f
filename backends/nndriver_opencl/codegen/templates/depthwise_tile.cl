{# Unsigned coordinates wrap, so one comparison finds the padding on both sides. #}
{% set _, height, row_length, depth = image_shape %}
{{ sum_type }} sums[{{ columns }}] = { {{ (["(" ~ sum_type ~ ")0"] * columns) | join(", ") }} };
{{ writer.unroll(window.size[0] if window.size[0] * window.size[1] <= 25 else 1) }}
for (uint tap_row = 0; tap_row < {{ window.size[0] }}; ++tap_row) {
    const uint y = row * {{ window.stride[0] }} + tap_row * {{ window.dilation[0] }} - {{ window.before[0] }};
    {{ kind }} weights[{{ window.size[1] }}];
    #pragma unroll
    for (uint tap = 0; tap < {{ window.size[1] }}; ++tap) {
        const uint tap_start = (tap_row * {{ window.size[1] }} + tap) * {{ channels }};
        weights[tap] = {{ weight }};
    }
{% for offset, uses in taps_by_offset | dictsort %}
    {
        const uint x = column * {{ window.stride[1] }} + {{ offset }} - {{ window.before[1] }};
        const bool inside = y < {{ height }} && x < {{ row_length }};
        const uint pixel = inside ? ((image * {{ height }} + y) * {{ row_length }} + x) * {{ depth }} : 0;
        const {{ kind }} loaded = {{ element }};
        const {{ kind }} element = inside ? loaded : ({{ kind }})0;
{% for column, tap in uses %}
        sums[{{ column }}] += convert_{{ sum_type }}(element * weights[{{ tap }}]);
{% endfor %}
    }
{% endfor %}
}
{% for column in range(columns) %}
results[{{ column }}] = {{ finish }}(TENSORS, sums[{{ column }}], channel);
{% endfor %}
