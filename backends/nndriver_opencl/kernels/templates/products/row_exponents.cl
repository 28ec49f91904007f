{# For a split: the biased exponent of each row's largest finite element. It is at least 15, so that
   both the row's scale and its inverse are normal floats. #}
{% set sharers = [group_size // tiling.pixels, 1] | max %}
#pragma unroll 1
for (uint row = thread; row < {{ tiling.pixels }}; row += {{ group_size }}) exponents[row] = 15;
barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
for (uint slot = thread; slot < {{ tiling.pixels * sharers }}; slot += {{ group_size }}) {
    const uint row = slot / {{ sharers }};
    int4 most = 0;
    {{ writer.unroll(6 if shape.stored_quads else 1) }}
    for (uint turn = 0; turn < {{ ceil_div(depth // 4, sharers) }}; ++turn) {
        const int4 own = {{ gather }}(TENSORS, min(first_pixel + row, last_pixel), turn * {{ sharers }} + slot % {{ sharers }}) >> 23;
        most = max(most, (own + 1) & 255);  // One too many, which wraps that of an infinity to 0.
    }
    atomic_max(exponents + row, max(max(most.s0, most.s1), max(most.s2, most.s3)) - 1);
}
barrier(CLK_LOCAL_MEM_FENCE);
