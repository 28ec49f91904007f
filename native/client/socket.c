#include "client/socket.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#define DEFAULT_ADDRESS "127.0.0.1:50051"
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* A connection waits while a worker restarts. */
enum { ANSWER_SECONDS = 30 };
enum { PACKET_BYTES = 4096, LAYOUT_VERSION = 3 };
enum { SHARE_FAILURE = 1, SHARE_HANDLE = 2, SHARE_LAYOUT_VERSION = 5 };
enum { FAILURE_STATUS = 1, FAILURE_MESSAGE = 2 };

static const char *const STATUS_NAMES[] = {
    [NND_DEVICE_UNAVAILABLE] = "DEVICE_UNAVAILABLE",
    [NND_GENERAL_FAILURE] = "GENERAL_FAILURE",
    [NND_OUTPUT_INSUFFICIENT_SIZE] = "OUTPUT_INSUFFICIENT_SIZE",
    [NND_INVALID_ARGUMENT] = "INVALID_ARGUMENT",
    [NND_MISSED_DEADLINE_TRANSIENT] = "MISSED_DEADLINE_TRANSIENT",
    [NND_MISSED_DEADLINE_PERSISTENT] = "MISSED_DEADLINE_PERSISTENT",
    [NND_RESOURCE_EXHAUSTED_TRANSIENT] = "RESOURCE_EXHAUSTED_TRANSIENT",
    [NND_RESOURCE_EXHAUSTED_PERSISTENT] = "RESOURCE_EXHAUSTED_PERSISTENT",
};

/* The ways in which `--listen` may spell a host that takes connections to 127.0.0.1. */
static const char *const LOOPBACK_HOSTS[] = {"127.0.0.1", "localhost", "0.0.0.0", "[::]"};

typedef union {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
} control_message;

int nnd_dial(const nnd_endpoint *endpoint, nnd_error *error) {
    int link = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (link < 0) {
        nnd_fail_with_errno(error, "make a socket");
        return -1;
    }
    struct timeval limit = {.tv_sec = ANSWER_SECONDS};
    setsockopt(link, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    setsockopt(link, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    while (connect(link, (const struct sockaddr *)&endpoint->name, endpoint->length)) {
        if (errno == EINTR) continue;
        nnd_fail_with_errno(error, "connect");
        close(link);
        return -1;
    }
    return link;
}

/* The socket's name is the three parts joined. An abstract name starts with a zero byte. */
static int dial_name(bool is_abstract, const char *first, const char *second, const char *third,
                     nnd_endpoint *endpoint, nnd_error *error) {
    *endpoint = (nnd_endpoint){.name.sun_family = AF_UNIX};
    size_t room = sizeof endpoint->name.sun_path - is_abstract;
    int length =
        snprintf(endpoint->name.sun_path + is_abstract, room, "%s%s%s", first, second, third);
    if (length < 0 || (size_t)length >= room) {
        nnd_fail(error, NND_INVALID_ARGUMENT, "the address is too long");
        return -1;
    }
    endpoint->length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + is_abstract + length);
    return nnd_dial(endpoint, error);
}

static bool starts_with(const char *text, const char *prefix) {
    return !strncmp(text, prefix, strlen(prefix));
}

static int dial_address(const char *address, nnd_endpoint *endpoint, nnd_error *error) {
    if (starts_with(address, "unix:")) {
        const char *path = address + strlen(starts_with(address, "unix://") ? "unix://" : "unix:");
        return dial_name(false, path, ".shm", "", endpoint, error);
    }
    const char *port = strrchr(address, ':');
    if (!port || port == address || !port[1] || port[1 + strspn(port + 1, "0123456789")]) {
        nnd_fail(error, NND_INVALID_ARGUMENT, "expected unix:PATH or HOST:PORT");
        return -1;
    }
    int link = dial_name(true, "nndriver-", address, "", endpoint, error);
    if (starts_with(address, "127.0.0.1:") || starts_with(address, "localhost:"))
        for (size_t each = 0; link < 0 && each < COUNT(LOOPBACK_HOSTS); each++)
            link = dial_name(true, "nndriver-", LOOPBACK_HOSTS[each], port, endpoint, NULL);
    return link;
}

int nnd_find_service(const char *address, nnd_endpoint *endpoint, nnd_error *error) {
    if (!address || !*address) address = secure_getenv("NNDRIVER_SERVER");
    if (!address || !*address) address = DEFAULT_ADDRESS;
    nnd_error cause;
    int link = dial_address(address, endpoint, &cause);
    if (link < 0)
        nnd_fail(error, cause.status,
                 "no service on this host at %.120s (%s): start `nndriver serve`, or set "
                 "NNDRIVER_SERVER to its --listen",
                 address, cause.message);
    return link;
}

bool nnd_may_send_token(int link, const nnd_endpoint *endpoint) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (endpoint->name.sun_path[0]) return true; /* A file, which its folder protects. */
    return !getsockopt(link, SOL_SOCKET, SO_PEERCRED, &peer, &size) &&
           (peer.uid == 0 || peer.uid == geteuid());
}

