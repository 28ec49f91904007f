/* ANeuralNetworksExecution: execution.c sets it up, computation.c runs it, event.c in a thread. */
#ifndef NND_NNAPI_EXECUTION_H
#define NND_NNAPI_EXECUTION_H

#include "nnapi/objects.h"

enum { NO_TIMEOUT = -1 };

/* An input or an output that has been set. */
typedef struct {
    bool is_input;
    int32_t index;
    /* The app's bytes. NULL if it is omitted, or lies in a buffer of the service. */
    uint8_t *data;
    size_t length;
    /* A reference, or NULL. */
    ANeuralNetworksMemory *memory;
} argument;

struct ANeuralNetworksExecution {
    ANeuralNetworksCompilation *compilation;
    atomic_size_t references;
    /* An NdkExecution: the calls that were accepted, up to the first start. */
    nnd_buffer calls;
    bool has_started;
    /* In the order that they were set. */
    argument *arguments;
    size_t argument_count;

    /* While it is set, all that follows belongs to the computation. */
    atomic_bool is_running;
    nnd_buffer plan, request;
    /* The ExecuteResponse of the last computation, if that has left one. */
    nnd_buffer response;
};

/* If it succeeds, `end_computation` must follow. The flags are those of NdkStart. */
int begin_computation(ANeuralNetworksExecution *execution, bool is_fenced, bool has_duration);
/* In nanoseconds, or NO_TIMEOUT. */
int64_t timeout_of(const ANeuralNetworksExecution *execution);
int compute(ANeuralNetworksExecution *execution, int64_t timeout_ns);
void end_computation(ANeuralNetworksExecution *execution);

#endif
