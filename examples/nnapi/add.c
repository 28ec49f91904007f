/* Adds two vectors through Android's Neural Networks API. docs/native.md says how to build it. */
#include <stdio.h>
#include <stdlib.h>

#include "NeuralNetworks.h"

/* The library has printed the cause. */
static void check(int result) {
    if (result != ANEURALNETWORKS_NO_ERROR) exit(result);
}

static ANeuralNetworksModel *make_model(void) {
    enum { X, Y, ACTIVATION, SUM };
    const uint32_t shape[] = {4}, inputs[] = {X, Y, ACTIVATION}, outputs[] = {SUM};
    const ANeuralNetworksOperandType vector = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, shape, 0, 0};
    const ANeuralNetworksOperandType integer = {.type = ANEURALNETWORKS_INT32};
    const int32_t relu = ANEURALNETWORKS_FUSED_RELU;

    ANeuralNetworksModel *model;
    check(ANeuralNetworksModel_create(&model));
    for (int operand = X; operand <= SUM; operand++)
        check(ANeuralNetworksModel_addOperand(model, operand == ACTIVATION ? &integer : &vector));
    check(ANeuralNetworksModel_setOperandValue(model, ACTIVATION, &relu, sizeof relu));
    check(ANeuralNetworksModel_addOperation(model, ANEURALNETWORKS_ADD, 3, inputs, 1, outputs));
    check(ANeuralNetworksModel_identifyInputsAndOutputs(model, 2, inputs, 1, outputs));
    check(ANeuralNetworksModel_finish(model));
    return model;
}

int main(void) {
    ANeuralNetworksModel *model = make_model();
    ANeuralNetworksCompilation *compilation;
    check(ANeuralNetworksCompilation_create(model, &compilation));
    check(ANeuralNetworksCompilation_finish(compilation));

    const float x[] = {1, 2, 3, 4}, y[] = {10, -20, 30, 40};
    float sum[4];
    ANeuralNetworksExecution *execution;
    check(ANeuralNetworksExecution_create(compilation, &execution));
    check(ANeuralNetworksExecution_setInput(execution, 0, NULL, x, sizeof x));
    check(ANeuralNetworksExecution_setInput(execution, 1, NULL, y, sizeof y));
    check(ANeuralNetworksExecution_setOutput(execution, 0, NULL, sum, sizeof sum));
    check(ANeuralNetworksExecution_compute(execution));
    printf("%g %g %g %g\n", sum[0], sum[1], sum[2], sum[3]);

    ANeuralNetworksExecution_free(execution);
    ANeuralNetworksCompilation_free(compilation);
    ANeuralNetworksModel_free(model);
    return 0;
}
