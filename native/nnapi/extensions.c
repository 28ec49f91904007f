/* The functions of NeuralNetworksExtensions.h, for a device that has no vendor extension. */
#include "nnapi/results.h"

static int refuse_extension(bool has_arguments) {
    if (!has_arguments) return ANEURALNETWORKS_UNEXPECTED_NULL;
    return refuse(ANEURALNETWORKS_BAD_DATA, "the device has no vendor extension");
}

int ANeuralNetworksDevice_getExtensionSupport(const ANeuralNetworksDevice *device,
                                              const char *extension, bool *is_supported) {
    if (!device || !extension || !is_supported) return ANEURALNETWORKS_UNEXPECTED_NULL;
    *is_supported = false;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksModel_getExtensionOperandType(ANeuralNetworksModel *model, const char *extension,
                                                 uint16_t code, int32_t *type) {
    (void)code;
    return refuse_extension(model && extension && type);
}

int ANeuralNetworksModel_getExtensionOperationType(ANeuralNetworksModel *model,
                                                   const char *extension, uint16_t code,
                                                   ANeuralNetworksOperationType *type) {
    (void)code;
    return refuse_extension(model && extension && type);
}

int ANeuralNetworksModel_setOperandExtensionData(ANeuralNetworksModel *model, int32_t index,
                                                 const void *data, size_t length) {
    (void)index;
    return refuse_extension(model && (data || !length));
}

int ANeuralNetworksCompilation_addExtensionAttribute(ANeuralNetworksCompilation *compilation,
                                                     const char *extension, uint16_t code,
                                                     const void *data, size_t length) {
    (void)code;
    return refuse_extension(compilation && extension && (data || !length));
}

int ANeuralNetworksExecution_addExtensionAttribute(ANeuralNetworksExecution *execution,
                                                   const char *extension, uint16_t code,
                                                   const void *data, size_t length) {
    (void)code;
    return refuse_extension(execution && extension && (data || !length));
}
