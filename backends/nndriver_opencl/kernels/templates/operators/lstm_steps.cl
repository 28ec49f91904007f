{# A work group takes one row of the batch through all its steps. #}
{% set gates = plan.gates %}
{% set columns = gates | length * units %}
{% macro for_each(name, count) %}for (uint {{ name }} = thread; {{ name }} < {{ count }}; {{ name }} += {{ group_size }}){% endmacro %}
{% macro scaled(value, multiplier, function="rescale") %}{{ function }}({{ value }}, {{ multiplier.mantissa }}, {{ multiplier.exponent }}){% endmacro %}
{% macro looked_up(table, value) %}{{ writer.read(table, 1, "%s + 32768" % value) }}{% endmacro %}
{% macro shifted(value, bits) %}scale_down({{ value }}, INT_MAX, {{ -bits }}){% endmacro %}
{% macro add_products(matrix, row, vector, offset=0) %}
{{ writer.unroll(8) }}
for (uint quad = 0; quad < {{ matrix.shape[0] }}; ++quad) {
    const int4 terms = {{ writer.read(matrix, 4, "(quad * %d + %s) * 4" % (matrix.shape[1], row)) }}
        * (convert_int4(vload4(quad, {{ vector }})) - ({{ offset }}));
    total += terms.s0 + terms.s1 + terms.s2 + terms.s3;
}
{%- endmacro %}
{% macro peep(gate) %}
{% if gate.peephole %}
{{ for_each("unit", units) }} {
    const int weight = {{ writer.read(peepholes, 1, "%d + unit" % (peepholed.index(gate.name) * units)) }};
    {{ gate.name }}_gate[unit] = convert_short_sat(add_sat((int){{ gate.name }}_gate[unit], {{ scaled("cell[unit] * weight", gate.peephole) }}));
}
{% endif %}
{%- endmacro %}
{% macro normalize(chosen) %}
{% if chosen[0].norm %}
{{ sync }};
{% for gate in chosen %}
if (thread == {{ loop.index0 % group_size }}) {
    long2 moments = 0;
    for (uint unit = 0; unit < {{ units }}; ++unit) moments += (long2)(1, {{ gate.name }}_gate[unit]) * (long){{ gate.name }}_gate[unit];
    totals[{{ loop.index0 }}] = moments;
}
{% endfor %}
{{ sync }};
{{ for_each("unit", units) }} {
{% for gate in chosen %}
{% set column = "%d + unit" % (gates.index(gate) * units) %}
    {
        const long2 moments = totals[{{ loop.index0 }}];
        const uint standard = {{ standardize }}(TENSORS, {{ gate.name }}_gate[unit], moments.s0, moments.s1, {{ gate.least_variance }});
        const int weighted = as_int(standard * {{ writer.read(norms, 1, column) }} + {{ writer.read(biases, 1, column) }});
        const int rounded = (weighted + (weighted > 0 ? 512L : -512L)) / 1024;
        {{ gate.name }}_gate[unit] = convert_short_sat({{ scaled("rounded", gate.norm) }});
    }
{% endfor %}
}
{% endif %}
{%- endmacro %}
{% macro put_output(index, steps) %}
hidden[{{ index }}] = results[step * {{ width }} + {{ index }}] = clamp(add_sat({{ steps }}, {{ plan.output_zero_point }}), {{ plan.output_range | join(", ") }});
{%- endmacro %}
__global short* const results = {{ writer.pointer(output) }} + group * {{ output.shape[1] }};
{{ space }} short* const hidden = {{ "values" if space == "__local" else "results + %d" % (steps * width + units) }};
{{ space }} short* const projected = hidden + {{ 4 * recurrent.shape[0] }};
{{ space }} short* const cell = projected + {{ 4 * ceil_div(units, 4) }};
{% for gate in gates %}
{{ space }} short* const {{ gate.name }}_gate = cell + {{ loop.index * units }};
{% endfor %}
{{ for_each("at", 4 * recurrent.shape[0]) }} hidden[at] = at < {{ width }} ? {{ writer.read(first_hidden, 1, "group * %d + at" % width) }} : 0;
{{ for_each("at", 4 * ceil_div(units, 4)) }} projected[at] = 0;
{{ for_each("unit", units) }} cell[unit] = {{ writer.read(first_cell, 1, "group * %d + unit" % units) }};
{{ sync }};

#pragma unroll 1
for (uint step = 0; step < {{ steps }}; ++step) {
    const uint row = {{ "step * %d + group" % output.shape[0] if plan.time_major else "group * %d + step" % steps }};
    {{ for_each("column", columns) }} {
        {{ sum_type }} total = 0;
        {{ add_products(recurrent, "column", "hidden", plan.state_zero_point) | indent(8) }}
        const {{ sum_type }} given = {{ writer.read(sums, 1, "row * %d + column" % columns) }};
        int2 parts = 0;
{% for gate in gates %}
        if (column / {{ units }} == {{ loop.index0 }})
            parts = (int2)({{ scaled("given", gate.input, scaler) }}, {{ scaled("total", gate.recurrent, scaler) }});
{% endfor %}
        {{ gates[0].name }}_gate[column] = convert_short_sat(add_sat((int)convert_short_sat(parts.s0), parts.s1));
    }
    {{ sync }};

    // From here to the next barrier, a thread touches only its own units.
{% for gate in gates[:-1] %}
    {{ peep(gate) | indent(4) }}
{% endfor %}
    {{ normalize(gates[:-1]) | indent(4) }}
    {{ for_each("unit", units) }} {
        const int forget = {{ looked_up(logistic, "forget_gate[unit]") }};
        const int admit = {{ looked_up(logistic, "input_gate[unit]") if gates | length == 4 else "32767 - forget" }};
        const int added = {{ shifted("admit * " ~ looked_up(gate_tanh, "cell_gate[unit]"), 30 + plan.cell_exponent) }};
        const int sum = {{ shifted("forget * cell[unit]", 15) }} + added;
        cell[unit] = {{ "clamp(sum, -%d, %d)" % (plan.cell_clip, plan.cell_clip) if plan.cell_clip else "convert_short_sat(sum)" }};
    }
    {{ peep(gates[-1]) | indent(4) }}
    {{ normalize(gates[-1:]) | indent(4) }}
    {{ for_each("unit", units) }} {
        const int product = {{ looked_up(logistic, "output_gate[unit]") }} * {{ looked_up(cell_tanh, "cell[unit]") }};
        const int bounded = clamp({{ scaled("product", plan.hidden) }}, {{ plan.hidden_range | join(", ") }});
        {{ "projected[unit] = bounded;" if plan.projection else put_output("unit", "bounded") }}
    }
    {{ sync }};
{% if plan.projection %}
    {{ for_each("at", width) }} {
        {{ sum_type }} total = {{ writer.read(projection_bias, 1, "at") }};
        {{ add_products(projection, "at", "projected") | indent(8) }}
        {{ put_output("at", scaled("total", plan.projection, scaler)) }}
    }
    {{ sync }};
{% endif %}
}
{{ for_each("unit", units) }} results[{{ steps * width }} + unit] = cell[unit];
