/* nnapi_program SCENARIO: uses the library as a C program does. It exits with 0 if all is right. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "nnapi/NeuralNetworks.h"

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define GIVES(code, call) EXPECT(ANeuralNetworks##call == ANEURALNETWORKS_##code)
#define OK(call) GIVES(NO_ERROR, call)

/* More than the library has slots and pools, so some must wait. */
enum { THREADS = 40, ROUNDS = 9, MOST_ELEMENTS = 64 };

static void expect(bool condition, const char *text, int line) {
    if (condition) return;
    fprintf(stderr, "line %d: %s\n", line, text);
    _exit(1);
}

static ANeuralNetworksOperandType vector_of(const uint32_t *size) {
    return (ANeuralNetworksOperandType){ANEURALNETWORKS_TENSOR_FLOAT32, 1, size, 0, 0};
}

/* Of a vector of any size. It outlives its model. */
static ANeuralNetworksCompilation *compile_negation(void) {
    const uint32_t any = 0, x = 0, y = 1;
    ANeuralNetworksOperandType type = vector_of(&any);
    ANeuralNetworksModel *model;
    ANeuralNetworksCompilation *compilation;
    OK(Model_create(&model));
    OK(Model_addOperand(model, &type));
    OK(Model_addOperand(model, &type));
    OK(Model_addOperation(model, ANEURALNETWORKS_NEG, 1, &x, 1, &y));
    OK(Model_identifyInputsAndOutputs(model, 1, &x, 1, &y));
    OK(Model_finish(model));
    OK(Compilation_create(model, &compilation));
    ANeuralNetworksModel_free(model);
    OK(Compilation_finish(compilation));
    return compilation;
}

/* The buffers are on the heap and have their exact sizes, so that a sanitizer sees any overrun. */
static void negate(ANeuralNetworksCompilation *compilation, unsigned seed) {
    uint32_t size = 1 + seed % 4 * (MOST_ELEMENTS / 4);
    float *x = malloc(size * sizeof *x), *y = malloc(size * sizeof *y);
    EXPECT(x && y);
    for (uint32_t each = 0; each < size; each++) x[each] = (float)(seed + each);
    ANeuralNetworksOperandType type = vector_of(&size);
    ANeuralNetworksExecution *execution;
    OK(Execution_create(compilation, &execution));
    OK(Execution_setInput(execution, 0, &type, x, size * sizeof *x));
    OK(Execution_setOutput(execution, 0, NULL, y, size * sizeof *y));
    if (seed % 3 == 0) {
        OK(Execution_compute(execution));
    } else if (seed % 3 == 1) {
        ANeuralNetworksBurst *burst;
        OK(Burst_create(compilation, &burst));
        OK(Execution_burstCompute(execution, burst));
        ANeuralNetworksBurst_free(burst);
    } else {
        ANeuralNetworksEvent *event;
        OK(Execution_startCompute(execution, &event));
        OK(Event_wait(event));
        ANeuralNetworksEvent_free(event);
    }
    ANeuralNetworksExecution_free(execution);
    for (uint32_t each = 0; each < size; each++) EXPECT(y[each] == -x[each]);
    free(x);
    free(y);
}

static void *keep_negating(void *shared) {
    static atomic_uint seeds;
    unsigned number = seeds++;
    ANeuralNetworksCompilation *own = number % 8 ? NULL : compile_negation();
    for (unsigned round = 0; round < ROUNDS; round++)
        negate(own ? own : shared, 100 * number + round);
    ANeuralNetworksCompilation_free(own);
    return NULL;
}

static void use_threads(ANeuralNetworksCompilation *compilation) {
    pthread_t threads[THREADS];
    for (int each = 0; each < THREADS; each++)
        EXPECT(!pthread_create(&threads[each], NULL, keep_negating, compilation));
    for (int each = 0; each < THREADS; each++) pthread_join(threads[each], NULL);
}

/* A computation that waits for `fence`, and negates the first float of `file` into the second.
 * All else that it uses has been freed. */
