/* The runtime's constants, and its one device: the service. */
#include <stdlib.h>
#include <string.h>

#include "nnapi/objects.h"

enum { DEVICE_NAME = 1, DEVICE_VERSION, DEVICE_TYPE, DEVICE_FEATURE_LEVEL };
enum { DEVICES_NUMBERS = 1 };

struct ANeuralNetworksDevice {
    char name[NND_HANDLE_BYTES], version[NND_HANDLE_BYTES];
    int32_t type;
    int64_t feature_level;
    ANeuralNetworksDevice *earlier;
};

/* An app may keep a device for ever, so each way in which a service has described itself stays. */
static ANeuralNetworksDevice *_Atomic latest;

int64_t ANeuralNetworks_getRuntimeFeatureLevel(void) { return ANEURALNETWORKS_FEATURE_LEVEL_8; }

uint64_t ANeuralNetworks_getDefaultLoopTimeout(void) { return UINT64_C(2000000000); }

uint64_t ANeuralNetworks_getMaximumLoopTimeout(void) { return UINT64_C(15000000000); }

static bool is_alike(const ANeuralNetworksDevice *first, const ANeuralNetworksDevice *second) {
    return !strcmp(first->name, second->name) && !strcmp(first->version, second->version) &&
           first->type == second->type && first->feature_level == second->feature_level;
}

static int keep_device(nnd_bytes description, ANeuralNetworksDevice **kept) {
    ANeuralNetworksDevice *device = calloc(1, sizeof *device);
    if (!device) return ANEURALNETWORKS_OUT_OF_MEMORY;
    nnd_copy_handle(device->name, nnd_find(description, DEVICE_NAME).content, NULL);
    nnd_copy_handle(device->version, nnd_find(description, DEVICE_VERSION).content, NULL);
    device->type = (int32_t)nnd_find(description, DEVICE_TYPE).value;
    device->feature_level = (int64_t)nnd_find(description, DEVICE_FEATURE_LEVEL).value;
    device->earlier = latest;
    do {
        if (device->earlier && is_alike(device->earlier, device)) {
            *kept = device->earlier;
            free(device);
            return ANEURALNETWORKS_NO_ERROR;
        }
    } while (!atomic_compare_exchange_weak(&latest, &device->earlier, device));
    *kept = device;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworks_getDeviceCount(uint32_t *count) {
    if (!count) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int result = ask(NULL, GET_DEVICE, NULL, NULL);
    *count = !result;
    return result;
}

int ANeuralNetworks_getDevice(uint32_t index, ANeuralNetworksDevice **device) {
    if (!device) return ANEURALNETWORKS_UNEXPECTED_NULL;
    if (index) return refuse(ANEURALNETWORKS_BAD_DATA, "there is only device 0");
    nnd_buffer response = {0};
    int result = ask(NULL, GET_DEVICE, NULL, &response);
    if (!result)
        result = keep_device(nnd_find(nnd_view(&response), RESPONSE_DEVICE).content, device);
    nnd_free(&response);
    return result;
}

int ANeuralNetworksDevice_getName(const ANeuralNetworksDevice *device, const char **name) {
    if (!device || !name) return ANEURALNETWORKS_UNEXPECTED_NULL;
    *name = device->name;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksDevice_getVersion(const ANeuralNetworksDevice *device, const char **version) {
    if (!device || !version) return ANEURALNETWORKS_UNEXPECTED_NULL;
    *version = device->version;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksDevice_getType(const ANeuralNetworksDevice *device, int32_t *type) {
    if (!device || !type) return ANEURALNETWORKS_UNEXPECTED_NULL;
    *type = device->type;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksDevice_getFeatureLevel(const ANeuralNetworksDevice *device, int64_t *level) {
    if (!device || !level) return ANEURALNETWORKS_UNEXPECTED_NULL;
    int64_t most = ANeuralNetworks_getRuntimeFeatureLevel();
    *level = device->feature_level < most ? device->feature_level : most;
    return ANEURALNETWORKS_NO_ERROR;
}

int ANeuralNetworksDevice_wait(const ANeuralNetworksDevice *device) {
    return device ? ask(NULL, GET_DEVICE, NULL, NULL) : ANEURALNETWORKS_UNEXPECTED_NULL;
}

int put_devices(nnd_buffer *message, const ANeuralNetworksDevice *const *devices, uint32_t count) {
    for (uint32_t each = 0; each < count; each++)
        if (!devices[each]) return ANEURALNETWORKS_UNEXPECTED_NULL;
    for (uint32_t each = 0; each < count; each++) {
        const ANeuralNetworksDevice *known = latest;
        while (known && known != devices[each]) known = known->earlier;
        nnd_put_number(message, DEVICES_NUMBERS, known ? 0 : 1);
    }
    return ANEURALNETWORKS_NO_ERROR;
}
