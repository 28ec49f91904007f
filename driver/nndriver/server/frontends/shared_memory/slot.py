"""The service's end of one slot: it turns messages into requests, and results into answers."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from google.protobuf.message import Message

from nndriver import limits
from nndriver.engine.request import Request
from nndriver.errors import invalid, require
from nndriver.model.content import Content, map_content
from nndriver.server.calls.preparation import Caller
from nndriver.server.calls.service import DriverService, needs_loading
from nndriver.server.calls.sessions import Session
from nndriver.server.frontends.failures import failure_of
from nndriver.server.frontends.shared_memory.binding import Binding, ExecuteBinding, parse
from nndriver.server.settings import largest_message
from nndriver.transport.slot import SERVICE, SPIN_SECONDS, Kind, SlotEnd, SpinBackoff
from nndriver.v1 import driver_pb2 as pb

Awake = dict["ServedSlot", float]
"""Slots that workers poll, with the time of their last answers. Others wake the event loop."""

_CORES = len(os.sched_getaffinity(0))
MOST_SPINNING_CLIENTS = max(_CORES - 3, _CORES // 2)
"""The worker needs a core, and so do the clients that are woken."""


class ServedSlot:
    """Any thread may `poll`. The one that gets a message has the slot until it is answered."""

    descriptors = 3
    busy_awake_seconds = 0.005
    """How long it is polled after its answer, while the device has other work."""
    idle_awake_seconds = SPIN_SECONDS / 4
    """How much it adds to the time for which slots are polled while the device has no work."""

    def __init__(
        self,
        service: DriverService,
        session: Session,
        link: socket.socket,
        descriptor: int,
        awake: Awake,
    ) -> None:
        self._service, self._session, self._awake = service, session, awake
        self._loop = asyncio.get_running_loop()
        self.end = SlotEnd(link, descriptor, SERVICE)
        self.end.set_asleep(True)
        self.words = self.end.words
        self.backoff = SpinBackoff()
        self.awaited = {self.end.awaited: True}
        """Empty while a call is in flight. Popping the count is atomic, so one thread wins it."""
        self._message, self._most_bytes = b"", largest_message()
        self._binding: Binding | None = None
        """The last message, looked up."""
        self._kind = self._releases = 0
        self._next: Request | None = None
        """For a repeat of that message. It is made while the client is busy with the answer."""
        self._response: Message | None = None
        self._in_flight: Request | asyncio.Task[None] | None = None
        self._attachment: int | None = None
        self._spinning, self._client_spins = service.sessions.spinning, False
        self.is_open = True

    def poll(self) -> Request | None:
        """A request for the caller to submit, if the client has posted one."""
        end = self.end
        if not self.awaited.pop(end.words[end.theirs], False):
            return None
        self._awake.pop(self, None)
        try:
            message, kind = end.take(self._most_bytes)
        except OSError:
            end.hang_up()
            return None
        request, self._next = self._next, None
        if message or kind or request is None or self._binding is None:
            request = self._new_request(message, kind)
        if request:
            self._in_flight = request
        return request

    def sleep(self) -> None:
        """From now on the client wakes the event loop."""
        self._awake.pop(self, None)
        self._spinning.discard(self._session)
        self.end.set_asleep(True)
        if request := self.poll():
            self._service.scheduler.submit(request)

    def read_socket(self) -> bool:
        """On the event loop. False once the client has gone."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.end.link, 1, 1)
        except BlockingIOError:
            return True
        except OSError:
            return False
        for descriptor in descriptors:
            self._close_attachment()
            self._attachment = descriptor
        return bool(data)

    def forget(self) -> None:
        self._releases += 1
        self._binding = self._next = None

    def close_if_idle(self) -> None:
        if self.awaited.pop(self.end.awaited, False):
            self.close()

    def close(self) -> None:
        """On the event loop. It cancels the call in flight."""
        if self.is_open:
            self.is_open = False
            self.forget()
            self._session.dependents.discard(self)
            self._awake.pop(self, None)
            self._spinning.discard(self._session)
            self._loop.remove_reader(self.end.link)
            self._close_attachment()
            self.end.hang_up()
            call, self._in_flight = self._in_flight, None  # It refers to this slot.
            if isinstance(call, Request):
                self._service.scheduler.cancel(call)
            elif call:
                call.cancel()

    def _new_request(self, message: bytes, kind: int) -> Request | None:
        """None if the message has been refused, or is the event loop's to answer."""
        try:
            binding = self._binding
            if message or kind != self._kind or binding is None or not binding.is_current:
                self._binding, self._message, self._kind = None, message or self._message, kind
                releases = self._releases
                if (binding := self._bind(self._message, kind)) is None:
                    return None
                self._keep(binding, releases)
            return self._request_of(binding)
        except Exception as cause:
            self._answer(self._failure(cause))
            return None

    def _keep(self, binding: Binding, releases: int) -> None:
        """For repeats of the message, unless something was released while it was being bound."""
        self._binding = binding
        if releases != self._releases:
            self._binding = None

    def _request_of(self, binding: Binding) -> Request:
        request = binding.request()
        request.done, request.caller_spins = partial(self._done, binding), self._client_spins
        return request

    def _bind(self, message: bytes, kind: int) -> Binding | None:
        """None if the event loop takes the call, because it may have to wait."""
        require(kind in (Kind.EXECUTE, Kind.CALL), f"there is no kind of message {kind}")
        parsed: Any = parse(pb.Call if kind == Kind.CALL else pb.ExecuteRequest, message)
        if kind == Kind.CALL or needs_loading(parsed):
            self._start_on_loop(partial(self._call, parsed, kind))
            return None
        return ExecuteBinding(self._service.bind(parsed), parsed)

    def _start_on_loop(self, call: Callable[[], Coroutine[Any, Any, None]]) -> None:
        def start() -> None:
            if self.is_open:
                self._in_flight = self._loop.create_task(call())

        self._loop.call_soon_threadsafe(start)

    async def _call(self, message: Any, kind: int) -> None:
        response: Message
        try:
            if kind == Kind.CALL:
                caller = Caller(self._session.client, self._take_attachment(message))
                response = await self._service.call(message, caller)
            else:
                response = await self._service.Execute(message, Caller(self._session.client))
        except Exception as cause:
            response = self._failure(cause)
        self._answer(response)

    def _take_attachment(self, call: pb.Call) -> Content | None:
        if not call.HasField("attachment_size"):
            return None
        for _ in range(2):  # It was sent before the call, and a stale byte may come before it.
            self.read_socket()
        if self._attachment is None:
            raise invalid("the call's attachment was not sent on the slot's connection")
        try:
            size = os.fstat(self._attachment).st_size
            require(size == call.attachment_size, f"the attachment has {size} bytes")
            for limit in ("model_bytes", "memory_bytes"):
                limits.check(limit, size, "the model")
            return map_content(self._attachment)
        finally:
            self._close_attachment()

    def _close_attachment(self) -> None:
        if self._attachment is not None:
            os.close(self._attachment)
            self._attachment = None

    def _done(self, binding: Binding, request: Request) -> None:
        # Only after a run that succeeded is this sure to be a worker, which polls next.
        may_spin = request.error is None and binding.may_spin
        response: Message
        try:
            response = binding.response(request)
        except Exception as cause:
            response = self._failure(cause)
        self._answer(response, may_spin)

    def _answer(self, response: Message, may_spin: bool = False) -> None:
        end, is_repeat = self.end, response is self._response
        message = b"" if is_repeat else response.SerializeToString() or _EMPTY_MESSAGE
        self._response, self._in_flight = response, None
        stays_awake = may_spin and self.is_open and self.backoff.allows()
        end.set_asleep(not stays_awake)
        if not stays_awake:
            self._spinning.discard(self._session)
        spins = self._client_spins = self._has_core() if stays_awake else may_spin
        try:
            if end.post(message, spins):
                self._wake_client(will_poll=may_spin)
        except OSError:
            end.hang_up()
        if is_repeat and (binding := self._binding) and binding.may_request_early:
            self._next = self._request_of(binding)
            if self._binding is None:  # Forgotten meanwhile, by the event loop.
                self._next = None
        self.awaited[end.awaited] = True
        if stays_awake and self.is_open:
            self._awake[self] = time.perf_counter()
        elif end.has_message():  # The event loop may have been woken too early to take it.
            self._loop.call_soon_threadsafe(self.sleep)

    def _has_core(self) -> bool:
        """Whether the client may spin. A front does so only when the service is nearly idle."""
        session, spinning = self._session, self._spinning
        if session.is_front or session in spinning:
            return True
        if has_room := len(spinning) < MOST_SPINNING_CLIENTS:
            spinning.add(session)
        return has_room

    def _wake_client(self, will_poll: bool) -> None:
        """`will_poll` says that this thread polls the slots once its batch is answered."""
        self.end.wake()

    def _failure(self, cause: Exception) -> Message:
        form = pb.Reply if self._kind == Kind.CALL else pb.ExecuteResponse
        return form(failure=failure_of(cause))


_EMPTY_MESSAGE = b"\x78\x00"
"""A field that no answer has, since a length of 0 would mean the last answer again."""
