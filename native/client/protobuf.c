#include "client/protobuf.h"

#include <stdlib.h>
#include <string.h>

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };
enum { MOST_VARINT_BYTES = 10 };

nnd_bytes nnd_text(const char *text) { return (nnd_bytes){(const uint8_t *)text, strlen(text)}; }

bool nnd_equal(nnd_bytes first, nnd_bytes second) {
    return first.size == second.size &&
           (!first.size || !memcmp(first.data, second.data, first.size));
}

nnd_bytes nnd_view(const nnd_buffer *buffer) { return (nnd_bytes){buffer->data, buffer->size}; }

void nnd_clear(nnd_buffer *buffer) {
    buffer->size = 0;
    buffer->has_failed = false;
}

void nnd_free(nnd_buffer *buffer) {
    free(buffer->data);
    *buffer = (nnd_buffer){0};
}

uint8_t *nnd_extend(nnd_buffer *buffer, size_t size) {
    if (size > SIZE_MAX / 4 - buffer->size) buffer->has_failed = true;
    if (buffer->has_failed) return NULL;
    size_t needed = buffer->size + size;
    if (needed > buffer->capacity || !buffer->data) {
        size_t capacity = needed + buffer->size + 256;
        uint8_t *data = realloc(buffer->data, capacity);
        if (!data) {
            buffer->has_failed = true;
            return NULL;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    buffer->size = needed;
    return buffer->data + needed - size;
}

void nnd_append(nnd_buffer *buffer, nnd_bytes bytes) {
    uint8_t *room = nnd_extend(buffer, bytes.size);
    if (room && bytes.size) memcpy(room, bytes.data, bytes.size);
}

static size_t encode_varint(uint64_t value, uint8_t *digits) {
    size_t count = 0;
    do {
        digits[count++] = (uint8_t)((value & 127) | (value > 127 ? 128 : 0));
    } while (value >>= 7);
    return count;
}

static void put_varint(nnd_buffer *buffer, uint64_t value) {
    uint8_t digits[MOST_VARINT_BYTES];
    nnd_append(buffer, (nnd_bytes){digits, encode_varint(value, digits)});
}

static void put_tag(nnd_buffer *buffer, uint32_t field, unsigned type) {
    put_varint(buffer, field << 3 | type);
}

void nnd_put_number(nnd_buffer *buffer, uint32_t field, uint64_t value) {
    put_tag(buffer, field, VARINT);
    put_varint(buffer, value);
}

void nnd_put_float(nnd_buffer *buffer, uint32_t field, float value) {
    uint8_t bytes[sizeof value];
    memcpy(bytes, &value, sizeof value);
    put_tag(buffer, field, FIXED32);
    nnd_append(buffer, (nnd_bytes){bytes, sizeof bytes});
}

void nnd_put_bytes(nnd_buffer *buffer, uint32_t field, nnd_bytes value) {
    put_tag(buffer, field, DELIMITED);
    put_varint(buffer, value.size);
    nnd_append(buffer, value);
}

void nnd_put_text(nnd_buffer *buffer, uint32_t field, const char *text) {
    nnd_put_bytes(buffer, field, nnd_text(text));
}

size_t nnd_begin(nnd_buffer *buffer, uint32_t field) {
    put_tag(buffer, field, DELIMITED);
    return buffer->size;
}

void nnd_end(nnd_buffer *buffer, size_t start) {
    uint8_t digits[MOST_VARINT_BYTES];
    size_t size = buffer->size - start, count = encode_varint(size, digits);
    if (!nnd_extend(buffer, count)) return;
    memmove(buffer->data + start + count, buffer->data + start, size);
    memcpy(buffer->data + start, digits, count);
}

static bool take(nnd_bytes *rest, uint64_t size, nnd_bytes *taken) {
    if (size > rest->size) return false;
    *taken = (nnd_bytes){rest->data, (size_t)size};
    *rest = (nnd_bytes){rest->data + size, rest->size - (size_t)size};
    return true;
}

static bool take_varint(nnd_bytes *rest, uint64_t *value) {
    nnd_bytes digit;
    *value = 0;
    for (int shift = 0; shift < 64 && take(rest, 1, &digit); shift += 7) {
        *value |= (uint64_t)(*digit.data & 127) << shift;
        if (*digit.data < 128) return true;
    }
    return false;
}

static bool take_value(nnd_bytes *rest, unsigned type, nnd_field *field) {
    uint64_t size;
    nnd_bytes bits;
    switch (type) {
    case VARINT:
        return take_varint(rest, &field->value);
    case DELIMITED:
        return take_varint(rest, &size) && take(rest, size, &field->content);
    case FIXED32:
    case FIXED64:
        if (!take(rest, type == FIXED32 ? 4 : 8, &bits)) return false;
        memcpy(&field->value, bits.data, bits.size);
        return true;
    default:
        return false;
    }
}

bool nnd_next(nnd_bytes *rest, nnd_field *field) {
    nnd_bytes after = *rest;
    uint64_t tag;
    if (!take_varint(&after, &tag) || tag > UINT32_MAX) return false;
    nnd_field found = {.number = (uint32_t)(tag >> 3)};
    if (!take_value(&after, tag & 7, &found)) return false;
    *rest = after;
    *field = found;
    return true;
}

bool nnd_next_of(nnd_bytes *rest, uint32_t number, nnd_field *field) {
    while (nnd_next(rest, field))
        if (field->number == number) return true;
    return false;
}

nnd_field nnd_find(nnd_bytes message, uint32_t number) {
    nnd_field last = {0}, field;
    while (nnd_next_of(&message, number, &field)) last = field;
    return last;
}

size_t nnd_find_numbers(nnd_bytes message, uint32_t number, uint64_t *values, size_t most) {
    size_t count = 0;
    for (nnd_field field; nnd_next_of(&message, number, &field);) {
        bool is_single = !field.content.data;
        for (; is_single || take_varint(&field.content, &field.value); is_single = false) {
            if (count < most) values[count] = field.value;
            count++;
        }
    }
    return count;
}
