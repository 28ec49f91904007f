{# One quad of a depthwise layer for a run of pixels in one row, which share most of their loads. #}
const uint channel = min(quad * 4, {{ depth - 4 }}u);
{{ kind }} results[{{ layout.run }}];
{{ tile }}(TENSORS, {{ position | join(", ") }}, channel, results);
{{ writer.unroll(layout.run) }}
for (uint each = 0; each < {{ layout.run }}; ++each) {
    const {{ kind }} result = results[each];
    const {{ value_type }} values = {{ value }};
    const {{ unit_type }} unit = {% include "as_unit.cl" %};
    target[each * {{ layout.row_units }}] = quad * 4 < {{ depth }} ? unit : ({{ unit_type }})0;
}
