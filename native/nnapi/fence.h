/* A fence is any descriptor that becomes readable when it is signalled: the kernel's sync file,
 * an eventfd, a pipe or a socket. It has failed if it hangs up with nothing to read. */
#ifndef NND_NNAPI_FENCE_H
#define NND_NNAPI_FENCE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { FENCE_PENDING, FENCE_SIGNALLED, FENCE_FAILED } fence_state;

/* The monotonic clock, in nanoseconds. */
int64_t fence_clock(void);
/* Until one has failed, all are signalled, or the clock reaches `deadline`. INT64_MAX is never. */
fence_state await_fences(const int *fences, uint32_t count, int64_t deadline);

/* `ends[0]` is the fence, and `ends[1]` is for `end_fence`. */
bool make_fence(int ends[2]);
/* It closes `end`. */
void end_fence(int end, bool has_succeeded);

#endif
