/* ANeuralNetworksCompilation. The service holds it, and each function is a call. */
#include <stdlib.h>

#include "nnapi/objects.h"

static int create(const ANeuralNetworksModel *model, ndk_call call, nnd_buffer *message,
                  ANeuralNetworksCompilation **created) {
    *created = NULL;
    remote own = {0};
    int result = ask_to_create(&model->own, call, message, &own);
    if (result) return result;
    ANeuralNetworksCompilation *compilation = calloc(1, sizeof *compilation);
    if (!compilation) {
        release_remote(&own);
        return ANEURALNETWORKS_OUT_OF_MEMORY;
    }
    compilation->own = own;
    compilation->references = 1;
    pthread_mutex_init(&compilation->plans.lock, NULL);
    *created = compilation;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksCompilation_create(ANeuralNetworksModel *model,
                                      ANeuralNetworksCompilation **compilation) {
    if (!model || !compilation) return ANEURALNETWORKS_UNEXPECTED_NULL;
    return create(model, CREATE_COMPILATION, NULL, compilation);
}

int ANeuralNetworksCompilation_createForDevices(ANeuralNetworksModel *model,
                                                const ANeuralNetworksDevice *const *devices,
                                                uint32_t device_count,
                                                ANeuralNetworksCompilation **compilation) {
    if (!model || !devices || !compilation) return ANEURALNETWORKS_UNEXPECTED_NULL;
    nnd_buffer message = {0};
    int result = put_devices(&message, devices, device_count);
    return result ? result : create(model, CREATE_COMPILATION_FOR, &message, compilation);
}

void ANeuralNetworksCompilation_free(ANeuralNetworksCompilation *compilation) {
    if (!compilation || --compilation->references) return;
    if (compilation->prepared.link) close_idle_pools(compilation->prepared.link);
    release_remote(&compilation->prepared);
    release_remote(&compilation->own);
    free_plans(&compilation->plans);
    free(compilation);
}

static int set_number(const ANeuralNetworksCompilation *compilation, ndk_call call,
                      uint64_t number) {
    if (!compilation) return ANEURALNETWORKS_UNEXPECTED_NULL;
    return ask_with_number(&compilation->own, call, number);
}

int ANeuralNetworksCompilation_setPreference(ANeuralNetworksCompilation *compilation,
                                             int32_t preference) {
    return set_number(compilation, SET_PREFERENCE, (uint64_t)preference);
}

int ANeuralNetworksCompilation_setPriority(ANeuralNetworksCompilation *compilation, int priority) {
    return set_number(compilation, SET_PRIORITY, (uint64_t)priority);
}

int ANeuralNetworksCompilation_setTimeout(ANeuralNetworksCompilation *compilation,
                                          uint64_t duration) {
    return set_number(compilation, SET_TIMEOUT, duration);
}

int ANeuralNetworksCompilation_setCaching(ANeuralNetworksCompilation *compilation,
                                          const char *folder, const uint8_t *token) {
    if (!compilation || !folder || !token) return ANEURALNETWORKS_UNEXPECTED_NULL;
    nnd_buffer message = {0};
    nnd_append(&message, (nnd_bytes){token, ANEURALNETWORKS_BYTE_SIZE_OF_CACHE_TOKEN});
    return ask(&compilation->own, SET_CACHING, &message, NULL);
}

int ANeuralNetworksCompilation_finish(ANeuralNetworksCompilation *compilation) {
    if (!compilation) return ANEURALNETWORKS_UNEXPECTED_NULL;
    return ask_to_create(&compilation->own, FINISH_COMPILATION, NULL, &compilation->prepared);
}

/* It is also the preferred padding. */
static int get_alignment(const ANeuralNetworksCompilation *compilation, bool is_input,
                         uint32_t index, uint32_t *bytes) {
    if (!compilation || !bytes) return ANEURALNETWORKS_UNEXPECTED_NULL;
    nnd_buffer message = {0}, response = {0};
    put_position(&message, is_input, index);
    int result = ask(&compilation->own, GET_ALIGNMENT, &message, &response);
    if (!result) *bytes = (uint32_t)nnd_find(nnd_view(&response), RESPONSE_ALIGNMENT).value;
    nnd_free(&response);
    return result;
}

int ANeuralNetworksCompilation_getPreferredMemoryAlignmentForInput(
    const ANeuralNetworksCompilation *compilation, uint32_t index, uint32_t *bytes) {
    return get_alignment(compilation, true, index, bytes);
}

int ANeuralNetworksCompilation_getPreferredMemoryPaddingForInput(
    const ANeuralNetworksCompilation *compilation, uint32_t index, uint32_t *bytes) {
    return get_alignment(compilation, true, index, bytes);
}

int ANeuralNetworksCompilation_getPreferredMemoryAlignmentForOutput(
    const ANeuralNetworksCompilation *compilation, uint32_t index, uint32_t *bytes) {
    return get_alignment(compilation, false, index, bytes);
}

int ANeuralNetworksCompilation_getPreferredMemoryPaddingForOutput(
    const ANeuralNetworksCompilation *compilation, uint32_t index, uint32_t *bytes) {
    return get_alignment(compilation, false, index, bytes);
}
