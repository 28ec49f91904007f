#include "nnapi/remote.h"

enum { REQUEST_SESSION = 1, REQUEST_HANDLE };
enum { POSITION_IS_INPUT = 1, POSITION_INDEX };
enum { TYPE_CODE = 1, TYPE_DIMENSIONS, TYPE_SCALE, TYPE_ZERO_POINT };

static bool send_request(const connection *link, nnd_buffer *request, nnd_buffer *response,
                         nnd_error *error) {
    nnd_put_text(request, REQUEST_SESSION, nnd_session_name(link->session));
    return nnd_call(link->session, "Ndk", request, NULL, 0, response, error);
}

/* Gives a reference to the connection that was used, if there is one. */
static int exchange(const remote *target, nnd_buffer *request, nnd_buffer *response,
                    connection **used) {
    nnd_error error;
    int result = ANEURALNETWORKS_NO_ERROR;
    if (target) {
        nnd_put_text(request, REQUEST_HANDLE, target->handle);
        *used = retain_connection(target->link);
    } else if ((result = open_connection(used))) {
        return result;
    }
    bool is_answered = send_request(*used, request, response, &error);
    if (!is_answered && !target && !nnd_is_usable((*used)->session, NULL)) {
        /* The service went away while nothing was using it. Another may have started since. */
        release_connection(*used);
        if ((result = open_connection(used))) return result;
        is_answered = send_request(*used, request, response, &error);
    }
    if (!is_answered) return result_of(&error);
    nnd_bytes cause = nnd_find(nnd_view(response), RESPONSE_WRONG_STATE).content;
    if (!cause.size) return ANEURALNETWORKS_NO_ERROR;
    nnd_fail(&error, NND_INVALID_ARGUMENT, "%.*s", (int)cause.size, (const char *)cause.data);
    return refuse(ANEURALNETWORKS_BAD_STATE, error.message);
}

/* It frees the request. */
static int complete(const remote *target, nnd_buffer *request, nnd_buffer *response,
                    remote *created) {
    nnd_buffer unwanted = {0};
    connection *used = NULL;
    if (!response) response = &unwanted;
    int result = exchange(target, request, response, &used);
    if (!result && created) {
        nnd_error error;
        nnd_bytes handle = nnd_find(nnd_view(response), RESPONSE_HANDLE).content;
        if (nnd_copy_handle(created->handle, handle, &error))
            created->link = retain_connection(used);
        else result = result_of(&error);
    }
    release_connection(used);
    nnd_free(request);
    nnd_free(&unwanted);
    return result;
}

static nnd_buffer request_of(ndk_call call, nnd_buffer *message) {
    nnd_buffer request = {0};
    nnd_put_bytes(&request, call, message ? nnd_view(message) : (nnd_bytes){0});
    if (message) {
        request.has_failed |= message->has_failed;
        nnd_free(message);
    }
    return request;
}

int ask(const remote *target, ndk_call call, nnd_buffer *message, nnd_buffer *response) {
    nnd_buffer request = request_of(call, message);
    return complete(target, &request, response, NULL);
}

int ask_with_number(const remote *target, ndk_call call, uint64_t number) {
    nnd_buffer request = {0};
    nnd_put_number(&request, call, number);
    return complete(target, &request, NULL, NULL);
}

int ask_to_create(const remote *target, ndk_call call, nnd_buffer *message, remote *created) {
    nnd_buffer request = request_of(call, message);
    return complete(target, &request, NULL, created);
}

void release_remote(remote *object) {
    if (object->link) nnd_release(object->link->session, object->handle);
    release_connection(object->link);
    *object = (remote){0};
}

void put_numbers(nnd_buffer *message, uint32_t field, const uint32_t *numbers, size_t count) {
    for (size_t each = 0; each < count; each++) nnd_put_number(message, field, numbers[each]);
}

void put_position(nnd_buffer *message, bool is_input, int64_t index) {
    nnd_put_number(message, POSITION_IS_INPUT, is_input);
    nnd_put_number(message, POSITION_INDEX, (uint64_t)index);
}

void put_operand_type(nnd_buffer *message, const ANeuralNetworksOperandType *type) {
    nnd_put_number(message, TYPE_CODE, (uint64_t)type->type);
    put_numbers(message, TYPE_DIMENSIONS, type->dimensions, type->dimensionCount);
    nnd_put_float(message, TYPE_SCALE, type->scale);
    nnd_put_number(message, TYPE_ZERO_POINT, (uint64_t)type->zeroPoint);
}

int check_counted(const void *pointer, size_t count) {
    if (!pointer == !count) return ANEURALNETWORKS_NO_ERROR;
    return refuse(ANEURALNETWORKS_BAD_DATA, "a pointer must be NULL exactly when its length is 0");
}
