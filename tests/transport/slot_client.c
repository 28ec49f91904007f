/* A client that follows docs/shared-memory.md, in C11 with only libc.
 *
 *     slot_client SOCKET SECRET MODEL RUNS
 *
 * MODEL is a serialized OperationList from four floats to four floats. Run n has the inputs
 * n, n + 1, n + 2 and n + 3, and prints a line: the length of its answer, and its outputs.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { /* Offsets in a slot, in bytes. */
    CLIENT_COUNT = 0, CLIENT_LENGTH = 4, CLIENT_KIND = 8, CLIENT_ASLEEP = 128,
    SERVICE_COUNT = 256, SERVICE_LENGTH = 260, SERVICE_SPIN = 264, SERVICE_ASLEEP = 384,
    VERSION = 512, HEADER_BYTES = 4096,
};
enum { KIND_EXECUTE, KIND_CALL };
enum { ELEMENTS = 4, POOL_BYTES = 4096, SPIN_TURNS = 200000 };

static void require(int holds, const char *problem) {
    if (!holds) {
        fprintf(stderr, "%s\n", problem);
        exit(1);
    }
}

/* Just enough of Protocol Buffers. Field numbers are those of local.proto and driver.proto. */

typedef struct {
    size_t size;
    unsigned char bytes[4096];
} Bytes;

static void append(Bytes *to, const void *bytes, size_t size) {
    require(size <= sizeof to->bytes - to->size, "a message is too long");
    memcpy(to->bytes + to->size, bytes, size);
    to->size += size;
}

static void put_varint(Bytes *to, uint64_t value) {
    do {
        unsigned char digit = (value & 127) | (value > 127 ? 128 : 0);
        append(to, &digit, 1);
    } while (value >>= 7);
}

static void put_number(Bytes *to, unsigned field, uint64_t value) {
    put_varint(to, field << 3);
    put_varint(to, value);
}

static void put_bytes(Bytes *to, unsigned field, const Bytes *value) {
    put_varint(to, field << 3 | 2);
    put_varint(to, value->size);
    append(to, value->bytes, value->size);
}

static void put_text(Bytes *to, unsigned field, const char *text) {
    Bytes value = {0};
    append(&value, text, strlen(text));
    put_bytes(to, field, &value);
}

static uint64_t take_varint(const Bytes *from, size_t *at) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
        require(*at < from->size && shift < 64, "a number is cut short");
        value |= (uint64_t)(from->bytes[*at] & 127) << shift;
        if (from->bytes[(*at)++] < 128) return value;
    }
}

/* The first field of that number: its value, or its length and `content`. 0 if there is none. */
static uint64_t find(const Bytes *message, unsigned field, Bytes *content) {
    content->size = 0;
    for (size_t at = 0; at < message->size;) {
        uint64_t tag = take_varint(message, &at), type = tag & 7;
        uint64_t value = type == 0 || type == 2 ? take_varint(message, &at) : 0;
        uint64_t size = type == 0 ? 0 : type == 2 ? value : type == 1 ? 8 : 4;
        require(size <= message->size - at, "a field is cut short");
        if (tag >> 3 == field) {
            append(content, message->bytes + at, size);
            return value;
        }
        at += size;
    }
    return 0;
}

static Bytes field_of(const Bytes *message, unsigned field) {
    Bytes content;
    find(message, field, &content);
    return content;
}

static void exit_on_failure(const Bytes *answer, unsigned field) {
    Bytes failure = field_of(answer, field);
    Bytes status = field_of(&failure, 1), cause = field_of(&failure, 2);
    if (failure.size) {
        fprintf(stderr, "%.*s: %.*s\n", (int)status.size, status.bytes, (int)cause.size, cause.bytes);
        exit(1);
    }
}

/* The socket. A descriptor of -1 is none. */

typedef union {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
} Control;

static void send_packet(int link, void *bytes, size_t size, int descriptor) {
    Control control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)),
                                  .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct msghdr packet = {.msg_iov = &(struct iovec){bytes, size}, .msg_iovlen = 1};
    if (descriptor >= 0) {
        memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
        packet.msg_control = &control;
        packet.msg_controllen = sizeof control;
    }
    require(sendmsg(link, &packet, MSG_NOSIGNAL) == (ssize_t)size, "cannot send a packet");
}

