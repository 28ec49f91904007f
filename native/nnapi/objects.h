/* The API's objects, as far as more than one file needs them. Those with `references` live until
 * the app has freed them and no other object uses them. */
#ifndef NND_NNAPI_OBJECTS_H
#define NND_NNAPI_OBJECTS_H

#include "nnapi/plans.h"
#include "nnapi/remote.h"

struct ANeuralNetworksModel {
    remote own;
};

struct ANeuralNetworksCompilation {
    remote own, prepared;
    atomic_size_t references;
    plan_cache plans;
};

struct ANeuralNetworksMemory {
    /* One from a descriptor is a buffer of the service. Any other is mapped here. */
    remote buffer;
    uint8_t *data;
    size_t size;
    int protection;
    /* From the start of the mapping, which is at a page, to `data`. */
    size_t lead;
    atomic_size_t references;
};

/* An NdkDevices. UNEXPECTED_NULL if the list has a NULL, and it then writes nothing. */
int put_devices(nnd_buffer *message, const ANeuralNetworksDevice *const *devices, uint32_t count);

/* BAD_DATA unless those bytes are mapped here, for that use: PROT_READ or PROT_WRITE. */
int check_mapped(const ANeuralNetworksMemory *memory, size_t offset, size_t length, int use);

#endif
