{% from "bisection.cl" import first_where %}
{% set inner = updates.size // keys.size %}
const long target = item / {{ inner }};
{{ first_where("first", keys.size, keys("middle") ~ " >> 32 >= target") }}
{{ kind }} a = {{ identity }};
for (uint number = first; number < {{ keys.size }}; ++number) {
    const long key = {{ keys("number") }};
    if (key >> 32 != target) break;
    const {{ kind }} b = {{ updates("(uint)key * %d + item %% %d" % (inner, inner)) }};
    a = {{ combination }};
}
{{ put("item", "a") }}
