/* ANeuralNetworksEvent. An asynchronous computation has a thread of its own, as on Android. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "nnapi/execution.h"
#include "nnapi/fence.h"

enum { NOT_YET = -1 };

struct ANeuralNetworksEvent {
    int fence;
    /* Whether the app may have the fence. */
    bool is_fenced;

    /* The rest is for the event of a computation. */
    bool has_thread;
    pthread_t thread;
    pid_t process;
    atomic_int result;
    ANeuralNetworksExecution *execution;
    int signalling_end;
    /* Of the fences' clock. The duration is counted from when the awaited fences are signalled. */
    int64_t deadline;
    uint64_t duration;
    uint32_t awaited_count;
    int awaited[];
};

static int refuse_with_errno(const char *action) {
    nnd_error error;
    nnd_fail_with_errno(&error, action);
    return result_of(&error);
}

static int duplicate(int descriptor) { return fcntl(descriptor, F_DUPFD_CLOEXEC, 1); }

static void close_awaited(ANeuralNetworksEvent *event) {
    while (event->awaited_count) close(event->awaited[--event->awaited_count]);
}

static int64_t timeout_after_fences(const ANeuralNetworksEvent *event) {
    int64_t timeout_ns = timeout_of(event->execution);
    if (timeout_ns != NO_TIMEOUT && event->awaited_count) {
        int64_t now = fence_clock();
        timeout_ns = event->deadline > now ? event->deadline - now : 0;
    }
    uint64_t most = timeout_ns == NO_TIMEOUT ? INT64_MAX : (uint64_t)timeout_ns;
    return event->duration && event->duration < most ? (int64_t)event->duration : timeout_ns;
}

static int await_and_compute(const ANeuralNetworksEvent *event) {
    switch (await_fences(event->awaited, event->awaited_count, event->deadline)) {
    case FENCE_SIGNALLED:
        return compute(event->execution, timeout_after_fences(event));
    case FENCE_PENDING:
        return refuse(ANEURALNETWORKS_MISSED_DEADLINE_TRANSIENT, "a dependency is too late");
    default:
        return refuse(ANEURALNETWORKS_OP_FAILED, "a dependency has failed");
    }
}

static void *run_thread(void *context) {
    ANeuralNetworksEvent *event = context;
    int result = await_and_compute(event);
    end_computation(event->execution);
    close_awaited(event);
    event->result = result;
    end_fence(event->signalling_end, !result);
    return NULL;
}

static int start_thread(ANeuralNetworksEvent *event) {
    int ends[2];
    if (!make_fence(ends)) return refuse_with_errno("make a fence");
    event->fence = ends[0];
    event->signalling_end = ends[1];
    event->process = getpid();
    event->result = NOT_YET;
    int64_t now = fence_clock(), timeout_ns = timeout_of(event->execution);
    bool has_deadline = timeout_ns != NO_TIMEOUT && timeout_ns < INT64_MAX - now;
    event->deadline = has_deadline ? now + timeout_ns : INT64_MAX;

    sigset_t all, before; /* The app's signals are for the app's threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_thread = !pthread_create(&event->thread, NULL, run_thread, event);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if ((event->has_thread = has_thread)) return ANEURALNETWORKS_NO_ERROR;
    close(ends[0]);
    close(ends[1]);
    return refuse(ANEURALNETWORKS_RESOURCE_EXHAUSTED_TRANSIENT, "cannot start a thread");
}

/* It keeps descriptors of its own, so the app may free the dependencies. */
static int add_dependencies(ANeuralNetworksEvent *event,
                            const ANeuralNetworksEvent *const *dependencies, uint32_t count) {
    for (uint32_t each = 0; each < count; each++) {
        if (!dependencies[each]) return ANEURALNETWORKS_UNEXPECTED_NULL;
        if ((event->awaited[each] = duplicate(dependencies[each]->fence)) < 0)
            return refuse_with_errno("keep a fence");
        event->awaited_count++;
    }
    if (await_fences(event->awaited, count, 0) == FENCE_FAILED)
        return refuse(ANEURALNETWORKS_BAD_DATA, "a dependency has already failed");
    return ANEURALNETWORKS_NO_ERROR;
}

static int start(ANeuralNetworksExecution *execution, bool is_fenced,
                 const ANeuralNetworksEvent *const *dependencies, uint32_t count, uint64_t duration,
                 ANeuralNetworksEvent **started) {
    if (started) *started = NULL;
    if (!execution || !started || (!dependencies && count)) return ANEURALNETWORKS_UNEXPECTED_NULL;
    uint64_t size = sizeof(ANeuralNetworksEvent) + (uint64_t)count * sizeof(int);
    ANeuralNetworksEvent *event = size < SIZE_MAX ? calloc(1, (size_t)size) : NULL;
    if (!event) return ANEURALNETWORKS_OUT_OF_MEMORY;
    event->is_fenced = is_fenced;
    event->execution = execution;
    event->duration = duration;
    int result = add_dependencies(event, dependencies, count);
    if (!result) result = begin_computation(execution, is_fenced, duration != 0);
    if (!result && (result = start_thread(event))) end_computation(execution);
    if (result) {
        close_awaited(event);
        free(event);
        return result;
    }
    *started = event;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksExecution_startCompute(ANeuralNetworksExecution *execution,
                                          ANeuralNetworksEvent **event) {
    return start(execution, false, NULL, 0, 0, event);
}

int ANeuralNetworksExecution_startComputeWithDependencies(
    ANeuralNetworksExecution *execution, const ANeuralNetworksEvent *const *dependencies,
    uint32_t count, uint64_t duration, ANeuralNetworksEvent **event) {
    return start(execution, true, dependencies, count, duration, event);
}

int ANeuralNetworksEvent_createFromSyncFenceFd(int fence, ANeuralNetworksEvent **event) {
    if (!event) return ANEURALNETWORKS_UNEXPECTED_NULL;
    *event = NULL;
    int own = fence > 0 ? duplicate(fence) : -1;
    if (own < 0) return refuse(ANEURALNETWORKS_BAD_DATA, "cannot keep that descriptor as a fence");
    if (!(*event = calloc(1, sizeof **event))) {
        close(own);
        return ANEURALNETWORKS_OUT_OF_MEMORY;
    }
    (*event)->fence = own;
    (*event)->is_fenced = true;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksEvent_getSyncFenceFd(const ANeuralNetworksEvent *event, int *fence) {
    if (fence) *fence = -1;
    if (!event || !fence) return ANEURALNETWORKS_UNEXPECTED_NULL;
    if (!event->is_fenced) return ANEURALNETWORKS_BAD_DATA;
    *fence = duplicate(event->fence);
    return *fence < 0 ? refuse_with_errno("copy a fence") : ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksEvent_wait(ANeuralNetworksEvent *event) {
    if (!event) return ANEURALNETWORKS_UNEXPECTED_NULL;
    if (event->has_thread && event->result == NOT_YET && event->process != getpid())
        return refuse(ANEURALNETWORKS_DEAD_OBJECT, "the computation was started before a fork");
    bool is_signalled = await_fences(&event->fence, 1, INT64_MAX) == FENCE_SIGNALLED;
    if (event->has_thread && event->result != NOT_YET) return event->result;
    return is_signalled ? ANEURALNETWORKS_NO_ERROR : ANEURALNETWORKS_OP_FAILED;
}

void ANeuralNetworksEvent_free(ANeuralNetworksEvent *event) {
    if (!event) return;
    if (!event->has_thread) ANeuralNetworksEvent_wait(event);
    else if (event->process == getpid()) pthread_join(event->thread, NULL);
    close(event->fence);
    free(event);
}
