{# Where term number `step` of a row of the matrix lies in its tensor. #}
{% if window %}
{% set _, height, row_length, channels = source.shape %}
const uint tap = step / {{ channels }};
const uint y = {{ position[1] }} * {{ window.stride[0] }} + tap / {{ window.size[1] }} * {{ window.dilation[0] }} - {{ window.before[0] }};
const uint x = {{ position[2] }} * {{ window.stride[1] }} + tap % {{ window.size[1] }} * {{ window.dilation[1] }} - {{ window.before[1] }};
const bool inside = step < {{ depth }} && y < {{ height }} && x < {{ row_length }};
const uint index = (({{ position[0] }} * {{ height }} + y) * {{ row_length }} + x) * {{ channels }} + step % {{ channels }};
{% else %}
const bool inside = step < {{ depth }};
const uint index = {{ row | default("pixel") }} * {{ depth }} + step;
{% endif %}
