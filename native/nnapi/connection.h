/* The process's session with the service, which its objects share. */
#ifndef NND_NNAPI_CONNECTION_H
#define NND_NNAPI_CONNECTION_H

#include <pthread.h>
#include <stdatomic.h>

#include "client/client.h"
#include "nnapi/NeuralNetworks.h"

enum { MOST_POOLS = 32 };

/* Shared memory through which one computation at a time passes its tensors. */
typedef struct {
    nnd_pool pool;
    bool is_lent;
} staging_pool;

typedef struct {
    nnd_session *session;
    atomic_size_t references;
    pthread_mutex_t lock; /* For the pools. A forked child never takes it. */
    pthread_cond_t pool_returned;
    staging_pool pools[MOST_POOLS];
} connection;

/* Gives a reference to the current one. It connects anew after a fork, or once a call has found
 * the service gone. */
int open_connection(connection **opened);
connection *retain_connection(connection *link);
/* Takes NULL. */
void release_connection(connection *link);
/* DEAD_OBJECT if the service has gone, or in a forked child. */
int check_connection(const connection *link);

/* It waits while all are lent. The connection must have been checked. */
int borrow_pool(connection *link, size_t size, staging_pool **borrowed);
void return_pool(connection *link, staging_pool *borrowed);
void close_idle_pools(connection *link);

#endif
