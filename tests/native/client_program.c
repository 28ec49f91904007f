/* Uses the C client as test_client.py asks:  client_program SCENARIO ADDRESS MODEL
 *
 * MODEL is a serialized OperationList that negates four floats.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/client.h"

enum { ELEMENTS = 4, THREADS = 40, FIRST_OWN_DESCRIPTOR = 3 };

static const char *address;
static nnd_bytes model_file;

typedef struct {
    nnd_session *session;
    nnd_pool pool;
    nnd_buffer request, response;
} runner;

static void require(bool holds, const char *problem) {
    if (holds) return;
    fprintf(stderr, "%s\n", problem);
    _exit(1);
}

static nnd_session *connected(void) {
    nnd_error error;
    nnd_session *session = nnd_connect(address, &error);
    require(session, error.message);
    return session;
}

static void put_place(nnd_buffer *to, uint32_t field, const nnd_pool *pool, size_t offset) {
    size_t place = nnd_begin(to, field);
    nnd_put_text(to, 1, pool->handle);
    nnd_put_number(to, 2, offset);
    nnd_end(to, place);
}

static runner new_runner(nnd_session *session) {
    runner self = {.session = session};
    nnd_error error;
    nnd_put_text(&self.request, 1, nnd_session_name(session));
    size_t model = nnd_begin(&self.request, 2);
    nnd_put_number(&self.request, 6, 1); /* ATTACHMENT_OPERATION_LIST */
    nnd_end(&self.request, model);
    nnd_bytes pieces[] = {{model_file.data, 3}, {model_file.data + 3, model_file.size - 3}};
    require(nnd_call(session, "Prepare", &self.request, pieces, 2, &self.response, &error) &&
                nnd_open_pool(session, 2 * NND_ALIGNMENT, &self.pool, &error),
            error.message);

    nnd_clear(&self.request);
    nnd_put_bytes(&self.request, 1, nnd_find(nnd_view(&self.response), 1).content);
    size_t input = nnd_begin(&self.request, 2);
    nnd_put_text(&self.request, 1, "float32");
    nnd_put_number(&self.request, 2, ELEMENTS);
    put_place(&self.request, 6, &self.pool, 0);
    nnd_end(&self.request, input);
    nnd_put_text(&self.request, 7, nnd_session_name(session));
    put_place(&self.request, 10, &self.pool, NND_ALIGNMENT);
    return self;
}

static void close_runner(runner *self) {
    nnd_close_pool(self->session, &self->pool);
    nnd_free(&self->request);
    nnd_free(&self->response);
}

static bool negates(runner *self, int first, nnd_error *error) {
    if (!nnd_is_usable(self->session, error)) return false;
    float *floats = (float *)self->pool.data;
    for (int each = 0; each < ELEMENTS; each++) floats[each] = (float)(first + each);
    if (!nnd_execute(self->session, &self->request, &self->response, error)) return false;
    nnd_bytes output = nnd_find(nnd_view(&self->response), 1).content;
    uint64_t extent, offset = nnd_find(nnd_find(output, 6).content, 2).value;
    require(nnd_find_numbers(output, 2, &extent, 1) == 1 && extent == ELEMENTS, "a wrong shape");
    for (int each = 0; each < ELEMENTS; each++)
        require(floats[offset / sizeof(float) + each] == (float)-(first + each), "a wrong output");
    return true;
}

static void *run_many(void *session) {
    runner self = new_runner(session);
    nnd_error error;
    int first = rand() % 100000;
    for (int run = 0; run < 25; run++) require(negates(&self, first + run, &error), error.message);
    close_runner(&self);
    return NULL;
}

/* There are more threads than slots. */
static void run_in_threads(nnd_session *session) {
    pthread_t threads[THREADS];
    for (int each = 0; each < THREADS; each++)
        pthread_create(&threads[each], NULL, run_many, session);
    for (int each = 0; each < THREADS; each++) pthread_join(threads[each], NULL);
}

static void run_around_a_fork(nnd_session *session) {
    runner self = new_runner(session);
    nnd_error error;
    require(negates(&self, 1, &error), error.message);
    for (int each = FIRST_OWN_DESCRIPTOR; each < 64; each++)
        require(fcntl(each, F_GETFD) != 0, "a descriptor would stay open across exec");
    if (!fork()) {
        require(!nnd_execute(session, &self.request, &self.response, &error) &&
                    error.status == NND_DEVICE_UNAVAILABLE,
                "the child used its parent's session");
        close_runner(&self);
        nnd_disconnect(session);
        run_many(connected());
        _exit(0);
    }
    int status;
    require(wait(&status) > 0 && !status, "the child failed");
    require(negates(&self, 2, &error), error.message);
    close_runner(&self);
}

static void run_until_failure(nnd_session *session) {
    runner self = new_runner(session);
    nnd_error error;
    require(negates(&self, 0, &error), error.message);
    puts("running");
    fflush(stdout);
    while (negates(&self, 1, &error)) continue;
    require(!nnd_open_pool(session, 1, &(nnd_pool){0}, NULL), "a pool opened with no service");
    printf("%d %s\n", error.status, error.message);
    close_runner(&self);
}

static void run_after_a_refusal(nnd_session *session) {
    nnd_buffer empty = {0};
    nnd_error error;
    require(!nnd_call(session, "Nothing\x1b", &empty, NULL, 0, &empty, &error), "it was answered");
    printf("%d %s\n", error.status, error.message);
    run_many(session);
}

/* Each message has a block of its own, so that AddressSanitizer sees a read past its end. */
static void read_damaged_messages(void) {
    for (int round = 0; round < 20000; round++) {
        size_t size = 1 + (size_t)rand() % model_file.size;
        uint8_t *data = malloc(size);
        require(data, "no memory");
        memcpy(data, model_file.data, size);
        data[(size_t)rand() % size] = (uint8_t)rand();
        nnd_bytes rest = {data, size};
        for (nnd_field field; nnd_next(&rest, &field);) {
            uint64_t values[2];
            require(field.content.size < size, "a field is longer than its message");
            nnd_find_numbers(field.content, 1 + (uint32_t)rand() % 4, values, 2);
        }
        free(data);
    }
}

int main(int count, char **arguments) {
    require(count == 4, "usage: client_program SCENARIO ADDRESS MODEL");
    const char *scenario = arguments[1];
    address = arguments[2];
    static uint8_t content[4096];
    FILE *file = fopen(arguments[3], "rb");
    require(file, "cannot open the model");
    model_file = (nnd_bytes){content, fread(content, 1, sizeof content, file)};
    fclose(file);
    if (!strcmp(scenario, "damaged")) {
        read_damaged_messages();
        return 0;
    }

    nnd_session *session = connected();
    if (!strcmp(scenario, "threads")) run_in_threads(session);
    else if (!strcmp(scenario, "fork")) run_around_a_fork(session);
    else if (!strcmp(scenario, "endless")) run_until_failure(session);
    else if (!strcmp(scenario, "refusal")) run_after_a_refusal(session);
    else run_many(session);
    nnd_disconnect(session);
    return 0;
}
