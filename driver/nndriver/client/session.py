"""A client's session, and the handles that it holds there."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_random

from nndriver.client.cleanup import deferrer
from nndriver.client.losses import Lost, error_of
from nndriver.client.sharing import Sharing
from nndriver.errors import DriverError, ErrorStatus, UnknownName
from nndriver.transport import wire
from nndriver.transport.address import Address
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub

if TYPE_CHECKING:
    from nndriver.client.burst import SharedBurst
    from nndriver.client.lanes import Lanes

TRIES_FOR_HOME = 64
"""Among 3 replicas, all of them miss by chance once in 10^11 calls."""
_PAUSE_SECONDS = 0.002
_RELEASE_SECONDS = 10

_Result = TypeVar("_Result")

_releases: set[object] = set()
"""gRPC cancels a call that nothing refers to."""


class OutOfReach(DriverError):
    """A balancer sends this client's calls everywhere but to its session."""


class Session:
    """It ends with its call, and so also when it is dropped."""

    def __init__(self, stub: DriverStub, address: Address, shared_memory: bool) -> None:
        self._stub, self._address, self._defer = stub, address, deferrer()
        self.call: Any = stub.OpenSession(pb.OpenSessionRequest())
        opened = next(self.call, None)
        if opened is None:
            raise self._ended()
        self.name: str = opened.session
        path = address.local_socket(opened.local_socket) if shared_memory else None
        self.sharing = Sharing(self.name, path, partial(_release_if_alive, weakref.ref(self)))
        self.is_spread = False
        """Whether calls have reached other replicas than its own."""
        self.is_out_of_reach = False
        self.lanes_lock = threading.Lock()
        self.lanes: weakref.WeakSet[SharedBurst] = weakref.WeakSet()
        self.lane_holders: weakref.WeakSet[Lanes] = weakref.WeakSet()

    @property
    def is_open(self) -> bool:
        return not self.call.done()

    @property
    def shares_memory(self) -> bool:
        """For calls that need no session, which may go to any replica."""
        return self.sharing.is_possible and not self.is_spread

    def check_open(self) -> None:
        if self.call.done():
            raise self._ended()

    def note_unknown(self) -> None:
        """One of its names was unknown where a call arrived."""
        self.check_open()
        self.is_spread = True

    def at_home(self, call: Callable[[], _Result]) -> _Result:
        """Repeats a call that only this session's replica can serve, until it arrives there."""

        def attempt() -> _Result:
            try:
                return call()
            except UnknownName:
                self.note_unknown()
                raise

        with suppress(UnknownName):
            return attempt()
        with suppress(UnknownName):
            return Retrying(
                retry=retry_if_exception_type(UnknownName),
                stop=stop_after_attempt(TRIES_FOR_HOME - 1),
                wait=wait_random(0, _PAUSE_SECONDS),
                reraise=True,
            )(attempt)
        self.is_out_of_reach = True
        raise OutOfReach(
            ErrorStatus.DEVICE_UNAVAILABLE,
            f"a stream's state lives in one replica, and {TRIES_FOR_HOME} calls to {self._address} "
            f"reached others: have the balancer route by the header {wire.CLIENT_KEY}",
        )

    def release(self, handle: str) -> None:
        """Whatever goes wrong, it is gone with the session."""
        for _ in range(TRIES_FOR_HOME):
            call = self._start_release(handle)
            if call is None or not self._has_missed(call):
                return

    def release_soon(self, handle: str, tries: int = TRIES_FOR_HOME) -> None:
        """Never waits or fails: it runs in the garbage collector."""

        def start() -> None:
            if call := self._start_release(handle):
                _releases.add(call)
                call.add_done_callback(finish)

        def finish(call: Any) -> None:
            _releases.discard(call)
            if tries > 1 and self._has_missed(call):
                self.release_soon(handle, tries - 1)

        self._defer(start)

    def close(self) -> None:
        """What closing the channel leaves."""
        self.sharing.close()
        with self.lanes_lock:
            lanes, holders = [*self.lanes], [*self.lane_holders]
        for lane in lanes:
            lane.hang_up()
        for holder in holders:
            holder.close()

    def _start_release(self, handle: str) -> Any:
        if not self.is_open:
            return None
        try:
            request = pb.ReleaseRequest(handle=handle)
            return self._stub.Release.future(request, timeout=_RELEASE_SECONDS)
        except ValueError:  # The channel is closed.
            return None

    def _has_missed(self, release: grpc.Call) -> bool:
        return isinstance(error_of(release, self._address), UnknownName)

    def _ended(self) -> Lost:
        message = f"the session with {self._address} has ended: the service has stopped"
        return Lost(ErrorStatus.DEVICE_UNAVAILABLE, message)


def _release_if_alive(session: weakref.ref[Session], handle: str) -> None:
    """Memory does not keep a session, whose end frees it all anyway."""
    if alive := session():
        alive.release_soon(handle)


class Handle:
    """Something that the service keeps until this is released or dropped."""

    def __init__(self, session: Session, name: str) -> None:
        self.session = session
        self.name = name
        self._finalizer = weakref.finalize(self, session.release_soon, name)
        self._finalizer.atexit = False

    def release(self) -> None:
        if self._finalizer.detach():
            self.session.release(self.name)
