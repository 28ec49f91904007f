/* Runs a .tflite file on zeros through LiteRT's C API, with its operators on an nndriver service.
 *
 *     lib=$(python -c 'import nndriver; print(nndriver.delegate_path())')
 *     cc run.c "$lib" -Wl,-rpath,"${lib%/libnndriver*}" -ltensorflowlite_c -o run
 *     ./run net.tflite unix:/tmp/nn.sock
 */
#include <stdio.h>
#include <string.h>

#include <tflite/c/c_api.h> /* Before LiteRT, tensorflow/lite/c/c_api.h. */

/* The two functions of every external delegate. */
TfLiteDelegate *tflite_plugin_create_delegate(const char *const *keys, const char *const *values,
                                              size_t count, void (*report_error)(const char *));
void tflite_plugin_destroy_delegate(TfLiteDelegate *delegate);

static int run(TfLiteInterpreter *interpreter) {
    if (!interpreter || TfLiteInterpreterAllocateTensors(interpreter) != kTfLiteOk) return 1;
    for (int each = 0; each < TfLiteInterpreterGetInputTensorCount(interpreter); each++) {
        TfLiteTensor *input = TfLiteInterpreterGetInputTensor(interpreter, each);
        memset(TfLiteTensorData(input), 0, TfLiteTensorByteSize(input));
    }
    if (TfLiteInterpreterInvoke(interpreter) != kTfLiteOk) return 1;
    const TfLiteTensor *output = TfLiteInterpreterGetOutputTensor(interpreter, 0);
    printf("%s has %zu bytes\n", TfLiteTensorName(output), TfLiteTensorByteSize(output));
    if (TfLiteTensorType(output) == kTfLiteFloat32 && TfLiteTensorByteSize(output))
        printf("and starts with %g\n", *(const float *)TfLiteTensorData(output));
    return 0;
}

int main(int count, char **arguments) {
    if (count != 3) {
        fputs("usage: run MODEL ADDRESS\n", stderr);
        return 2;
    }
    const char *keys[] = {"server"}, *values[] = {arguments[2]};
    TfLiteDelegate *delegate = tflite_plugin_create_delegate(keys, values, 1, NULL);
    if (!delegate) return 1;

    TfLiteModel *model = TfLiteModelCreateFromFile(arguments[1]);
    TfLiteInterpreterOptions *options = TfLiteInterpreterOptionsCreate();
    TfLiteInterpreterOptionsAddDelegate(options, delegate);
    TfLiteInterpreter *interpreter = model ? TfLiteInterpreterCreate(model, options) : NULL;
    int status = run(interpreter);

    TfLiteInterpreterDelete(interpreter);
    TfLiteInterpreterOptionsDelete(options);
    TfLiteModelDelete(model);
    tflite_plugin_destroy_delegate(delegate);
    return status;
}
