"""What workers and fronts have in common as child processes, on both sides of their link."""

import ctypes
import faulthandler
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TypeVar

from nndriver.server.access.inherited import wake
from nndriver.server.supervision import messages

HEARTBEAT_SECONDS = SIGNAL_CHECK_SECONDS = CHECK_SECONDS = 0.25
LEAST_SILENCE_SECONDS = 5.0
_SET_PARENT_DEATH_SIGNAL = 1

_Message = TypeVar("_Message")


class ChildEnded(Exception):
    """The child ended before it sent the message that was awaited."""


class ChildProcess:
    """Runs a module and exchanges messages with it.

    Linux kills the child when the thread that created this object ends.
    """

    def __init__(
        self, module: str, descriptors: Sequence[int], environment: Mapping[str, str]
    ) -> None:
        self._link, link = Pipe()
        with link:
            inherited = link.fileno(), *descriptors
            self._process = subprocess.Popen(
                # With -P and the path below, it finds the very modules that this process does.
                [sys.executable, "-P", "-m", module, *map(str, inherited)],
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.pid = self._process.pid
        self.has_listened = False
        self._placeholders: list[socket.socket] = []
        self._waking = threading.Lock()

    def send(self, message: object, sockets: Iterable[socket.socket] = ()) -> None:
        with suppress(OSError):  # If the child has ended, `receive` will notice.
            messages.send(self._link, message, sockets)

    def receive(self, kind: type[_Message]) -> _Message:
        """Waits for the next message, and meanwhile kills the child if it hangs."""
        while not self._link.poll(CHECK_SECONDS):
            if self._process.poll() is not None:  # A child of its own may hold the link open.
                raise ChildEnded
            if self._is_hung():
                self._process.kill()
        try:
            return messages.receive(self._link, kind)
        except (EOFError, OSError):
            raise ChildEnded from None

    def receive_placeholders(self, count: int) -> None:
        """The sockets through which `wake` reaches the child's gRPC server."""
        try:
            descriptors = [messages.receive_descriptor(self._link) for _ in range(count)]
        except (EOFError, OSError):
            raise ChildEnded from None
        self._placeholders = [socket.socket(fileno=each) for each in descriptors]
        self.has_listened = True

    def wake(self, listener: int) -> None:
        with self._waking:
            if self._placeholders:
                wake(self._placeholders[listener])

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def reap(self) -> int:
        """Makes sure that the child has ended, frees what it used, and gives its status."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(LEAST_SILENCE_SECONDS)
        self._process.kill()
        status = self._process.wait()
        self._link.close()
        with self._waking:
            while self._placeholders:
                self._placeholders.pop().close()
        return status

    def _is_hung(self) -> bool:
        """Asked each time that the child has been silent for another `CHECK_SECONDS`."""
        raise NotImplementedError


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed"
    return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"


def begin_as_child() -> tuple[Connection, list[int]]:
    """In the child, first of all. Gives its link, and the other descriptors that it inherited."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the supervisor too.
    faulthandler.enable(all_threads=False)
    link, *others = descriptors = [*map(int, sys.argv[1:])]
    for each in descriptors:
        os.set_inheritable(each, False)
    return Connection(link), others


def allow_all_descriptors() -> None:
    """The slots between fronts and a worker can take more than the usual 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
