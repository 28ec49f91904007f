/* The LiteRT external delegate: its entry points and its kernel. See docs/native.md. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "delegate/tensors.h"

/* LiteRT gives a kernel's `init` nothing of the delegate's own, but calls it on the same thread. */
static _Thread_local graph *graph_being_delegated;

static TfLiteStatus report(TfLiteContext *context, const nnd_error *error) {
    context->ReportError(context, "nndriver: %s", error->message);
    return kTfLiteError;
}

static void *init_kernel(TfLiteContext *context, const char *params, size_t length) {
    (void)length;
    graph *graph = graph_being_delegated;
    lock_connection(graph->connection);
    partition *self = new_partition(graph, context, (const TfLiteDelegateParams *)params);
    unlock_connection(graph->connection);
    if (self) retain_connection(graph->connection);
    return self;
}

static void free_kernel(TfLiteContext *context, void *kernel) {
    (void)context;
    partition *self = kernel;
    if (!self) return;
    connection *connection = self->graph->connection;
    lock_connection(connection);
    free_partition(self);
    unlock_connection(connection);
    release_connection(connection);
}

static bool prepare(partition *self, TfLiteContext *context, bool is_retry, nnd_error *error) {
    const partition_model *model = find_model(self, context, is_retry, error);
    return model && declare_outputs(model, context, error);
}

static bool invoke(partition *self, TfLiteContext *context, bool is_retry, nnd_error *error) {
    const partition_model *model = find_model(self, context, is_retry, error);
    if (!model || !run_model(self, model, context, error)) return false;
    /* Nothing was prepared between two runs, so the shapes have settled. */
    if (self->graph_uses == self->graph->uses) close_graph(self->graph);
    self->graph_uses = self->graph->uses;
    return true;
}

/* Says whether to try again, in a new session. That is safe because LiteRT holds all state. */
static bool has_lost_session(connection *connection, const nnd_error *error) {
    if (error->status != NND_DEVICE_UNAVAILABLE || !connection->session) return false;
    end_session(connection);
    return true;
}

typedef bool kernel_step(partition *self, TfLiteContext *context, bool is_retry, nnd_error *error);

static TfLiteStatus take_step(kernel_step *step, TfLiteContext *context, partition *self) {
    nnd_error error;
    if (!self) {
        nnd_fail_for_memory(&error);
        return report(context, &error);
    }
    connection *connection = self->graph->connection;
    lock_connection(connection);
    bool is_done = step(self, context, false, &error) ||
                   (has_lost_session(connection, &error) && step(self, context, true, &error));
    unlock_connection(connection);
    return is_done ? kTfLiteOk : report(context, &error);
}

static TfLiteStatus prepare_kernel(TfLiteContext *context, TfLiteNode *node) {
    return take_step(prepare, context, node->user_data);
}

static TfLiteStatus invoke_kernel(TfLiteContext *context, TfLiteNode *node) {
    return take_step(invoke, context, node->user_data);
}

static const TfLiteRegistration KERNEL = {
    .init = init_kernel,
    .free = free_kernel,
    .prepare = prepare_kernel,
    .invoke = invoke_kernel,
    .custom_name = "nndriver",
    .version = 1,
};

static TfLiteStatus delegate_subgraph(TfLiteContext *context, TfLiteDelegate *delegate) {
    connection *connection = delegate->data_;
    nnd_error error;
    lock_connection(connection);
    graph *graph = new_graph(connection, context, &error);
    if (!graph && has_lost_session(connection, &error))
        graph = new_graph(connection, context, &error);
    unlock_connection(connection);
    if (!graph) return report(context, &error);

    graph_being_delegated = graph;
    TfLiteStatus status =
        context->ReplaceNodeSubsetsWithDelegateKernels(context, KERNEL, graph->claimed, delegate);
    graph_being_delegated = NULL;
    lock_connection(connection);
    release_graph(graph);
    unlock_connection(connection);
    return status;
}

static bool read_flag(const char *text, bool *flag) {
    *flag = !strcasecmp(text, "true") || !strcmp(text, "1");
    return *flag || !strcasecmp(text, "false") || !strcmp(text, "0");
}

static connection *connect_with(const char *const *keys, const char *const *values, size_t count,
                                nnd_error *error) {
    const char *address = "";
    bool half = false;
    for (size_t each = 0; each < count; each++) {
        if (!strcmp(keys[each], "server")) {
            address = values[each];
        } else if (strcmp(keys[each], "half") || !read_flag(values[each], &half)) {
            nnd_fail(error, NND_INVALID_ARGUMENT,
                     "the options are server=ADDRESS and half=true or false, and not %.40s=%.40s",
                     keys[each], values[each]);
            return NULL;
        }
    }
    connection *connection = new_connection(address, half);
    if (!connection) {
        nnd_fail_for_memory(error);
    } else if (!ensure_session(connection, error)) {
        release_connection(connection);
        return NULL;
    }
    return connection;
}

NND_EXPORT TfLiteDelegate *tflite_plugin_create_delegate(const char *const *keys,
                                                         const char *const *values, size_t count,
                                                         void (*report_error)(const char *)) {
    nnd_error error;
    TfLiteDelegate *delegate = calloc(1, sizeof *delegate);
    if (!delegate) {
        nnd_fail_for_memory(&error);
    } else if ((delegate->data_ = connect_with(keys, values, count, &error))) {
        delegate->Prepare = delegate_subgraph;
        delegate->flags = kTfLiteDelegateFlagsAllowDynamicTensors;
        return delegate;
    }
    free(delegate);
    /* LiteRT's C++ loader passes no function, and says only that it failed. */
    if (report_error) report_error(error.message);
    else fprintf(stderr, "nndriver: %s\n", error.message);
    return NULL;
}

/* LiteRT's Python loader passes NULL after a failure to create. */
NND_EXPORT void tflite_plugin_destroy_delegate(TfLiteDelegate *delegate) {
    if (!delegate) return;
    release_connection(delegate->data_);
    free(delegate);
}
