"""The options of every gRPC server of a service, in a worker or in a front."""

from collections.abc import Sequence

import grpc

from nndriver.server.settings import largest_message
from nndriver.transport.wire import MAX_MESSAGE_BYTES, PING_OPTIONS

MOST_CALLS_OF_A_CONNECTION = 1024
"""Further ones wait in the client."""


def new_server(
    interceptors: Sequence[grpc.aio.ServerInterceptor], *, is_private: bool = False
) -> grpc.aio.Server:
    """On a private one each connection is a front's, and carries the calls of many clients."""
    most_calls = MOST_CALLS_OF_A_CONNECTION * (64 if is_private else 1)
    options = [
        ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_receive_message_length", largest_message()),
        ("grpc.max_concurrent_streams", most_calls),
        # Or gRPC refuses calls that keep within that number.
        ("grpc.http.overload_protection", 0),
        ("grpc.server.max_pending_requests", 64 * MOST_CALLS_OF_A_CONNECTION),
        ("grpc.server.max_pending_requests_hard_limit", 64 * MOST_CALLS_OF_A_CONNECTION),
        ("grpc.so_reuseport", 0),  # Or a second service would silently share the port.
        *PING_OPTIONS,
    ]
    return grpc.aio.server(interceptors=interceptors, options=options)
