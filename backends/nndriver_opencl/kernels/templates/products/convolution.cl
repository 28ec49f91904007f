{# A group computes `tiling.pixels` pixels by one block of channels. It gathers the pixels' rows
   into local memory, a chunk of the depth at a time; each thread multiplies its slice of them by
   its quads of channels, in registers; and the slices' sums meet in local memory. Weights, and
   the next chunk if it is only loaded, are fetched ahead of their use. A direct layout
   gathers nothing, and takes direct_steps.cl in place of the chunks. #}
{% set pixels, quads, ahead = tiling.pixels_per_thread, tiling.quads_per_thread, layout.steps_ahead %}
{% set all_turns, in_warp = layout.chunks * layout.turns, tiling.slices_in_a_warp %}
{% import "narrow_step.cl" as narrow_step with context %}
{% set weight_type = "uint4" if narrow else "float4" if shape.operands == "float" else "int4" %}
{% set held_loads = narrow_step.cells + (narrow.blocks > 1) + (narrow.zeros is not none) if narrow else layout.weight_loads %}
{% set multiplies = "true" if tiling.threads == group_size else "thread < " ~ tiling.threads %}
{% set quad_stride = 4 * tiling.channel_threads %}
{% macro load_weights(target, turn) %}
{
{% if narrow %}
    {{ narrow_step.load(target, "(%s) * %d + slice" % (turn, tiling.slices)) | trim | indent(4) }}
{% elif shape.packed and packing.is_common %}
{% set panel, sharers = packing.channel_threads, 4 if tiling.tensor_cores else 1 %}
{% set last_quad = packing.blocks * panel - 1 %}
    const uint step = ({{ turn }}) * {{ tiling.slices }} + slice;
{% for quad in range(quads) %}
{% set own = "block * %d + %d + channel_thread" % (tiling.channel_quads, quad * tiling.channel_threads) %}
    {
        const uint own = {{ "min(%s, %du)" % (own, last_quad) if layout.channel_blocks * tiling.channel_quads > last_quad + 1 else own }};
{% if all_turns * tiling.slices > packing.steps %}
        const uint row = step < {{ packing.steps }} ? own / {{ panel }} * {{ packing.steps }} + step : {{ packing.blocks * packing.steps }};
{% else %}
        const uint row = own / {{ panel }} * {{ packing.steps }} + step;
{% endif %}
        const __global {{ weight_type }}* from = (const __global {{ weight_type }}*){{ weight_source }}
            + (row * {{ layout.weight_loads * panel * sharers }} + own % {{ panel }} * {{ sharers }} + thread % {{ sharers }});
{% for load in range(layout.weight_loads) %}
        {{ target }}[{{ quad }}][{{ load }}] = from[{{ load * panel * sharers }}];
{% endfor %}
    }
{% endfor %}
{% elif shape.packed %}
{% set lanes = tiling.channel_threads * (4 if tiling.tensor_cores else 1) %}
    const uint step = (block * {{ all_turns }} + {{ turn }}) * {{ tiling.slices }} + slice;
    const __global {{ weight_type }}* from = (const __global {{ weight_type }}*){{ weight_source }}
        + (step * {{ quads * layout.weight_loads * lanes }} + thread % {{ lanes }});
{% for load in range(quads * layout.weight_loads) %}
    {{ target }}[{{ load // layout.weight_loads }}][{{ load % layout.weight_loads }}] = from[{{ load * lanes }}];
{% endfor %}
{% else %}
{% for offset in range(4) %}
    const {{ unit_type }} w{{ offset }} = {{ weight_source }}(
        TENSORS, batch * {{ channels }} + min(channel + {{ offset }}, {{ channels - 1 }}u), ({{ turn }}) * {{ tiling.slices }} + slice);
{% endfor %}
{% for load in range(layout.weight_loads) %}
{% set term = "" if shape.bytewise else ".s" ~ load %}
    {{ target }}[0][{{ load }}] = ({{ weight_type }})(w0{{ term }}, w1{{ term }}, w2{{ term }}, w3{{ term }});
{% endfor %}
{% endif %}
}
{%- endmacro %}
{% macro step_weights(step) %}
{% if narrow %}
{{ narrow_step.widen("weights[held]", step) }}
{% else %}
const {{ weight_type }} w[{{ quads }}][{{ layout.weight_loads }}] = {
{% for quad in range(quads) %}
    { {% for load in range(layout.weight_loads) %}weights[held][{{ quad }}][{{ load }}], {% endfor %}},
{% endfor %}
};
{% endif %}
{% endmacro %}
{% macro for_each_unit(statement, unroll) %}
{% set units = layout.chunk_units %}
{% set gatherers = layout.rows_per_gather // layout.run * units or group_size %}
{{ writer.unroll(unroll) }}
for (uint turn = 0; turn < {{ layout.gathers }}; ++turn) {
{% if layout.rows_per_gather %}
    const uint row = turn * {{ layout.rows_per_gather }} + thread / {{ units }} * {{ layout.run }}, unit = thread % {{ units }};
{% else %}
    const uint slot = turn * {{ group_size }} + thread, row = slot / {{ units }} * {{ layout.run }}, unit = slot % {{ units }};
{% endif %}
{% if layout.gathers * group_size * layout.run == tiling.pixels * units %}
    {{ statement }};
{% elif unroll == 1 %}
    if (thread >= {{ gatherers }} || row >= {{ tiling.pixels }}) break;
    {{ statement }};
{% else %}
    if (thread < {{ gatherers }} && row < {{ tiling.pixels }}) {{ statement }};
{% endif %}
}
{%- endmacro %}
{% macro gathered(chunk, target="") %}
{{ gather }}(TENSORS, min(first_pixel + row, last_pixel - {{ layout.run - 1 }}), {{ chunk }} * {{ layout.chunk_units }} + unit{{ target }})
{%- endmacro %}
{% set place = "rows[row * %d + unit]" % layout.row_units %}
{% macro into_tile(value) %}{{ place }} = {{ "%s(TENSORS, %s, exponents[row])" % (split, value) if split else value }}{{ " ^ (int)0x80808080" if flips_signs }}{% endmacro %}
{# On tensor cores, a lane loads the terms of another row than those that it sums. #}
{% macro row_of_terms() %}each * {{ tiling.pixel_threads }} + pixel_thread / 4 * 8 + thread % 32 / 4{% endmacro %}
{% macro row_of(each) %}
{% if tiling.tensor_cores %}({{ each }} / 2 * {{ tiling.pixel_threads }} + pixel_thread) * 2 + {{ each }} % 2
{%- else %}{{ each }} * {{ tiling.pixel_threads }} + pixel_thread{% endif %}
{% endmacro %}
const uint block = group % {{ layout.channel_blocks }};
const uint batch = {{ "group / " ~ layout.channel_blocks * layout.pixel_tiles if shape.batches > 1 else 0 }};
const uint first_pixel = batch * {{ shape.pixels }} + (group / {{ layout.channel_blocks }} - batch * {{ layout.pixel_tiles }}) * {{ tiling.pixels }};
const uint last_pixel = batch * {{ shape.pixels }} + {{ shape.pixels - 1 }};
{% if tiling.tensor_cores %}
const uint channel_thread = thread / 4 % {{ tiling.channel_threads }};
const uint pixel_thread = thread / {{ 4 * tiling.channel_threads * in_warp }} % {{ tiling.pixel_threads // 4 }} * 4 + thread % 4;
{% else %}
const uint channel_thread = thread % {{ tiling.channel_threads }};
const uint pixel_thread = thread / {{ tiling.channel_threads }} % {{ tiling.pixel_threads }};
{% endif %}
{% if in_warp > 1 %}
const uint slice = thread / {{ 8 * tiling.pixel_threads }} * 2 + thread / 16 % 2;
{% else %}
const uint slice = {{ "thread / " ~ tiling.channel_threads * tiling.pixel_threads if tiling.slices > 1 else 0 }};
{% endif %}
const uint first_channel = block * {{ 4 * tiling.channel_quads }}, channel = first_channel + channel_thread * 4;
__local {{ unit_type }}* rows = (__local {{ unit_type }}*)tile;

{{ sum_type }} sums[{{ pixels }}][{{ quads }}] = {0};
{% if weight_zero %}
int row_sums[{{ pixels }}] = {0};
{% endif %}
{% if input_zero %}
int4 weight_sums[{{ quads }}] = {0};
{% endif %}
{# A register that some thread never sets would stay reserved through every other stage. #}
{{ weight_type }} weights[{{ ahead }}][{{ quads }}][{{ held_loads }}] = {0};
{{ "WAIT_FOR_INPUTS;" if not shape.packed }}
if ({{ multiplies }}) {
    #pragma unroll
    for (uint held = 0; held < {{ ahead }}; ++held) {{ load_weights("weights[held]", "held") | indent(4) }}
}
{{ "WAIT_FOR_INPUTS;" if shape.packed }}
{% if layout.is_direct %}
{% include "direct_steps.cl" %}
{% else %}
{% if layout.gathers_ahead %}
{{ unit_type }} staged[{{ layout.gathers }}] = {0};
{{ for_each_unit("staged[turn] = " ~ gathered(0), layout.gathers) }}
{% endif %}
{% if split %}
{% include "row_exponents.cl" %}
{% endif %}

#pragma unroll 1
for (uint chunk = 0; chunk < {{ layout.chunks }}; ++chunk) {
{% if layout.gathers_ahead %}
    {{ for_each_unit(into_tile("staged[turn]"), layout.gathers) | indent(4) }}
    barrier(CLK_LOCAL_MEM_FENCE);
    if (chunk < {{ layout.chunks - 1 }}) {
        {{ for_each_unit("staged[turn] = " ~ gathered("(chunk + 1)"), layout.gathers) | indent(8) }}
    }
{% elif shape.longest_run %}
    {{ for_each_unit(gathered("chunk", ", &" ~ place), 1) | indent(4) }}
    barrier(CLK_LOCAL_MEM_FENCE);
{% else %}
    {{ for_each_unit(into_tile(gathered("chunk")), 8 if shape.stored_quads else 1 if shape.loads_per_quad > 4 else 2 if shape.persistent else 4) | indent(4) }}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
{% if prefetched %}
    if (chunk == {{ layout.chunks - 1 }}) {
{% filter indent(8, first=true) %}{% include "prefetch_epilogue.cl" %}{% endfilter %}
    }
{% endif %}
    if ({{ multiplies }}) {
        #pragma unroll {{ 2 if ahead == 1 and layout.turns % 2 == 0 and writer.hardware.is_gpu and not shape.persistent else 1 }}
        for (uint first_turn = 0; first_turn < {{ layout.turns }}; first_turn += {{ ahead }}) {
            #pragma unroll
            for (uint held = 0; held < {{ ahead }}; ++held) {
                const uint turn = first_turn + held, column = turn * {{ tiling.slices }} + slice;
                {{ step_weights("chunk * %d + column" % layout.chunk_steps) | trim | indent(16) }}
{% if all_turns > ahead %}
                {{ load_weights("weights[held]", "min(chunk * %d + turn + %d, %du)" % (layout.turns, ahead, all_turns - 1)) | indent(16) }}
{% endif %}
{% filter indent(16, first=true) %}{% include "multiply.cl" %}{% endfilter %}
            }
        }
    }
{% if layout.chunks > 1 or layout.pixels_per_round %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}
{% endif %}
{% if weight_zero or input_zero or split %}

#pragma unroll
for (uint each = 0; each < {{ pixels }}; ++each) {
{% for quad in range(quads) %}
{% if split %}
    sums[each][{{ quad }}] *= as_float((exponents[{{ row_of("each") }}] - 14) << 23);
{% endif %}
{% if weight_zero %}
    sums[each][{{ quad }}] -= SETTING({{ weight_zero }}) * row_sums[each];
{% endif %}
{% if input_zero %}
    sums[each][{{ quad }}] -= ({{ input_zero }}) * (weight_sums[{{ quad }}] - (slice == 0 ? {{ depth * weight_zero }} : 0));
{% endif %}
{% endfor %}
}
{% endif %}

{% if not layout.pixels_per_round %}
{% set together = [pixels, 8 // quads] | min %}
{{ writer.unroll(pixels) }}
for (uint first = 0; first < {{ pixels }}; first += {{ together }}) {
    if (!({{ multiplies }})) break;
    {{ output_type }} values[{{ together }}][{{ quads }}];
    {{ writer.unroll(together) }}
    for (uint each = first; each < first + {{ together }}; ++each) {
        const uint pixel = {{ "min(first_pixel + %s, last_pixel)" % row_of("each") if shape.pixels % tiling.pixels else "first_pixel + " ~ row_of("each") }};
{% for quad in range(quads) %}
        values[each - first][{{ quad }}] = {{ finish }}(TENSORS, pixel, channel + {{ quad * quad_stride }}, sums[each][{{ quad }}]);
{% endfor %}
    }
    {{ writer.unroll(together) }}
    for (uint each = first; each < first + {{ together }}; ++each) {
        const uint pixel = first_pixel + {{ row_of("each") }};
{% for quad in range(quads) %}
        {{ "if (pixel <= last_pixel) " if shape.pixels % tiling.pixels }}{{ store }}(TENSORS, pixel, channel + {{ quad * quad_stride }}, values[each - first][{{ quad }}]);
{% endfor %}
    }
}
{% else %}
{% set per_round = layout.pixels_per_round %}
{% set outputs = per_round * tiling.pixel_threads * tiling.channel_quads %}
{# On tensor cores, neighbouring lanes have rows whose sums would share banks. So each pair of rows
   keeps its quads in another order. #}
{% macro swizzled(slot, pair) %}{{ "(%s ^ %s %% 4 * 2)" % (slot, pair) if tiling.tensor_cores else slot }}{% endmacro %}
__local {{ sum_type }}* partial_sums = (__local {{ sum_type }}*)tile;
#pragma unroll 1
for (uint first = 0; first < {{ pixels }}; first += {{ per_round }}) {
    #pragma unroll
    for (uint each = 0; each < {{ pixels }}; ++each) {
        if ({{ multiplies }} && each / {{ per_round }} * {{ per_round }} == first) {
            const uint slot = slice * {{ outputs }} + ({{ row_of("each % " ~ per_round) }}) * {{ tiling.channel_quads }} + channel_thread;
{% for quad in range(quads) %}
            partial_sums[{{ swizzled("slot", "thread") }} + {{ quad * tiling.channel_threads }}] = sums[each][{{ quad }}];
{% endfor %}
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll 1
    for (uint slot = thread; slot < {{ outputs }}; slot += {{ group_size }}) {
        {{ sum_type }} total = 0;
        {{ writer.unroll(4) }}
        for (uint part = 0; part < {{ tiling.slices }}; ++part) total += partial_sums[part * {{ outputs }} + slot];
        const uint place = {{ swizzled("slot", "slot / %d" % (2 * tiling.channel_quads)) }};
        const uint pixel = first_pixel + first * {{ tiling.pixel_threads }} + place / {{ tiling.channel_quads }};
        const uint own = first_channel + place % {{ tiling.channel_quads }} * 4;
{% if pixels % per_round %}
        if (pixel >= first_pixel + {{ tiling.pixels }}) break;
{% endif %}
        if (pixel <= last_pixel) {{ store }}(TENSORS, pixel, own, {{ finish }}(TENSORS, pixel, own, total));
    }
{% if per_round < pixels %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}
{% endif %}
