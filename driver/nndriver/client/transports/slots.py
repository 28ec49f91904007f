"""Calls through shared memory. While shapes stay the same, a run moves no message at all."""

import math
import socket
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.message import Message

from nndriver.client.background import settle
from nndriver.client.transports.base import (
    RESPONSE_TYPES,
    Arrays,
    Fields,
    Lost,
    Outcome,
    Transport,
    call_message,
    checked,
    lost,
)
from nndriver.client.transports.shared_pools import SharedPools
from nndriver.client.transports.tensor_pool import TensorPool
from nndriver.forking import new_lock
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array
from nndriver.transport.event_loop import background_loop
from nndriver.transport.local_socket import ask
from nndriver.transport.memory import aligned
from nndriver.transport.slot import (
    CLIENT,
    INTERRUPTED_SECONDS,
    SERVICE,
    SPIN_SECONDS,
    Kind,
    SlotEnd,
    SpinBackoff,
    relax,
)
from nndriver.transport.wire import MAX_MESSAGE_BYTES
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.local_pb2 import ShareRequest

MOST_SLOTS = 32
"""Of a session. With their pools they take half of its descriptors."""
_MOST_IDLE_BYTES = 2**28
_MOST_UNASSIGNED_BYTES = 2**22
_RETRY_SECONDS = 1.0
_STEP_SPIN_SECONDS = 3 * SPIN_SECONDS
"""Each stream that must be woken delays the next step of its whole batch."""
TRIM_SECONDS = 2.0
"""A model keeps one slot. Its others close once they have gone unused for so long."""

_spinner = new_lock()  # Two spinners in one process would only pass the GIL back and forth.


class IdleSlots(list["Slot"]):
    """A list that can be referred to weakly, so that its slots close when it is dropped."""


