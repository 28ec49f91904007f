uint row = item > 0 ? {{ ends("item - 1") }} : 0;
for (uint at = item * {{ chunk }}; at < min((item + 1) * {{ chunk }}, {{ condition.size }}u); ++at) {
    if ({{ condition("at") }} == 0) continue;
    {{ put_row("row", *position) | indent(4) }}
    ++row;
}
