{# Which queries and keys a group takes, and where its areas of local memory start. #}
{% set tiles = ceil_div(shape.queries, tile.rows) %}
const uint first_row = group % {{ tiles }} * {{ tile.rows }}, part = group / {{ tiles }} % {{ shape.parts }};
const uint head = group / {{ tiles * shape.parts }};
const uint part_start = part * {{ shape.part_keys }}, end = min(part_start + {{ shape.part_keys }}, {{ shape.keys }}u);
const uint lane = thread % {{ tile.lanes }}, row_thread = thread / {{ tile.lanes }};
const bool works = {{ "true" if tile.threads == group_size else "thread < " ~ tile.threads }};
__local float4* keys = (__local float4*)tile;
__local float4* values = keys + {{ tile.areas[0] }};
__local float4* exchanged = values + {{ tile.areas[1] }};
