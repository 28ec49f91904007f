"""The service's end of one slot: it turns messages into requests, and results into answers."""

import asyncio
import os
import socket
import time
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError, Message

from nndriver import limits
from nndriver.engine.request import Request
from nndriver.errors import invalid, require
from nndriver.interface import Preference
from nndriver.model.content import Content, map_content
from nndriver.server.calls.execution import Execution, timeout_of
from nndriver.server.calls.preparation import Caller
from nndriver.server.calls.service import DriverService, needs_loading
from nndriver.server.calls.sessions import Session
from nndriver.server.frontends.failures import failure_of
from nndriver.server.settings import largest_message
from nndriver.transport.slot import SERVICE, Kind, SlotEnd, SpinBackoff
from nndriver.v1 import driver_pb2 as pb

Awake = dict["ServedSlot", float]
"""Slots that workers poll, with the time of their last answers. Others wake the event loop."""


class ServedSlot:
    """Any thread may `poll`. The one that gets a message has the slot until it is answered."""

    descriptors = 3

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
        self.backoff = SpinBackoff()
        self.awaited = {self.end.awaited: True}
        """Empty while a call is in flight. Popping the count is atomic, so one thread wins it."""
        self._message, self._most_bytes = b"", largest_message()
        self._bound: tuple[Execution, float | None, Any] | None = None
        """The last message, looked up. With its timeout and its contents."""
        self._next: Request | None = None
        """For a repeat of that message. It is made while the client is busy with the answer."""
        self._response: Message | None = None
        self._in_flight: Request | asyncio.Task[None] | None = None
        self._attachment: int | None = None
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
        if message or kind or request is None or self._bound is None:
            request = self._new_request(message, kind)
        if request:
            self._in_flight = request
        return request

    def sleep(self) -> None:
        """From now on the client wakes the event loop."""
        self._awake.pop(self, None)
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
        self._bound = self._next = None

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
            bound = (
                self._bind(message, kind) if message or kind else self._bound or self._bind(b"", 0)
            )
            if bound is None:
                return None
            request = bound[0].request(bound[1], bound[2])
        except Exception as cause:
            self._answer(self._failure(cause, kind))
            return None
        request.done = partial(self._done, bound[0])
        return request

    def _bind(self, message: bytes, kind: int) -> tuple[Execution, float | None, Any] | None:
        """None if the event loop takes the call, because it may have to wait."""
        self._bound, self._message = None, message or self._message
        require(kind in (Kind.EXECUTE, Kind.CALL), f"there is no kind of message {kind}")
        parsed: Any = pb.Call() if kind == Kind.CALL else pb.ExecuteRequest()
        try:
            parsed.ParseFromString(self._message)
        except DecodeError:
            raise invalid(f"it is no {parsed.DESCRIPTOR.name}") from None
        if kind == Kind.CALL or needs_loading(parsed):
            self._loop.call_soon_threadsafe(self._start_call, parsed, kind)
            return None
        bound = self._bound = self._service.bind(parsed), timeout_of(parsed), parsed.contents
        return bound

    def _start_call(self, message: Any, kind: int) -> None:
        if self.is_open:
            self._in_flight = self._loop.create_task(self._call(message, kind))

    async def _call(self, message: Any, kind: int) -> None:
        response: Message
        try:
            if kind == Kind.CALL:
                caller = Caller(self._session.client, self._take_attachment(message))
                response = await self._service.call(message, caller)
            else:
                response = await self._service.Execute(message, Caller(self._session.client))
        except Exception as cause:
            response = self._failure(cause, kind)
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

    def _done(self, execution: Execution, request: Request) -> None:
        # Only after a run that succeeded is this sure to be a worker, which polls next.
        may_spin = request.error is None and execution.owner.preference != Preference.LOW_POWER
        response: Message
        try:
            response = execution.response(request)
        except Exception as cause:
            response = self._failure(cause, Kind.EXECUTE)
        self._answer(response, may_spin)

    def _answer(self, response: Message, may_spin: bool = False) -> None:
        end, is_repeat = self.end, response is self._response
        message = b"" if is_repeat else response.SerializeToString() or _EMPTY_MESSAGE
        self._response, self._in_flight = response, None
        stays_awake = may_spin and self.backoff.allows()
        end.set_asleep(not stays_awake)
        try:
            end.post(message, may_spin)
        except OSError:
            end.hang_up()
        if is_repeat and (bound := self._bound) and bound[1] is None:
            self._next = bound[0].request(None, ())
            self._next.done = partial(self._done, bound[0])
            if self._bound is None:  # Forgotten meanwhile, by the event loop.
                self._next = None
        self.awaited[end.awaited] = True
        if stays_awake and self.is_open:
            self._awake[self] = time.perf_counter()
        elif end.has_message():  # The event loop may have been woken too early to take it.
            self._loop.call_soon_threadsafe(self.sleep)

    def _failure(self, cause: Exception, kind: int) -> Message:
        return (pb.Reply if kind == Kind.CALL else pb.ExecuteResponse)(failure=failure_of(cause))


_EMPTY_MESSAGE = b"\x78\x00"
"""A field that no answer has, since a length of 0 would mean the last answer again."""
