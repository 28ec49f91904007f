/* The numbered fences are those of "One call" in docs/shared-memory.md. */
#include "client/slot.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { /* Offsets in a slot, in bytes. */
       CLIENT_COUNT = 0,
       CLIENT_LENGTH = 4,
       CLIENT_KIND = 8,
       CLIENT_ASLEEP = 128,
       SERVICE_COUNT = 256,
       SERVICE_LENGTH = 260,
       SERVICE_SPIN = 264,
       SERVICE_ASLEEP = 384,
       HEADER_BYTES = 4096,
};
enum { SHARE_SESSION = 1, SHARE_OPEN_SLOT = 3 };
enum { SPIN_NS = 1000000, MOST_SKIPS = 64 };

static uint32_t load(const nnd_slot *slot, int offset) {
    return atomic_load_explicit(slot->words + offset / 4, memory_order_relaxed);
}

static void store(nnd_slot *slot, int offset, uint32_t value) {
    atomic_store_explicit(slot->words + offset / 4, value, memory_order_relaxed);
}

static bool is_answered(const nnd_slot *slot) { return load(slot, SERVICE_COUNT) == slot->posted; }

static bool has_bytes(int descriptor, uint64_t size) {
    struct stat status;
    return !fstat(descriptor, &status) && (uint64_t)status.st_size >= size;
}

static bool map_header(nnd_slot *slot, nnd_error *error) {
    if (!has_bytes(slot->descriptor, HEADER_BYTES))
        return nnd_fail(error, NND_RESOURCE_EXHAUSTED_TRANSIENT, "a slot came with no memory");
    void *words = mmap(NULL, HEADER_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, slot->descriptor, 0);
    if (words == MAP_FAILED) return nnd_fail_with_errno(error, "map a slot");
    slot->words = words;
    return true;
}

/* With one core, a spin would only keep the service from running. */
static int64_t longest_spin_ns(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) > 1 ? SPIN_NS : 0;
}

nnd_slot *nnd_open_slot(const nnd_endpoint *endpoint, const char *session, nnd_error *error) {
    nnd_slot *slot = calloc(1, sizeof *slot);
    if (!slot) {
        nnd_fail_for_memory(error);
        return NULL;
    }
    nnd_buffer request = {0};
    nnd_put_text(&request, SHARE_SESSION, session);
    nnd_put_number(&request, SHARE_OPEN_SLOT, true);
    nnd_grant grant = {.descriptor = -1};
    slot->link = nnd_dial(endpoint, error);
    bool is_granted = slot->link >= 0 && nnd_share(slot->link, &request, -1, &grant, error);
    nnd_free(&request);
    slot->descriptor = grant.descriptor;
    slot->spin_ns = longest_spin_ns();
    if (is_granted && map_header(slot, error)) return slot;
    nnd_close_slot(slot);
    return NULL;
}

void nnd_close_slot(nnd_slot *slot) {
    if (slot->words) munmap((void *)slot->words, HEADER_BYTES);
    if (slot->descriptor >= 0) close(slot->descriptor);
    if (slot->link >= 0) close(slot->link);
    nnd_free(&slot->request);
    nnd_free(&slot->answer);
    free(slot);
}

bool nnd_write_at(int descriptor, nnd_bytes bytes, uint64_t offset, nnd_error *error) {
    for (size_t done = 0; done < bytes.size;) {
        ssize_t size =
            pwrite(descriptor, bytes.data + done, bytes.size - done, (off_t)(offset + done));
        if (size < 0 && errno != EINTR) return nnd_fail_with_errno(error, "write to shared memory");
        if (size > 0) done += (size_t)size;
    }
    return true;
}

static void post(nnd_slot *slot, nnd_kind kind, size_t length) {
    store(slot, CLIENT_LENGTH, (uint32_t)length);
    store(slot, CLIENT_KIND, kind);
    atomic_thread_fence(memory_order_release); /* 1: the data before the count. */
    store(slot, CLIENT_COUNT, ++slot->posted);
    atomic_thread_fence(memory_order_seq_cst); /* 2: the count before the peer's flag. */
    if (!load(slot, SERVICE_ASLEEP)) return;
    /* It cannot block. A full socket has bytes enough, and a closed one shows in the wait. */
    send(slot->link, ".", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Spins that keep failing become rarer, so a slow model costs little CPU. */
static bool spin(nnd_slot *slot) {
    if (slot->skips) {
        slot->skips--;
        return false;
    }
    for (int64_t end = now_ns() + slot->spin_ns; !is_answered(slot);) {
        if (now_ns() >= end) {
            slot->skips = slot->next_skips;
            if (slot->next_skips < MOST_SKIPS / 2) slot->next_skips = 2 * slot->next_skips + 1;
            return false;
        }
#if defined(__x86_64__) || defined(__i386__)
        __builtin_ia32_pause();
#endif
    }
    slot->next_skips = 0;
    return true;
}

/* It has no limit of its own: the service ends a worker that hangs, which closes the link. */
static bool sleep_until_answered(nnd_slot *slot, nnd_error *error) {
    store(slot, CLIENT_ASLEEP, 1);
    atomic_thread_fence(memory_order_seq_cst); /* 3: our flag before the peer's count. */
    while (!is_answered(slot)) {
        char byte;
        ssize_t size = recv(slot->link, &byte, 1, 0);
        bool is_open = size > 0 || (size < 0 && (errno == EINTR || errno == EAGAIN));
        if (!is_open && !is_answered(slot))
            return nnd_fail(error, NND_DEVICE_UNAVAILABLE, "the service has stopped");
    }
    store(slot, CLIENT_ASLEEP, 0);
    return true;
}

static bool take(nnd_slot *slot, nnd_error *error) {
    atomic_thread_fence(memory_order_acquire); /* 4: the count before the data. */
    size_t length = load(slot, SERVICE_LENGTH);
    if (!length) return true;
    if (!has_bytes(slot->descriptor, HEADER_BYTES + (uint64_t)length))
        return nnd_fail(error, NND_GENERAL_FAILURE, "an answer is longer than its slot");
    nnd_clear(&slot->answer);
    uint8_t *answer = nnd_extend(&slot->answer, length);
    if (!answer) return nnd_fail_for_memory(error);
    for (size_t done = 0; done < length;) {
        ssize_t size =
            pread(slot->descriptor, answer + done, length - done, (off_t)(HEADER_BYTES + done));
        if (size > 0) done += (size_t)size;
        else if (!size || errno != EINTR) return nnd_fail_with_errno(error, "read an answer");
    }
    return true;
}

bool nnd_exchange(nnd_slot *slot, nnd_kind kind, nnd_bytes message, int attachment,
                  nnd_error *error) {
    bool is_run = kind == NND_KIND_EXECUTE;
    bool is_repeat = is_run && nnd_equal(message, nnd_view(&slot->request));
    bool may_spin = is_run && load(slot, SERVICE_SPIN);
    if (!is_repeat) {
        nnd_clear(&slot->request);
        if (is_run) nnd_append(&slot->request, message);
        if (!nnd_write_at(slot->descriptor, message, HEADER_BYTES, error)) return false;
    }
    if (attachment >= 0 && !nnd_send_packet(slot->link, nnd_text("."), attachment, error))
        return false;
    post(slot, kind, is_repeat ? 0 : message.size);
    return ((may_spin && spin(slot)) || sleep_until_answered(slot, error)) && take(slot, error);
}
