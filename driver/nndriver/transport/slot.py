"""One end of a slot: a call and its answer in shared memory. See docs/shared-memory.md."""

import ctypes
import mmap
import os
import socket
import threading
import weakref
from contextlib import suppress
from enum import IntEnum

LAYOUT_VERSION = 3
HEADER_BYTES = 4096
CLIENT, SERVICE = 0, 64
"""Each side's first word, which counts the messages that it has posted."""
LENGTH, KIND, SPIN, ASLEEP = 1, 2, 2, 32
"""From a side's first word. Only the client has a kind, and only the service advises spinning."""
VERSION = 128
_COUNTS = 2**32

_CORES = len(os.sched_getaffinity(0))
SPIN_SECONDS = 0 if _CORES < 2 else 1e-3 if _CORES > 2 else 5e-4
RELAY_SPIN_SECONDS = 4e-3 if _CORES > 4 else SPIN_SECONDS
"""Between a front and its worker. A network client takes longer to ask again than a local one."""
FRONT_SPIN_SECONDS = SPIN_SECONDS if _CORES > 4 else 0
"""For a front's next call. Its worker spins meanwhile, and its client may need a core too."""
INTERRUPTED_SECONDS = 5e-5
"""A turn of a spin that takes this long means that another thread wants the GIL or the core."""
_MOST_SKIPS = 64

_WITHOUT_WAITING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_ALREADY_WOKEN = suppress(BlockingIOError)  # A full socket has bytes enough.

_strlen, _IDLE_TEXT = ctypes.CDLL(None).strlen, b"." * 2**15


class Kind(IntEnum):
    """What a client's message is."""

    EXECUTE = 0
    """An ExecuteRequest, which an ExecuteResponse answers."""
    CALL = 1
    """A Call, which a Reply answers."""
    RELAYED_RUN = 2
    """A RelayedRun, which a RelayedResult answers. Only the service's own fronts may post it."""


def relax() -> None:
    """One turn of a spin. It gives the GIL away for half a microsecond, with no system call.

    ctypes releases the GIL around any function. A yield could lose a whole time slice.
    """
    _strlen(_IDLE_TEXT)


class SpinBackoff:
    """Makes spins that keep failing rarer, so that slow models and slow clients cost little CPU."""

    def __init__(self) -> None:
        self._skips = self._next_skips = 0

    def allows(self) -> bool:
        if self._skips > 0:  # Threads that share one may take it below 0.
            self._skips -= 1
            return False
        return SPIN_SECONDS > 0

    def succeeded(self) -> None:
        self._next_skips = 0

    def failed(self) -> None:
        self._skips, self._next_skips = self._next_skips, min(2 * self._next_skips + 1, _MOST_SKIPS)


class SlotEnd:
    """It owns the socket and the descriptor. The other side may write anything at any time."""

    def __init__(self, link: socket.socket, descriptor: int, side: int) -> None:
        self.link, self._descriptor = link, descriptor
        # Closed only with this object, since another thread may be using them when the slot ends.
        weakref.finalize(self, os.close, descriptor).atexit = False
        weakref.finalize(self, link.close).atexit = False
        self.words = memoryview(mmap.mmap(descriptor, HEADER_BYTES)).cast("I")
        self._mine, self.theirs = side, CLIENT + SERVICE - side
        self._posted = 0
        self.awaited = 1
        """What the other side's count will be when it has posted its next message."""
        # Python has no fence. Releasing a lock and taking it again is a full one: x86 does both by
        # locked instructions, and Arm never moves a load-acquire ahead of an earlier store-release.
        lock = threading.Lock()
        lock.acquire()
        self._release, self._acquire = lock.release, lock.acquire
        """Only for the thread that has the call."""
        self._shared_lock = threading.Lock()

    def post(self, message: bytes, note: int) -> bool:
        """True if the other side must be woken.

        An empty message repeats the last. `note` is the word KIND or SPIN.
        """
        words, mine = self.words, self._mine
        if message and os.pwrite(self._descriptor, message, HEADER_BYTES) < len(message):
            raise ConnectionError("a message did not fit the slot's memory")
        words[mine + LENGTH], words[mine + KIND] = len(message), note
        self._release()  # A fence: the message and the tensors, before the count.
        self._acquire()
        words[mine] = self._posted = (self._posted + 1) % _COUNTS
        self._release()  # A fence: the count, before the look at the other side's flag.
        self._acquire()
        return words[self.theirs + ASLEEP] != 0

    def wake(self) -> None:
        with _ALREADY_WOKEN:
            self.link.send(b".", _WITHOUT_WAITING)

    def has_message(self) -> bool:
        return self.words[self.theirs] == self.awaited

    def take(self, most_bytes: int) -> tuple[bytes, int]:
        """The message that has been posted, and its note."""
        self._release()  # A fence: the count, before the message and the tensors.
        self._acquire()
        self.awaited = (self.awaited + 1) % _COUNTS
        length, note = self.words[self.theirs + LENGTH], self.words[self.theirs + KIND]
        if not length:
            return b"", note
        if length > min(os.fstat(self._descriptor).st_size - HEADER_BYTES, most_bytes):
            raise ConnectionError("a message is longer than its slot or the limit on messages")
        return os.pread(self._descriptor, length, HEADER_BYTES), note

    def read_wake_up(self, flags: int) -> bool:
        """False once the other side has hung up."""
        try:
            return bool(self.link.recv(1, flags))
        except BlockingIOError:
            return True
        except OSError:
            return False

    def set_asleep(self, is_asleep: bool) -> None:
        """While it is set, the other side sends a byte with each message. Look again afterwards.

        Any thread may call it, also while another posts or takes.
        """
        self.words[self._mine + ASLEEP] = is_asleep
        if is_asleep:
            with self._shared_lock:  # A fence: the flag, before the next look at the other's count.
                pass
            with self._shared_lock:
                pass

    def hang_up(self) -> None:
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)
