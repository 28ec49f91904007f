#include "delegate/graph.h"

#include <limits.h>
#include <stdlib.h>

enum { SIZES = 1, OPENED_HANDLE = 1, CLAIM_GRAPH = 1, CLAIMED_NODES = 1 };
enum { GRAPH_SESSION = 1, GRAPH_TENSORS, GRAPH_NODES, GRAPH_OUTPUTS };
enum { BLOCKS_SCALES = 1, BLOCKS_ZERO_POINTS, BLOCKS_SIZE };
enum { SPARSITY_ORDER = 1, SPARSITY_BLOCK_MAP, SPARSITY_DIMENSIONS };
enum { DIMENSION_FORMAT = 1, DIMENSION_DENSE_SIZE, DIMENSION_SEGMENTS, DIMENSION_INDICES };
enum {
    TENSOR_TYPE = 1,
    TENSOR_SHAPE,
    TENSOR_SHAPE_SIGNATURE,
    TENSOR_CONSTANT_SIZE,
    TENSOR_IS_VARIABLE,
    TENSOR_QUANTIZATION,
    TENSOR_SCALES,
    TENSOR_ZERO_POINTS,
    TENSOR_QUANTIZED_DIMENSION,
    TENSOR_SPARSITY,
    TENSOR_BLOCKS,
};
enum {
    NODE_INDEX = 1,
    NODE_BUILTIN_CODE,
    NODE_VERSION,
    NODE_INPUTS,
    NODE_OUTPUTS,
    NODE_INTERMEDIATES,
    NODE_OPTIONS,
    NODE_CUSTOM_NAME,
};

static void put_int(nnd_buffer *buffer, uint32_t field, int value) {
    nnd_put_number(buffer, field, (uint64_t)(int64_t)value);
}

void put_array(nnd_buffer *buffer, uint32_t field, const TfLiteIntArray *array) {
    for (int each = 0; array && each < array->size; each++)
        put_int(buffer, field, array->data[each]);
}

TfLiteIntArray *find_array(nnd_bytes message, uint32_t field) {
    size_t count = nnd_find_numbers(message, field, NULL, 0);
    uint64_t *values = calloc(count + 1, sizeof *values);
    TfLiteIntArray *array = malloc(sizeof *array + count * sizeof(int));
    bool fits = values && array;
    if (fits) array->size = (int)nnd_find_numbers(message, field, values, count);
    for (size_t each = 0; fits && each < count; each++) {
        fits = values[each] <= INT_MAX;
        array->data[each] = (int)values[each];
    }
    free(values);
    if (fits) return array;
    free(array);
    return NULL;
}

static void put_sparsity(nnd_buffer *to, const TfLiteSparsity *sparsity) {
    size_t start = nnd_begin(to, TENSOR_SPARSITY);
    put_array(to, SPARSITY_ORDER, sparsity->traversal_order);
    put_array(to, SPARSITY_BLOCK_MAP, sparsity->block_map);
    for (int each = 0; each < sparsity->dim_metadata_size; each++) {
        const TfLiteDimensionMetadata *dimension = &sparsity->dim_metadata[each];
        size_t inner = nnd_begin(to, SPARSITY_DIMENSIONS);
        put_int(to, DIMENSION_FORMAT, dimension->format);
        put_int(to, DIMENSION_DENSE_SIZE, dimension->dense_size);
        put_array(to, DIMENSION_SEGMENTS, dimension->array_segments);
        put_array(to, DIMENSION_INDICES, dimension->array_indices);
        nnd_end(to, inner);
    }
    nnd_end(to, start);
}

static void put_blocks(nnd_buffer *to, const TfLiteBlockwiseQuantization *blocks) {
    size_t start = nnd_begin(to, TENSOR_BLOCKS);
    put_int(to, BLOCKS_SCALES, blocks->scale);
    put_int(to, BLOCKS_ZERO_POINTS, blocks->zero_point);
    put_int(to, BLOCKS_SIZE, blocks->blocksize);
    nnd_end(to, start);
}

static void put_affine(nnd_buffer *to, const TfLiteAffineQuantization *affine) {
    if (!affine->scale) return;
    nnd_bytes scales = {(const uint8_t *)affine->scale->data, affine->scale->size * sizeof(float)};
    nnd_put_bytes(to, TENSOR_SCALES, scales);
    put_array(to, TENSOR_ZERO_POINTS, affine->zero_point);
    put_int(to, TENSOR_QUANTIZED_DIMENSION, affine->quantized_dimension);
}

static void put_tensor(graph *self, const TfLiteTensor *tensor) {
    nnd_buffer *to = &self->description;
    size_t start = nnd_begin(to, GRAPH_TENSORS);
    put_int(to, TENSOR_TYPE, tensor->type);
    put_array(to, TENSOR_SHAPE, tensor->dims);
    put_array(to, TENSOR_SHAPE_SIGNATURE, tensor->dims_signature);
    nnd_put_number(to, TENSOR_IS_VARIABLE, tensor->is_variable);
    put_int(to, TENSOR_QUANTIZATION, tensor->quantization.type);
    const void *params = tensor->quantization.params;
    if (params && tensor->quantization.type == kTfLiteAffineQuantization) put_affine(to, params);
    if (params && tensor->quantization.type == kTfLiteBlockwiseQuantization) put_blocks(to, params);
    if (tensor->sparsity) put_sparsity(to, tensor->sparsity);
    if (tensor->allocation_type == kTfLiteMmapRo) {
        nnd_bytes content = {tensor->data, tensor->data ? tensor->bytes : 0};
        self->constants[self->constant_count++] = content;
        nnd_put_number(to, TENSOR_CONSTANT_SIZE, content.size);
    }
    nnd_end(to, start);
}

