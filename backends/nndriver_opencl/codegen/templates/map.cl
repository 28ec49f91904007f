const uint item = group * {{ group_size }} + thread;
if (item < {{ items }}) {
    const uint i = item * {{ width }};
    {{ writer.store(width, "i") }}
}
