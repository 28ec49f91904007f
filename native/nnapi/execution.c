/* The calls that set an execution up, and its start. Each joins its list, which is then checked. */
#include "nnapi/execution.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { EXECUTION_CALLS = 1 };
enum {
    CALL_SET_ARGUMENT = 1,
    CALL_SET_REUSABLE,
    CALL_ALLOW_PADDING,
    CALL_SET_MEASURE_TIMING,
    CALL_SET_TIMEOUT,
    CALL_SET_LOOP_TIMEOUT,
    CALL_START,
};
enum { ARGUMENT_POSITION = 1, ARGUMENT_TYPE, ARGUMENT_LENGTH, ARGUMENT_MEMORY };
enum { START_IS_FENCED = 1, START_HAS_DURATION };

static void take_back_calls(ANeuralNetworksExecution *execution, size_t accepted_size) {
    execution->calls.size = accepted_size;
    execution->calls.has_failed = false;
}

/* Takes the new call back if it is refused. */
static int check_new_call(ANeuralNetworksExecution *execution, size_t accepted_size,
                          nnd_buffer *plan) {
    ANeuralNetworksCompilation *compilation = execution->compilation;
    int result = check_calls(&compilation->own, &compilation->plans, &execution->calls, plan);
    if (result) take_back_calls(execution, accepted_size);
    return result;
}

int ANeuralNetworksExecution_create(ANeuralNetworksCompilation *compilation,
                                    ANeuralNetworksExecution **execution) {
    if (!compilation || !execution) return ANEURALNETWORKS_UNEXPECTED_NULL;
    *execution = NULL;
    int result = check_calls(&compilation->own, &compilation->plans, &(nnd_buffer){0}, NULL);
    if (result) return result;
    if (!(*execution = calloc(1, sizeof **execution))) return ANEURALNETWORKS_OUT_OF_MEMORY;
    compilation->references++;
    (*execution)->compilation = compilation;
    (*execution)->references = 1;
    return ANEURALNETWORKS_NO_ERROR;
}

void ANeuralNetworksExecution_free(ANeuralNetworksExecution *execution) {
    if (!execution || --execution->references) return;
    for (size_t each = 0; each < execution->argument_count; each++)
        ANeuralNetworksMemory_free(execution->arguments[each].memory);
    ANeuralNetworksCompilation_free(execution->compilation);
    nnd_free(&execution->calls);
    nnd_free(&execution->plan);
    nnd_free(&execution->request);
    nnd_free(&execution->response);
    free(execution->arguments);
    free(execution);
}

static void put_argument(nnd_buffer *calls, const argument *given,
                         const ANeuralNetworksOperandType *type) {
    size_t call = nnd_begin(calls, EXECUTION_CALLS), fields = nnd_begin(calls, CALL_SET_ARGUMENT);
    size_t part = nnd_begin(calls, ARGUMENT_POSITION);
    put_position(calls, given->is_input, given->index);
    nnd_end(calls, part);
    if (type) {
        part = nnd_begin(calls, ARGUMENT_TYPE);
        put_operand_type(calls, type);
        nnd_end(calls, part);
    }
    if (given->data) nnd_put_number(calls, ARGUMENT_LENGTH, given->length);
    else if (given->memory) nnd_put_text(calls, ARGUMENT_MEMORY, given->memory->buffer.handle);
    nnd_end(calls, fields);
    nnd_end(calls, call);
}

static int set_argument(ANeuralNetworksExecution *execution, argument given,
                        const ANeuralNetworksOperandType *type) {
    if (type && type->dimensionCount && !type->dimensions)
        return refuse(ANEURALNETWORKS_BAD_DATA, "the type's dimensions are NULL");
    size_t accepted_size = execution->calls.size, count = execution->argument_count;
    put_argument(&execution->calls, &given, type);
    int result = check_new_call(execution, accepted_size, NULL);
    if (result) return result;
    argument *arguments = realloc(execution->arguments, (count + 1) * sizeof given);
    if (!arguments) {
        take_back_calls(execution, accepted_size);
        return ANEURALNETWORKS_OUT_OF_MEMORY;
    }
    if (given.memory) given.memory->references++;
    arguments[count] = given;
    execution->arguments = arguments;
    execution->argument_count++;
    return ANEURALNETWORKS_NO_ERROR;
}

static int set_from_pointer(ANeuralNetworksExecution *execution, bool is_input, int32_t index,
                            const ANeuralNetworksOperandType *type, const void *buffer,
                            size_t length) {
    if (!execution || (!buffer && length)) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int result = check_counted(buffer, length);
    if (result) return result;
    return set_argument(execution, (argument){is_input, index, (uint8_t *)buffer, length, NULL},
                        type);
}

