"""A front's session with one worker process: its slots, and the channel for other calls."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from nndriver.server.fronts.slot import AnswerWatcher, RelaySlot
from nndriver.transport.local_socket import Granted
from nndriver.transport.wire import MESSAGE_OPTIONS

_IDLE_SECONDS = 30
_MOST_IDLE_BYTES = 2**28
_SLOTS_BEFORE_REUSE = 16
"""Up to this many, another message gets a new slot, so that idle ones keep their bindings."""
_OPTIONS = [*MESSAGE_OPTIONS, ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]

_opener = ThreadPoolExecutor(1, "nndriver-slots")


class WorkerSession:
    """Used on the event loop. It ends when the worker stops or dies."""

    def __init__(self, path: str, granted: Granted, answers: AnswerWatcher) -> None:
        self._answers = answers
        self._path, self._link, self._name = path, granted.link, granted.response.handle
        self.channel = grpc.aio.insecure_channel(granted.response.worker_target, _OPTIONS)
        self.channel.get_state(try_to_connect=True)  # Or its socket would count as a client's.
        self.blocking_channel = grpc.insecure_channel(granted.response.worker_target, _OPTIONS)
        """For uploads. It connects on first use."""
        self.ended = asyncio.Event()
        self._idle: list[RelaySlot] = []
        """The most recently used comes last."""
        self._idle_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._link.fileno(), self._end)  # The worker sends nothing on it.

    @property
    def idle_slots(self) -> int:
        return len(self._idle)

    def take_idle(self, message: bytes, input_bytes: int) -> RelaySlot | None:
        """At best one that last had the same message, which the worker need not parse again."""
        idle = self._idle
        for position in range(len(idle) - 1, -1, -1):
            if idle[position].message == message:
                break
        else:
            if len(idle) < _SLOTS_BEFORE_REUSE:
                return None
            position = 0
        slot = idle.pop(position)
        self._idle_bytes -= slot.size
        if slot.is_open and input_bytes <= slot.input_room:
            return slot
        slot.close()
        return None

    async def open_slot(self, input_bytes: int) -> RelaySlot:
        slot = await self._loop.run_in_executor(
            _opener, RelaySlot, self._path, self._name, input_bytes
        )
        slot.watch(self._answers)
        return slot

    def give_back(self, slot: RelaySlot) -> None:
        if self.ended.is_set() or not slot.is_open or slot.size > _MOST_IDLE_BYTES:
            return slot.close()
        slot.last_used = time.monotonic()
        self._idle.append(slot)
        self._idle_bytes += slot.size
        while self._idle_bytes > _MOST_IDLE_BYTES:
            self._close_oldest()

    def close_unused_slots(self) -> None:
        while self._idle and self._idle[0].last_used < time.monotonic() - _IDLE_SECONDS:
            self._close_oldest()

    def report_refusal(self, cause: str) -> None:
        with suppress(OSError):
            self._link.send(cause.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    async def close(self, grace: float) -> None:
        await self.channel.close(grace)
        await asyncio.sleep(grace)  # This one cannot wait for its calls.
        self.blocking_channel.close()

    def _close_oldest(self) -> None:
        slot = self._idle.pop(0)
        self._idle_bytes -= slot.size
        slot.close()

    def _end(self) -> None:
        """Runs in flight go on, since a worker that drains still answers them."""
        self._loop.remove_reader(self._link.fileno())
        self._link.close()
        self.ended.set()
        while self._idle:
            self._close_oldest()
