{# From `code` and `anchor`, each a centre and a size, to `decoded`, which is two corners. #}
// LiteRT decodes in double precision.
#ifdef cl_khr_fp64
#define WIDE(x) convert_double2(x)
#else
#define WIDE(x) (x)
#endif
const float4 scales = (float4)({{ scales | join(", ") }});
const float2 centre = convert_float2(WIDE(code.lo) / WIDE(scales.lo) * WIDE(anchor.hi) + WIDE(anchor.lo));
const float2 reach = convert_float2(exp(WIDE(code.hi) / WIDE(scales.hi)) * WIDE(anchor.hi) / 2);
const float4 decoded = (float4)(centre - reach, centre + reach);
