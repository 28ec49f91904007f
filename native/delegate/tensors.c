#include "delegate/tensors.h"

#include <stdlib.h>
#include <string.h>

enum { PREPARED_INPUTS = 2, PREPARED_OUTPUTS = 3, SHAPE_EXTENTS = 1 };
enum { BOUNDARY_INDEX = 1, BOUNDARY_SHAPE, BOUNDARY_TYPE, BOUNDARY_DTYPE };
enum { EXECUTE_HANDLE = 1, EXECUTE_INPUTS = 2, EXECUTE_SESSION = 7, EXECUTE_OUTPUT_PLACE = 10 };
enum { TENSOR_DTYPE = 1, TENSOR_SHAPE = 2, TENSOR_DATA = 3, TENSOR_PLACE = 6 };
enum { PLACE_POOL = 1, PLACE_OFFSET = 2, RESPONSE_OUTPUTS = 1 };

/* Walks the inputs or the outputs of a PreparePartitionResponse. */
typedef struct {
    nnd_bytes rest;
    uint32_t field;
    nnd_bytes message;
    TfLiteTensor *tensor;
} boundary;

static boundary boundary_of(const partition_model *model, uint32_t field) {
    return (boundary){.rest = nnd_view(&model->prepared), .field = field};
}

static bool next_tensor(boundary *each, const TfLiteContext *context) {
    nnd_field field;
    if (!nnd_next_of(&each->rest, each->field, &field)) return false;
    uint64_t index = nnd_find(field.content, BOUNDARY_INDEX).value;
    each->message = field.content;
    each->tensor = index < context->tensors_size ? &context->tensors[index] : NULL;
    return each->tensor;
}

static size_t aligned(size_t size) {
    return (size + NND_ALIGNMENT - 1) / NND_ALIGNMENT * NND_ALIGNMENT;
}

static size_t room_for(boundary each, const TfLiteContext *context) {
    size_t size = 0;
    while (next_tensor(&each, context)) size += aligned(each.tensor->bytes);
    return size;
}

static bool fail_at(const TfLiteTensor *tensor, const char *problem, nnd_error *error) {
    const char *name = tensor->name ? tensor->name : "";
    return nnd_fail(error, NND_GENERAL_FAILURE, "tensor '%.200s' %s", name, problem);
}

/* To the shape in a repeated field. */
static bool resize(TfLiteContext *context, TfLiteTensor *tensor, nnd_bytes message, uint32_t field,
                   nnd_error *error) {
    TfLiteIntArray *shape = find_array(message, field);
    if (shape && context->ResizeTensor(context, tensor, shape) == kTfLiteOk) return true;
    return fail_at(tensor, "cannot be resized", error);
}

bool declare_outputs(const partition_model *model, TfLiteContext *context, nnd_error *error) {
    for (boundary each = boundary_of(model, PREPARED_OUTPUTS); next_tensor(&each, context);) {
        TfLiteTensor *tensor = each.tensor;
        if (tensor->is_variable) continue;
        /* Files misstate the types of a custom operator's outputs, and kernels correct them. */
        tensor->type = (int)nnd_find(each.message, BOUNDARY_TYPE).value;
        nnd_bytes shape = nnd_find(each.message, BOUNDARY_SHAPE).content;
        /* A kernel that ran before delegation may have folded it, and others would read it early.
         */
        if (tensor->allocation_type == kTfLitePersistentRo)
            tensor->allocation_type = kTfLiteDynamic;
        if (!shape.data && tensor->allocation_type == kTfLiteArenaRw) {
            tensor->allocation_type = kTfLiteDynamic;
            tensor->data = NULL;
        }
        if (shape.data && !resize(context, tensor, shape, SHAPE_EXTENTS, error)) return false;
    }
    return true;
}

static void put_place(nnd_buffer *to, uint32_t field, const nnd_pool *pool, size_t offset) {
    size_t start = nnd_begin(to, field);
    nnd_put_text(to, PLACE_POOL, pool->handle);
    nnd_put_number(to, PLACE_OFFSET, offset);
    nnd_end(to, start);
}