static ANeuralNetworksEvent *start_behind(const ANeuralNetworksEvent *fence, int file) {
    const uint32_t size = 1;
    ANeuralNetworksOperandType type = vector_of(&size);
    ANeuralNetworksCompilation *compilation = compile_negation();
    ANeuralNetworksExecution *execution;
    ANeuralNetworksMemory *memory;
    ANeuralNetworksEvent *event;
    OK(Memory_createFromFd(8, PROT_READ | PROT_WRITE, file, 0, &memory));
    OK(Execution_create(compilation, &execution));
    OK(Execution_setInputFromMemory(execution, 0, &type, memory, 0, 4));
    OK(Execution_setOutputFromMemory(execution, 0, &type, memory, 4, 4));
    OK(Execution_startComputeWithDependencies(execution, &fence, 1, 0, &event));
    ANeuralNetworksExecution_free(execution);
    ANeuralNetworksMemory_free(memory);
    ANeuralNetworksCompilation_free(compilation);
    return event;
}

static void use_fork(ANeuralNetworksCompilation *inherited) {
    float values[] = {3, 0};
    int gate = eventfd(0, 0), file = memfd_create("tensors", 0), status;
    EXPECT(write(file, values, sizeof values) == sizeof values);
    negate(inherited, 0);
    ANeuralNetworksEvent *fence;
    OK(Event_createFromSyncFenceFd(gate, &fence));
    ANeuralNetworksEvent *event = start_behind(fence, file);
    pid_t child = fork();
    if (!child) {
        ANeuralNetworksExecution *execution;
        GIVES(DEAD_OBJECT, Execution_create(inherited, &execution));
        GIVES(DEAD_OBJECT, Event_wait(event));
        ANeuralNetworksEvent_free(event);
        ANeuralNetworksCompilation_free(inherited);
        negate(compile_negation(), 3);
        _exit(0);
    }
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    negate(inherited, 6);
    EXPECT(!eventfd_write(gate, 1));
    OK(Event_wait(event));
    ANeuralNetworksEvent_free(event);
    ANeuralNetworksEvent_free(fence);
    EXPECT(pread(file, values, sizeof values, 0) == sizeof values && values[1] == -3);
}

static void await_test(const char *request) {
    puts(request);
    fflush(stdout);
    EXPECT(getchar() == '\n');
}

static void outlive_service(ANeuralNetworksCompilation *compilation) {
    const uint32_t size = 1;
    float x = 1, y;
    ANeuralNetworksOperandType type = vector_of(&size);
    ANeuralNetworksExecution *execution;
    OK(Execution_create(compilation, &execution));
    OK(Execution_setReusable(execution, true));
    OK(Execution_setInput(execution, 0, &type, &x, sizeof x));
    OK(Execution_setOutput(execution, 0, &type, &y, sizeof y));
    OK(Execution_compute(execution));
    await_test("stop");

    uint32_t count;
    ANeuralNetworksModel *model;
    GIVES(DEAD_OBJECT, Execution_compute(execution));
    GIVES(UNAVAILABLE_DEVICE, _getDeviceCount(&count));
    GIVES(UNAVAILABLE_DEVICE, Model_create(&model));
    EXPECT(!count && !model);
    await_test("start");

    GIVES(DEAD_OBJECT, Execution_compute(execution));
    ANeuralNetworksExecution_free(execution);
    OK(_getDeviceCount(&count));
    await_test("stop");
    await_test("start"); /* Unnoticed, this time. */
    ANeuralNetworksCompilation *later = compile_negation();
    negate(later, 1);
    ANeuralNetworksCompilation_free(later);
}

int main(int count, char **arguments) {
    EXPECT(count == 2);
    ANeuralNetworksCompilation *compilation = compile_negation();
    if (!strcmp(arguments[1], "threads")) use_threads(compilation);
    else if (!strcmp(arguments[1], "fork")) use_fork(compilation);
    else outlive_service(compilation);
    ANeuralNetworksCompilation_free(compilation);
    return 0;
}
