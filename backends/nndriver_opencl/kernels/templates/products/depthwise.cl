const uint image = {{ position[0] }}, row = {{ position[1] }};
const uint column = {{ position[2] }} * {{ columns }}, channel = {{ position[3] }} * {{ width }};
{{ kind }} results[{{ columns }}];
{{ tile }}(TENSORS, image, row, column, channel, results);
{{ writer.unroll(columns) }}
for (uint each = 0; each < {{ columns }}; ++each) {
    if (column + each < {{ shape[2] }}) {
        const uint i = ((image * {{ shape[1] }} + row) * {{ shape[2] }} + column + each) * {{ shape[3] }} + channel;
        const {{ kind }} result = results[each];
        {{ writer.store(width, "i") }}
    }
}
