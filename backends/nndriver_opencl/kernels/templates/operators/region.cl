{# Sets `image`, and for each axis the `span` of the region in it. The test fails for a NaN. #}
const float4 box = convert_float4({{ box }}) * {{ box_scale }};
const uint image = {{ image }};
{% for axis in axes %}
const float2 {{ axis.name }}_span = box.{{ axis.lanes }} * {{ axis.scale }};
{% endfor %}
if (!(image < {{ images }}u && box.s0 >= 0 && box.s1 >= 0 && box.s0 <= box.s2 && box.s1 <= box.s3
      && y_span.s1 <= {{ axes[0].furthest }} && x_span.s1 <= {{ axes[1].furthest }})) {
    {{ fault }};
    return ({{ kind }})0;
}
