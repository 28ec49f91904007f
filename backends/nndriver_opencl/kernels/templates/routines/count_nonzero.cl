int count = 0;
for (uint at = item * {{ chunk }}; at < min((item + 1) * {{ chunk }}, {{ condition.size }}u); ++at)
    count += {{ condition("at") }} != 0;
{{ put("item", "count") }}
