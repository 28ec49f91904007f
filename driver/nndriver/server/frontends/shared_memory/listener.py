"""The socket on which clients of this host open sessions, pools and slots. See `local.proto`."""

import asyncio
import hmac
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import NamedTuple, cast

from nndriver.errors import DriverError, invalid, require
from nndriver.interface import Preference
from nndriver.server.access.local_socket import LocalSocket
from nndriver.server.calls.awaiting import free_in_background
from nndriver.server.calls.execution import ClientModel
from nndriver.server.calls.inference.service import InferenceService
from nndriver.server.calls.service import DriverService
from nndriver.server.calls.sessions import Session
from nndriver.server.frontends.failures import failure_of
from nndriver.server.frontends.shared_memory.binding import parse
from nndriver.server.frontends.shared_memory.front_slot import FrontSlot
from nndriver.server.frontends.shared_memory.notifier import Notifier
from nndriver.server.frontends.shared_memory.poller import SlotPoller
from nndriver.server.frontends.shared_memory.slot import ServedSlot
from nndriver.server.monitoring import metrics
from nndriver.transport.address import LOCAL_SUFFIX, Address
from nndriver.transport.memory import map_pool, sealed_descriptor
from nndriver.transport.slot import HEADER_BYTES, LAYOUT_VERSION, VERSION
from nndriver.transport.wire import MAX_PACKET_BYTES
from nndriver.v1.local_pb2 import ShareRequest, ShareResponse

_MOST_SILENT = 64
"""Connections that have not yet said what they want."""
_GREETING_SECONDS = 5
_RETRY_SECONDS = 0.1
_DRAIN_POLL_SECONDS = 0.005
_SWEEP_SECONDS = 0.01


class Fronts(NamedTuple):
    """What a worker needs to serve front processes."""

    secret: str
    worker_target: str
    inference: InferenceService


