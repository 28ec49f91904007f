const int mean = (int)(total * 1024 / {{ count }});
const int measured = (int)((squares * {{ 2**20 // count }} - (long)mean * mean) >> 20);
const int variance = measured > 0 ? measured : {{ least }};
const int centred = x * 1024 - mean;
if (variance <= 1) return centred;

{# Newton's steps to the inverse root in Q3.28, of the variance times a power of 4. #}
const int pairs = (clz(variance) - 3) >> 1;
const int scaled = pairs < 0 ? variance >> 2 : variance << 2 * pairs;
const int halved = scale_down(scaled >> 1, INT_MAX, -1);
int root = 1 << 28;
for (int round = 0; round < 5; ++round) {
    const int cube = scale_down(scale_down(root, root, 0), root, 0);
    const int lost = scale_down(halved, convert_int_sat(cube * 64L), 0);
    root = (scale_down(root, 3 << 27, 0) - lost) * 8;
}
root = scale_down(root, {{ (2**30.5) | round | int }}, 0);
return scale_down(centred, root << max(pairs - 11, 0), min(pairs - 11, 0));
