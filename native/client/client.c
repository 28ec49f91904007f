/* A session, which lends its slots to the calls of any thread. */
#include "client/client.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/slot.h"

enum { SHARE_SESSION = 1, SHARE_OPEN_SESSION = 4, SHARE_SECRET = 5 };
enum { CALL_METHOD = 1, CALL_REQUEST = 2, CALL_ATTACHMENT_SIZE = 3 };
enum { REPLY_RESPONSE = 1, REPLY_FAILURE = 2, EXECUTE_FAILURE = 8, RELEASE_HANDLE = 1 };

/* They take 96 of a session's 256 descriptors in the service, and the rest are for pools. */
enum { MOST_SLOTS = 32 };

typedef struct {
    nnd_slot *slot; /* NULL until it is first needed. */
    bool is_lent;
    uint64_t last_use;
} slot_entry;

struct nnd_session {
    nnd_endpoint endpoint;
    char name[NND_HANDLE_BYTES];
    int link;
    pid_t process;
    atomic_bool is_lost;
    pthread_mutex_t lock; /* For all that follows. A forked child never takes it. */
    pthread_cond_t slot_returned;
    uint64_t uses;
    slot_entry entries[MOST_SLOTS];
};

static bool is_inherited(const nnd_session *session) { return session->process != getpid(); }

static bool open_session(nnd_session *session, nnd_error *error) {
    const char *token = secure_getenv("NNDRIVER_TOKEN");
    bool is_withheld = token && *token && !nnd_may_send_token(session->link, &session->endpoint);
    nnd_buffer request = {0};
    nnd_put_number(&request, SHARE_OPEN_SESSION, true);
    if (token && !is_withheld) nnd_put_text(&request, SHARE_SECRET, token);
    nnd_grant grant;
    nnd_error cause;
    bool is_open = nnd_share(session->link, &request, -1, &grant, &cause);
    nnd_free(&request);
    if (grant.descriptor >= 0) close(grant.descriptor);
    if (is_open) return nnd_copy_handle(session->name, nnd_text(grant.handle), error);
    if (cause.status != NND_INVALID_ARGUMENT)
        return nnd_fail(error, cause.status, "%s", cause.message);
    return nnd_fail(error, cause.status, "%s (%s)", cause.message,
                    is_withheld ? "NNDRIVER_TOKEN goes to another user's service only on unix:PATH"
                                : "set NNDRIVER_TOKEN");
}

nnd_session *nnd_connect(const char *address, nnd_error *error) {
    nnd_session *session = calloc(1, sizeof *session);
    if (!session) {
        nnd_fail_for_memory(error);
        return NULL;
    }
    session->process = getpid();
    pthread_mutex_init(&session->lock, NULL);
    pthread_cond_init(&session->slot_returned, NULL);
    session->link = nnd_find_service(address, &session->endpoint, error);
    if (session->link >= 0 && open_session(session, error)) return session;
    nnd_disconnect(session);
    return NULL;
}

void nnd_disconnect(nnd_session *session) {
    if (!session) return;
    bool is_own = !is_inherited(session);
    /* A slot that was lent at the time of a fork may have been half changed. */
    for (slot_entry *entry = session->entries; entry < session->entries + MOST_SLOTS; entry++)
        if (entry->slot && !entry->is_lent) nnd_close_slot(entry->slot);
    if (session->link >= 0) {
        if (is_own) shutdown(session->link, SHUT_RDWR); /* A child may have a copy of it. */
        close(session->link);
    }
    if (is_own) {
        pthread_cond_destroy(&session->slot_returned);
        pthread_mutex_destroy(&session->lock);
    }
    free(session);
}

const char *nnd_session_name(const nnd_session *session) { return session->name; }

bool nnd_is_usable(const nnd_session *session, nnd_error *error) {
    if (is_inherited(session))
        return nnd_fail(error, NND_DEVICE_UNAVAILABLE, "the session was opened before a fork");
    return !session->is_lost || nnd_fail(error, NND_DEVICE_UNAVAILABLE, "the service has stopped");
}

/* After any failure to reach the service. The next worker would only say "unknown session". */
static bool fail_if_lost(nnd_session *session, nnd_error *error) {
    struct pollfd link = {.fd = session->link, .events = POLLIN};
    if (poll(&link, 1, 0) > 0) session->is_lost = true;
    nnd_is_usable(session, error);
    return false;
}

/* Best is a slot that last carried this request, or for a Call, one that holds no request.
 * Next is one that is not open yet, and then the one that has been idle longest. */
static slot_entry *choose_entry(nnd_session *session, nnd_bytes request) {
    slot_entry *chosen = NULL;
    for (slot_entry *entry = session->entries; entry < session->entries + MOST_SLOTS; entry++) {
        if (entry->is_lent) continue;
        if (entry->slot && nnd_equal(request, nnd_view(&entry->slot->request))) return entry;
        if (!chosen || entry->last_use < chosen->last_use) chosen = entry;
    }
    return chosen;
}

static slot_entry *borrow_entry(nnd_session *session, nnd_bytes request) {
    slot_entry *entry;
    pthread_mutex_lock(&session->lock);
    while (!(entry = choose_entry(session, request)))
        pthread_cond_wait(&session->slot_returned, &session->lock);
    entry->is_lent = true;
    pthread_mutex_unlock(&session->lock);
    return entry;
}

static void return_entry(nnd_session *session, slot_entry *entry) {
    pthread_mutex_lock(&session->lock);
    entry->is_lent = false;
    entry->last_use = entry->slot ? ++session->uses : 0;
    pthread_cond_signal(&session->slot_returned);
    pthread_mutex_unlock(&session->lock);
}

