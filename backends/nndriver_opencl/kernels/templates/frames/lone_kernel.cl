{# The frame of a kernel that is launched by itself. #}
{% include "prelude.cl" +%}
#define OWN(name) name
#define WAIT_FOR_INPUTS

{{ kernel.stage }}

__kernel __attribute__((reqd_work_group_size({{ kernel.group_size }}, 1, 1)))
void {{ kernel.name }}(__global uchar* arena, const __global uchar* constants
    {%- for each in kernel.parameters %}{{ ", __global uchar* bound%d" % loop.index0 if each.is_bound }}{% endfor %}
    {%- for each in kernel.parameters %}, uint t{{ loop.index0 }}{% endfor %})
{
{% for name, (kind, length) in kernel.local_arrays.items() %}
    __local {{ kind }} {{ name }}[{{ length }}];
{% endfor %}
{% if fault_offset is not none %}
    // A run that has a fault or a stall must leave its variables as they were.
    if (*(const __global long*)(arena + {{ fault_offset }}UL)) return;
{% endif %}
    stage(
{% for each in kernel.parameters %}
        ({{ each.type }})({{ "bound" ~ loop.index0 if each.is_bound else each.buffer }} + (size_t)t{{ loop.index0 }} * {{ alignment }}),
{% endfor %}
        get_group_id(0), get_local_id(0){% for name in kernel.local_arrays %}, {{ name }}{% endfor %});
}
