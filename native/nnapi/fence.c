#include "nnapi/fence.h"

#include <errno.h>
#include <linux/sync_file.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { SECOND_NS = 1000000000 };

int64_t fence_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * SECOND_NS + now.tv_nsec;
}

/* Of one that `poll` has reported. */
static bool has_failed(const struct pollfd *fence) {
    struct sync_file_info info = {0};
    int unread = 0;
    if (fence->revents & (POLLERR | POLLNVAL)) return true;
    if (fence->revents & POLLHUP) return ioctl(fence->fd, FIONREAD, &unread) || !unread;
    return !ioctl(fence->fd, SYNC_IOC_FILE_INFO, &info) && info.status < 0;
}

static fence_state await_polled(struct pollfd *pending, uint32_t count, int64_t deadline) {
    while (count) {
        int64_t now = fence_clock(), left = deadline > now ? deadline - now : 0;
        struct timespec limit = {(time_t)(left / SECOND_NS), (long)(left % SECOND_NS)};
        int ready = ppoll(pending, count, deadline == INT64_MAX ? NULL : &limit, NULL);
        if (!ready) return FENCE_PENDING;
        if (ready < 0 && errno != EINTR) return FENCE_FAILED;
        for (uint32_t each = count; ready > 0 && each-- > 0;) {
            if (!pending[each].revents) continue;
            if (has_failed(&pending[each])) return FENCE_FAILED;
            pending[each] = pending[--count];
        }
    }
    return FENCE_SIGNALLED;
}

fence_state await_fences(const int *fences, uint32_t count, int64_t deadline) {
    struct pollfd one = {0}, *pending = count > 1 ? calloc(count, sizeof one) : &one;
    if (!pending) return FENCE_FAILED;
    for (uint32_t each = 0; each < count; each++)
        pending[each] = (struct pollfd){.fd = fences[each], .events = POLLIN};
    fence_state state = await_polled(pending, count, deadline);
    if (pending != &one) free(pending);
    return state;
}

bool make_fence(int ends[2]) { return !socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends); }

void end_fence(int end, bool has_succeeded) {
    if (has_succeeded) send(end, ".", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    shutdown(end, SHUT_RDWR); /* A forked child may have a copy, which a close would leave open. */
    close(end);
}
