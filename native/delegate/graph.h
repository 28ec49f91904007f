/* The description of one of LiteRT's subgraphs, which its partitions share. See delegate.proto.
 * Each function needs the connection's lock. */
#ifndef NND_GRAPH_H
#define NND_GRAPH_H

#include "delegate/connection.h"
#include "delegate/litert.h"

typedef struct {
    connection *connection;
    int references;
    /* An OpenGraphRequest without its session, and its attachment, which lies in the model. */
    nnd_buffer description;
    nnd_bytes *constants;
    size_t constant_count;
    TfLiteIntArray *claimed;
    /* Empty unless the service has the graph now. */
    char handle[NND_HANDLE_BYTES];
    uint64_t epoch;
    /* How many times a partition has needed it. */
    uint64_t uses;
} graph;

/* Describes the subgraph, and asks which nodes to claim. It has one reference, or is NULL. */
graph *new_graph(connection *connection, TfLiteContext *context, nnd_error *error);
void release_graph(graph *self);
/* Sends it to the service, unless it is there. */
bool open_graph(graph *self, nnd_error *error);
/* Frees the service's copy of its constants. */
void close_graph(graph *self);

/* Puts a repeated field. `array` may be NULL. */
void put_array(nnd_buffer *buffer, uint32_t field, const TfLiteIntArray *array);
/* Reads a repeated field into an array for `free`. NULL if a value or the memory does not fit. */
TfLiteIntArray *find_array(nnd_bytes message, uint32_t field);

#endif
