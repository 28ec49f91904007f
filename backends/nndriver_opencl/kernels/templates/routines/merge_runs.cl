{# A key's place among a few sorted runs is the number of their keys that are smaller. #}
{% from "bisection.cl" import first_where %}
{% set length = keys.shape[-1] %}
const uint run = {{ run("0") }}, own = item % {{ length }}, row = item - own;
const uint first = own / run / {{ runs }} * {{ runs }} * run;
const long key = {{ keys("item") }};
uint place = first;
for (uint number = 0, start = first; number < {{ runs }} && start < {{ length }}; ++number, start += run) {
    {{ first_where("smaller", "min(run, %du - start)" % length, keys("row + start + middle") ~ " >= key") | indent(4) }}
    place += smaller;
}
{{ put("row + place", "key") }}
