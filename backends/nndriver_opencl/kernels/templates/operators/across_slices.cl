{# Combines the `value` of `slices` threads that are `stride` apart, and know their `slice`. A barrier
   costs more than several loads, so a round combines eight. `array` is local, with an element for
   each thread. Only the first slice gets the result, unless it is `for_all`. #}
{% macro across_slices(array, value, combine, slices, stride=1, for_all=true) %}
{% if slices > 1 %}
{{ array }}[thread] = {{ value }};
barrier(CLK_LOCAL_MEM_FENCE);
{% set left = namespace(count=slices) %}
{% for _ in range(3) if left.count > 16 %}
{% set left.count = left.count // 8 %}
if (slice < {{ left.count }}) {
    {{ writer.unroll(7) }}
    for (uint part = 1; part < 8; ++part)
        {{ value }} = {{ combine.format(value, "%s[thread + part * %d]" % (array, left.count * stride)) }};
    {{ array }}[thread] = {{ value }};
}
barrier(CLK_LOCAL_MEM_FENCE);
{% endfor %}
if ({{ "true" if for_all else "slice == 0" }}) {
    const uint first = thread - slice * {{ stride }};
    {{ value }} = {{ array }}[first];
    {{ writer.unroll(16) }}
    for (uint part = 1; part < {{ left.count }}; ++part)
        {{ value }} = {{ combine.format(value, "%s[first + part * %d]" % (array, stride)) }};
}
{% endif %}
{%- endmacro %}
