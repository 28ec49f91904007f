"""One end of the socket between the driver and a sandbox, made quick for runs that repeat.

Most messages have the form of an earlier one: its header, and arrays of its types and shapes. Such
a message is sent as the number of that form and the arrays' bytes. A side whose last wait was short
polls for a moment before it sleeps, since being woken takes longer than a small model runs.
"""

import ctypes
import os
import select
import socket
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nndriver.backend import messages
from nndriver.backend.messages import Header, Waiting
from nndriver.model.types import Array, Shape

_CHECK_MILLISECONDS = 50
_POLLING_SECONDS = 300e-6
_MOST_ARRAYS = 1000  # For one system call.

# The byte before each message is one of these, or _REPEAT plus a number. Any other number says that
# a whole message follows, whose form is to be remembered by it.
_UNREPEATABLE, _REPEAT = 127, 128

_yield_core = ctypes.CDLL(None).sched_yield  # Python's own keeps the GIL.


class Channel:
    """For one thread at a time. After any exception it is out of step, and must be closed."""

    def __init__(self, peer: socket.socket, *, is_driver: bool) -> None:
        """The driver refuses arrays over `tensor_bytes`, and wakes up to check its deadlines."""
        peer.settimeout(_CHECK_MILLISECONDS / 1000)
        self._peer, self._checked = peer, is_driver
        self._sleep_milliseconds = _CHECK_MILLISECONDS if is_driver else None
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(peer, select.POLLIN)
        self._writable.register(peer, select.POLLOUT)
        self._sent: dict[Hashable, bytes] = {}
        self._received: dict[int, tuple[Header, list[tuple[Shape, np.dtype[Any]]]]] = {}
        self._was_quick = False

    def send(self, header: Header, arrays: Sequence[Array], waiting: Waiting) -> None:
        form = repr(header), *[(each.shape, each.dtype) for each in arrays]
        if mark := self._sent.get(form):
            parts = [mark, *map(np.ascontiguousarray, arrays)]
            return self._transfer(os.writev, parts, self._writable, waiting)
        number, has_strings = _UNREPEATABLE, any(each.dtype.hasobject for each in arrays)
        if not has_strings and len(arrays) <= _MOST_ARRAYS and "descriptor" not in header:
            if len(self._sent) == _UNREPEATABLE:
                self._sent.clear()
            number = len(self._sent)
            self._sent[form] = bytes([_REPEAT + number])
        self._transfer(os.writev, [bytes([number])], self._writable, waiting)
        messages.send(self._peer, header, arrays, waiting)

    def receive(self, waiting: Waiting) -> tuple[Header, list[Array]]:
        """The arrays are new. The header may be given again, so it must not be changed."""
        self._wait_for_message(waiting)
        if not (mark := os.read(self._peer.fileno(), 1)):
            raise EOFError
        if (number := mark[0]) < _REPEAT:
            header, arrays = messages.receive(self._peer, waiting, checked=self._checked)
            if number != _UNREPEATABLE and not any(each.dtype.hasobject for each in arrays):
                self._received[number] = header, [(each.shape, each.dtype) for each in arrays]
            return header, arrays
        if (form := self._received.get(number - _REPEAT)) is None:
            raise ConnectionError("the peer names a form that it has not sent")
        arrays = [np.empty(shape, dtype) for shape, dtype in form[1]]
        self._transfer(os.readv, arrays, self._readable, waiting)
        return form[0], arrays

    def _wait_for_message(self, waiting: Waiting) -> None:
        poll, soon = self._readable.poll, time.monotonic() + _POLLING_SECONDS
        while self._was_quick and time.monotonic() < soon:
            if poll(0):
                return
            _yield_core()  # The peer may need this very one.
        while not poll(self._sleep_milliseconds):
            waiting()
        self._was_quick = time.monotonic() < soon

    def _transfer(
        self, step: Callable[[int, Any], int], parts: list[Any], ready: Any, waiting: Waiting
    ) -> None:
        """Reads or writes all of the parts, which are contiguous."""
        left = sum([memoryview(each).nbytes for each in parts])
        while left:
            try:
                count = step(self._peer.fileno(), parts)
            except BlockingIOError:
                if not ready.poll(_CHECK_MILLISECONDS):
                    waiting()
                continue
            if not count:
                raise EOFError
            if left := left - count:
                parts = _after(parts, count)


def _after(parts: list[Any], count: int) -> list[Array]:
    """What is left of them after so many bytes."""
    rest = []
    for each in parts:
        content = np.frombuffer(each, np.uint8)
        if count < len(content):
            rest.append(content[count:])
        count = max(count - len(content), 0)
    return rest
