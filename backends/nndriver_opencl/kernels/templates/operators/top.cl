const uint item = group * {{ group_size }} + thread;
if (item < {{ items }}) {
    const uint own = item % {{ depth }}, start = item - own;
    const long key = {{ own_key }};
    uint place = 0;
    for (uint other = 0; other < {{ depth }} && place < {{ count }}; ++other) {
        const long other_key = {{ other_key }};
        place += other_key > key || (other_key == key && other < own);
    }
    if (place < {{ count }}) {
        const uint i = item / {{ depth }} * {{ count }} + place;
        const int result = own;
        {{ writer.store(1, "i") }}
    }
}