class Listener:
    """Used on the event loop."""

    def __init__(
        self,
        service: DriverService,
        accepts_token: Callable[[str], bool],
        fronts: Fronts | None = None,
    ) -> None:
        self._fronts = fronts
        self._service, self._accepts_token = service, accepts_token
        self._loop = asyncio.get_running_loop()
        self._binding = ExitStack()
        self._silent: dict[socket.socket, asyncio.TimerHandle] = {}
        self._session_links: set[socket.socket] = set()
        self._notifiers = weakref.WeakKeyDictionary[Session, Notifier]()
        self.slots = weakref.WeakSet[ServedSlot]()
        self._poller, self._is_sweeping = SlotPoller(), False

    def start(self, address: Address, binding: AbstractContextManager[LocalSocket]) -> None:
        """Enters `binding`, and accepts from its socket until `stop`."""
        local = self._binding.enter_context(binding)
        self._socket, service = local.listener, self._service
        service.local_socket = local.name
        # Any user can reach an abstract name, and that must not get round a socket's mode.
        self._is_as_private = local.name == LOCAL_SUFFIX or address.socket_path is None
        service.local_secret = secrets.token_hex(16)
        service.scheduler.source = self._poller
        self._socket.setblocking(False)
        self._listen()

    def stop(self) -> None:
        """Takes no new connections, and tells clients that their sessions are over."""
        if self._socket.fileno() >= 0:
            for link in (self._socket, *self._silent, *self._session_links):
                self._drop(link)
        self._binding.close()

    async def drain(self) -> None:
        """Closes each slot as soon as it has no call in flight."""
        try:
            while busy := [slot for slot in self.slots if slot.is_open]:
                for slot in busy:
                    slot.close_if_idle()
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
        finally:
            for slot in [*self.slots]:
                slot.close()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        try:
            link, _ = self._socket.accept()
        except BlockingIOError:
            return
        except OSError:  # Perhaps out of descriptors, for now.
            self._loop.remove_reader(self._socket)
            self._loop.call_later(_RETRY_SECONDS, self._listen)
            return
        if len(self._silent) >= _MOST_SILENT:
            self._drop(next(iter(self._silent)))
        link.setblocking(False)
        self._silent[link] = self._loop.call_later(_GREETING_SECONDS, self._drop, link)
        self._loop.add_reader(link, self._greet, link)

    def _drop(self, link: socket.socket) -> None:
        if timer := self._silent.pop(link, None):
            timer.cancel()
        self._session_links.discard(link)
        self._loop.remove_reader(link)
        link.close()

    def _greet(self, link: socket.socket) -> None:
        self._silent.pop(link).cancel()
        self._loop.remove_reader(link)
        with suppress(OSError), ExitStack() as cleanup:
            closing = cleanup.enter_context(ExitStack())
            closing.enter_context(link)
            packet, descriptors, _, _ = socket.recv_fds(link, MAX_PACKET_BYTES, 1)
            for descriptor in descriptors:
                cleanup.callback(os.close, descriptor)
            try:
                request = parse(ShareRequest, packet)
                is_pool = not (request.open_session or request.open_slot or request.burst_of)
                if request.open_session:
                    self._open_session(link, request, descriptors)
                else:
                    session = self._service.sessions.named(request.session)
                    has_pool = is_pool or session.is_front
                    require(len(descriptors) == has_pool, "only a pool has a descriptor")
                    if is_pool:
                        return self._open_pool(link, session, descriptors[0])
                    if session.is_front:
                        self._open_front_slot(link, session, descriptors[0])
                    else:
                        self._open_slot(link, session, request.burst_of)
                closing.pop_all()
            except DriverError as error:
                _reply(link, ShareResponse(failure=failure_of(error)))

    def _open_session(
        self, link: socket.socket, request: ShareRequest, descriptors: list[int]
    ) -> None:
        service, fronts, secret = self._service, self._fronts, request.secret.encode()
        is_front = fronts is not None and hmac.compare_digest(secret, fronts.secret.encode())
        if not (
            is_front
            or hmac.compare_digest(secret, service.local_secret.encode())
            or (self._is_as_private and self._accepts_token(request.secret))
        ):
            metrics.count_refusal("access")
            raise invalid(
                "the secret is wrong: it is the service's token, or comes from GetCapabilities"
            )
        require(len(descriptors) == is_front, "only a pool has a descriptor")
        session = service.sessions.open(request.client, is_front=is_front)
        if is_front:
            self._notifiers[session] = Notifier(descriptors[0])

        def on_readable() -> None:
            """A client has nothing more to say. A front reports the calls that it refused."""
            with suppress(OSError):
                if is_front and (cause := link.recv(MAX_PACKET_BYTES).decode()):
                    return metrics.count_refusal(cast(metrics.RefusalCause, cause))
            self._drop(link)
            free_in_background(service.sessions.close(session))

        self._session_links.add(link)
        self._loop.add_reader(link, on_readable)
        response = ShareResponse(handle=session.name, local_socket=service.local_socket)
        if fronts and is_front:
            response.worker_target = fronts.worker_target
        _reply(link, response)

    def _open_pool(self, link: socket.socket, session: Session, descriptor: int) -> None:
        self._service.sessions.count_descriptors(session, pool := map_pool(descriptor))
        _reply(link, ShareResponse(handle=self._service.sessions.add(session, pool)))

    def _open_slot(self, link: socket.socket, session: Session, model: str) -> None:
        spins = not model or session.find(model, ClientModel).preference != Preference.LOW_POWER
        descriptor = sealed_descriptor(HEADER_BYTES)
        slot = ServedSlot(self._service, session, link, descriptor, self._poller.awake)
        try:
            self._service.sessions.count_descriptors(session, slot)
        except DriverError as error:  # The slot owns the connection now, and closes it.
            return _reply(link, ShareResponse(failure=failure_of(error)))
        self._grant(slot, session, descriptor, spins)

    def _open_front_slot(self, link: socket.socket, session: Session, memory: int) -> None:
        assert self._fronts
        pool, descriptor = map_pool(memory), sealed_descriptor(HEADER_BYTES)
        slot = FrontSlot(
            self._service,
            session,
            link,
            descriptor,
            self._poller,
            self._notifiers[session],
            self._fronts.inference,
            pool,
        )
        self._grant(slot, session, descriptor, spins=True)

    def _grant(self, slot: ServedSlot, session: Session, descriptor: int, spins: bool) -> None:
        slot.end.words[VERSION] = LAYOUT_VERSION
        session.dependents.add(slot)
        self.slots.add(slot)
        self._loop.add_reader(slot.end.link, self._wake, slot)
        _reply(slot.end.link, ShareResponse(spin=spins, is_burst=True), descriptor)

    def _wake(self, slot: ServedSlot) -> None:
        if not slot.read_socket():
            slot.close()
        elif request := slot.poll():
            self._service.scheduler.submit(request)
            if not self._is_sweeping:
                self._sweep()

    def _sweep(self) -> None:
        self._poller.sweep()
        scheduler = self._service.scheduler
        self._is_sweeping = bool(self._poller.awake or not scheduler.is_idle)
        if self._is_sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)


def _reply(link: socket.socket, response: ShareResponse, *descriptors: int) -> None:
    """A client that has gone shows when its connection is next read."""
    response.layout_version = LAYOUT_VERSION
    with suppress(OSError):
        if descriptors:
            socket.send_fds(link, [response.SerializeToString()], descriptors)
        else:
            link.send(response.SerializeToString(), socket.MSG_NOSIGNAL)
