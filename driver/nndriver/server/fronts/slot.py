"""A front's end of one slot, with the pool in which a run's tensors lie."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nndriver.errors import DriverError, ErrorStatus
from nndriver.model.types import Array
from nndriver.server.frontends.fields import Part
from nndriver.server.fronts.spinning import Spinner
from nndriver.transport.local_socket import ask
from nndriver.transport.memory import SharedMemory, aligned
from nndriver.transport.slot import CLIENT, Kind, SlotEnd
from nndriver.transport.wire import MAX_MESSAGE_BYTES
from nndriver.v1.local_pb2 import RelayedResult, ShareRequest

DESCRIPTORS = 5
"""That one slot holds in a front: its socket, and two for each of its two mappings."""
_OUTPUT_ROOM = 2**26  # Pages that are never touched cost nothing. Larger outputs travel inline.

_Decoded = TypeVar("_Decoded")

Decode = Callable[[RelayedResult, Array, int], _Decoded]
"""From a result, the pool and the offset of the outputs. It may keep views of the pool."""


class WorkerGone(DriverError):
    """No worker answered. The call may have begun."""

    def __init__(self) -> None:
        super().__init__(ErrorStatus.DEVICE_UNAVAILABLE, "the service's worker has stopped")


class AnswerWatcher:
    """An eventfd, to which a worker writes once it has answered some of this front's slots."""

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.waiters: dict[SlotEnd, asyncio.Future[None]] = {}
        asyncio.get_running_loop().add_reader(self.descriptor, self._on_readable)

    def wake(self, end: SlotEnd) -> None:
        if (waiter := self.waiters.pop(end, None)) and not waiter.done():
            waiter.set_result(None)

    def _on_readable(self) -> None:
        os.eventfd_read(self.descriptor)
        for end in [*filter(SlotEnd.has_message, self.waiters)]:
            self.wake(end)


class RelaySlot:
    """Used on the event loop, for one run at a time."""

    def __init__(self, path: str, session: str, input_bytes: int) -> None:
        """It waits for the worker, so call it on another thread. Then call `watch`."""
        self.input_room = 2 * input_bytes + _OUTPUT_ROOM
        memory = SharedMemory(self.input_room + _OUTPUT_ROOM)
        request = ShareRequest(session=session, open_slot=True)
        if (granted := ask(path, request, memory.mapping.descriptor)) is None:
            raise WorkerGone
        self._end = SlotEnd(granted.link, granted.descriptors[0], CLIENT)
        self._pool, self._bytes = memory.array, memoryview(memory.mapping)
        self.message = b""
        """The last that was posted, which the worker still has bound."""
        self.size = 0
        """About how much memory it has touched."""
        self.is_open, self.last_used = True, 0.0
        self._may_spin = 0
        self._answer = b""
        self._decoded: Any = None

    def watch(self, answers: AnswerWatcher) -> None:
        self._loop, self._answers = asyncio.get_running_loop(), answers
        self._loop.add_reader(self._end.link.fileno(), self._on_readable)

    async def run(
        self,
        message: bytes,
        tensors: Sequence[Part],
        decode: Decode[tuple[_Decoded, int]],
        spinner: Spinner,
    ) -> _Decoded:
        """What `decode` gives holds until the next run. It also gives the outputs' size."""
        end, offset = self._end, 0
        for each in tensors:
            self._bytes[offset : offset + len(each)] = each
            offset += aligned(len(each))
        is_repeat, self.message = message == self.message, message
        spins = self._may_spin and spinner.may_await_answer()
        try:
            end.set_asleep(not spins)
            if end.post(b"" if is_repeat else message, Kind.RELAYED_RUN):
                end.wake()
            if spins and not await spinner.await_answer(end):
                end.set_asleep(True)
            while not end.has_message():
                if not self.is_open:
                    raise WorkerGone
                waiter = self._answers.waiters[end] = self._loop.create_future()
                await waiter
            answer, self._may_spin = end.take(MAX_MESSAGE_BYTES)
        except BaseException as cause:
            self.close()  # This cancels the run, whose answer would otherwise be the next call's.
            if isinstance(cause, OSError):
                raise WorkerGone from None
            raise
        if answer or not is_repeat or self._decoded is None:
            self._answer, self._decoded = answer or self._answer, None
            self.size = max(self.size, offset + len(message) + len(answer))
            result = RelayedResult.FromString(self._answer)
            self._decoded, output_bytes = decode(result, self._pool, offset)
            self.size = max(self.size, offset + output_bytes)
        return self._decoded  # type: ignore[no-any-return]

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._end.link.fileno())
            self._end.hang_up()
            self._answers.wake(self._end)

    def _on_readable(self) -> None:
        if not self._end.read_wake_up(socket.MSG_DONTWAIT):
            self.close()
