{# Four floats as eight halves: each float's leading bits, and then what those leave of it. The row
   is scaled by a power of two that brings its largest finite element to between 2^14 and 2^15. #}
const float4 x = as_float4(bits) * as_float((268 - exponent) << 23);
const int2 leading = to_half4(x);
return (int4)(leading, to_half4(select((float4)0, x - from_half4(leading), isfinite(x))));
