"""The client's side of `local.proto`'s socket: it opens a session, and shares memory in it."""

import os
import socket
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from nndriver.forking import new_lock
from nndriver.transport import wire
from nndriver.transport.memory import Mapping
from nndriver.transport.slot import LAYOUT_VERSION
from nndriver.v1.local_pb2 import ShareRequest, ShareResponse

_ANSWER_SECONDS = 10


class Granted(NamedTuple):
    link: socket.socket
    response: ShareResponse
    descriptors: list[int]


def ask(path: str, request: ShareRequest, *descriptors: int) -> Granted | None:
    """None if the service refuses, is not there, or has another layout. Then gRPC is used."""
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
        if response.layout_version != LAYOUT_VERSION:
            for each in received:
                os.close(each)
        elif received or response.handle:
            link.settimeout(None)
            on_failure.pop_all()
            return Granted(link, response, received)
    return None


class SharedPools:
    """The memory that one session has shared. The service keeps each for as long as we do."""

    def __init__(self, path: str, session: str, release: Callable[[str], None]) -> None:
        self.path, self.session, self._release = path, session, release
        self._lock = new_lock()
        self._handles: weakref.WeakKeyDictionary[Mapping, str] = weakref.WeakKeyDictionary()

    def handle_of(self, mapping: Mapping) -> str | None:
        """It shares the memory on first use. None if the service will not take it."""
        with self._lock:
            if mapping not in self._handles:
                granted = ask(self.path, ShareRequest(session=self.session), mapping.descriptor)
                if granted is None:
                    return None
                granted.link.close()
                handle = self._handles[mapping] = granted.response.handle
                weakref.finalize(mapping, self._release, handle).atexit = False
            return self._handles[mapping]
