{# Fits a quadratic to the 3 by 3 patch around a heatmap's largest value, and takes its peak. #}
{% set _, side, _, channels = heatmaps.shape %}
{% macro height(pixel) %}{{ heatmaps.real("start + (%s) * %d" % (pixel, channels)) }}{% endmacro %}
const float4 box = {{ boxes.box("item / %d * 4" % channels) }};
if (!all(box.lo <= box.hi)) {{ fault(cause) }};
const uint start = item / {{ channels }} * {{ side * side * channels }} + item % {{ channels }};
long best = LONG_MIN;
for (uint pixel = 0; pixel < {{ side * side }}; ++pixel) best = max(best, upsample(sort_key({{ height("pixel") }}), ~pixel));
const int2 centre = (int2)(~(uint)best % {{ side }}, ~(uint)best / {{ side }});

float patch[3][3];
for (int y = 0; y < 3; ++y) {
    for (int x = 0; x < 3; ++x) {
        const int2 near = centre + (int2)(x - 1, y - 1);
        const int2 mirrored = min(max(near, -near), {{ 2 * side - 2 }} - near);
        patch[y][x] = {{ height("mirrored.s1 * %d + mirrored.s0" % side) }};
    }
}
const float2 slope = (float2)(patch[1][2] - patch[1][0], patch[2][1] - patch[0][1]) / 2;
const float xx = (patch[1][2] - patch[1][1]) + (patch[1][0] - patch[1][1]);
const float yy = (patch[2][1] - patch[1][1]) + (patch[0][1] - patch[1][1]);
const float xy = ((patch[2][2] - patch[2][0]) - (patch[0][2] - patch[0][0])) / 4;
const float determinant = xx * yy - xy * xy;
float2 offset = 0;
float score = patch[1][1];
if (fabs(determinant) >= {{ literal(tolerance) }} * (1 + xx * yy) && isfinite(determinant)) {
    offset = (xy * slope.s10 - (float2)(yy, xx) * slope) / determinant;
    offset /= fmax(fmax(fabs(offset.s0), fabs(offset.s1)) / {{ literal(furthest) }}, 1.0f);
    score += dot(slope + ((float2)(xx, yy) * offset + xy * offset.s10) / 2, offset);
}
const float2 place = box.lo + (offset + convert_float2(centre) + 0.5f) / {{ side }} * (box.hi - box.lo);
{{ put_row("item", "as_int(score)", "as_int(place.s0)", "as_int(place.s1)") }}
