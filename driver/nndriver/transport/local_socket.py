"""Asks a worker for a session, a pool or a slot, on the socket of `local.proto`."""

import os
import socket
from contextlib import ExitStack, suppress
from typing import NamedTuple

from nndriver.transport import wire
from nndriver.transport.slot import LAYOUT_VERSION
from nndriver.v1.local_pb2 import ShareRequest, ShareResponse

_ANSWER_SECONDS = 10


class Granted(NamedTuple):
    link: socket.socket
    response: ShareResponse
    descriptors: list[int]


def ask(path: str, request: ShareRequest, *descriptors: int) -> Granted | None:
    """None if the service refuses, is not there, or has an older layout."""
    with suppress(OSError), ExitStack() as on_failure:
        link = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        link.settimeout(_ANSWER_SECONDS)
        link.connect(path)
        if descriptors:
            socket.send_fds(link, [request.SerializeToString()], descriptors)
        else:
            link.send(request.SerializeToString(), socket.MSG_NOSIGNAL)
        packet, received, _, _ = socket.recv_fds(link, wire.MAX_PACKET_BYTES, 1)
        for each in received:
            os.set_inheritable(each, False)
        response = ShareResponse.FromString(packet)
        if response.layout_version < LAYOUT_VERSION:  # A later one only adds.
            for each in received:
                os.close(each)
        elif received or response.handle:
            link.settimeout(None)
            on_failure.pop_all()
            return Granted(link, response, received)
    return None
