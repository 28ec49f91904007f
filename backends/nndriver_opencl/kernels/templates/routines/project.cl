{# A bit is the sign of the weighted sum of the hashes of its seed followed by each row. #}
{% set itemsize, columns = data.tensor.dtype.itemsize, data.size // data.shape[0] %}
{% set element = data("row * %d + (at - 4) / %d" % (columns, itemsize)) %}
{% set reading %}
ulong word = 0;
for (uint at = start; at < start + size; ++at) {
    const ulong bits = at < 4 ? seed : (ulong){{ to_bits }}({{ element }});
    word |= (bits >> 8 * (at < 4 ? at : (at - 4) % {{ itemsize }}) & 0xFF) << 8 * (at - start);
}
return word;
{% endset %}
{% set key = "uint seed, uint row" %}
{% set reader = writer.function("word", "ulong", key ~ ", uint start, uint size", reading, large=true) %}
{% macro word(start, size=8) %}{{ reader }}(TENSORS, seed, row, {{ start }}, {{ size }}){% endmacro %}
{% set hash = writer.function("hash", "ulong", key, writer.render("fingerprint", word=word, length=4 + columns * itemsize)) %}
#ifdef cl_khr_fp64
#define TOTAL double
#else
#define TOTAL float
#endif
uint signature = 0;
for (uint bit = 0; bit < {{ bits }}; ++bit) {
    const uint seed = as_uint((float){{ seeds("item * %d + bit" % bits) }});
    TOTAL total = 0;
    for (uint row = 0; row < {{ data.shape[0] }}; ++row)
        total += (TOTAL)as_long({{ hash }}(TENSORS, seed, row)){{ " * " ~ weights("row") if weights.size }};
    signature = signature << 1 | (total > 0);
}
{{ put("item", "as_int(signature + (uint)((ulong)item << %d))" % bits if offsets else "as_int(signature)") }}
