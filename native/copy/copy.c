/* Copies a large tensor on several cores, since one is slower than a GPU's bus. Python's threads
 * would each wait for its lock, and it has no stores that pass the caches. */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define EXPORTED __attribute__((visibility("default")))

enum { LINE = 64, MOST_PIECES = 1024, LEAST_PIECE = 256 << 10, LEAST_TRANSFER = 1536 << 10 };
enum { HELPER_SPIN_NS = 1000000, CALLER_SPIN_NS = 3000000 };

/* clEnqueueWriteBuffer, and where in a buffer the target's bytes belong. */
typedef struct {
    int (*write)(void *queue, void *buffer, unsigned blocks, size_t offset, size_t size,
                 const void *from, unsigned count, const void *events, void *event);
    void *queue, *buffer;
    size_t offset;
} Upload;

/* A word for each piece of a transfer, which is set to `number` once that piece is in place. */
typedef struct {
    _Atomic uint32_t *words;
    size_t stride, count;
    uint32_t number;
} Signals;

/* clEnqueueNDRangeKernel, and a kernel that fetches each piece of the target at its signal. */
typedef struct {
    int (*launch)(void *queue, void *kernel, unsigned rank, const size_t *offset,
                  const size_t *whole, const size_t *group, unsigned count, const void *events,
                  void *event);
    void *queue, *kernel;
    size_t whole, group, size, piece, helpers;
    char *target;
    const Signals *signals;
} Fetch;

typedef struct {
    char *target;
    const char *source;
    size_t size, piece;
    bool is_uploaded;
    Signals done;
    /* Pieces that no thread has taken. Only who gets one may read the rest. */
    _Alignas(2 * LINE) atomic_long left;
} Job;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* The first piece from that one on that is not in place. */
static size_t first_missing(const Signals *signals, size_t piece) {
    while (piece < signals->count &&
           atomic_load(signals->words + piece * signals->stride) == signals->number) {
        ++piece;
    }
    return piece;
}

/* The bus reads memory twice as fast if it is in no core's cache. */
static void copy_uncached(char *target, const char *source, size_t size) {
    size_t done = 0;
#ifdef __SSE2__
    if (size >= 2 * LINE) {
        done = -(uintptr_t)target % LINE;
        memcpy(target, source, done);
        for (; done + LINE <= size; done += LINE) {
            const __m128i *from = (const __m128i *)(source + done);
            __m128i *to = (__m128i *)(target + done);
            for (int part = 0; part < 4; ++part) {
                _mm_stream_si128(to + part, _mm_loadu_si128(from + part));
            }
        }
        _mm_sfence();
    }
#endif
    memcpy(target + done, source + done, size - done);
}

static size_t start_of(const Job *job, size_t piece) {
    return piece < job->done.count ? piece * job->piece : job->size;
}

/* False if none is left. Threads take pieces as they become free, since some start late. */
static bool copy_a_piece(Job *job) {
    const long left = atomic_fetch_sub(&job->left, 1);
    if (left <= 0) return false;
    const size_t piece = job->done.count - (size_t)left, start = start_of(job, piece);
    const size_t size = start_of(job, piece + 1) - start;
    if (job->is_uploaded) {
        copy_uncached(job->target + start, job->source + start, size);
    } else {
        memcpy(job->target + start, job->source + start, size);
    }
    atomic_store_explicit(job->done.words + piece * job->done.stride, job->done.number,
                          memory_order_release);
    return true;
}

/* The helpers stay, since starting threads would take as long as the copy. One caller at a time
 * has them. A helper may wake after its job is over, so that job is static. */
static atomic_flag are_helpers_taken = ATOMIC_FLAG_INIT;
static Job shared_job;
static sem_t wake_ups;
static int helpers;
/* Waking a helper takes as long as a small copy, so some spin while those come in quick turn. */
static atomic_int spinning, most_spinning;
static _Atomic int64_t spin_end_ns;

static void *help(void *unused) {
    for (;;) {
        sem_wait(&wake_ups);
        while (copy_a_piece(&shared_job)) continue;
        const bool spins = atomic_fetch_add(&spinning, 1) < atomic_load(&most_spinning);
        while (spins && now_ns() < atomic_load(&spin_end_ns)) {
            if (atomic_load(&shared_job.left) <= 0 || !copy_a_piece(&shared_job)) sched_yield();
        }
        atomic_fetch_sub(&spinning, 1);
    }
    return unused;
}

