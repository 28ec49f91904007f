const int bits = 64 - clz(total);
const long fraction = (((total << 17) + (1L << (bits - 1))) >> bits) - 65536;
const long reciprocal = {{ writer.read(reciprocals, 1, "min(fraction, 65535L)") }};
return min((power * reciprocal + (1L << (bits - 2))) >> (bits - 1), 32767L);
