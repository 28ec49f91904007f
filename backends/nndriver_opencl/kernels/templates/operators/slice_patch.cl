// A run that has a fault or a stall must leave its variables as they were.
const long failed = *(volatile __global long*){{ fault }};
const uint i = item * {{ width }}, place = {{ place }};
const {{ kind }} value = {{ writer.read(update, width, "i") }};
if (!failed) {{ writer.store(width, "place", "value") }}
