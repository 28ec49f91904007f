/* The socket of local.proto, on which sessions, pools and slots are opened. Inside the client. */
#ifndef NND_SOCKET_H
#define NND_SOCKET_H

#include <sys/socket.h>
#include <sys/un.h>

#include "client/client.h"

typedef struct {
    struct sockaddr_un name;
    socklen_t length;
} nnd_endpoint;

/* What a ShareResponse gave. */
typedef struct {
    char handle[NND_HANDLE_BYTES];
    /* The caller's to close, or -1. */
    int descriptor;
} nnd_grant;

/* Each gives a connection, or -1. The first also says where it found the service. */
int nnd_find_service(const char *address, nnd_endpoint *endpoint, nnd_error *error);
int nnd_dial(const nnd_endpoint *endpoint, nnd_error *error);
/* False if another user may have taken the service's name. */
bool nnd_may_send_token(int link, const nnd_endpoint *endpoint);

/* `descriptor` goes along, unless it is -1. */
bool nnd_send_packet(int link, nnd_bytes packet, int descriptor, nnd_error *error);
/* Sends a ShareRequest, and reads its response. */
bool nnd_share(int link, const nnd_buffer *request, int descriptor, nnd_grant *grant,
               nnd_error *error);
/* False if an answer is damaged, or has a Failure in that field. */
bool nnd_check_answer(nnd_bytes answer, uint32_t failure_field, nnd_error *error);

#endif
