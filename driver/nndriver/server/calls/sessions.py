"""Which client owns which models, streams, executions, buffers, pools and slots."""

import logging
import resource
import secrets
import weakref
from collections.abc import Hashable, Iterable
from itertools import count
from typing import Protocol, TypeVar

from nndriver import limits
from nndriver.engine.buffers import Buffer
from nndriver.errors import DriverError, ErrorStatus, UnknownName, invalid
from nndriver.transport.memory import Pool

MAX_SESSIONS = 1024
MAX_SESSION_DESCRIPTORS = 256
MAX_SESSION_POOL_BYTES = 2**36  # Or empty pools could use up the address space.
_MAX_DESCRIPTORS = 2**14  # Each is also a mapping, of which Linux allows 65,530.

_Owned = TypeVar("_Owned")

_log = logging.getLogger(__name__)


class HoldsDescriptors(Protocol):
    descriptors: int


class Dependent(Protocol):
    """Something outside a session that remembers what the session's handles name."""

    def forget(self) -> None:
        """A handle has been released."""

    def close(self) -> None:
        """The session has ended."""


class Session:
    def __init__(self, number: int, client: Hashable, is_front: bool = False) -> None:
        self.is_front = is_front
        """Of a front process, which acts for many clients and keeps its own bounds."""
        self.name = secrets.token_hex(16)
        self.number = number
        """For logs, since the name is a secret."""
        self.client = client
        """Whose turn its requests take, and whose share of memory they use."""
        self.owned: dict[str, object] = {}
        self.models: set[str] = set()
        self.buffers: dict[int, Buffer] = {}
        """By token."""
        self.dependents: set[Dependent] = set()
        self.holders: weakref.WeakSet[HoldsDescriptors] = weakref.WeakSet()

    def check_room(self, is_model: bool) -> None:
        if self.is_front:
            return
        limits.check("handles", len(self.owned) + 1, "this client's handles", transient=True)
        if is_model:
            held = len(self.models) + 1
            limits.check("prepared_models", held, "this client's models", transient=True)

    def find(self, handle: str, kind: type[_Owned]) -> _Owned:
        """Only among its own."""
        owned = self.owned.get(handle)
        if owned is None:
            raise _unknown(handle)
        if not isinstance(owned, kind):
            raise invalid(f"the handle {handle!r} names something of another kind")
        return owned


class Sessions:
    """Only the event loop changes it. Any thread may look things up.

    A model is freed with its last reference, so a run that has begun always finishes.
    """

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._owners: dict[str, Session] = {}
        self._fronts: set[Session] = set()
        self.spinning: set[Session] = set()
        """Those that slots have advised to spin for their answers. Any thread may change it."""
        self._numbers = count(1)
        self._holders: weakref.WeakSet[HoldsDescriptors] = weakref.WeakSet()
        # The rest are left for connections.
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_descriptors = min(open_files // 2, _MAX_DESCRIPTORS)

    def __len__(self) -> int:
        return len(self._sessions) - len(self._fronts)

    def open(self, client: Hashable = None, *, is_front: bool = False) -> Session:
        if len(self) >= MAX_SESSIONS and not is_front:
            raise _exhausted(f"the service already has {MAX_SESSIONS} clients")
        number = next(self._numbers)
        session = Session(number, client or number, is_front)
        if is_front:
            self._fronts.add(session)
        self._sessions[session.name] = session
        _log.debug("session %d opened", session.number)
        return session

    def close(self, session: Session) -> list[object]:
        """Gives what it owned, which can be slow to free."""
        del self._sessions[session.name]
        self._fronts.discard(session)
        self.spinning.discard(session)
        for each in [*session.dependents]:
            each.close()
        owned, session.owned, session.buffers = session.owned, {}, {}
        for handle in owned:
            del self._owners[handle]
        self._tell_fronts(owned.values())
        _log.debug("session %d closed", session.number)
        return [*owned.values()]

    def close_all(self) -> None:
        for session in [*self._sessions.values()]:
            self.close(session)

    def named(self, name: str) -> Session:
        session = self._sessions.get(name)
        if session is None:
            raise UnknownName(
                ErrorStatus.INVALID_ARGUMENT,
                "unknown session: it was never opened here, or it has ended",
            )
        return session

    def add(self, session: Session, owned: object, *, is_model: bool = False) -> str:
        self.named(session.name).check_room(is_model)
        handle = secrets.token_hex(16)
        session.owned[handle], self._owners[handle] = owned, session
        if is_model:
            session.models.add(handle)
        if isinstance(owned, Buffer):
            session.buffers[owned.token] = owned
        return handle

    def count_descriptors(self, session: Session, holder: HoldsDescriptors) -> None:
        """They count for as long as it lives, since a request may keep a pool that was released."""
        for holders, most in (
            (session.holders, MAX_SESSION_DESCRIPTORS),
            (self._holders, self._most_descriptors),
        ):
            if sum(each.descriptors for each in (holder, *holders)) > most:
                raise _exhausted("there are too many pools and slots")
        pools = (each for each in (holder, *session.holders) if isinstance(each, Pool))
        if sum(map(len, pools)) > MAX_SESSION_POOL_BYTES:
            raise _exhausted(f"a session's pools may have {MAX_SESSION_POOL_BYTES} bytes in all")
        session.holders.add(holder)
        self._holders.add(holder)

    def find(self, handle: str, kind: type[_Owned]) -> _Owned:
        """In whichever session has it."""
        return self._owner(handle).find(handle, kind)

    def release(self, handle: str) -> list[object]:
        """Gives what the handle named, which can be slow to free."""
        session = self._owner(handle)
        del self._owners[handle]
        session.models.discard(handle)
        released = session.owned.pop(handle)
        if isinstance(released, Buffer):
            session.buffers.pop(released.token, None)
        if not session.is_front:
            for each in session.dependents:
                each.forget()
        self._tell_fronts([released])
        return [released]

    def _tell_fronts(self, released: Iterable[object]) -> None:
        """Their slots run the models and streams of every session, but use no client's pool."""
        if self._fronts and not all(isinstance(each, Pool) for each in released):
            for front in self._fronts:
                for each in front.dependents:
                    each.forget()

    def _owner(self, handle: str) -> Session:
        session = self._owners.get(handle)
        if session is None:
            raise _unknown(handle)
        return session


def _unknown(handle: str) -> DriverError:
    return UnknownName(
        ErrorStatus.INVALID_ARGUMENT,
        f"unknown handle {handle[:40]!r}: it was released, it is another session's, "
        "its session has ended, or the service has restarted",
    )


def _exhausted(message: str) -> DriverError:
    return DriverError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
