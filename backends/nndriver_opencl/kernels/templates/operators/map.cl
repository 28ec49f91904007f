const uint i = item * {{ width }};
{{ writer.store(width, "i") }}
