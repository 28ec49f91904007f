{# A kernel's functions and body, without the frame that calls them. OWN keeps its names apart from
   other stages'. Only a GPU gains from restrict, and Oclgrind cannot simulate it. In a persistent
   kernel it would let the compiler read the arena or a variable through a cache that misses
   others' stores.
   A kernel that writes a variable may read it too, through another pointer. #}
#undef POINTERS
#undef TENSORS
#define POINTERS {% for each in parameters %}{{ each.type }}{{ " restrict" if writer.hardware.is_gpu and not may_alias and (each.is_constant or not writer.hardware.persistent) }} t{{ loop.index0 }}{{ ", " if not loop.last }}{% endfor %}
{{- ", __constant int* settings" if writer.hardware.persistent }}
#define TENSORS {% for each in parameters %}t{{ loop.index0 }}{{ ", " if not loop.last }}{% endfor %}
{{- ", settings" if writer.hardware.persistent }}

{% for function in functions %}
{{ function }}
{% endfor %}
FUNCTION void OWN(stage)(POINTERS, const uint group, const uint thread
    {%- for name, (kind, _) in local_arrays.items() %}, __local {{ kind }}* {{ name }}{% endfor %}
    {{- ", const Gate gate" if writer.hardware.persistent }})
{
{% if "WAIT_FOR_INPUTS" not in body %}
    WAIT_FOR_INPUTS;
{% endif %}
{{ body | indent(4, first=true) }}
}