static void wake_helpers(int count) {
    pthread_t thread;
    while (helpers < count && pthread_create(&thread, NULL, help, NULL) == 0) ++helpers;
    for (int each = atomic_load(&spinning); each < count && each < helpers; ++each) {
        sem_post(&wake_ups);
    }
}

static void forget_helpers(void) {
    helpers = 0;
    atomic_store(&spinning, 0);
    sem_init(&wake_ups, 0, 0);
    atomic_store(&shared_job.left, 0);
    atomic_flag_clear(&are_helpers_taken);
}

__attribute__((constructor)) static void start(void) {
    forget_helpers();
    pthread_atfork(NULL, NULL, forget_helpers);
}

/* The shared job if the caller wants helpers and gets them, and else its own. */
static Job *begin(Job *own, bool wants_helpers) {
    Job *job = wants_helpers && !atomic_flag_test_and_set(&are_helpers_taken) ? &shared_job : own;
    job->target = own->target, job->source = own->source, job->size = own->size;
    job->piece = own->piece, job->is_uploaded = own->is_uploaded, job->done = own->done;
    atomic_store(&job->left, (long)job->done.count);
    return job;
}

static void end(const Job *job) {
    if (job == &shared_job) atomic_flag_clear(&are_helpers_taken);
}

static int enqueue(const Upload *upload, const Job *job, size_t first, size_t stop) {
    const size_t start = start_of(job, first), size = start_of(job, stop) - start;
    return upload->write(upload->queue, upload->buffer, false, upload->offset + start, size,
                         job->target + start, 0, NULL, NULL);
}

/* With an `upload`, the bus moves some pieces while others are copied. Gives OpenCL's status. */
EXPORTED int nndriver_copy(char *target, const char *source, size_t size, int threads,
                           const Upload *upload) {
    _Atomic uint32_t words[MOST_PIECES] = {0};
    const size_t piece = LEAST_PIECE * (size / LEAST_PIECE / MOST_PIECES + 1);
    const Signals done = {words, 1, (size + piece - 1) / piece, 1};
    Job own = {target, source, size, piece, upload != NULL, done, 0};
    Job *job = begin(&own, threads > 1);
    if (job != &own) wake_helpers(threads - 1);
    int status = 0;
    for (size_t sent = 0, ready = 0; sent < done.count;) {
        if (!copy_a_piece(job)) sched_yield(); /* A sleep would outlast the others' last pieces. */
        ready = first_missing(&done, ready);
        if (ready == done.count || (ready - sent) * piece >= LEAST_TRANSFER) {
            if (upload && !status) status = enqueue(upload, job, sent, ready);
            sent = ready;
        }
    }
    end(job);
    return status;
}

/* Helpers copy during the launch, and the caller while the kernel starts. Gives OpenCL's status. */
EXPORTED int nndriver_launch_and_copy(const Fetch *fetch, const char *source) {
    const int64_t start = now_ns();
    const bool follows_closely = start < atomic_exchange(&spin_end_ns, start + HELPER_SPIN_NS);
    Job own = {fetch->target, source, fetch->size, fetch->piece, true, *fetch->signals, 0};
    own.done.number += 1; /* The caller counts this launch afterwards. */
    Job *job = begin(&own, follows_closely && fetch->helpers);
    const int status = fetch->launch(fetch->queue, fetch->kernel, 1, NULL, &fetch->whole,
                                     &fetch->group, 0, NULL, NULL);
    while (copy_a_piece(job)) continue;
    for (size_t ready = 0; (ready = first_missing(&own.done, ready)) < own.done.count;) {
        sched_yield();
    }
    if (job != &own) { /* For the next copy. */
        atomic_store(&most_spinning, (int)fetch->helpers);
        wake_helpers((int)fetch->helpers);
    }
    end(job);
    return status;
}

/* False if the signals take so long that a blocking call of the driver costs little more. */
EXPORTED int nndriver_await(const Signals *signals) {
    const int64_t deadline = now_ns() + CALLER_SPIN_NS;
    for (size_t ready = 0; (ready = first_missing(signals, ready)) < signals->count;) {
        if (now_ns() > deadline) return false;
    }
    return true;
}
