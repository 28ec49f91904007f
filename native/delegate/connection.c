#include "delegate/connection.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

connection *new_connection(const char *address, bool half) {
    connection *self = calloc(1, sizeof *self);
    if (!self || !(self->address = strdup(address))) {
        free(self);
        return NULL;
    }
    self->half = half;
    self->references = 1;
    self->process = getpid();
    pthread_mutex_init(&self->lock, NULL);
    return self;
}

connection *retain_connection(connection *self) {
    self->references++;
    return self;
}

void release_connection(connection *self) {
    if (--self->references) return;
    lock_connection(self);
    end_session(self);
    unlock_connection(self);
    pthread_mutex_destroy(&self->lock);
    free(self->address);
    free(self);
}

static void take_over_from_parent(connection *self) {
    if (pthread_mutex_trylock(&self->lock)) {
        /* A thread that the child lacks was using the session, which may be half changed. */
        self->session = NULL;
        self->pool = (nnd_pool){0};
    }
    pthread_mutex_init(&self->lock, NULL);
    end_session(self);
}

void lock_connection(connection *self) {
    int own = getpid();
    for (int owner; (owner = self->process) != own;) {
        if (owner == -own) {
            sched_yield();
        } else if (atomic_compare_exchange_strong(&self->process, &owner, -own)) {
            take_over_from_parent(self);
            self->process = own;
        }
    }
    pthread_mutex_lock(&self->lock);
}

void unlock_connection(connection *self) { pthread_mutex_unlock(&self->lock); }

bool ensure_session(connection *self, nnd_error *error) {
    if (!self->session) self->session = nnd_connect(self->address, error);
    return self->session;
}

void end_session(connection *self) {
    nnd_close_pool(self->session, &self->pool);
    nnd_disconnect(self->session);
    self->session = NULL;
    self->epoch++;
}

bool ensure_pool(connection *self, size_t size, nnd_error *error) {
    if (self->pool.data && self->pool.size >= size) return true;
    nnd_close_pool(self->session, &self->pool);
    return nnd_open_pool(self->session, size + size / 2, &self->pool, error);
}

void release_handle(connection *self, const char *handle, uint64_t epoch) {
    if (*handle && self->session && epoch == self->epoch) nnd_release(self->session, handle);
}