/* The request is the same from run to run, so the client posts it as a repeat. */
static bool load_inputs(partition *self, const partition_model *model, const TfLiteContext *context,
                        nnd_error *error) {
    const connection *connection = self->graph->connection;
    nnd_buffer *to = &self->request;
    size_t offset = 0;
    nnd_clear(to);
    nnd_put_text(to, EXECUTE_HANDLE, model->handle);
    nnd_put_text(to, EXECUTE_SESSION, nnd_session_name(connection->session));
    for (boundary each = boundary_of(model, PREPARED_INPUTS); next_tensor(&each, context);) {
        const TfLiteTensor *tensor = each.tensor;
        if ((uint64_t)tensor->type != nnd_find(each.message, BOUNDARY_TYPE).value)
            return fail_at(tensor, "has changed its type", error);
        if (tensor->bytes && !tensor->data) return fail_at(tensor, "has no data", error);
        if (tensor->bytes) memcpy(connection->pool.data + offset, tensor->data, tensor->bytes);
        size_t start = nnd_begin(to, EXECUTE_INPUTS);
        nnd_put_bytes(to, TENSOR_DTYPE, nnd_find(each.message, BOUNDARY_DTYPE).content);
        put_array(to, TENSOR_SHAPE, tensor->dims);
        put_place(to, TENSOR_PLACE, &connection->pool, offset);
        nnd_end(to, start);
        offset += aligned(tensor->bytes);
    }
    put_place(to, EXECUTE_OUTPUT_PLACE, &connection->pool, offset);
    return true;
}

static bool has_shape(const TfLiteTensor *tensor, nnd_bytes output, nnd_error *error) {
    TfLiteIntArray *shape = find_array(output, TENSOR_SHAPE);
    const TfLiteIntArray *own = tensor->dims;
    bool is_equal = shape && shape->size == own->size &&
                    !memcmp(shape->data, own->data, (size_t)own->size * sizeof(int));
    free(shape);
    return is_equal || fail_at(tensor, "came back in another shape", error);
}

static bool store_output(TfLiteContext *context, TfLiteTensor *tensor, nnd_bytes output,
                         const nnd_pool *pool, nnd_error *error) {
    if (tensor->allocation_type == kTfLiteDynamic && !tensor->is_variable) {
        if (!resize(context, tensor, output, TENSOR_SHAPE, error)) return false;
    } else if (!has_shape(tensor, output, error)) {
        return false;
    }
    nnd_bytes content = nnd_find(output, TENSOR_DATA).content;
    nnd_bytes place = nnd_find(output, TENSOR_PLACE).content;
    uint64_t offset = nnd_find(place, PLACE_OFFSET).value;
    if (place.data && offset <= pool->size)
        content = (nnd_bytes){pool->data + offset, pool->size - (size_t)offset};
    if (!tensor->bytes) return true;
    if (content.size < tensor->bytes || !tensor->data)
        return fail_at(tensor, "does not fit its memory", error);
    memcpy(tensor->data, content.data, tensor->bytes);
    return true;
}

static bool store_outputs(partition *self, const partition_model *model, TfLiteContext *context,
                          nnd_error *error) {
    nnd_bytes rest = nnd_view(&self->response);
    for (boundary each = boundary_of(model, PREPARED_OUTPUTS); next_tensor(&each, context);) {
        nnd_field output;
        if (!nnd_next_of(&rest, RESPONSE_OUTPUTS, &output))
            return fail_at(each.tensor, "did not come back", error);
        if (!store_output(context, each.tensor, output.content, &self->graph->connection->pool,
                          error))
            return false;
    }
    return true;
}

bool run_model(partition *self, const partition_model *model, TfLiteContext *context,
               nnd_error *error) {
    connection *connection = self->graph->connection;
    if (!*model->handle) return true;
    /* A dynamic output still has its last size. One that outgrows the pool comes in the response.
     */
    size_t size = room_for(boundary_of(model, PREPARED_INPUTS), context) +
                  room_for(boundary_of(model, PREPARED_OUTPUTS), context);
    return ensure_pool(connection, size, error) && load_inputs(self, model, context, error) &&
           nnd_execute(connection->session, &self->request, &self->response, error) &&
           store_outputs(self, model, context, error);
}
