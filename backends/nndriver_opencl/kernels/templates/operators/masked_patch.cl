const long failed = *(volatile __global long*){{ fault }};  // As in a slice's patch.
const uint first = item / {{ lanes }} * {{ run }};
uint i = first;
const bool chosen = {{ mask }};
if (chosen && !failed) {
    {{ writer.unroll(4) }}
    for (uint turn = 0; turn < {{ ceil_div(run, lanes * width) }}; ++turn) {
        i = first + (turn * {{ lanes }} + item % {{ lanes }}) * {{ width }};
        if (i < first + {{ run }}) {{ writer.store(width, "i", update) }}
    }
}
