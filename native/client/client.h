/* A client of a service on the same host, in C11 with only libc. See docs/shared-memory.md.
 *
 * Any thread may use a session, and many may at once. Nothing here raises SIGPIPE, or leaves a
 * descriptor open across exec. A function that fails fills in `error`, unless that is NULL.
 *
 * Once the service has gone, and in the child of a fork, every call fails at once with
 * NND_DEVICE_UNAVAILABLE. Close the session and its pools then, and connect again.
 */
#ifndef NND_CLIENT_H
#define NND_CLIENT_H

#include "client/error.h"
#include "client/protobuf.h"

/* Marks a library's API. Every other symbol is hidden. */
#define NND_EXPORT __attribute__((visibility("default")))

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors travel as little-endian");

enum { NND_HANDLE_BYTES = 128, NND_ALIGNMENT = 64 };

typedef struct nnd_session nnd_session;

/* `address` is as given to `serve --listen`. NULL or "" means NNDRIVER_SERVER, or else where a
 * service with no flags listens. A token comes from NNDRIVER_TOKEN. NULL if it fails. */
nnd_session *nnd_connect(const char *address, nnd_error *error);
/* The service frees all that the session owns. No other thread may be using it. Takes NULL. */
void nnd_disconnect(nnd_session *session);
/* For the `session` field of requests. */
const char *nnd_session_name(const nnd_session *session);
/* False in a forked child, and once a call has found the service gone. Check it before writing
 * to a pool, since a child shares its parent's pools. */
bool nnd_is_usable(const nnd_session *session, nnd_error *error);

/* Makes a `Call` of a method such as "Prepare", and replaces `response` with its serialized
 * response. If there are `pieces`, they are joined into the call's attachment. */
bool nnd_call(nnd_session *session, const char *method, const nnd_buffer *request,
              const nnd_bytes *pieces, size_t piece_count, nnd_buffer *response, nnd_error *error);
/* Posts an ExecuteRequest, and replaces `response` with the ExecuteResponse. A request that
 * equals a recent one is posted as a repeat, which the service need not parse. */
bool nnd_execute(nnd_session *session, const nnd_buffer *request, nnd_buffer *response,
                 nnd_error *error);
/* Frees what a handle names. A failure means that it is gone already. */
void nnd_release(nnd_session *session, const char *handle);

/* Memory for tensors, which the service maps too. It starts as zeros. */
typedef struct {
    uint8_t *data;
    size_t size;
    char handle[NND_HANDLE_BYTES];
} nnd_pool;

bool nnd_open_pool(nnd_session *session, size_t size, nnd_pool *pool, nnd_error *error);
/* Leaves it as {0}, and takes one that is. */
void nnd_close_pool(nnd_session *session, nnd_pool *pool);

/* Copies a handle out of a response, as a C string. */
bool nnd_copy_handle(char handle[NND_HANDLE_BYTES], nnd_bytes from, nnd_error *error);

#endif