static bool read_answer(nnd_kind kind, nnd_bytes answer, nnd_buffer *response, nnd_error *error) {
    bool is_call = kind == NND_KIND_CALL;
    if (!nnd_check_answer(answer, is_call ? REPLY_FAILURE : EXECUTE_FAILURE, error)) return false;
    nnd_clear(response);
    nnd_append(response, is_call ? nnd_find(answer, REPLY_RESPONSE).content : answer);
    return !response->has_failed || nnd_fail_for_memory(error);
}

static bool exchange(nnd_session *session, nnd_kind kind, const nnd_buffer *message, int attachment,
                     nnd_buffer *response, nnd_error *error) {
    if (!nnd_is_usable(session, error)) return false;
    if (message->has_failed) return nnd_fail_for_memory(error);
    if (!message->size || message->size > INT32_MAX)
        return nnd_fail(error, NND_INVALID_ARGUMENT, "a request must have 1 byte to 2 GiB");
    nnd_bytes request = {0};
    if (kind == NND_KIND_EXECUTE) request = nnd_view(message);
    slot_entry *entry = borrow_entry(session, request);
    if (!entry->slot) entry->slot = nnd_open_slot(&session->endpoint, session->name, error);
    if (entry->slot && !nnd_exchange(entry->slot, kind, nnd_view(message), attachment, error)) {
        shutdown(entry->slot->link, SHUT_RDWR);
        nnd_close_slot(entry->slot);
        entry->slot = NULL;
    }
    bool has_succeeded = entry->slot
                             ? read_answer(kind, nnd_view(&entry->slot->answer), response, error)
                             : fail_if_lost(session, error);
    return_entry(session, entry);
    return has_succeeded;
}

bool nnd_execute(nnd_session *session, const nnd_buffer *request, nnd_buffer *response,
                 nnd_error *error) {
    return exchange(session, NND_KIND_EXECUTE, request, -1, response, error);
}

/* This and the next two give a memfd, or -1. */
static int new_memfd(uint64_t size, nnd_error *error) {
    int memory = memfd_create("nndriver", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memory >= 0 && !ftruncate(memory, (off_t)size)) return memory;
    nnd_fail_with_errno(error, "make shared memory");
    if (memory >= 0) close(memory);
    return -1;
}

static int sealed(int memory, int seals, nnd_error *error) {
    if (memory < 0 || !fcntl(memory, F_ADD_SEALS, seals)) return memory;
    nnd_fail_with_errno(error, "seal shared memory");
    close(memory);
    return -1;
}

static int joined(const nnd_bytes *pieces, size_t count, uint64_t size, nnd_error *error) {
    int memory = new_memfd(size, error);
    uint64_t offset = 0;
    for (size_t each = 0; memory >= 0 && each < count; each++) {
        if (!nnd_write_at(memory, pieces[each], offset, error)) {
            close(memory);
            return -1;
        }
        offset += pieces[each].size;
    }
    return sealed(memory, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW, error);
}

bool nnd_call(nnd_session *session, const char *method, const nnd_buffer *request,
              const nnd_bytes *pieces, size_t piece_count, nnd_buffer *response, nnd_error *error) {
    if (!nnd_is_usable(session, error)) return false;
    if (request->has_failed) return nnd_fail_for_memory(error);
    uint64_t size = 0;
    for (size_t each = 0; each < piece_count; each++) size += pieces[each].size;
    int attachment = -1;
    if (size && (attachment = joined(pieces, piece_count, size, error)) < 0) return false;

    nnd_buffer call = {0};
    nnd_put_text(&call, CALL_METHOD, method);
    nnd_put_bytes(&call, CALL_REQUEST, nnd_view(request));
    if (size) nnd_put_number(&call, CALL_ATTACHMENT_SIZE, size);
    bool has_succeeded = exchange(session, NND_KIND_CALL, &call, attachment, response, error);
    nnd_free(&call);
    if (attachment >= 0) close(attachment);
    return has_succeeded;
}

void nnd_release(nnd_session *session, const char *handle) {
    nnd_buffer request = {0}, response = {0};
    nnd_put_text(&request, RELEASE_HANDLE, handle);
    nnd_call(session, "Release", &request, NULL, 0, &response, NULL);
    nnd_free(&request);
    nnd_free(&response);
}

static bool share_pool(nnd_session *session, int memory, nnd_pool *pool, nnd_error *error) {
    int link = nnd_dial(&session->endpoint, error);
    if (link < 0) return fail_if_lost(session, error);
    nnd_buffer request = {0};
    nnd_put_text(&request, SHARE_SESSION, session->name);
    nnd_grant grant;
    bool is_shared = nnd_share(link, &request, memory, &grant, error);
    nnd_free(&request);
    close(link);
    if (grant.descriptor >= 0) close(grant.descriptor);
    return is_shared ? nnd_copy_handle(pool->handle, nnd_text(grant.handle), error)
                     : fail_if_lost(session, error);
}

bool nnd_open_pool(nnd_session *session, size_t size, nnd_pool *pool, nnd_error *error) {
    *pool = (nnd_pool){0};
    if (!nnd_is_usable(session, error)) return false;
    if (!size) size = 1;
    int memory = sealed(new_memfd(size, error), F_SEAL_SHRINK, error);
    if (memory < 0) return false;
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    bool is_open = data == MAP_FAILED ? nnd_fail_with_errno(error, "map a pool")
                                      : share_pool(session, memory, pool, error);
    close(memory);
    if (is_open) {
        pool->data = data;
        pool->size = size;
    } else if (data != MAP_FAILED) {
        munmap(data, size);
    }
    return is_open;
}

void nnd_close_pool(nnd_session *session, nnd_pool *pool) {
    if (!pool->data) return;
    nnd_release(session, pool->handle);
    munmap(pool->data, pool->size);
    *pool = (nnd_pool){0};
}
