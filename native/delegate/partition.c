#include "delegate/partition.h"

#include <stdlib.h>
#include <string.h>

enum {
    PARTITION_SESSION = 1,
    PARTITION_GRAPH,
    PARTITION_CLAIMED,
    PARTITION_NODES,
    PARTITION_OUTPUTS,
    PARTITION_INPUTS,
    PARTITION_HALF,
    PARTITION_INTERRUPTED,
};
enum { PREPARED_HANDLE = 1, BOUNDARY_INDEX = 1, BOUNDARY_SHAPE = 2, SHAPE_EXTENTS = 1 };

partition *new_partition(graph *graph, const TfLiteContext *context,
                         const TfLiteDelegateParams *params) {
    const TfLiteIntArray *inputs = params->input_tensors;
    partition *self = calloc(1, sizeof *self);
    if (!self || !(self->inputs = calloc((size_t)inputs->size + 1, sizeof(int)))) {
        free(self);
        return NULL;
    }
    for (int each = 0; each < inputs->size; each++) {
        int index = inputs->data[each];
        if (index != kTfLiteOptionalTensor &&
            context->tensors[index].allocation_type != kTfLiteMmapRo)
            self->inputs[self->input_count++] = index;
    }
    put_array(&self->description, PARTITION_NODES, params->nodes_to_replace);
    put_array(&self->description, PARTITION_OUTPUTS, params->output_tensors);
    nnd_put_number(&self->description, PARTITION_HALF, graph->connection->half);
    self->graph = graph;
    graph->references++;
    return self;
}

static void forget_model(partition *self, partition_model *model) {
    release_handle(self->graph->connection, model->handle, model->epoch);
    nnd_free(&model->shapes);
    nnd_free(&model->prepared);
    *model = (partition_model){0};
}

void free_partition(partition *self) {
    for (int each = 0; each < KEPT_MODELS; each++) forget_model(self, &self->models[each]);
    release_graph(self->graph);
    nnd_free(&self->description);
    nnd_free(&self->shapes);
    nnd_free(&self->request);
    nnd_free(&self->response);
    free(self->inputs);
    free(self);
}

static void note_shapes(partition *self, const TfLiteContext *context) {
    nnd_buffer *to = &self->shapes;
    nnd_clear(to);
    for (int each = 0; each < self->input_count; each++) {
        size_t input = nnd_begin(to, PARTITION_INPUTS);
        nnd_put_number(to, BOUNDARY_INDEX, (uint64_t)self->inputs[each]);
        size_t shape = nnd_begin(to, BOUNDARY_SHAPE);
        put_array(to, SHAPE_EXTENTS, context->tensors[self->inputs[each]].dims);
        nnd_end(to, shape);
        nnd_end(to, input);
    }
}

static bool prepare_model(partition *self, partition_model *model, bool is_retry,
                          nnd_error *error) {
    const connection *connection = self->graph->connection;
    forget_model(self, model);
    nnd_append(&model->shapes, nnd_view(&self->shapes));
    if (model->shapes.has_failed || self->description.has_failed) return nnd_fail_for_memory(error);
    if (!open_graph(self->graph, error)) return false;

    nnd_buffer *request = &self->request;
    nnd_clear(request);
    nnd_put_text(request, PARTITION_SESSION, nnd_session_name(connection->session));
    nnd_put_text(request, PARTITION_GRAPH, self->graph->handle);
    put_array(request, PARTITION_CLAIMED, self->graph->claimed);
    nnd_append(request, nnd_view(&self->description));
    nnd_append(request, nnd_view(&self->shapes));
    nnd_put_number(request, PARTITION_INTERRUPTED, is_retry);
    if (!nnd_call(connection->session, "PreparePartition", request, NULL, 0, &model->prepared,
                  error))
        return false;
    nnd_bytes handle = nnd_find(nnd_view(&model->prepared), PREPARED_HANDLE).content;
    model->epoch = connection->epoch;
    return model->is_prepared = nnd_copy_handle(model->handle, handle, error);
}

static bool is_for_present_shapes(const partition *self, const partition_model *model) {
    return model->is_prepared && model->epoch == self->graph->connection->epoch &&
           nnd_equal(nnd_view(&model->shapes), nnd_view(&self->shapes));
}

const partition_model *find_model(partition *self, const TfLiteContext *context, bool is_retry,
                                  nnd_error *error) {
    if (!ensure_session(self->graph->connection, error)) return NULL;
    note_shapes(self, context);
    if (self->shapes.has_failed) {
        nnd_fail_for_memory(error);
        return NULL;
    }
    partition_model *models = self->models;
    size_t found = 0;
    while (found < KEPT_MODELS - 1 && !is_for_present_shapes(self, &models[found])) found++;
    if (found) {
        partition_model chosen = models[found];
        memmove(models + 1, models, found * sizeof *models);
        models[0] = chosen;
    }
    bool is_ready =
        is_for_present_shapes(self, models) || prepare_model(self, models, is_retry, error);
    return is_ready ? models : NULL;
}
