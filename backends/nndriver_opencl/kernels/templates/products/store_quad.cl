{% for start in range(0, 4, width) %}
if (channel + {{ start }} < {{ channels }})
    {{ writer.store(width, "pixel * %d + channel + %d" % (channels, start), "values.s" ~ "0123"[start:start + width]) }}
{% endfor %}
