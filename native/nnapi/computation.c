/* Computes an execution by its plan: one copy in, one ExecuteRequest, and one copy out. */
#include <stdlib.h>
#include <string.h>

#include "nnapi/execution.h"

enum { PLAN_EXECUTE = 1, PLAN_POOL_SIZE, PLAN_REGIONS, PLAN_TIMEOUT };
enum { REGION_OFFSET = 1, REGION_LENGTH, REGION_ELEMENT_SIZE };
enum { EXECUTE_SESSION = 7, EXECUTE_TIMEOUT = 8, EXECUTE_REQUEST = 11 };
enum { REQUEST_POOLS = 3, POOL_SHARED = 1 };
enum { EXECUTED_TIMING = 2, EXECUTED_SHAPES = 5 };
enum { SHAPE_EXTENTS = 1, SHAPE_IS_SUFFICIENT };
enum { TIMING_DEVICE = 1, TIMING_DRIVER };
enum { MOST_RANK = 64 };

struct ANeuralNetworksBurst {
    ANeuralNetworksCompilation *compilation;
    atomic_bool is_in_use;
};

typedef struct {
    size_t rank;
    uint64_t extents[MOST_RANK];
    bool is_sufficient;
} output_shape;

/* False if there is no such output. */
static bool read_shape(const nnd_buffer *response, int32_t index, output_shape *shape) {
    nnd_bytes rest = nnd_view(response);
    nnd_field field;
    for (int32_t position = 0; nnd_next_of(&rest, EXECUTED_SHAPES, &field); position++) {
        if (position != index) continue;
        shape->rank = nnd_find_numbers(field.content, SHAPE_EXTENTS, shape->extents, MOST_RANK);
        shape->is_sufficient = nnd_find(field.content, SHAPE_IS_SUFFICIENT).value;
        return shape->rank <= MOST_RANK;
    }
    return false;
}

static bool is_sufficient(const nnd_buffer *response) {
    nnd_bytes rest = nnd_view(response);
    for (nnd_field field; nnd_next_of(&rest, EXECUTED_SHAPES, &field);)
        if (!nnd_find(field.content, SHAPE_IS_SUFFICIENT).value) return false;
    return true;
}

/* The bytes that an output has filled, or UINT64_MAX if the response does not say. */
static uint64_t filled_length(const nnd_buffer *response, int32_t index, nnd_bytes region) {
    output_shape shape;
    if (!read_shape(response, index, &shape)) return UINT64_MAX;
    uint64_t length = nnd_find(region, REGION_ELEMENT_SIZE).value;
    for (size_t axis = 0; axis < shape.rank; axis++) length *= shape.extents[axis];
    return length;
}

/* The inputs into the pool, or the outputs out of it. */
static int copy_arguments(const ANeuralNetworksExecution *execution, const nnd_pool *pool,
                          bool are_inputs) {
    nnd_bytes regions = nnd_view(&execution->plan);
    for (size_t each = 0; each < execution->argument_count; each++) {
        const argument *given = &execution->arguments[each];
        nnd_field region;
        bool has_region = nnd_next_of(&regions, PLAN_REGIONS, &region);
        if (!given->data || given->is_input != are_inputs) continue;
        if (!has_region) return refuse(ANEURALNETWORKS_OP_FAILED, "the plan lacks an argument");
        uint64_t offset = nnd_find(region.content, REGION_OFFSET).value;
        uint64_t length = are_inputs
                              ? nnd_find(region.content, REGION_LENGTH).value
                              : filled_length(&execution->response, given->index, region.content);
        if (length > given->length || offset > pool->size || length > pool->size - offset)
            return refuse(ANEURALNETWORKS_OP_FAILED,
                          "the service's answer does not fit an argument");
        if (are_inputs) memcpy(pool->data + offset, given->data, length);
        else memcpy(given->data, pool->data + offset, length);
    }
    return ANEURALNETWORKS_NO_ERROR;
}

static int post(ANeuralNetworksExecution *execution, nnd_session *session, const nnd_pool *pool,
                int64_t timeout_ns) {
    nnd_buffer *request = &execution->request;
    nnd_clear(request);
    nnd_append(request, nnd_find(nnd_view(&execution->plan), PLAN_EXECUTE).content);
    nnd_put_text(request, EXECUTE_SESSION, nnd_session_name(session));
    if (timeout_ns != NO_TIMEOUT) nnd_put_number(request, EXECUTE_TIMEOUT, (uint64_t)timeout_ns);
    /* A message that comes twice is merged, so this pool follows those of the plan. */
    size_t outer = nnd_begin(request, EXECUTE_REQUEST), inner = nnd_begin(request, REQUEST_POOLS);
    nnd_put_text(request, POOL_SHARED, pool->handle);
    nnd_end(request, inner);
    nnd_end(request, outer);
    nnd_error error;
    if (!nnd_execute(session, request, &execution->response, &error)) return result_of(&error);
    return is_sufficient(&execution->response) ? ANEURALNETWORKS_NO_ERROR
                                               : ANEURALNETWORKS_OUTPUT_INSUFFICIENT_SIZE;
}

int64_t timeout_of(const ANeuralNetworksExecution *execution) {
    int64_t timeout_ns = (int64_t)nnd_find(nnd_view(&execution->plan), PLAN_TIMEOUT).value;
    return timeout_ns > 0 ? timeout_ns : NO_TIMEOUT;
}

