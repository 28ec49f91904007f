{# A thread multiplies its slice of the depth, for a quad of channels and a few rows, and the slices'
   sums meet in local memory. All that is constant is fetched before the wait for the inputs.
   On tensor cores a thread reads one row of every eight, and gets the sums of two. #}
{% set d = division %}
{% set cells, quads = ceil_div(d.unit_terms, matrix.word_terms), d.unit_terms // 4 %}
{% set summed = 2 * d.rows_read if d.tensor_cores else d.rows %}
{% set multiplies = "true" if d.slices * d.channel_threads == group_size else "slice < " ~ d.slices %}
{% set is_blockwise = matrix.blocks > 1 %}
{% set overhangs = d.turns * d.slices * d.unit_terms > matrix.depth %}
{% macro within(term) %}{{ "min(%s, %du)" % (term, matrix.depth - 4) if overhangs else term }}{% endmacro %}
{% macro fetch(turn) %}
{
    const uint unit = ({{ turn }}) * {{ d.slices }} + slice;
{% for cell in range(cells) %}
    cells[held][{{ cell }}] = {{ matrix.cell("quad", "unit * %du + %du" % (cells, cell)) }};
{% endfor %}
{% if is_blockwise %}
    scales[held] = {{ matrix.of_block(matrix.scales, "quad", "unit * %d" % d.unit_terms) }};
{% endif %}
{% if matrix.zeros %}
    zeros[held] = {{ matrix.of_block(matrix.zeros, "quad", "unit * %d" % d.unit_terms) }};
{% endif %}
{% for part in range(quads) if gain %}
    gains[held][{{ part }}] = {{ writer.read(gain, 4, within("unit * %d + %d" % (d.unit_terms, 4 * part))) }};
{% endfor %}
}
{%- endmacro %}
{% macro widened(term) %}{{ matrix.widened("cells[held][%d]" % (term // matrix.word_terms), term % matrix.word_terms, "zeros[held]", none) }}{% endmacro %}
{% macro row_read(each) %}{{ "%s * 8 + channel_thread %% 8" % each if d.tensor_cores else each }}{% endmacro %}
{% macro row_summed(each) %}{{ "%s / 2 * 8 + thread %% 4 * 2 + %s %% 2" % (each, each) if d.tensor_cores else each }}{% endmacro %}
{% set lanes = 4 if d.tensor_cores else 1 %}
const uint channel_thread = thread / {{ lanes }} % {{ d.channel_threads }};
const uint block = group / {{ d.row_blocks }}, first_row = group % {{ d.row_blocks }} * {{ d.rows }};
const uint own_sum = thread / {{ lanes * d.channel_threads }}, slice = own_sum * {{ lanes }} + thread % {{ lanes }};
const uint quad = min(block * {{ d.channel_threads }} + channel_thread, {{ (matrix.rows - 1) // 4 }}u);
__local float* columns = (__local float*)partial_sums;

uint4 cells[{{ d.ahead }}][{{ cells }}] = {0};
float4 scales[{{ d.ahead }}] = {0}, zeros[{{ d.ahead }}] = {0}, gains[{{ d.ahead }}][{{ quads }}] = {0};
if ({{ multiplies }}) {
    #pragma unroll
    for (uint held = 0; held < {{ d.ahead }}; ++held) {{ fetch("held") | indent(4) }}
{% if matrix.scales and not is_blockwise %}
    scales[0] = {{ matrix.of_block(matrix.scales, "quad", "0") }};
{% endif %}
}
{% if widens_early %}
float4 weights[{{ d.ahead }}][{{ d.unit_terms }}];
#pragma unroll
for (uint held = 0; held < {{ d.ahead }}; ++held) {
{% for term in range(d.unit_terms) %}
    weights[held][{{ term }}] = computed_here({{ widened(term) }});
{% endfor %}
}
{% endif %}
WAIT_FOR_INPUTS;

if ({{ multiplies }}) {
    float4 sums[{{ summed }}] = {0};
    float squares[{{ d.rows_read }}] = {0};
    #pragma unroll 1
    for (uint first_turn = 0; first_turn < {{ d.turns }}; first_turn += {{ d.ahead }}) {
        #pragma unroll
        for (uint held = 0; held < {{ d.ahead }}; ++held) {
            const uint first_term = ((first_turn + held) * {{ d.slices }} + slice) * {{ d.unit_terms }};
{% if is_blockwise %}
            float4 unscaled[{{ summed }}] = {0};
{% endif %}
{% for part in range(quads) %}
            {
                const uint term = first_term + {{ 4 * part }};
{% for term in range(4 * part, 4 * part + 4) %}
                const float4 w{{ loop.index0 }} = {{ "weights[held][%d]" % term if widens_early else widened(term) }};
{% endfor %}
                {{ writer.unroll(d.rows_read) }}
                for (uint each = 0; each < {{ d.rows_read }}; ++each) {
                    const uint row = min(first_row + {{ row_read("each") }}, {{ rows - 1 }}u);
                    float4 x = {{ writer.read(source, 4, "row * %d + %s" % (matrix.depth, within("term"))) }};
{% if overhangs %}
                    if (term >= {{ matrix.depth }}) x = 0;
{% endif %}
{% if epsilon %}
                    squares[each] += dot(x, x);
{% endif %}
{% if gain %}
                    x *= gains[held][{{ part }}];
{% endif %}
{% set target = "unscaled" if is_blockwise else "sums" %}
{% if d.tensor_cores %}
                    mma_floats(w0, w1, x.lo, &{{ target }}[2 * each], &{{ target }}[2 * each + 1]);
                    mma_floats(w2, w3, x.hi, &{{ target }}[2 * each], &{{ target }}[2 * each + 1]);
{% else %}
{% for term in range(4) %}
                    {{ target }}[each] += x.s{{ term }} * w{{ term }};
{% endfor %}
{% endif %}
                }
            }
{% endfor %}
{% for each in range(summed) if is_blockwise %}
            sums[{{ each }}] += unscaled[{{ each }}] * scales[held];
{% endfor %}
{% if d.turns > d.ahead %}
            if (first_turn + {{ d.ahead }} < {{ d.turns }}) {{ fetch("first_turn + held + %d" % d.ahead) | indent(12) }}
{% endif %}
        }
    }
    #pragma unroll
    for (uint each = 0; each < {{ summed }}; ++each) {
        partial_sums[own_sum * {{ d.columns // 4 }} + ({{ row_summed("each") }}) * {{ d.channel_threads }} + channel_thread] =
            sums[each]{{ " * scales[0]" if matrix.scales and not is_blockwise }};
    }
{% if epsilon %}
    #pragma unroll
    for (uint each = 0; each < {{ d.rows_read }}; ++each) {
{% for bit in (1, 2) if d.tensor_cores %}
        squares[each] += from_lane_xor(squares[each], {{ bit }});
{% endfor %}
        if ({{ "channel_thread < 8 && thread % 4 == 0" if d.tensor_cores else "channel_thread == 0" }})
            columns[own_sum * {{ d.columns }} + {{ d.outputs }} + {{ row_read("each") }}] = squares[each];
    }
{% endif %}
}
barrier(CLK_LOCAL_MEM_FENCE);
{% if parts < d.partial_sums %}

if (thread < {{ parts * d.columns }} && thread % {{ d.columns }} < {{ d.outputs + (d.rows if epsilon else 0) }}) {
    float total = 0;
    {{ writer.unroll(16) }}
    for (uint turn = 0; turn < {{ ceil_div(d.partial_sums, parts) }}; ++turn) {
        const uint at = turn * {{ parts * d.columns }} + thread;
        if (at < {{ d.partial_sums * d.columns }}) total += columns[at];
    }
    columns[thread] = total;
}
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}

#pragma unroll 1
for (uint slot = thread; slot < {{ d.outputs }}; slot += {{ group_size }}) {
    const uint row = slot / {{ 4 * d.channel_threads }};
    const uint channel = block * {{ 4 * d.channel_threads }} + slot % {{ 4 * d.channel_threads }};
    float total = 0, squares = 0;
    {{ writer.unroll(16) }}
    for (uint part = 0; part < {{ parts }}; ++part) {
        total += columns[part * {{ d.columns }} + slot];
{% if epsilon %}
        squares += columns[part * {{ d.columns }} + {{ d.outputs }} + row];
{% endif %}
    }
{% if epsilon %}
    total *= rsqrt(squares * (1.0f / {{ matrix.depth }}) + {{ epsilon }});
{% endif %}
    if (channel < {{ matrix.rows }}{{ " && first_row + row < %d" % rows if rows % d.rows }}) {
        const uint i = (first_row + row) * {{ matrix.rows }} + channel;
        const float result = {{ finish }}(TENSORS, total, channel);
        {{ writer.store(1, "i") }}
    }
}
