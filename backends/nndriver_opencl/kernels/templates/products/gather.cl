{# Four terms along one row of a matrix. Past its end they are 0; in the padding, a real zero. #}
{% set kind = vector_of(scalar, width) %}
{% for part in range(4 // width) %}
{{ kind }} part{{ part }};
{
    const uint step = quad * 4 + {{ part * width }};
{% filter indent(4, first=true) %}{% include "locate_term.cl" %}{% endfilter %}
    const {{ kind }} loaded = {{ writer.read(source, width, "inside ? index : 0") }};
    part{{ part }} = inside ? loaded : ({{ kind }})(step < {{ depth }} ? {{ source.zero_point }} : {{ sign_offset }});
}
{% endfor %}
const {{ scalar }}4 values = ({{ scalar }}4)({% for part in range(4 // width) %}part{{ part }}{{ ", " if not loop.last }}{% endfor %});
return {% include "as_unit.cl" %};
