{# The frame of every kernel. Its body is a function, so that its pointers can be restrict.
   Only a GPU gains from that, and Oclgrind cannot simulate it. #}
#define FUNCTION static inline __attribute__((always_inline))
{# A CPU compiler takes seconds over a kernel in which everything is inlined. #}
#define LARGE_FUNCTION {{ "FUNCTION" if writer.hardware.is_gpu else "static __attribute__((noinline))" }}
#define POINTERS {% for each in arguments %}{{ each.type }}{{ " restrict" if writer.hardware.is_gpu }} {{ each.name }}{{ ", " if not loop.last }}{% endfor +%}
#define TENSORS {{ arguments | map(attribute="name") | join(", ") }}

{% include "prelude.cl" +%}

{% for function in functions %}
{{ function }}
{% endfor %}
FUNCTION void stage(POINTERS, const uint group, const uint thread
    {%- for name, (kind, _) in local_arrays.items() %}, __local {{ kind }}* {{ name }}{% endfor %})
{
{{ body | indent(4, first=true) }}
}

__kernel __attribute__((reqd_work_group_size({{ group_size }}, 1, 1)))
void {{ name }}(__global uchar* arena, const __global uchar* constants
    {%- for each in arguments %}, uint {{ each.name }}{% endfor %})
{
{% for name, (kind, length) in local_arrays.items() %}
    __local {{ kind }} {{ name }}[{{ length }}];
{% endfor %}
    stage(
{% for each in arguments %}
        ({{ each.type }})({{ each.buffer }} + (size_t){{ each.name }} * {{ alignment }}),
{% endfor %}
        get_group_id(0), get_local_id(0){% for name in local_arrays %}, {{ name }}{% endfor %});
}
