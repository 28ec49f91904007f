/* ANeuralNetworksMemoryDesc. The service holds it, and each function is a call. */
#include <stdlib.h>

#include "nnapi/objects.h"

enum { ROLE_POSITION = 1, ROLE_COMPILATION, ROLE_FREQUENCY };
enum { DIMENSIONS_EXTENTS = 1 };

struct ANeuralNetworksMemoryDesc {
    remote own;
};

int ANeuralNetworksMemoryDesc_create(ANeuralNetworksMemoryDesc **descriptor) {
    if (!descriptor) return ANEURALNETWORKS_UNEXPECTED_NULL;
    if (!(*descriptor = calloc(1, sizeof **descriptor))) return ANEURALNETWORKS_OUT_OF_MEMORY;
    int result = ask_to_create(NULL, CREATE_DESCRIPTOR, NULL, &(*descriptor)->own);
    if (result) {
        free(*descriptor);
        *descriptor = NULL;
    }
    return result;
}

void ANeuralNetworksMemoryDesc_free(ANeuralNetworksMemoryDesc *descriptor) {
    if (descriptor) release_remote(&descriptor->own);
    free(descriptor);
}

static int add_role(const ANeuralNetworksMemoryDesc *descriptor,
                    const ANeuralNetworksCompilation *compilation, bool is_input, uint32_t index,
                    float frequency) {
    if (!descriptor || !compilation) return ANEURALNETWORKS_UNEXPECTED_NULL;
    nnd_buffer message = {0};
    size_t position = nnd_begin(&message, ROLE_POSITION);
    put_position(&message, is_input, index);
    nnd_end(&message, position);
    nnd_put_text(&message, ROLE_COMPILATION, compilation->own.handle);
    nnd_put_float(&message, ROLE_FREQUENCY, frequency);
    return ask(&descriptor->own, ADD_ROLE, &message, NULL);
}

int ANeuralNetworksMemoryDesc_addInputRole(ANeuralNetworksMemoryDesc *descriptor,
                                           const ANeuralNetworksCompilation *compilation,
                                           uint32_t index, float frequency) {
    return add_role(descriptor, compilation, true, index, frequency);
}

int ANeuralNetworksMemoryDesc_addOutputRole(ANeuralNetworksMemoryDesc *descriptor,
                                            const ANeuralNetworksCompilation *compilation,
                                            uint32_t index, float frequency) {
    return add_role(descriptor, compilation, false, index, frequency);
}

int ANeuralNetworksMemoryDesc_setDimensions(ANeuralNetworksMemoryDesc *descriptor, uint32_t rank,
                                            const uint32_t *dimensions) {
    if (!descriptor || (!dimensions && rank)) return ANEURALNETWORKS_UNEXPECTED_NULL;
    nnd_buffer message = {0};
    put_numbers(&message, DIMENSIONS_EXTENTS, dimensions, rank);
    return ask(&descriptor->own, SET_DIMENSIONS, &message, NULL);
}

int ANeuralNetworksMemoryDesc_finish(ANeuralNetworksMemoryDesc *descriptor) {
    if (!descriptor) return ANEURALNETWORKS_UNEXPECTED_NULL;
    return ask(&descriptor->own, FINISH_DESCRIPTOR, NULL, NULL);
}

int ANeuralNetworksMemory_createFromDesc(const ANeuralNetworksMemoryDesc *descriptor,
                                         ANeuralNetworksMemory **memory) {
    if (memory) *memory = NULL;
    if (!descriptor || !memory) return ANEURALNETWORKS_UNEXPECTED_NULL;
    ANeuralNetworksMemory *created = calloc(1, sizeof *created);
    if (!created) return ANEURALNETWORKS_OUT_OF_MEMORY;
    created->references = 1;
    int result = ask_to_create(&descriptor->own, CREATE_MEMORY, NULL, &created->buffer);
    if (result) free(created);
    else *memory = created;
    return result;
}