typedef struct {
    int link, descriptor;
    Bytes handle;
} Granted;

static Granted share(const char *name, Bytes *request, int descriptor) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    require(strlen(name) < sizeof address.sun_path, "the socket's name is too long");
    strcpy(address.sun_path, name);
    if (name[0] == '@') address.sun_path[0] = 0;
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + strlen(name);
    Granted granted = {.link = socket(AF_UNIX, SOCK_SEQPACKET, 0), .descriptor = -1};
    require(!connect(granted.link, (struct sockaddr *)&address, length), "cannot connect");
    send_packet(granted.link, request->bytes, request->size, descriptor);

    Bytes response;
    Control control;
    struct msghdr packet = {.msg_iov = &(struct iovec){response.bytes, sizeof response.bytes},
                            .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t size = recvmsg(granted.link, &packet, 0);
    require(size > 0, "no ShareResponse came");
    response.size = size;
    exit_on_failure(&response, 1);
    if (CMSG_FIRSTHDR(&packet)) memcpy(&granted.descriptor, CMSG_DATA(&control.header), sizeof(int));
    granted.handle = field_of(&response, 2);
    return granted;
}

static int sealed_memfd(const void *bytes, size_t size, int seals) {
    int descriptor = memfd_create("slot_client", MFD_ALLOW_SEALING);
    require(write(descriptor, bytes, size) == (ssize_t)size, "cannot fill a memfd");
    require(!fcntl(descriptor, F_ADD_SEALS, seals), "cannot seal a memfd");
    return descriptor;
}

static void *map(int descriptor, size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    require(memory != MAP_FAILED, "cannot map a memfd");
    return memory;
}

/* A slot. */

typedef struct {
    int link, descriptor;
    _Atomic uint32_t *words;
    uint32_t posted;
    Bytes answer;
} Slot;

static uint32_t load(Slot *slot, int offset) {
    return atomic_load_explicit(slot->words + offset / 4, memory_order_relaxed);
}

static void store(Slot *slot, int offset, uint32_t value) {
    atomic_store_explicit(slot->words + offset / 4, value, memory_order_relaxed);
}

static int is_answered(Slot *slot) { return load(slot, SERVICE_COUNT) == slot->posted; }

/* Posts a message, and waits for slot->answer. An empty message repeats the last. */
static void exchange(Slot *slot, uint32_t kind, const Bytes *message, int may_spin) {
    int turns = may_spin && load(slot, SERVICE_SPIN) ? SPIN_TURNS : 0;
    ssize_t size = message->size;
    require(!size || pwrite(slot->descriptor, message->bytes, size, HEADER_BYTES) == size,
            "cannot write the message");
    store(slot, CLIENT_LENGTH, size);
    store(slot, CLIENT_KIND, kind);
    atomic_thread_fence(memory_order_release); /* 1: the data before the count. */
    store(slot, CLIENT_COUNT, ++slot->posted);
    atomic_thread_fence(memory_order_seq_cst); /* 2: the count before the peer's flag. */
    if (load(slot, SERVICE_ASLEEP)) send(slot->link, ".", 1, MSG_DONTWAIT | MSG_NOSIGNAL);

    while (turns && !is_answered(slot)) turns--;
    if (!is_answered(slot)) {
        store(slot, CLIENT_ASLEEP, 1);
        atomic_thread_fence(memory_order_seq_cst); /* 3: our flag before the peer's count. */
        while (!is_answered(slot)) {
            char byte;
            ssize_t got = recv(slot->link, &byte, 1, 0);
            require(got > 0 || (got < 0 && errno == EINTR) || is_answered(slot),
                    "the service has closed the slot");
        }
        store(slot, CLIENT_ASLEEP, 0);
    }

    atomic_thread_fence(memory_order_acquire); /* 4: the count before the data. */
    if ((size = load(slot, SERVICE_LENGTH))) {
        require((size_t)size <= sizeof slot->answer.bytes, "the answer is too long");
        require(pread(slot->descriptor, slot->answer.bytes, size, HEADER_BYTES) == size,
                "cannot read the answer");
        slot->answer.size = size;
    }
    exit_on_failure(&slot->answer, kind == KIND_CALL ? 2 : 8);
}

