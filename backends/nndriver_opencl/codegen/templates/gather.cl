{# Four steps along one row of a matrix. Past its end they are 0; in the padding, a real zero. #}
{% set kind = vector_of(scalar, width) %}
{% for part in range(4 // width) %}
{{ kind }} part{{ part }};
{
    const uint step = quad * 4 + {{ part * width }};
{% if window %}
{% set _, height, row_length, channels = source.shape %}
    const uint tap = step / {{ channels }};
    const uint y = {{ position[1] }} * {{ window.stride[0] }} + tap / {{ window.size[1] }} * {{ window.dilation[0] }} - {{ window.before[0] }};
    const uint x = {{ position[2] }} * {{ window.stride[1] }} + tap % {{ window.size[1] }} * {{ window.dilation[1] }} - {{ window.before[1] }};
    const bool inside = step < {{ depth }} && y < {{ height }} && x < {{ row_length }};
    const uint index = (({{ position[0] }} * {{ height }} + y) * {{ row_length }} + x) * {{ channels }} + step % {{ channels }};
{% else %}
    const bool inside = step < {{ depth }};
    const uint index = {{ row }} * {{ depth }} + step;
{% endif %}
    const {{ kind }} loaded = {{ writer.read(source, width, "inside ? index : 0") }};
    part{{ part }} = inside ? loaded : ({{ kind }})(step < {{ depth }} ? {{ source.zero_point }} : {{ sign_offset }});
}
{% endfor %}
const {{ scalar }}4 values = ({{ scalar }}4)({% for part in range(4 // width) %}part{{ part }}{{ ", " if not loop.last }}{% endfor %});
{% if not bytewise %}
return values;
{% else %}
return as_int(convert_uchar4(values)){{ " ^ (int)0x80808080" if sign_offset }};
{% endif %}
