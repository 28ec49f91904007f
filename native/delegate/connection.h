/* A delegate's session and pool, which all its partitions share. It opens them again after a fork,
 * and after the service has restarted. */
#ifndef NND_CONNECTION_H
#define NND_CONNECTION_H

#include <pthread.h>
#include <stdatomic.h>

#include "client/client.h"

typedef struct {
    char *address;
    bool half;
    atomic_int references;
    /* The process that `lock` belongs to. Negative while a forked child is taking it over. */
    atomic_int process;
    pthread_mutex_t lock; /* For all that follows, and for the graphs and partitions that use it. */
    nnd_session *session;
    /* Counts sessions. A handle is valid only in the epoch in which it was given. */
    uint64_t epoch;
    nnd_pool pool;
} connection;

/* With one reference, and no session yet. NULL if there is no memory. */
connection *new_connection(const char *address, bool half);
connection *retain_connection(connection *self);
void release_connection(connection *self);

void lock_connection(connection *self);
void unlock_connection(connection *self);

/* These need the lock. */
bool ensure_session(connection *self, nnd_error *error);
void end_session(connection *self);
/* The pool may move, and lose its content. */
bool ensure_pool(connection *self, size_t size, nnd_error *error);
/* Frees a handle, unless its session has ended. */
void release_handle(connection *self, const char *handle, uint64_t epoch);

#endif
