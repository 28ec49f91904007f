"""The socket beside gRPC's, on which clients of the same host share memory. See `local.proto`."""

import errno
import os
import secrets
import select
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from nndriver.errors import DriverError, invalid, require
from nndriver.interface import Preference
from nndriver.server.callers import Caller
from nndriver.server.calls.preparation import Models, ServedModel
from nndriver.server.calls.sessions import Session
from nndriver.server.frontends.failures import failure_of
from nndriver.server.frontends.shared_memory.slot import BurstCalls
from nndriver.transport.address import LOCAL_PREFIX, LOCAL_SUFFIX
from nndriver.transport.channel import HEADER_BYTES, SERVICE, Channel
from nndriver.transport.memory import map_pool, sealed_descriptor
from nndriver.transport.threads import Threads
from nndriver.transport.wire import MAX_PACKET_BYTES
from nndriver.v1 import local_pb2

_MOST_STRANGERS = 64
_GREETING_SECONDS = 5
_RETRY_SECONDS = 0.1


class _Burst:
    descriptors = 3

    def __init__(self, link: socket.socket) -> None:
        self.is_open = True
        self._link = link

    def end(self) -> None:
        """A run in flight is still answered."""
        self.is_open = False
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RD)


class Listener:
    def __init__(self, models: Models, threads: Threads) -> None:
        self._models, self._sessions, self._threads = models, models.sessions, threads
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._path: Path | None = None
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        """Connections that have not yet named a session."""
        self._bursts: set[_Burst] = set()
        self._stopped = threading.Event()
        self._alarm, self._bell = socket.socketpair()
        self._thread = threading.Thread(None, self._accept, "nndriver-local", daemon=True)
        self.name = ""
        """As clients are told it."""

    def start(self, beside: Path | None) -> None:
        """A file reaches containers that share the service's folder, unlike an abstract name."""
        if beside and self._bind_file(Path(f"{beside}{LOCAL_SUFFIX}")):
            self.name = LOCAL_SUFFIX
        else:
            self.name = LOCAL_PREFIX + secrets.token_hex(16)
            self._socket.bind("\0" + self.name[1:])
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._bell.close()
        if self._thread.is_alive():
            self._thread.join()
        self._socket.close()
        self._alarm.close()
        if self._path:
            self._path.unlink(missing_ok=True)
            self._path = None
        for burst in self._bursts.copy():
            burst.end()

    def _bind_file(self, path: Path) -> bool:
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
                if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                    path.unlink()  # A service that was killed left it.
            self._socket.bind(str(path))
            path.chmod(0o600)  # Nobody can connect before `listen`.
        except OSError:
            return False
        self._path = path
        return True

    def _accept(self) -> None:
        events = select.poll()
        for each in (self._socket, self._alarm):
            events.register(each, select.POLLIN)
        while events.poll() and not self._stopped.is_set():
            try:
                link, _ = self._socket.accept()
            except OSError:  # Perhaps out of descriptors, for now.
                self._stopped.wait(_RETRY_SECONDS)
                continue
            if self._strangers.acquire(timeout=_RETRY_SECONDS):
                self._threads.submit(self._serve, link)
            else:
                link.close()

    def _serve(self, link: socket.socket) -> None:
        with link, suppress(OSError), ExitStack() as cleanup:
            try:
                link.settimeout(_GREETING_SECONDS)
                packet, descriptors, _, _ = socket.recv_fds(link, MAX_PACKET_BYTES, 1)
            finally:
                self._strangers.release()
            for descriptor in descriptors:
                cleanup.callback(os.close, descriptor)
            try:
                request = _parse(packet)
                session = self._sessions.named(request.session)
                require(len(descriptors) == (not request.burst_of), "only a pool has a descriptor")
                if request.burst_of:
                    return self._serve_burst(link, session, request.burst_of, cleanup)
                self._sessions.admit(session, pool := map_pool(descriptors[0]))
                response = local_pb2.ShareResponse(handle=self._sessions.add(session, pool))
            except DriverError as error:
                response = local_pb2.ShareResponse(failure=failure_of(error))
            link.send(response.SerializeToString(), socket.MSG_NOSIGNAL)

    def _serve_burst(
        self, link: socket.socket, session: Session, model: str, cleanup: ExitStack
    ) -> None:
        served = session.find(model, ServedModel)
        spins, scheduler = served.preference != Preference.LOW_POWER, served.prepared.scheduler
        del served  # An idle burst does not keep a model that it never ran.
        burst = _Burst(link)
        self._sessions.admit(session, burst)
        session.on_close.add(burst.end)
        cleanup.callback(session.on_close.discard, burst.end)
        self._bursts.add(burst)
        cleanup.callback(self._bursts.discard, burst)
        if self._stopped.is_set() or not session.is_open:
            return

        descriptor = sealed_descriptor(HEADER_BYTES)
        cleanup.callback(os.close, descriptor)
        # A spin would take the GIL from other clients' runs at each of their steps.
        channel = Channel(link, descriptor, SERVICE, lambda: spins and not scheduler.running)
        response = local_pb2.ShareResponse(spin=spins, is_burst=True)
        socket.send_fds(link, [response.SerializeToString()], [descriptor])
        link.settimeout(None)
        caller = Caller(lambda: session.client, lambda: session.is_open)
        BurstCalls(self._models, caller, channel, lambda: burst.is_open).serve()


def _parse(packet: bytes) -> local_pb2.ShareRequest:
    try:
        return local_pb2.ShareRequest.FromString(packet)
    except DecodeError:
        raise invalid("it is no ShareRequest") from None
