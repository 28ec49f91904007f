const long failed = *(volatile __global long*){{ fault }};  // As in a slice's patch.
const uint first_choice = item / {{ lanes }} * {{ choices }};
uint chosen = 0;
{{ writer.unroll(choices) }}
for (uint each = 0; each < {{ choices }}; ++each) {
    const uint choice = first_choice + each;
    chosen |= ({{ mask }} ? 1u : 0u) << each;
}
#pragma unroll 1
for (uint left = failed ? 0 : popcount(chosen); left; --left, chosen &= chosen - 1) {
    const uint choice = first_choice + popcount(~chosen & (chosen - 1));
    {{ writer.unroll(4) }}
    for (uint turn = 0; turn < {{ ceil_div(count, lanes * width) }}; ++turn) {
        const uint own = (turn * {{ lanes }} + item % {{ lanes }}) * {{ width }};
        const uint i = {{ first }} + {{ offset }};
        if (own < {{ count }}) {{ writer.store(width, "i", update) }}
    }
}