static int set_from_memory(ANeuralNetworksExecution *execution, bool is_input, int32_t index,
                           const ANeuralNetworksOperandType *type,
                           const ANeuralNetworksMemory *memory, size_t offset, size_t length) {
    if (!execution || !memory) return ANEURALNETWORKS_UNEXPECTED_NULL;
    argument given = {is_input, index, NULL, length, (ANeuralNetworksMemory *)memory};
    if (memory->data || offset || length) {
        int result = check_mapped(memory, offset, length, is_input ? PROT_READ : PROT_WRITE);
        if (result) return result;
        given.data = memory->data + offset;
    }
    return set_argument(execution, given, type);
}

int ANeuralNetworksExecution_setInput(ANeuralNetworksExecution *execution, int32_t index,
                                      const ANeuralNetworksOperandType *type, const void *buffer,
                                      size_t length) {
    return set_from_pointer(execution, true, index, type, buffer, length);
}

int ANeuralNetworksExecution_setOutput(ANeuralNetworksExecution *execution, int32_t index,
                                       const ANeuralNetworksOperandType *type, void *buffer,
                                       size_t length) {
    return set_from_pointer(execution, false, index, type, buffer, length);
}

int ANeuralNetworksExecution_setInputFromMemory(ANeuralNetworksExecution *execution, int32_t index,
                                                const ANeuralNetworksOperandType *type,
                                                const ANeuralNetworksMemory *memory, size_t offset,
                                                size_t length) {
    return set_from_memory(execution, true, index, type, memory, offset, length);
}

int ANeuralNetworksExecution_setOutputFromMemory(ANeuralNetworksExecution *execution, int32_t index,
                                                 const ANeuralNetworksOperandType *type,
                                                 const ANeuralNetworksMemory *memory, size_t offset,
                                                 size_t length) {
    return set_from_memory(execution, false, index, type, memory, offset, length);
}

static int set_number(ANeuralNetworksExecution *execution, uint32_t field, uint64_t number) {
    if (!execution) return ANEURALNETWORKS_UNEXPECTED_NULL;
    nnd_buffer *calls = &execution->calls;
    size_t accepted_size = calls->size, call = nnd_begin(calls, EXECUTION_CALLS);
    nnd_put_number(calls, field, number);
    nnd_end(calls, call);
    return check_new_call(execution, accepted_size, NULL);
}

int ANeuralNetworksExecution_setReusable(ANeuralNetworksExecution *execution, bool reusable) {
    return set_number(execution, CALL_SET_REUSABLE, reusable);
}

int ANeuralNetworksExecution_enableInputAndOutputPadding(ANeuralNetworksExecution *execution,
                                                         bool enable) {
    return set_number(execution, CALL_ALLOW_PADDING, enable);
}

int ANeuralNetworksExecution_setMeasureTiming(ANeuralNetworksExecution *execution, bool measure) {
    return set_number(execution, CALL_SET_MEASURE_TIMING, measure);
}

int ANeuralNetworksExecution_setTimeout(ANeuralNetworksExecution *execution, uint64_t duration) {
    return set_number(execution, CALL_SET_TIMEOUT, duration);
}

int ANeuralNetworksExecution_setLoopTimeout(ANeuralNetworksExecution *execution,
                                            uint64_t duration) {
    return set_number(execution, CALL_SET_LOOP_TIMEOUT, duration);
}

int begin_computation(ANeuralNetworksExecution *execution, bool is_fenced, bool has_duration) {
    if (atomic_exchange(&execution->is_running, true))
        return refuse(ANEURALNETWORKS_BAD_STATE, "the execution is running");
    nnd_buffer *calls = &execution->calls;
    size_t accepted_size = calls->size;
    size_t call = nnd_begin(calls, EXECUTION_CALLS), fields = nnd_begin(calls, CALL_START);
    nnd_put_number(calls, START_IS_FENCED, is_fenced);
    nnd_put_number(calls, START_HAS_DURATION, has_duration);
    nnd_end(calls, fields);
    nnd_end(calls, call);
    int result = check_new_call(execution, accepted_size, &execution->plan);
    if (result) {
        execution->is_running = false;
        return result;
    }
    /* A later start changes nothing, so the list need not grow with each. */
    if (execution->has_started) take_back_calls(execution, accepted_size);
    execution->has_started = true;
    execution->references++;
    nnd_clear(&execution->response);
    return ANEURALNETWORKS_NO_ERROR;
}

void end_computation(ANeuralNetworksExecution *execution) {
    execution->is_running = false;
    ANeuralNetworksExecution_free(execution);
}
