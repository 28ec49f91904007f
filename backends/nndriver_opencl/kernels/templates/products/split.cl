{# Four floats as eight halves: each float's leading bits, and then what those leave of it. Both are
   scaled, so that the pair keeps 22 bits of a magnitude from 0.004 to 4 million, and below that is
   within 1e-9. #}
const float4 x = as_float4(bits) * (1.0f / {{ down }});
const int2 leading = to_half4(x);
return (int4)(leading, to_half4((x - from_half4(leading)) * {{ up }}));
