/* ANeuralNetworksModel. The service holds it, and each function is a call. */
#include <stdlib.h>
#include <sys/mman.h>

#include "nnapi/objects.h"

enum { VALUE_INDEX = 1, VALUE_LENGTH, VALUE_DATA, VALUE_MODEL };
enum { SCALES_INDEX = 1, SCALES_DIMENSION, SCALES_VALUES };
enum { OPERATION_TYPE = 1, OPERATION_INPUTS, OPERATION_OUTPUTS };

int ANeuralNetworksModel_create(ANeuralNetworksModel **model) {
    if (!model) return ANEURALNETWORKS_UNEXPECTED_NULL;
    if (!(*model = calloc(1, sizeof **model))) return ANEURALNETWORKS_OUT_OF_MEMORY;
    int result = ask_to_create(NULL, CREATE_MODEL, NULL, &(*model)->own);
    if (result) {
        free(*model);
        *model = NULL;
    }
    return result;
}

void ANeuralNetworksModel_free(ANeuralNetworksModel *model) {
    if (model) release_remote(&model->own);
    free(model);
}

int ANeuralNetworksModel_addOperand(ANeuralNetworksModel *model,
                                    const ANeuralNetworksOperandType *type) {
    if (!model || !type) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int result = check_counted(type->dimensions, type->dimensionCount);
    if (result) return result;
    nnd_buffer message = {0};
    put_operand_type(&message, type);
    return ask(&model->own, ADD_OPERAND, &message, NULL);
}

static nnd_buffer value_for(int32_t index) {
    nnd_buffer message = {0};
    nnd_put_number(&message, VALUE_INDEX, (uint64_t)index);
    return message;
}

/* Before the value is read, since a wrong length may reach past the caller's buffer. */
static int check_value_length(const ANeuralNetworksModel *model, int32_t index, size_t length) {
    nnd_buffer message = value_for(index);
    nnd_put_number(&message, VALUE_LENGTH, length);
    return ask(&model->own, SET_VALUE, &message, NULL);
}

static int send_value(const ANeuralNetworksModel *model, int32_t index, nnd_bytes value) {
    nnd_buffer message = value_for(index);
    if (value.data) nnd_put_bytes(&message, VALUE_DATA, value);
    return ask(&model->own, SET_VALUE, &message, NULL);
}

int ANeuralNetworksModel_setOperandValue(ANeuralNetworksModel *model, int32_t index,
                                         const void *buffer, size_t length) {
    if (!model || (!buffer && length)) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int result = buffer ? check_value_length(model, index, length) : ANEURALNETWORKS_NO_ERROR;
    return result ? result : send_value(model, index, (nnd_bytes){buffer, length});
}

int ANeuralNetworksModel_setOperandValueFromMemory(ANeuralNetworksModel *model, int32_t index,
                                                   const ANeuralNetworksMemory *memory,
                                                   size_t offset, size_t length) {
    if (!model || !memory) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int result = check_value_length(model, index, length);
    if (!result) result = check_mapped(memory, offset, length, PROT_READ);
    return result ? result : send_value(model, index, (nnd_bytes){memory->data + offset, length});
}

int ANeuralNetworksModel_setOperandValueFromModel(ANeuralNetworksModel *model, int32_t index,
                                                  const ANeuralNetworksModel *value) {
    if (!model || !value) return ANEURALNETWORKS_UNEXPECTED_NULL;
    nnd_buffer message = value_for(index);
    nnd_put_text(&message, VALUE_MODEL, value->own.handle);
    return ask(&model->own, SET_VALUE, &message, NULL);
}

int ANeuralNetworksModel_setOperandSymmPerChannelQuantParams(
    ANeuralNetworksModel *model, int32_t index,
    const ANeuralNetworksSymmPerChannelQuantParams *channels) {
    if (!model || !channels) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int result = check_counted(channels->scales, channels->scaleCount);
    if (result) return result;
    nnd_buffer message = {0};
    nnd_bytes scales = {(const uint8_t *)channels->scales, channels->scaleCount * sizeof(float)};
    nnd_put_number(&message, SCALES_INDEX, (uint64_t)index);
    nnd_put_number(&message, SCALES_DIMENSION, channels->channelDim);
    nnd_put_bytes(&message, SCALES_VALUES, scales);
    return ask(&model->own, SET_CHANNEL_SCALES, &message, NULL);
}

static int send_operands(const ANeuralNetworksModel *model, ndk_call call, int32_t type,
                         uint32_t input_count, const uint32_t *inputs, uint32_t output_count,
                         const uint32_t *outputs) {
    if (!model || !inputs || !outputs) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int result = check_counted(inputs, input_count);
    if (result || (result = check_counted(outputs, output_count))) return result;
    nnd_buffer message = {0};
    nnd_put_number(&message, OPERATION_TYPE, (uint64_t)type);
    put_numbers(&message, OPERATION_INPUTS, inputs, input_count);
    put_numbers(&message, OPERATION_OUTPUTS, outputs, output_count);
    return ask(&model->own, call, &message, NULL);
}

int ANeuralNetworksModel_addOperation(ANeuralNetworksModel *model,
                                      ANeuralNetworksOperationType type, uint32_t input_count,
                                      const uint32_t *inputs, uint32_t output_count,
                                      const uint32_t *outputs) {
    return send_operands(model, ADD_OPERATION, type, input_count, inputs, output_count, outputs);
}

int ANeuralNetworksModel_identifyInputsAndOutputs(ANeuralNetworksModel *model, uint32_t input_count,
                                                  const uint32_t *inputs, uint32_t output_count,
                                                  const uint32_t *outputs) {
    return send_operands(model, IDENTIFY, 0, input_count, inputs, output_count, outputs);
}

int ANeuralNetworksModel_relaxComputationFloat32toFloat16(ANeuralNetworksModel *model, bool allow) {
    return model ? ask_with_number(&model->own, RELAX, allow) : ANEURALNETWORKS_UNEXPECTED_NULL;
}

int ANeuralNetworksModel_finish(ANeuralNetworksModel *model) {
    return model ? ask(&model->own, FINISH_MODEL, NULL, NULL) : ANEURALNETWORKS_UNEXPECTED_NULL;
}

int ANeuralNetworksModel_getSupportedOperationsForDevices(
    const ANeuralNetworksModel *model, const ANeuralNetworksDevice *const *devices,
    uint32_t device_count, bool *supported) {
    if (!model || !devices || !supported) return ANEURALNETWORKS_UNEXPECTED_NULL;
    nnd_buffer message = {0}, response = {0};
    int result = put_devices(&message, devices, device_count);
    if (!result) result = ask(&model->own, GET_SUPPORTED, &message, &response);
    nnd_bytes answers = nnd_find(nnd_view(&response), RESPONSE_DATA).content;
    for (size_t each = 0; each < answers.size; each++) supported[each] = answers.data[each];
    nnd_free(&response);
    return result;
}
