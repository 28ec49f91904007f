{# The body of FarmHash's 64-bit fingerprint of a key of `length` bytes, which is 5 or more.
   `word(start, size)` reads the key. #}
#define TURN(x, bits) rotate((ulong)(x), 64UL - (bits))
#define FOLD(x) ((x) ^ (x) >> 47)
#define MIX(a, b, factor) (FOLD(((b) ^ FOLD(((a) ^ (b)) * (factor))) * (factor)) * (factor))
const ulong k0 = 0xC3A5C85C97CB3127UL, k1 = 0xB492B66FBE98F273UL, k2 = 0x9AE16A3B2F90404FUL;
{% macro blend(names, a, b, c, d, salt) %}
const ulong {{ names[0] }} = TURN({{ a }} + {{ b }}, 43) + TURN({{ c }}, 30) + {{ d }};
const ulong {{ names[1] }} = {{ a }} + TURN({{ b }} + {{ salt }}, 18) + {{ c }};
{%- endmacro %}
{% macro absorb(state, offset, first, second) %}
{
    const ulong head = {{ first }} + {{ word("block + %d" % offset) }}, tail = {{ word("block + %d" % (offset + 24)) }};
    const ulong total = head + {{ word("block + %d" % (offset + 8)) }} + {{ word("block + %d" % (offset + 16)) }};
    {{ state }} = (ulong2)(total + tail, TURN({{ second }} + head + tail, 21) + TURN(total, 44) + head);
}
{%- endmacro %}
{% if length <= 64 %}
const ulong factor = k2 + {{ 2 * length }};
{% endif %}
{% if length < 8 %}
const ulong left = ({{ word(0, 4) }} << 3) + {{ length }}, right = {{ word(length - 4, 4) }};
return MIX(left, right, factor);
{% elif length <= 16 %}
const ulong first = {{ word(0) }} + k2, last = {{ word(length - 8) }};
const ulong left = TURN(last, 37) * factor + first, right = (TURN(first, 25) + last) * factor;
return MIX(left, right, factor);
{% elif length <= 64 %}
const ulong head = {{ word(0) }} * {{ "k1" if length <= 32 else "k2" }}, second = {{ word(8) }};
const ulong last = {{ word(length - 8) }} * factor;
{{ blend(["left", "right"], "head", "second", "last", word(length - 16) ~ " * k2", "k2") }}
const ulong digest = MIX(left, right, factor);
{% if length <= 32 %}
return digest;
{% else %}
const ulong third = {{ word(16) }} * factor, fourth = {{ word(24) }};
const ulong outer = (left + {{ word(length - 32) }}) * factor, inner = (digest + {{ word(length - 24) }}) * factor;
{{ blend(["low", "high"], "third", "fourth", "outer", "inner", "head") }}
return MIX(low, high, factor);
{% endif %}
{% else %}
ulong x = 81 * k2 + {{ word(0) }}, y = 81 * k1 + 113, z = FOLD(y * k2 + 113) * k2, factor = k1, weight = 1;
ulong2 v = 0, w = 0;
for (uint start = 0; start < {{ length }}; start += 64) {
    const uint block = min(start, {{ length - 64 }}u);  // The last overlaps the one before it.
    if (start + 64 >= {{ length }}) {
        factor += (z & 0xFF) << 1;
        weight = 9;
        w.s0 += {{ (length - 1) % 64 }};
        v.s0 += w.s0;
        w.s0 += v.s0;
    }
    const ulong early = (TURN(x + y + v.s0 + {{ word("block + 8") }}, 37) * factor) ^ (w.s1 * weight);
    y = TURN(y + v.s1 + {{ word("block + 48") }}, 42) * factor + v.s0 * weight + {{ word("block + 40") }};
    x = TURN(z + w.s0, 33) * factor;
    z = early;
    {{ absorb("v", 0, "v.s1 * factor", "z + w.s0") | indent(4) }}
    {{ absorb("w", 32, "x + w.s1", "y + " ~ word("block + 16")) | indent(4) }}
}
const ulong left = MIX(v.s0, w.s0, factor) + FOLD(y) * k0 + z, right = MIX(v.s1, w.s1, factor) + x;
return MIX(left, right, factor);
{% endif %}
