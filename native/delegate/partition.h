/* One of the groups of nodes that LiteRT hands to the delegate, and its models on the service.
 * Each function needs the connection's lock. */
#ifndef NND_PARTITION_H
#define NND_PARTITION_H

#include "delegate/graph.h"

/* So that a few shapes can take turns without being prepared again. */
enum { KEPT_MODELS = 4 };

typedef struct {
    /* The `inputs` of its PreparePartitionRequest, and the response. */
    nnd_buffer shapes, prepared;
    char handle[NND_HANDLE_BYTES];
    uint64_t epoch;
    bool is_prepared;
} partition_model;

typedef struct {
    graph *graph;
    /* The fields of a PreparePartitionRequest that never change. */
    nnd_buffer description;
    int *inputs;
    int input_count;
    /* The most recently used comes first. */
    partition_model models[KEPT_MODELS];
    /* `graph->uses` at its last run. */
    uint64_t graph_uses;
    /* Kept between runs, for their memory. */
    nnd_buffer shapes, request, response;
} partition;

/* NULL if there is no memory. */
partition *new_partition(graph *graph, const TfLiteContext *context,
                         const TfLiteDelegateParams *params);
void free_partition(partition *self);
/* The model for the inputs' present shapes, or NULL. `is_retry` says that the service has just
 * gone. */
const partition_model *find_model(partition *self, const TfLiteContext *context, bool is_retry,
                                  nnd_error *error);

#endif
