{% for start in range(0, 4, width) %}
if (channel + {{ start }} < {{ channels }}) {
    const uint i = pixel * {{ channels }} + channel + {{ start }};
    const {{ kind }} result = {{ finish }}(TENSORS, sums.s{{ "0123"[start:start + width] }}, channel + {{ start }});
    {{ writer.store(width, "i") }}
}
{% endfor %}