static bool put_node(nnd_buffer *to, TfLiteContext *context, int index,
                     const TfLiteIntArray *sizes) {
    TfLiteNode *node;
    TfLiteRegistration *registration;
    if (context->GetNodeAndRegistration(context, index, &node, &registration)) return false;
    int code = registration->builtin_code;
    size_t start = nnd_begin(to, GRAPH_NODES);
    put_int(to, NODE_INDEX, index);
    put_int(to, NODE_BUILTIN_CODE, code);
    put_int(to, NODE_VERSION, registration->version);
    put_array(to, NODE_INPUTS, node->inputs);
    put_array(to, NODE_OUTPUTS, node->outputs);
    put_array(to, NODE_INTERMEDIATES, node->intermediates);
    nnd_bytes options = {node->builtin_data,
                         code >= 0 && code < sizes->size ? sizes->data[code] : 0};
    if (registration->custom_name) {
        nnd_put_text(to, NODE_CUSTOM_NAME, registration->custom_name);
        options = (nnd_bytes){node->custom_initial_data, (size_t)node->custom_initial_data_size};
    }
    if (options.data) nnd_put_bytes(to, NODE_OPTIONS, options);
    nnd_end(to, start);
    return true;
}

/* A context does not list its outputs, but they are those of a partition that has every node. */
static bool put_nodes_and_outputs(nnd_buffer *to, TfLiteContext *context,
                                  const TfLiteIntArray *sizes) {
    TfLiteIntArray *plan;
    TfLiteDelegateParams *partitions;
    int count;
    if (context->GetExecutionPlan(context, &plan)) return false;
    for (int each = 0; each < plan->size; each++)
        if (!put_node(to, context, plan->data[each], sizes)) return false;
    if (context->PreviewDelegatePartitioning(context, plan, &partitions, &count)) return false;
    for (int each = 0; each < count; each++)
        put_array(to, GRAPH_OUTPUTS, partitions[each].output_tensors);
    return true;
}

/* Makes a call whose response is one repeated field. */
static TfLiteIntArray *ask_for_array(graph *self, const char *method, const nnd_buffer *request,
                                     uint32_t field, nnd_error *error) {
    nnd_buffer response = {0};
    TfLiteIntArray *array = NULL;
    if (nnd_call(self->connection->session, method, request, NULL, 0, &response, error) &&
        !(array = find_array(nnd_view(&response), field)))
        nnd_fail_for_memory(error);
    nnd_free(&response);
    return array;
}

static bool describe(graph *self, TfLiteContext *context, nnd_error *error) {
    self->constants = calloc(context->tensors_size + 1, sizeof *self->constants);
    if (!self->constants) return nnd_fail_for_memory(error);
    TfLiteIntArray *sizes = ask_for_array(self, "GetOptionSizes", &(nnd_buffer){0}, SIZES, error);
    if (!sizes) return false;
    for (size_t each = 0; each < context->tensors_size; each++)
        put_tensor(self, &context->tensors[each]);
    bool is_whole = put_nodes_and_outputs(&self->description, context, sizes);
    free(sizes);
    if (!is_whole) return nnd_fail(error, NND_GENERAL_FAILURE, "LiteRT does not list its nodes");
    return !self->description.has_failed || nnd_fail_for_memory(error);
}

static bool claim_nodes(graph *self, nnd_error *error) {
    if (!open_graph(self, error)) return false;
    nnd_buffer request = {0};
    nnd_put_text(&request, CLAIM_GRAPH, self->handle);
    self->claimed = ask_for_array(self, "ClaimNodes", &request, CLAIMED_NODES, error);
    nnd_free(&request);
    close_graph(self); /* The application may never use this subgraph. */
    return self->claimed;
}

graph *new_graph(connection *connection, TfLiteContext *context, nnd_error *error) {
    graph *self = calloc(1, sizeof *self);
    if (!self) {
        nnd_fail_for_memory(error);
        return NULL;
    }
    self->connection = connection;
    self->references = 1;
    if (ensure_session(connection, error) && describe(self, context, error) &&
        claim_nodes(self, error))
        return self;
    release_graph(self);
    return NULL;
}

void release_graph(graph *self) {
    if (--self->references) return;
    close_graph(self);
    nnd_free(&self->description);
    free(self->constants);
    free(self->claimed);
    free(self);
}

bool open_graph(graph *self, nnd_error *error) {
    nnd_session *session = self->connection->session;
    self->uses++;
    if (*self->handle && self->epoch == self->connection->epoch) return true;
    *self->handle = 0;
    self->epoch = self->connection->epoch;
    nnd_buffer request = {0}, response = {0};
    nnd_put_text(&request, GRAPH_SESSION, nnd_session_name(session));
    nnd_append(&request, nnd_view(&self->description));
    bool is_open =
        nnd_call(session, "OpenGraph", &request, self->constants, self->constant_count, &response,
                 error) &&
        nnd_copy_handle(self->handle, nnd_find(nnd_view(&response), OPENED_HANDLE).content, error);
    nnd_free(&request);
    nnd_free(&response);
    return is_open;
}

void close_graph(graph *self) {
    release_handle(self->connection, self->handle, self->epoch);
    *self->handle = 0;
}
