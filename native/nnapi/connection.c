#include "nnapi/connection.h"

#include <stdlib.h>

#include "nnapi/results.h"

static connection *current;
static pthread_mutex_t current_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_current(void) { pthread_mutex_lock(&current_lock); }
static void unlock_current(void) { pthread_mutex_unlock(&current_lock); }

/* A child could otherwise inherit the lock from a thread that it does not have. */
__attribute__((constructor)) static void hold_lock_across_forks(void) {
    pthread_atfork(lock_current, unlock_current, unlock_current);
}

static int connect_current(void) {
    connection *link = calloc(1, sizeof *link);
    if (!link) return ANEURALNETWORKS_OUT_OF_MEMORY;
    nnd_error error;
    if (!(link->session = nnd_connect(NULL, &error))) {
        free(link);
        return refuse(ANEURALNETWORKS_UNAVAILABLE_DEVICE, error.message);
    }
    link->references = 1;
    pthread_mutex_init(&link->lock, NULL);
    pthread_cond_init(&link->pool_returned, NULL);
    current = link;
    return ANEURALNETWORKS_NO_ERROR;
}

int open_connection(connection **opened) {
    lock_current();
    if (current && !nnd_is_usable(current->session, NULL)) {
        release_connection(current);
        current = NULL;
    }
    int result = current ? ANEURALNETWORKS_NO_ERROR : connect_current();
    *opened = current ? retain_connection(current) : NULL;
    unlock_current();
    return result;
}

connection *retain_connection(connection *link) {
    link->references++;
    return link;
}

void release_connection(connection *link) {
    if (!link || --link->references) return;
    for (size_t each = 0; each < MOST_POOLS; each++)
        nnd_close_pool(link->session, &link->pools[each].pool);
    nnd_disconnect(link->session);
    free(link);
}

int check_connection(const connection *link) {
    nnd_error error;
    return nnd_is_usable(link->session, &error) ? ANEURALNETWORKS_NO_ERROR : result_of(&error);
}

/* The smallest that is large enough, or else the largest. So a steady execution keeps its pool,
 * and its request stays the same. */
static staging_pool *choose_pool(connection *link, size_t size) {
    staging_pool *best = NULL;
    for (staging_pool *each = link->pools; each < link->pools + MOST_POOLS; each++) {
        if (each->is_lent) continue;
        size_t own = each->pool.size;
        if (!best ||
            (best->pool.size < size ? own > best->pool.size : own >= size && own < best->pool.size))
            best = each;
    }
    return best;
}

int borrow_pool(connection *link, size_t size, staging_pool **borrowed) {
    if (!size) size = 1;
    staging_pool *chosen;
    pthread_mutex_lock(&link->lock);
    while (!(chosen = choose_pool(link, size)))
        pthread_cond_wait(&link->pool_returned, &link->lock);
    chosen->is_lent = true;
    pthread_mutex_unlock(&link->lock);

    nnd_error error;
    if (chosen->pool.size < size) {
        nnd_close_pool(link->session, &chosen->pool);
        /* With room to spare, for sizes that vary. Pages that are never touched cost nothing. */
        if (!nnd_open_pool(link->session, size < SIZE_MAX / 2 ? size + size / 2 : size,
                           &chosen->pool, &error)) {
            return_pool(link, chosen);
            return result_of(&error);
        }
    }
    *borrowed = chosen;
    return ANEURALNETWORKS_NO_ERROR;
}

void return_pool(connection *link, staging_pool *borrowed) {
    pthread_mutex_lock(&link->lock);
    borrowed->is_lent = false;
    pthread_cond_signal(&link->pool_returned);
    pthread_mutex_unlock(&link->lock);
}

void close_idle_pools(connection *link) {
    if (!nnd_is_usable(link->session, NULL)) return;
    for (staging_pool *each = link->pools; each < link->pools + MOST_POOLS; each++) {
        nnd_pool idle = {0};
        pthread_mutex_lock(&link->lock);
        if (!each->is_lent) {
            idle = each->pool;
            each->pool = (nnd_pool){0};
        }
        pthread_mutex_unlock(&link->lock);
        nnd_close_pool(link->session, &idle);
    }
}
