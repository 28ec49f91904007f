/* Copies a large tensor on several cores, since one is slower than a GPU's bus. Python's threads
 * would each wait for its lock, and it has no stores that pass the caches. */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { LINE = 64, MOST_PIECES = 1024, LEAST_PIECE = 256 << 10, LEAST_TRANSFER = 1536 << 10 };

/* clEnqueueWriteBuffer, and where in a buffer the target's bytes belong. */
typedef struct {
    int (*write)(void *queue, void *buffer, unsigned blocks, size_t offset, size_t size,
                 const void *from, unsigned count, const void *events, void *event);
    void *queue, *buffer;
    size_t offset;
} Upload;

typedef struct {
    char *target;
    const char *source;
    size_t size, piece, pieces;
    bool is_uploaded;
    atomic_long left; /* Pieces that no thread has taken. Only who gets one may read the rest. */
    atomic_bool done[MOST_PIECES];
} Job;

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
    return piece < job->pieces ? piece * job->piece : job->size;
}

/* False if none is left. Threads take pieces as they become free, since some start late. */
static bool copy_a_piece(Job *job) {
    const long left = atomic_fetch_sub(&job->left, 1);
    if (left <= 0) return false;
    const size_t piece = job->pieces - (size_t)left, start = start_of(job, piece);
    const size_t size = start_of(job, piece + 1) - start;
    if (job->is_uploaded) {
        copy_uncached(job->target + start, job->source + start, size);
    } else {
        memcpy(job->target + start, job->source + start, size);
    }
    atomic_store(&job->done[piece], true);
    return true;
}

/* The helpers stay, since starting threads would take as long as the copy. One caller at a time
 * has them. A helper may wake after its job is over, so that job is static. */
static atomic_flag are_helpers_taken = ATOMIC_FLAG_INIT;
static Job shared_job;
static sem_t wake_ups;
static int helpers;

static void *help(void *unused) {
    for (;;) {
        sem_wait(&wake_ups);
        while (copy_a_piece(&shared_job)) continue;
    }
    return unused;
}

static void wake_helpers(int count) {
    pthread_t thread;
    while (helpers < count && pthread_create(&thread, NULL, help, NULL) == 0) ++helpers;
    for (int each = 0; each < count && each < helpers; ++each) sem_post(&wake_ups);
}

static void forget_helpers(void) {
    helpers = 0;
    sem_init(&wake_ups, 0, 0);
    atomic_store(&shared_job.left, 0);
    atomic_flag_clear(&are_helpers_taken);
}

__attribute__((constructor)) static void start(void) {
    forget_helpers();
    pthread_atfork(NULL, NULL, forget_helpers);
}

static int enqueue(const Upload *upload, const Job *job, size_t first, size_t end) {
    const size_t start = start_of(job, first), size = start_of(job, end) - start;
    return upload->write(upload->queue, upload->buffer, false, upload->offset + start, size,
                         job->target + start, 0, NULL, NULL);
}

/* With an `upload`, the bus moves some pieces while others are copied. Gives OpenCL's status. */
__attribute__((visibility("default"))) int nndriver_copy(char *target, const char *source,
                                                         size_t size, int threads,
                                                         const Upload *upload) {
    const bool has_helpers = threads > 1 && !atomic_flag_test_and_set(&are_helpers_taken);
    Job own = {0}, *job = has_helpers ? &shared_job : &own;
    job->target = target, job->source = source, job->size = size, job->is_uploaded = upload != NULL;
    job->piece = LEAST_PIECE * (size / LEAST_PIECE / MOST_PIECES + 1);
    job->pieces = (size + job->piece - 1) / job->piece;
    for (size_t piece = 0; piece < job->pieces; ++piece) atomic_store(&job->done[piece], false);
    atomic_store(&job->left, (long)job->pieces);
    if (has_helpers) wake_helpers(threads - 1);
    int status = 0;
    for (size_t sent = 0, ready = 0; sent < job->pieces;) {
        if (!copy_a_piece(job)) sched_yield(); /* A sleep would outlast the others' last pieces. */
        while (ready < job->pieces && atomic_load(&job->done[ready])) ++ready;
        if (ready == job->pieces || (ready - sent) * job->piece >= LEAST_TRANSFER) {
            if (upload && !status) status = enqueue(upload, job, sent, ready);
            sent = ready;
        }
    }
    if (has_helpers) atomic_flag_clear(&are_helpers_taken);
    return status;
}