bool nnd_send_packet(int link, nnd_bytes packet, int descriptor, nnd_error *error) {
    control_message control = {.room = {0}};
    struct iovec data = {(void *)packet.data, packet.size};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (descriptor >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof descriptor);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(control.room + CMSG_LEN(0), &descriptor, sizeof descriptor);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    while (sendmsg(link, &message, MSG_NOSIGNAL) < 0)
        if (errno != EINTR) return nnd_fail_with_errno(error, "reach the service");
    return true;
}

static bool read_grant(nnd_bytes response, nnd_grant *grant, nnd_error *error) {
    if (!nnd_check_answer(response, SHARE_FAILURE, error)) return false;
    if (nnd_find(response, SHARE_LAYOUT_VERSION).value < LAYOUT_VERSION)
        return nnd_fail(error, NND_DEVICE_UNAVAILABLE, "the service is older than this library");
    return nnd_copy_handle(grant->handle, nnd_find(response, SHARE_HANDLE).content, error);
}

bool nnd_share(int link, const nnd_buffer *request, int descriptor, nnd_grant *grant,
               nnd_error *error) {
    grant->descriptor = -1;
    if (request->has_failed) return nnd_fail_for_memory(error);
    if (!nnd_send_packet(link, nnd_view(request), descriptor, error)) return false;

    uint8_t packet[PACKET_BYTES];
    control_message control = {.room = {0}};
    struct iovec data = {packet, sizeof packet};
    /* With room for one descriptor only, the kernel closes any others. */
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    ssize_t size;
    do size = recvmsg(link, &message, MSG_CMSG_CLOEXEC);
    while (size < 0 && errno == EINTR);
    if (size <= 0) return nnd_fail(error, NND_DEVICE_UNAVAILABLE, "the service does not answer");
    if (control.header.cmsg_type == SCM_RIGHTS && control.header.cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(&grant->descriptor, control.room + CMSG_LEN(0), sizeof(int));

    if (read_grant((nnd_bytes){packet, (size_t)size}, grant, error)) return true;
    if (grant->descriptor >= 0) close(grant->descriptor);
    grant->descriptor = -1;
    return false;
}

bool nnd_check_answer(nnd_bytes answer, uint32_t failure_field, nnd_error *error) {
    nnd_bytes failure = {0};
    for (nnd_field field; nnd_next(&answer, &field);)
        if (field.number == failure_field) failure = field.content;
    if (answer.size) return nnd_fail(error, NND_GENERAL_FAILURE, "the service's answer is damaged");
    if (!failure.data) return true;

    nnd_bytes name = nnd_find(failure, FAILURE_STATUS).content;
    nnd_bytes cause = nnd_find(failure, FAILURE_MESSAGE).content;
    nnd_status status = NND_GENERAL_FAILURE;
    for (size_t each = NND_NONE + 1; each < COUNT(STATUS_NAMES); each++)
        if (nnd_equal(name, nnd_text(STATUS_NAMES[each]))) status = (nnd_status)each;
    int length = cause.size < sizeof error->message ? (int)cause.size : (int)sizeof error->message;
    return nnd_fail(error, status, "%.*s", length, length ? (const char *)cause.data : "");
}

bool nnd_copy_handle(char handle[NND_HANDLE_BYTES], nnd_bytes from, nnd_error *error) {
    if (from.size >= NND_HANDLE_BYTES)
        return nnd_fail(error, NND_GENERAL_FAILURE, "the service gave a handle that is too long");
    if (from.size) memcpy(handle, from.data, from.size);
    handle[from.size] = 0;
    return true;
}
