/* The client's end of a slot, which carries one call at a time. Inside the client. */
#ifndef NND_SLOT_H
#define NND_SLOT_H

#include <stdatomic.h>

#include "client/socket.h"

typedef enum { NND_KIND_EXECUTE, NND_KIND_CALL } nnd_kind;

typedef struct {
    int link, descriptor;
    _Atomic uint32_t *words;
    uint32_t posted;
    /* The last ExecuteRequest, if that was the last message. */
    nnd_buffer request;
    nnd_buffer answer;
    /* How long a spin may last, and how many to leave out now and after the next that fails. */
    int64_t spin_ns;
    unsigned skips, next_skips;
} nnd_slot;

/* NULL if it fails. */
nnd_slot *nnd_open_slot(const nnd_endpoint *endpoint, const char *session, nnd_error *error);
/* Closes only this process's descriptors, so a forked child may call it. */
void nnd_close_slot(nnd_slot *slot);
/* Posts a message, and waits until `slot->answer` has its answer. `attachment` is a sealed memfd,
 * or -1. After a failure the slot can only be closed. */
bool nnd_exchange(nnd_slot *slot, nnd_kind kind, nnd_bytes message, int attachment,
                  nnd_error *error);
/* Writes all of the bytes to a file. */
bool nnd_write_at(int descriptor, nnd_bytes bytes, uint64_t offset, nnd_error *error);

#endif
