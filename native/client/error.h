/* Why a call failed. */
#ifndef NND_ERROR_H
#define NND_ERROR_H

#include <stdbool.h>

/* The HAL's ErrorStatus. */
typedef enum {
    NND_NONE,
    NND_DEVICE_UNAVAILABLE,
    NND_GENERAL_FAILURE,
    NND_OUTPUT_INSUFFICIENT_SIZE,
    NND_INVALID_ARGUMENT,
    NND_MISSED_DEADLINE_TRANSIENT,
    NND_MISSED_DEADLINE_PERSISTENT,
    NND_RESOURCE_EXHAUSTED_TRANSIENT,
    NND_RESOURCE_EXHAUSTED_PERSISTENT,
} nnd_status;

typedef struct {
    nnd_status status;
    char message[512];
} nnd_error;

/* Each fills in the error, which may be NULL, and returns false. */
bool nnd_fail(nnd_error *error, nnd_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool nnd_fail_for_memory(nnd_error *error);
/* After a system call that failed. `action` completes "cannot ...". */
bool nnd_fail_with_errno(nnd_error *error, const char *action);

#endif
