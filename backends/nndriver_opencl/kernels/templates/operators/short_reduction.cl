{{ total_type }} total = {{ identity }};
{{ writer.unroll(count or 1) }}
for (uint r = 0; r < {{ count }}; ++r)
    total = {{ combine }}(TENSORS, i, 0, total, {{ term }}(TENSORS, i, r));
return {{ finish }}(TENSORS, i, 0, total);
