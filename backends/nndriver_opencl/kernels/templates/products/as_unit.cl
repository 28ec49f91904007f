{% if layout.shape.bytewise %}to_bytes(values){{ " ^ (int)0x80808080" if sign_offset }}
{%- else %}{{ "to_half4(values)" if layout.tiling.tensor_cores else "values" }}{% endif %}