{{ total_type }} total = {{ identity }};
{{ writer.unroll(count) }}
for (uint r = 0; r < {{ count }}; ++r)
    total = {{ combine }}(TENSORS, i, total, {{ term }}(TENSORS, i, r));
return {{ finish }}(TENSORS, i, total);