class Slot(Transport):
    """Taken from `Slots` for one call, at whose end it goes back by itself."""

    def __init__(self, end: SlotEnd, pools: SharedPools, address: object) -> None:
        self.end, self._address = end, address
        self.home = weakref.ref(IdleSlots())
        """The idle slots that it joins after its call."""
        self._tensors = TensorPool(pools)
        self._may_spin, self._backoff = 0, SpinBackoff()
        self.stream: str | None = None
        """The handle of the stream that its last run was a step of."""
        self._posted = self._answer = b""
        self._response = pb.ExecuteResponse()
        self._steady: object = None
        """The fields, types and shapes for which the last message, and these views, still hold."""
        self._inputs: list[Array] = []
        self._outputs: list[Array] | None = None
        self._output_bytes = 0
        self.size = 0
        """Of the memory that it holds."""
        self.was_used = True
        """Since the last trim."""

    def call(self, method: str, request: Message, attachment: SealedBytes | None = None) -> Any:
        is_run = method == "Execute" and attachment is None
        message = request if is_run else call_message(method, request, attachment)
        self._steady = self._outputs = None
        try:
            self._post(
                message.SerializeToString(), Kind.EXECUTE if is_run else Kind.CALL, attachment
            )
            self._wait()
            self._take()
        except BaseException:
            self.end.hang_up()
            raise
        answer = self._answer
        self._give_back()
        if is_run:
            return checked(pb.ExecuteResponse.FromString(answer))
        return RESPONSE_TYPES[method].FromString(checked(pb.Reply.FromString(answer)).response)

    def execute(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Outcome:
        return self.send(fields, inputs, output_bytes)()

    def send(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Callable[[], Outcome]:
        try:
            self._send(fields, inputs, output_bytes)
        except BaseException:
            self.end.hang_up()
            raise
        return self._complete

    def start(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Future[Outcome]:
        future, loop, end = Future[Outcome](), background_loop("nndriver-client"), self.end

        def receive(has_answer: bool) -> Outcome:
            if not has_answer:
                raise self._ended()
            outcome = self._receive()
            self._give_back()
            return outcome

        def on_readable() -> None:
            is_open = end.read_wake_up(socket.MSG_DONTWAIT)
            if (has_answer := end.has_message()) or not is_open:
                loop.remove_reader(end.link)
                is_wanted = in_flight.pop()
                settle(future, lambda: receive(has_answer and is_wanted))

        def hang_up() -> None:
            if in_flight:  # Otherwise the slot may be another call's by now.
                in_flight[0] = False
                end.hang_up()

        try:
            end.set_asleep(True)  # First, so that the answer is sure to come with a byte.
            self._send(fields, inputs, output_bytes)
        except BaseException:
            end.hang_up()
            raise
        in_flight = [True]
        future.add_done_callback(
            lambda done: done.cancelled() and loop.call_soon_threadsafe(hang_up)
        )
        loop.call_soon_threadsafe(loop.add_reader, end.link, on_readable)
        return future

    def _complete(self) -> Outcome:
        try:
            self._wait()
            outcome = self._receive()
        except BaseException:
            self.end.hang_up()  # The next answer would be the wrong call's.
            raise
        self._give_back()
        return outcome

    def _send(self, fields: Fields, inputs: Arrays, output_bytes: int) -> None:
        layout = fields, [each is not None and (each.dtype, each.shape) for each in inputs]
        if layout == self._steady:
            for position, view in enumerate(self._inputs):
                view[...] = inputs[position]
            return self._post(self._posted, Kind.EXECUTE)
        self._steady = self._outputs = None
        self.stream = fields.get("stream")
        room = max(output_bytes, self._output_bytes)
        request, self._inputs = self._tensors.load(fields, inputs, room)
        self._post(request.SerializeToString(), Kind.EXECUTE)
        if len(self._inputs) == len(inputs):
            self._steady = layout

    def _receive(self) -> Outcome:
        if self._take() or self._outputs is None:
            response = self._response = pb.ExecuteResponse.FromString(self._answer)
            self._outputs = [*map(self._tensors.view, response.outputs)]
            if not all(each.HasField("place") for each in response.outputs):  # The pool must grow.
                self._steady = None
                self._output_bytes = sum(aligned(each.nbytes) for each in self._outputs)
        return self._response, [*map(np.ndarray.copy, self._outputs)]

    def _give_back(self) -> None:
        """One that does not go back closes when it is dropped."""
        self.was_used = True
        if (home := self.home()) is not None and self.size <= _MOST_IDLE_BYTES:
            home.append(self)

    def _post(self, message: bytes, kind: Kind, attachment: SealedBytes | None = None) -> None:
        is_repeat, self._posted = message == self._posted, message
        try:
            if attachment is not None:
                socket.send_fds(self.end.link, [b"."], [attachment.descriptor])
            if self.end.post(b"" if is_repeat else message, kind):
                self.end.wake()
        except BrokenPipeError:  # The service had gone before it could be woken.
            raise lost(
                self._address, "the session has ended: the service has stopped", Lost
            ) from None
        except OSError as error:
            raise lost(self._address, str(error)) from None

    def _wait(self) -> None:
        end = self.end
        if not (end.has_message() or (self._may_spin and self._backoff.allows() and self._spin())):
            end.set_asleep(True)
            while not end.has_message():
                if not end.read_wake_up(0) and not end.has_message():
                    raise self._ended()
        end.set_asleep(False)  # An answer that comes before the next wait then needs no byte.

    def _spin(self) -> bool:
        if _spinner.locked():
            return False
        self.end.set_asleep(False)
        words, awaited, clock = self.end.words, self.end.awaited, time.perf_counter
        with _spinner:
            before = now = clock()
            end = now + (_STEP_SPIN_SECONDS if self.stream else SPIN_SECONDS)
            while words[SERVICE] != awaited:
                if now > end or now - before > INTERRUPTED_SECONDS:
                    self._backoff.failed()
                    return False
                relax()
                before, now = now, clock()
        self._backoff.succeeded()
        return True

    def _take(self) -> bool:
        """Whether the answer differs from the last."""
        try:
            answer, self._may_spin = self.end.take(MAX_MESSAGE_BYTES)
        except OSError as error:
            raise lost(self._address, str(error)) from None
        if answer:
            self._answer = answer
            self.size = self._tensors.size + len(self._posted) + len(answer)
        return bool(answer)

    def _ended(self) -> Lost:
        return lost(self._address, "the session has ended: the service has stopped")


class Slots:
    """Those of one session. Each stays with the model that it last ran, whose message it holds."""

    def __init__(self, pools: SharedPools, address: object) -> None:
        self.pools, self._address = pools, address
        self._idle = {"": IdleSlots()}
        """By model. Those of no model serve the other calls."""
        self._all = weakref.WeakSet[Slot]()
        self._lock = new_lock()
        self._next_try, self._will_trim = 0.0, False

    def take(self, model: str = "", stream: str = "") -> Slot | None:
        """None if every slot is busy, and no more can be had.

        A stream gets the slot of its last step if that is idle, since its message can be repeated.
        """
        try:
            idle = self._idle[model]
            for own in idle if stream else ():
                if own.stream == stream:
                    idle.remove(own)
                    return own
            return idle.pop()
        except (KeyError, IndexError, ValueError):  # Or another thread has just taken it.
            pass
        with self._lock:
            home = self._idle.setdefault(model, IdleSlots())
            spare = (idle for name, idle in self._idle.items() if len(idle) > 1 or not name)
            slot = next(filter(None, map(_pop, spare)), None) or self._open()
            slot = slot or next(filter(None, map(_pop, self._idle.values())), None)
            if slot:
                slot.home = weakref.ref(home)
            self._schedule_trim()
            return slot

    def forget(self, model: str) -> None:
        """Its slots serve others, unless they hold much memory."""
        with self._lock:
            idle, unassigned = self._idle.pop(model, IdleSlots()), self._idle[""]
            while slot := _pop(idle):
                if slot.size <= _MOST_UNASSIGNED_BYTES:
                    slot.home = weakref.ref(unassigned)
                    unassigned.append(slot)
            self._schedule_trim()

    def close(self, *, is_inherited: bool = False) -> None:
        """Calls in flight fail. A forked child only closes its own copies of the sockets."""
        with self._lock:
            for slot in self._all:
                slot.end.link.close() if is_inherited else slot.end.hang_up()
            self._next_try, self._idle = math.inf, {"": IdleSlots()}

    def _schedule_trim(self) -> None:
        if not self._will_trim and len(self._all) > len(self._idle):
            self._will_trim, loop = True, background_loop("nndriver-client")
            trim = weakref.WeakMethod(self._trim)
            loop.call_soon_threadsafe(loop.call_later, TRIM_SECONDS, lambda: (x := trim()) and x())

    def _trim(self) -> None:
        """Or one spike of calls would hold its descriptors and pools for the session's life."""
        closing = []  # They are dropped outside the lock, since a pool's release takes a slot.
        with self._lock:
            for idle in self._idle.values():
                for slot in idle[:-1]:
                    if not slot.was_used:
                        with suppress(ValueError):  # Another thread has just taken it.
                            idle.remove(slot)
                            closing.append(slot)
                    slot.was_used = False
            self._all -= closing
            self._will_trim = False
            if self._next_try < math.inf:
                self._schedule_trim()

    def _open(self) -> Slot | None:
        if len(self._all) >= MOST_SLOTS or time.monotonic() < self._next_try:
            return None
        granted = ask(self.pools.path, ShareRequest(session=self.pools.session, open_slot=True))
        if granted is None:
            self._next_try = time.monotonic() + _RETRY_SECONDS
            return None
        end = SlotEnd(granted.link, granted.descriptors[0], CLIENT)
        self._all.add(slot := Slot(end, self.pools, self._address))
        return slot


def _pop(idle: IdleSlots) -> Slot | None:
    """Other threads pop without the lock."""
    try:
        return idle.pop()
    except IndexError:
        return None
