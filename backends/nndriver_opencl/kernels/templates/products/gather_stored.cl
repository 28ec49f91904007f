{# Terms that one load fetches. Nothing here uses them, so the thread need not wait for it. #}
const uint step = unit * {{ width }};
{% include "locate_term.cl" %}
{{ kind }} terms = ({{ kind }})(step < {{ depth }} ? {{ padding }} : {{ past_the_end }});
if (inside) terms = *(const __global {{ kind }}*)({{ writer.pointer(source) }} + index);
return {{ "from_half4(terms)" if widens else "terms" }};
