{% if layout.shape.bytewise %}to_bytes(values){{ " ^ (int)0x80808080" if sign_offset }}
{%- elif layout.shape.operands == "split" %}as_int4(values)
{%- else %}{{ "to_half4(values)" if layout.tiling.tensor_cores else "values" }}{% endif %}