/* Gives the method's response. The attachment may be NULL. */
static Bytes call(Slot *slot, const char *method, const Bytes *request, const Bytes *attachment) {
    Bytes message = {0};
    put_text(&message, 1, method);
    put_bytes(&message, 2, request);
    if (attachment) {
        int seals = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW;
        int descriptor = sealed_memfd(attachment->bytes, attachment->size, seals);
        send_packet(slot->link, ".", 1, descriptor);
        close(descriptor);
        put_number(&message, 3, attachment->size);
    }
    exchange(slot, KIND_CALL, &message, 0);
    return field_of(&slot->answer, 1);
}

/* The steps of a whole client. */

static Bytes prepare(Slot *slot, const Bytes *session, const char *path) {
    Bytes content, model = {0}, request = {0};
    FILE *file = fopen(path, "rb");
    require(file != NULL, "cannot open the model");
    content.size = fread(content.bytes, 1, sizeof content.bytes, file);
    require(feof(file), "cannot read the whole model");
    fclose(file);
    put_number(&model, 6, 1); /* attachment: ATTACHMENT_OPERATION_LIST */
    put_bytes(&request, 1, session);
    put_bytes(&request, 2, &model);
    Bytes response = call(slot, "Prepare", &request, &content);
    return field_of(&response, 1);
}

/* The input lies at the start of the pool, and the rest is room for the output. */
static Bytes execute_request(const Bytes *session, const Bytes *pool, const Bytes *model) {
    Bytes place = {0}, input = {0}, request = {0};
    put_bytes(&place, 1, pool);
    put_text(&input, 1, "float32");
    put_number(&input, 2, ELEMENTS);
    put_bytes(&input, 6, &place);
    put_number(&place, 2, ELEMENTS * sizeof(float));
    put_bytes(&request, 1, model);
    put_bytes(&request, 2, &input);
    put_bytes(&request, 7, session);
    put_bytes(&request, 10, &place); /* output_place */
    return request;
}

int main(int count, char **arguments) {
    require(count == 5, "usage: slot_client SOCKET SECRET MODEL RUNS");
    const char *name = arguments[1];

    Bytes request = {0};
    put_number(&request, 4, 1); /* open_session */
    put_text(&request, 5, arguments[2]);
    Granted session = share(name, &request, -1);

    int memory = sealed_memfd((char[POOL_BYTES]){0}, POOL_BYTES, F_SEAL_SHRINK);
    float *floats = map(memory, POOL_BYTES);
    request.size = 0;
    put_bytes(&request, 1, &session.handle);
    Granted pool = share(name, &request, memory);
    close(pool.link);

    put_number(&request, 3, 1); /* open_slot */
    Granted opened = share(name, &request, -1);
    Slot slot = {.link = opened.link, .descriptor = opened.descriptor,
                 .words = map(opened.descriptor, HEADER_BYTES)};
    require(load(&slot, VERSION) >= 2, "the slot's layout is too old");

    Bytes model = prepare(&slot, &session.handle, arguments[3]);
    request = execute_request(&session.handle, &pool.handle, &model);
    for (int run = 0; run < atoi(arguments[4]); run++) {
        for (int each = 0; each < ELEMENTS; each++) floats[each] = run + each;
        exchange(&slot, KIND_EXECUTE, &request, run / 10 % 2); /* Both ways to wait get a turn. */
        request.size = 0;
        Bytes output = field_of(&slot.answer, 1), place = field_of(&output, 6), unused;
        uint64_t offset = find(&place, 2, &unused);
        require(place.size && offset <= POOL_BYTES - ELEMENTS * sizeof(float), "no output is placed");
        printf("%u", (unsigned)load(&slot, SERVICE_LENGTH));
        for (int each = 0; each < ELEMENTS; each++) printf(" %g", floats[offset / sizeof(float) + each]);
        printf("\n");
    }

    request.size = 0;
    put_bytes(&request, 1, &model);
    call(&slot, "Release", &request, NULL);
    require(slot.answer.size == 2 && !memcmp(slot.answer.bytes, "\x78\x00", 2),
            "an empty answer is not 78 00");
    return close(session.link);
}
