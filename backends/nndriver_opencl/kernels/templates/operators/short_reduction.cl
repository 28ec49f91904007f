{{ total_type }} total = {{ identity }};
{# PoCL 3.1 miscompiles this loop inside one whose length differs between threads. #}
{{ "#pragma unroll %d" % (count or 1) if writer.group.anchor else writer.unroll(count or 1) }}
for (uint r = 0; r < {{ count }}; ++r)
    total = {{ combine }}(TENSORS, i, 0, total, {{ term }}(TENSORS, i, r));
return {{ finish }}(TENSORS, i, 0, total);
