const long failed = *(volatile __global long*){{ fault }};  // As in a slice's patch.
const uint choice = item / {{ lanes }};
const bool chosen = {{ mask }};
if (chosen && !failed) {
    {{ writer.unroll(4) }}
    for (uint turn = 0; turn < {{ ceil_div(count, lanes * width) }}; ++turn) {
        const uint own = (turn * {{ lanes }} + item % {{ lanes }}) * {{ width }};
        const uint i = {{ first }} + {{ offset }};
        if (own < {{ count }}) {{ writer.store(width, "i", update) }}
    }
}
