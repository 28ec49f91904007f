"""A front's way to its worker, which outlasts that worker's restarts."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Literal, TypeVar

from nndriver.server.calls.preparation import Caller
from nndriver.server.frontends.fields import Part
from nndriver.server.fronts.session import WorkerSession
from nndriver.server.fronts.slot import AnswerWatcher, Decode, RelaySlot, WorkerGone
from nndriver.server.fronts.spinning import Spinner
from nndriver.server.fronts.turns import Turns
from nndriver.server.settings import DRAIN_SECONDS, RESTART_WAIT_SECONDS
from nndriver.transport.local_socket import ask
from nndriver.transport.memory import aligned
from nndriver.v1.local_pb2 import RelayedRun, ShareRequest

MOST_RUNS = 128
"""In the worker at once, from one front. Others wait in the front."""
_RETRY_SECONDS = 0.05
_DYING_SECONDS = 2
_CACHED_REQUEST_BYTES = 2**12

Form = Literal["execute", "infer"]
"""The field of a RelayedRun that holds the request."""

_Decoded = TypeVar("_Decoded")
_Result = TypeVar("_Result")


class WorkerLink:
    """Used on the event loop."""

    def __init__(self, path: str, secret: str) -> None:
        """`path` is the worker's socket for shared memory, which the supervisor keeps open."""
        self._path, self.secret = path, secret
        self._session: WorkerSession | None = None
        self._opened = asyncio.Event()
        self._wait_until = asyncio.get_running_loop().time() + RESTART_WAIT_SECONDS
        self._turns, self._spinner = Turns(MOST_RUNS), Spinner()
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def slots(self) -> int:
        return self._turns.taken + (self._session.idle_slots if self._session else 0)

    async def keep_connected(self) -> None:
        request = ShareRequest(open_session=True, secret=self.secret)
        answers = AnswerWatcher()
        while True:
            granted = await asyncio.to_thread(ask, self._path, request, answers.descriptor)
            if granted is None:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            session = self._session = WorkerSession(self._path, granted, answers)
            self._opened.set()
            await session.ended.wait()
            self._forget(session)
            self._closing.add(closing := asyncio.create_task(session.close(DRAIN_SECONDS)))
            closing.add_done_callback(self._closing.discard)

    async def session(self) -> WorkerSession:
        """While the worker restarts, a new call waits as a new connection would."""
        if self._session is None:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._wait_until):
                    await self._opened.wait()
        if self._session is None:
            raise WorkerGone
        return self._session

    async def await_end(self, session: WorkerSession) -> bool:
        """Call it before telling a client that the worker has gone. False if the worker lives.

        A dying process's sockets close one by one. A client that retried before the session's had
        closed would be sent to the dead worker again.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_DYING_SECONDS):
                await session.ended.wait()
        if session.ended.is_set():
            self._forget(session)
        return session.ended.is_set()

    def stop_waiting(self) -> None:
        """For a drain, in which no worker will be started."""
        self._opened.set()

    async def run(
        self,
        form: Form,
        request: bytes,
        tensors: Sequence[Part],
        caller: Caller,
        decode: Decode[tuple[_Decoded, int]],
        copy_out: Callable[[_Decoded], _Result],
    ) -> _Result:
        """`request` is serialized without its tensors.

        `decode` reads a result that differs from the slot's last. `copy_out` sees every one.
        """
        client, turns = caller.client, self._turns
        encode = _encode if len(request) > _CACHED_REQUEST_BYTES else _encode_once
        message, input_bytes = encode(form, request, client, caller.is_local, *map(len, tensors))
        self._spinner.run_began(is_alone=not turns.taken)
        if not turns.try_take(client):
            await turns.wait(client, len(message) + input_bytes)
        try:
            session = self._session or await self.session()
            if (slot := session.take_idle(message, input_bytes)) is None:
                session, slot = await self._open_slot(session, input_bytes)
            try:
                return copy_out(await slot.run(message, tensors, decode, self._spinner))
            except WorkerGone:
                await self.await_end(session)
                raise
            finally:
                session.give_back(slot)
        finally:
            turns.give_back(client)
            self._spinner.run_ended()

    def report_refusal(self, cause: str) -> None:
        if self._session:
            self._session.report_refusal(cause)

    def close_unused_slots(self) -> None:
        if self._session:
            self._session.close_unused_slots()

    def _forget(self, session: WorkerSession) -> None:
        if self._session is session:
            self._session = None
            self._opened.clear()
            self._wait_until = asyncio.get_running_loop().time() + RESTART_WAIT_SECONDS

    async def _open_slot(
        self, session: WorkerSession, input_bytes: int
    ) -> tuple[WorkerSession, RelaySlot]:
        """Nothing has run yet, so if this worker has just died the next one may have the run."""
        try:
            return session, await session.open_slot(input_bytes)
        except WorkerGone:
            if not await self.await_end(session):
                raise
        session = await self.session()
        return session, await session.open_slot(input_bytes)


def _encode(
    form: Form, request: bytes, client: Hashable, is_local: bool, *sizes: int
) -> tuple[bytes, int]:
    """The serialized RelayedRun, and how much of the pool its inputs take."""
    run = RelayedRun(client=str(client), is_local=is_local, input_sizes=sizes)
    setattr(run, form, request)
    return run.SerializeToString(), sum(map(aligned, sizes))


_encode_once = lru_cache(maxsize=1024)(_encode)
