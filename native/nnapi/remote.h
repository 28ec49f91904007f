/* Objects that live in the service, and the calls of ndk.proto on them. */
#ifndef NND_NNAPI_REMOTE_H
#define NND_NNAPI_REMOTE_H

#include "nnapi/connection.h"
#include "nnapi/results.h"

/* The fields of NdkRequest.call. */
typedef enum {
    GET_DEVICE = 3,
    CREATE_MODEL,
    CREATE_DESCRIPTOR,
    COPY,
    ADD_OPERAND = 10,
    SET_VALUE,
    SET_CHANNEL_SCALES,
    ADD_OPERATION,
    IDENTIFY,
    RELAX,
    FINISH_MODEL,
    GET_SUPPORTED,
    CREATE_COMPILATION,
    CREATE_COMPILATION_FOR,
    SET_PREFERENCE,
    SET_PRIORITY,
    SET_TIMEOUT,
    SET_CACHING,
    FINISH_COMPILATION,
    GET_ALIGNMENT,
    CHECK_EXECUTION,
    ADD_ROLE = 30,
    SET_DIMENSIONS,
    FINISH_DESCRIPTOR,
    CREATE_MEMORY,
} ndk_call;

/* The fields of NdkResponse. */
enum {
    RESPONSE_WRONG_STATE = 1,
    RESPONSE_HANDLE,
    RESPONSE_DEVICE,
    RESPONSE_DATA,
    RESPONSE_ALIGNMENT,
    RESPONSE_PLAN,
};

typedef struct {
    connection *link;
    char handle[NND_HANDLE_BYTES];
} remote;

/* Makes a call on `target`, or on nothing if that is NULL. It frees `message`, which is the
 * call's argument and may be NULL. `response` may be NULL, and is otherwise the caller's to free.
 */
int ask(const remote *target, ndk_call call, nnd_buffer *message, nnd_buffer *response);
/* For a call whose argument is a number. */
int ask_with_number(const remote *target, ndk_call call, uint64_t number);
/* For a call that makes an object. */
int ask_to_create(const remote *target, ndk_call call, nnd_buffer *message, remote *created);
/* Takes one that is {0}. */
void release_remote(remote *object);

void put_numbers(nnd_buffer *message, uint32_t field, const uint32_t *numbers, size_t count);
/* An NdkPosition. */
void put_position(nnd_buffer *message, bool is_input, int64_t index);
/* An NdkOperandType. */
void put_operand_type(nnd_buffer *message, const ANeuralNetworksOperandType *type);
/* BAD_DATA unless there is a pointer exactly when there is a count. */
int check_counted(const void *pointer, size_t count);

#endif
