{% from "bisection.cl" import first_where %}
{% set classes = totals.shape[1] %}
const ulong given = upsample((uint){{ seeds("0") }}, (uint){{ seeds("1") }});
ulong state = (given ? given : (ulong){{ entropy("0") }}) + (item + 1) * {{ generator.STEP }}UL;
{% for shift, factor in generator.ROUNDS %}
state = (state ^ state >> {{ shift }}) * {{ factor }}UL;
{% endfor %}
const uint start = item / {{ output.shape[1] }} * {{ classes }};
const long drawn = mul_hi(state, (ulong){{ totals("start + %d" % (classes - 1)) }});
{{ first_where("label", classes - 1, totals("start + middle") ~ " > drawn") }}
{{ put("item", "(int)label") }}
