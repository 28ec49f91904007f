"""One end of a burst's queue in shared memory. `local.proto` has the layout and the protocol."""

import ctypes
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

HEADER_BYTES = 4096
CLIENT, SERVICE = 0, 64
"""Each side's first word."""
_LENGTH, _ASLEEP = 1, 32
_COUNTS = 2**32

_CORES = len(os.sched_getaffinity(0))
_SPIN_SECONDS = 1e-3 if _CORES > 2 else 5e-4
_INTERRUPTED_SECONDS = 5e-5  # A turn this long means that another thread wants the GIL or the core.
_MOST_SKIPS = 64

# Each turn of a spin gives the GIL away for about half a microsecond, and makes no system call:
# ctypes releases it around any function. A yield would lose a whole time slice on a busy machine.
_strlen, _IDLE_TEXT = ctypes.CDLL(None).strlen, b"." * 2**15
# Two spinners in one process would only pass the GIL back and forth.
_spinner = threading.Lock()


class Channel:
    """It acts on no value that the other side wrote but a length, which is read once."""

    def __init__(
        self, link: socket.socket, descriptor: int, side: int, may_spin: Callable[[], bool]
    ) -> None:
        """The caller keeps `link` and `descriptor` open for as long as it uses the channel."""
        self._link, self._descriptor, self._may_spin = link, descriptor, may_spin
        self._words = memoryview(mmap.mmap(descriptor, HEADER_BYTES)).cast("I")
        self._mine, self._theirs = side, CLIENT + SERVICE - side
        self._posted = self._taken = 0
        self._skips = self._next_skips = 0
        # Python has no memory barrier. Releasing a lock and then taking it is a full one: by locked
        # instructions on x86, and on Arm because an acquire never passes an earlier release.
        barrier = threading.Lock()
        barrier.acquire()
        self._release, self._acquire = barrier.release, barrier.acquire

    def post(self, message: bytes) -> None:
        words, mine = self._words, self._mine
        if message and os.pwrite(self._descriptor, message, HEADER_BYTES) < len(message):
            raise ConnectionError("a message did not fit the burst's memory")
        words[mine + _LENGTH] = len(message)
        self._release()
        self._acquire()
        words[mine] = self._posted = (self._posted + 1) % _COUNTS
        self._release()
        self._acquire()
        if words[self._theirs + _ASLEEP]:
            with suppress(BlockingIOError):  # It has bytes enough to wake it.
                self._link.send(b".", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def take(self) -> bytes:
        """The other side's next message, or an OSError once it has gone."""
        self._taken = count = (self._taken + 1) % _COUNTS
        if not self._spin(count):
            self._sleep(count)
        self._release()
        self._acquire()
        length = self._words[self._theirs + _LENGTH]
        if not length:
            return b""
        if length > os.fstat(self._descriptor).st_size - HEADER_BYTES:
            raise ConnectionError("a message is longer than the burst's memory")
        return os.pread(self._descriptor, length, HEADER_BYTES)

    def take_repeat(self) -> bool | None:
        """Without waiting. False if nothing has come, and None if a message has, for `take`."""
        count = (self._taken + 1) % _COUNTS
        if self._words[self._theirs] != count:
            return False
        self._release()
        self._acquire()
        if self._words[self._theirs + _LENGTH]:
            return None
        self._taken = count
        return True

    def _spin(self, count: int) -> bool:
        """Spins that keep failing grow rarer, so slow models and slow clients cost little CPU."""
        if self._skips:
            self._skips -= 1
            return False
        if _CORES < 2 or not _spinner.acquire(False):
            return False
        words, theirs, clock, may_spin = (
            self._words,
            self._theirs,
            time.perf_counter,
            self._may_spin,
        )
        try:
            before = now = clock()
            end = now + _SPIN_SECONDS
            while words[theirs] != count:
                if not may_spin():
                    return False
                if now > end or now - before > _INTERRUPTED_SECONDS:
                    self._skips = self._next_skips
                    self._next_skips = min(2 * self._skips + 1, _MOST_SKIPS)
                    return False
                _strlen(_IDLE_TEXT)
                before, now = now, clock()
        finally:
            _spinner.release()
        self._next_skips = 0
        return True

    def _sleep(self, count: int) -> None:
        words = self._words
        words[self._mine + _ASLEEP] = 1
        self._release()
        self._acquire()
        while words[self._theirs] != count:
            try:
                is_open = bool(self._link.recv(1))
            except ConnectionResetError:
                is_open = False
            if not is_open and words[self._theirs] != count:
                raise ConnectionError("the other side has closed the burst")
        words[self._mine + _ASLEEP] = 0