int compute(ANeuralNetworksExecution *execution, int64_t timeout_ns) {
    connection *link = execution->compilation->own.link;
    uint64_t size = nnd_find(nnd_view(&execution->plan), PLAN_POOL_SIZE).value;
    staging_pool *staging;
    int result = borrow_pool(link, size < SIZE_MAX ? (size_t)size : SIZE_MAX, &staging);
    if (result) return result;
    result = copy_arguments(execution, &staging->pool, true);
    if (!result) result = post(execution, link->session, &staging->pool, timeout_ns);
    if (!result) result = copy_arguments(execution, &staging->pool, false);
    return_pool(link, staging);
    return result;
}

int ANeuralNetworksExecution_compute(ANeuralNetworksExecution *execution) {
    if (!execution) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int result = begin_computation(execution, false, false);
    if (result) return result;
    result = compute(execution, timeout_of(execution));
    end_computation(execution);
    return result;
}

/* Every computation already takes the quickest way, so a burst only has the NDK's rules. */
int ANeuralNetworksBurst_create(ANeuralNetworksCompilation *compilation,
                                ANeuralNetworksBurst **burst) {
    if (!compilation || !burst) return ANEURALNETWORKS_UNEXPECTED_NULL;
    *burst = NULL;
    int result = check_calls(&compilation->own, &compilation->plans, &(nnd_buffer){0}, NULL);
    if (result) return result;
    if (!(*burst = calloc(1, sizeof **burst))) return ANEURALNETWORKS_OUT_OF_MEMORY;
    compilation->references++;
    (*burst)->compilation = compilation;
    return ANEURALNETWORKS_NO_ERROR;
}

void ANeuralNetworksBurst_free(ANeuralNetworksBurst *burst) {
    if (burst) ANeuralNetworksCompilation_free(burst->compilation);
    free(burst);
}

int ANeuralNetworksExecution_burstCompute(ANeuralNetworksExecution *execution,
                                          ANeuralNetworksBurst *burst) {
    if (!execution || !burst) return ANEURALNETWORKS_UNEXPECTED_NULL;
    if (execution->compilation != burst->compilation)
        return refuse(ANEURALNETWORKS_BAD_DATA, "the burst is another compilation's");
    if (atomic_exchange(&burst->is_in_use, true))
        return refuse(ANEURALNETWORKS_BAD_STATE, "the burst is in use");
    int result = ANeuralNetworksExecution_compute(execution);
    burst->is_in_use = false;
    return result;
}

static int computed_shape(const ANeuralNetworksExecution *execution, int32_t index,
                          output_shape *shape) {
    if (execution->is_running || !execution->response.size)
        return refuse(ANEURALNETWORKS_BAD_STATE, "the execution has not been computed");
    if (!read_shape(&execution->response, index, shape))
        return refuse(ANEURALNETWORKS_BAD_DATA, "that output does not exist");
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksExecution_getOutputOperandRank(ANeuralNetworksExecution *execution,
                                                  int32_t index, uint32_t *rank) {
    if (!execution || !rank) return ANEURALNETWORKS_UNEXPECTED_NULL;
    output_shape shape = {0};
    int result = computed_shape(execution, index, &shape);
    if (result) return result;
    *rank = (uint32_t)shape.rank;
    return shape.is_sufficient ? result : ANEURALNETWORKS_OUTPUT_INSUFFICIENT_SIZE;
}

int ANeuralNetworksExecution_getOutputOperandDimensions(ANeuralNetworksExecution *execution,
                                                        int32_t index, uint32_t *dimensions) {
    if (!execution || !dimensions) return ANEURALNETWORKS_UNEXPECTED_NULL;
    output_shape shape = {0};
    int result = computed_shape(execution, index, &shape);
    if (result) return result;
    if (!shape.rank) return refuse(ANEURALNETWORKS_BAD_DATA, "a scalar has no dimensions");
    for (size_t axis = 0; axis < shape.rank; axis++)
        dimensions[axis] = (uint32_t)shape.extents[axis];
    return shape.is_sufficient ? result : ANEURALNETWORKS_OUTPUT_INSUFFICIENT_SIZE;
}

int ANeuralNetworksExecution_getDuration(const ANeuralNetworksExecution *execution, int32_t code,
                                         uint64_t *duration) {
    if (!execution || !duration) return ANEURALNETWORKS_UNEXPECTED_NULL;
    /* The service gets a run only once its dependencies are done, so fenced times are the same. */
    static const uint32_t FIELDS[] = {TIMING_DEVICE, TIMING_DRIVER, TIMING_DEVICE, TIMING_DRIVER};
    if (code < 0 || code > ANEURALNETWORKS_FENCED_DURATION_IN_DRIVER)
        return refuse(ANEURALNETWORKS_BAD_DATA, "unknown duration code");
    *duration = UINT64_MAX;
    nnd_bytes timing = {0};
    if (!execution->is_running)
        timing = nnd_find(nnd_view(&execution->response), EXECUTED_TIMING).content;
    if (!timing.data)
        return refuse(ANEURALNETWORKS_BAD_STATE, "no timed computation has succeeded");
    *duration = nnd_find(timing, FIELDS[code]).value;
    return ANEURALNETWORKS_NO_ERROR;
}
