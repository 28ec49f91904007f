{% set parts, stride = source.shape[3:] %}
const uint start = i / {{ depth }} * {{ parts * stride }};
float2 totals[{{ parts }}];  // Each part's largest score, and its sum of powers.
{{ vector_of("float", width) }} sums[{{ parts }}], sum = 0;
float largest = -FLT_MAX, total = 0;
#pragma unroll
for (uint part = 0; part < {{ parts }}; ++part) {
    totals[part] = {{ writer.read(source, 2, "start + part * %d + %d" % (stride, depth)) }};
    sums[part] = {{ writer.read(source, width, "start + part * %d + i %% %d" % (stride, depth)) }};
    largest = fmax(largest, totals[part].s0);
}
#pragma unroll
for (uint part = 0; part < {{ parts }}; ++part) {
    const float factor = exp(totals[part].s0 - largest);
    total += factor * totals[part].s1;
    sum += factor * sums[part];
}
return sum * near_quotient(1, total);
