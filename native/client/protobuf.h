/* Just enough of the Protocol Buffers wire format. Field numbers are those in protos/. */
#ifndef NND_PROTOBUF_H
#define NND_PROTOBUF_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Bytes that something else owns. */
typedef struct {
    const uint8_t *data;
    size_t size;
} nnd_bytes;

nnd_bytes nnd_text(const char *text);
bool nnd_equal(nnd_bytes first, nnd_bytes second);

/* Bytes that grow. It starts as {0}. Once memory runs out it ignores writes, and the client
 * refuses to send it, so a writer need not check each step. */
typedef struct {
    uint8_t *data;
    size_t size, capacity;
    bool has_failed;
} nnd_buffer;

nnd_bytes nnd_view(const nnd_buffer *buffer);
/* Empties it and keeps its memory. */
void nnd_clear(nnd_buffer *buffer);
void nnd_free(nnd_buffer *buffer);
/* Adds `size` bytes for the caller to fill. NULL if there is no memory. */
uint8_t *nnd_extend(nnd_buffer *buffer, size_t size);
void nnd_append(nnd_buffer *buffer, nnd_bytes bytes);

/* For bool, enum, and int or uint of any width. Repeat it for a repeated field. */
void nnd_put_number(nnd_buffer *buffer, uint32_t field, uint64_t value);
void nnd_put_float(nnd_buffer *buffer, uint32_t field, float value);
/* For bytes, a string, a serialized message, or packed floats. */
void nnd_put_bytes(nnd_buffer *buffer, uint32_t field, nnd_bytes value);
void nnd_put_text(nnd_buffer *buffer, uint32_t field, const char *text);
/* What is put between these two is a nested message. `nnd_end` takes what `nnd_begin` gave. */
size_t nnd_begin(nnd_buffer *buffer, uint32_t field);
void nnd_end(nnd_buffer *buffer, size_t start);

typedef struct {
    uint32_t number;
    /* An integer, or the bits of a float or double. */
    uint64_t value;
    /* Of bytes, a string, a message or a packed field. For any other, `data` is NULL. */
    nnd_bytes content;
} nnd_field;

/* Takes the next field off the front of a message. False at its end, and at a damaged field,
 * which stays in `rest`. */
bool nnd_next(nnd_bytes *rest, nnd_field *field);
/* Likewise, but passes over fields of other numbers. */
bool nnd_next_of(nnd_bytes *rest, uint32_t number, nnd_field *field);
/* The last field of that number. If there is none, it is all zeros, which is proto3's default. */
nnd_field nnd_find(nnd_bytes message, uint32_t number);
/* Reads up to `most` values of a repeated integer, packed or not. Gives how many there are. */
size_t nnd_find_numbers(nnd_bytes message, uint32_t number, uint64_t *values, size_t most);

#endif
