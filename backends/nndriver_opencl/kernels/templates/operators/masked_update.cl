const uint first = item / {{ lanes }} * {{ run }};
uint i = first;
{% if fault %}
const long failed = *(volatile __global long*){{ fault }};  // See slice_update.cl.
{% endif %}
const bool chosen = {{ mask }};
if ({{ "chosen && !failed" if fault else "true" }}) {
    {{ writer.unroll(4) }}
    for (uint turn = 0; turn < {{ ceil_div(run, lanes * width) }}; ++turn) {
        i = first + (turn * {{ lanes }} + item % {{ lanes }}) * {{ width }};
        if (i < first + {{ run }}) {{ writer.store(width, "i", update if fault else "chosen ? %s : %s" % (update, writer.read(operand, width, "i"))) }}
    }
}
