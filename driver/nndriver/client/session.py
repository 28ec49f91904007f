"""A client's session: it picks the transport of each call, and holds the handles."""

import select
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from google.protobuf.message import Message

from nndriver.client.background import defer, in_thread
from nndriver.client.recovery import repeat_at_home
from nndriver.client.transports.base import Lost, Transport, lost
from nndriver.client.transports.rpc import GrpcTransport
from nndriver.client.transports.shared_pools import SharedPools
from nndriver.client.transports.slots import Slots
from nndriver.errors import DriverError
from nndriver.model.content import SealedBytes
from nndriver.transport.event_loop import background_loop
from nndriver.transport.local_socket import ask
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.local_pb2 import ShareRequest


class Session:
    """It lasts for as long as one connection or one gRPC call, and so ends when it is dropped."""

    def __init__(self, grpc: GrpcTransport, local_socket: str | None, secret: str) -> None:
        """It is opened on the local socket if that can be reached, and otherwise over gRPC."""
        self.grpc, self.address = grpc, grpc.address
        self.slots: Slots | None = None
        self.is_spread = False
        """Whether a balancer has sent calls to other replicas than this session's."""
        self.is_out_of_reach = self.is_inherited = False
        self._link: socket.socket | None = None
        self._call: Any = None
        self._ends: list[None] = []
        """Not empty once it has ended. A callback holds this, and so does not keep the session."""
        self._on_end: list[Callable[[], None]] = []
        request = ShareRequest(open_session=True, secret=secret, client=grpc.client)
        if local_socket and (granted := ask(local_socket, request)):
            self._link, self.name = granted.link, granted.response.handle
            weakref.finalize(self, _hang_up, granted.link).atexit = False
            pools = SharedPools(local_socket, self.name, partial(_release_soon, weakref.ref(self)))
            self.slots = Slots(pools, self.address)
        else:
            self._call = grpc.open_stream("OpenSession", pb.OpenSessionRequest())
            self._call.add_done_callback(partial(_note_end, self._ends))
            self.name = grpc.next_message(self._call).session

    @property
    def is_open(self) -> bool:
        if self._link and not self._ends:
            events = select.poll()
            events.register(self._link, select.POLLIN)  # The service sends nothing on it.
            self._ends += [None] * len(events.poll(0))
        return not self._ends

    def check_open(self) -> None:
        if not self.is_open:
            raise lost(self.address, "the session has ended: the service has stopped", Lost)

    def transport(
        self, model: str = "", otherwise: Callable[[], Transport] | None = None, stream: str = ""
    ) -> Transport:
        """For one call: a slot if one can be had, or else gRPC."""
        if self.slots and (slot := self.slots.take(model, stream)):
            return slot
        self.check_open()
        return otherwise() if otherwise else self.grpc

    def call(self, method: str, request: Message, attachment: SealedBytes | None = None) -> Any:
        return self.transport().call(method, request, attachment)

    def note_unknown(self) -> None:
        """One of its names was unknown where a call arrived."""
        self.check_open()
        self.is_spread = True

    def at_home(self, call: Callable[[], Any]) -> Any:
        """For a call that only this session's replica can serve."""
        return repeat_at_home(call, self)

    def release(self, handle: str, is_repeat: bool = False) -> None:
        """Whatever goes wrong, what the handle names is gone with the session."""
        if self.slots and not self.is_inherited:
            self.slots.forget(handle)
        call = partial(self.call, "Release", pb.ReleaseRequest(handle=handle))
        with suppress(DriverError):
            # If an interrupted call did arrive, "unknown" is no sign of a balancer.
            call() if is_repeat and not self.is_spread else self.at_home(call)

    def on_end(self, callback: Callable[[], None]) -> None:
        """It is called once, on a thread of its own."""
        notify = partial(in_thread, "nndriver-death", callback)
        if self._link is None:
            self._call.add_done_callback(lambda _: notify())
            return
        loop, link = background_loop("nndriver-client"), self._link
        callbacks = self._on_end

        def on_readable() -> None:
            loop.remove_reader(link)
            while callbacks:
                callbacks.pop()()

        callbacks.append(notify)
        loop.call_soon_threadsafe(loop.add_reader, link, on_readable)

    def close(self) -> None:
        self._ends.append(None)
        if self._link and self.slots:
            if self.is_inherited:  # A shutdown would end the parent's session.
                self._link.close()
            else:
                _hang_up(self._link)
            self.slots.close(is_inherited=self.is_inherited)


class Handle:
    """Something that the service keeps until this is released or dropped."""

    def __init__(self, session: Session, name: str) -> None:
        self.session, self.name = session, name
        self._release_soon = weakref.finalize(self, defer, partial(session.release, name))
        self._release_soon.atexit = False

    def release(self) -> None:
        try:
            if self._release_soon.alive:
                self.session.release(self.name)
                self._release_soon.detach()
        finally:
            if self._release_soon.alive:  # After an interrupt, another thread finishes the job.
                defer(partial(self.session.release, self.name, is_repeat=True))
                self._release_soon.detach()


def _hang_up(link: socket.socket) -> None:
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def _note_end(ends: list[None], call: object) -> None:
    ends.append(None)


def _release_soon(session: weakref.ref[Session], handle: str) -> None:
    """Memory does not keep its session alive, since the session's end frees it anyway."""
    if alive := session():
        defer(partial(alive.release, handle))
