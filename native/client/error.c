#include "client/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool nnd_fail(nnd_error *error, nnd_status status, const char *format, ...) {
    if (!error) return false;
    char message[sizeof error->message]; /* An argument may be the error's own message. */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    /* Messages quote names from models, and end up on terminals. */
    for (char *each = message; *each; each++)
        if ((unsigned char)*each < ' ' || (unsigned char)*each > '~') *each = '?';
    error->status = status;
    strcpy(error->message, message);
    return false;
}

bool nnd_fail_for_memory(nnd_error *error) {
    return nnd_fail(error, NND_RESOURCE_EXHAUSTED_TRANSIENT, "out of memory");
}

bool nnd_fail_with_errno(nnd_error *error, const char *action) {
    int code = errno;
    bool is_exhausted = code == ENOMEM || code == EMFILE || code == ENFILE || code == ENOSPC;
    nnd_status status = is_exhausted ? NND_RESOURCE_EXHAUSTED_TRANSIENT : NND_DEVICE_UNAVAILABLE;
    return nnd_fail(error, status, "cannot %s: %s", action, strerror(code));
}
