/* ANeuralNetworksMemory. A file is mapped only here, since one that shrinks would end the service.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "nnapi/objects.h"

enum { COPY_SOURCE_MEMORY = 1, COPY_DATA, COPY_TARGET_MEMORY, COPY_SIZE };

static bool is_within(size_t offset, size_t length, uint64_t size) {
    return offset <= size && length <= size - offset;
}

int ANeuralNetworksMemory_createFromFd(size_t size, int protection, int file, size_t offset,
                                       ANeuralNetworksMemory **memory) {
    if (!memory) return ANEURALNETWORKS_UNEXPECTED_NULL;
    *memory = NULL;
    struct stat status;
    if (!size || fstat(file, &status))
        return refuse(ANEURALNETWORKS_BAD_DATA, "a memory needs a size and an open descriptor");
    if (!is_within(offset, size, S_ISREG(status.st_mode) ? (uint64_t)status.st_size : SIZE_MAX / 2))
        return refuse(ANEURALNETWORKS_BAD_DATA, "the memory would reach past the end of its file");

    ANeuralNetworksMemory *created = calloc(1, sizeof *created);
    if (!created) return ANEURALNETWORKS_OUT_OF_MEMORY;
    size_t lead = offset % (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *mapping =
        mmap(NULL, lead + size, protection, MAP_SHARED, file, (off_t)(offset - lead));
    if (mapping == MAP_FAILED) {
        nnd_error error;
        nnd_fail_with_errno(&error, "map the memory");
        free(created);
        return refuse(ANEURALNETWORKS_UNMAPPABLE, error.message);
    }
    created->data = mapping + lead;
    created->size = size;
    created->protection = protection;
    created->lead = lead;
    created->references = 1;
    *memory = created;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksMemory_createFromAHardwareBuffer(const AHardwareBuffer *buffer,
                                                    ANeuralNetworksMemory **memory) {
    if (memory) *memory = NULL;
    if (!buffer || !memory) return ANEURALNETWORKS_UNEXPECTED_NULL;
    return refuse(ANEURALNETWORKS_OP_FAILED, "hardware buffers exist only on Android");
}

void ANeuralNetworksMemory_free(ANeuralNetworksMemory *memory) {
    if (!memory || --memory->references) return;
    if (memory->data) munmap(memory->data - memory->lead, memory->lead + memory->size);
    release_remote(&memory->buffer);
    free(memory);
}

int check_mapped(const ANeuralNetworksMemory *memory, size_t offset, size_t length, int use) {
    const char *cause = NULL;
    if (!memory->data) cause = "a memory from a descriptor takes no offset and no length";
    else if (!length || !is_within(offset, length, memory->size))
        cause = "the offset and the length do not give a part of the memory";
    else if (!(memory->protection & use))
        cause = use == PROT_READ ? "the memory is not readable" : "the memory is not writable";
    return cause ? refuse(ANEURALNETWORKS_BAD_DATA, cause) : ANEURALNETWORKS_NO_ERROR;
}

static int copy_mapped(nnd_bytes source, const ANeuralNetworksMemory *target) {
    if (source.size != target->size)
        return refuse(ANEURALNETWORKS_BAD_DATA, "the two memories differ in size");
    memmove(target->data, source.data, source.size);
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksMemory_copy(const ANeuralNetworksMemory *source,
                               const ANeuralNetworksMemory *target) {
    if (!source || !target) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int result = ANEURALNETWORKS_NO_ERROR;
    if (source == target) return result;
    if (source->data && (result = check_mapped(source, 0, source->size, PROT_READ))) return result;
    if (target->data && (result = check_mapped(target, 0, target->size, PROT_WRITE))) return result;
    nnd_bytes content = {source->data, source->size};
    if (source->data && target->data) return copy_mapped(content, target);

    nnd_buffer message = {0}, response = {0};
    if (source->data) nnd_put_bytes(&message, COPY_DATA, content);
    else nnd_put_text(&message, COPY_SOURCE_MEMORY, source->buffer.handle);
    if (target->data) nnd_put_number(&message, COPY_SIZE, target->size);
    else nnd_put_text(&message, COPY_TARGET_MEMORY, target->buffer.handle);
    result = ask(source->data ? &target->buffer : &source->buffer, COPY, &message, &response);
    if (!result && target->data)
        result = copy_mapped(nnd_find(nnd_view(&response), RESPONSE_DATA).content, target);
    nnd_free(&response);
    return result;
}
