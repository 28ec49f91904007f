{# Channels past the last repeat it, so that no load is behind a branch. #}
{% for start in range(0, 4, width) %}
{{ output_type }} part{{ loop.index0 }};
{
    const uint own = min(channel + {{ start }}, {{ channels - width }}u), i = pixel * {{ channels }} + own;
    const {{ kind }} result = {{ finish }}(TENSORS, sums.s{{ "0123"[start:start + width] }}, own);
    part{{ loop.index0 }} = {{ writer.read(writer.group.output, width, "i") }};
}
{% endfor %}
return ({{ quad_type }})({% for part in range(4 // width) %}part{{ part }}{{ ", " if not loop.last }}{% endfor %});
