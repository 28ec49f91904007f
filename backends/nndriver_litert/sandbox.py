"""Runs files that the validator cannot check in other processes, with limits on memory and time.

LiteRT trusts what it is given: a kernel may abort, write out of bounds or loop for ever.
"""

import atexit
import math
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

import numpy as np

from nndriver import budget, limits
from nndriver.backend.context import RunLimits, endless_loop
from nndriver.backend.contract import Workload
from nndriver.backend.messages import Header
from nndriver.backend.pool import Pool, Slot
from nndriver.backend.zeroing import ZEROING_MALLOC
from nndriver.errors import DriverError, ErrorStatus, OverLimit, invalid
from nndriver.forking import notify_after_fork
from nndriver.graph.ir import Tensor
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array
from nndriver_litert.channel import Channel
from nndriver_litert.threads import asked_threads
from nndriver_litert.traits import LiteRTFile
from nndriver_litert.workload import most_sessions

_PROCESS_BYTES = 2**23
_ROOM_STEP_BYTES = 2**24  # Orders repeat only if small changes of the room left do not show.
_SUBJECT = "what LiteRT takes for it"


class Crash(DriverError):
    """The sandbox process died while it loaded or ran a file."""


class _Forker:
    """Starts sandboxes by forking a process that has already imported LiteRT.

    Python and LiteRT take half a second to start, and a fork of them a few milliseconds.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._orders: socket.socket | None = None

    def fork(self, descriptors: list[int]) -> None:
        with self.lock:
            if self._orders is not None:
                with suppress(ConnectionError):
                    socket.send_fds(self._orders, [b"f"], descriptors)
                    return
                self.stop()
            self._orders = self._start()
            socket.send_fds(self._orders, [b"f"], descriptors)

    def stop(self) -> None:
        if self._orders is not None:
            self._orders.close()
            self._orders = None
            self._process.kill()
            self._process.wait()

    def after_fork(self) -> None:
        """A child of the driver starts its own forker, and must not stop its parent's."""
        self.lock = threading.RLock()
        if self._orders is not None:
            self._orders.close()
            self._orders = None
            self._process.poll()  # Popen learns that it is no child of this process.

    def _start(self) -> socket.socket:
        """Starts the process that forks sandboxes. It exits when the returned socket closes."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        settings = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OPENBLAS_NUM_THREADS": "1",
            "GLIBC_TUNABLES": ZEROING_MALLOC,
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nndriver_litert.confined", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        return ours


_forker = _Forker()
atexit.register(_forker.stop)
notify_after_fork(_forker)
os.register_at_fork(
    before=lambda: _forker.lock.acquire(), after_in_parent=lambda: _forker.lock.release()
)


class _Process:
    """The driver's handle on one sandbox, which is ended when nothing refers to the handle."""

    def __init__(self) -> None:
        self._charge = budget.Charge(_PROCESS_BYTES, "a process for LiteRT")
        self.loaded: set[int] = set()
        self.dropped: deque[int] = deque()
        self._owner = os.getpid()
        # No fork of the driver may inherit the sandbox's ends, or a crash would go unnoticed.
        with _forker.lock:
            peer, theirs = socket.socketpair()
            self._channel = Channel(peer, is_driver=True)
            with theirs:
                lifeline, held = os.pipe()
                self.end = weakref.finalize(self, _end, self._owner, peer, held)
                notify_after_fork(self)
                try:
                    _forker.fork([theirs.fileno(), lifeline])
                finally:
                    os.close(lifeline)

    @property
    def is_usable(self) -> bool:
        return self.end.alive

    def after_fork(self) -> None:
        """A child of the driver closes its copies of the descriptors, and the sandbox runs on."""
        self.end()

    def call(
        self,
        order: Header,
        arrays: Sequence[Array],
        seconds: float,
        late: Callable[[], DriverError],
        run: RunLimits | None = None,
    ) -> tuple[Header, list[Array]]:
        end = time.monotonic() + seconds

        def waiting() -> None:
            if run:
                run.check()
            if time.monotonic() > end:
                raise late()

        dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
        self.loaded.difference_update(dropped)
        room = max(self._charge.room(), 0)
        most = self._charge.size + room - room % _ROOM_STEP_BYTES
        order = order | {"dropped": dropped, "most_bytes": most}
        try:
            self._channel.send(order, arrays, waiting)
            reply, results = self._channel.receive(waiting)
            if reply.get("is_out_of_memory"):
                raise self._charge.refusal(room + 1, f"{_SUBJECT}, at the least")
            self._charge.resize(_PROCESS_BYTES + reply["bytes"], _SUBJECT)
        except BaseException as error:
            self.end()
            self._charge.release()
            if isinstance(error, EOFError | ConnectionError):
                raise Crash(
                    ErrorStatus.GENERAL_FAILURE,
                    "LiteRT crashes on it, in a process of its own: it is malformed, or needs "
                    f"more than is left under the limit memory_bytes={limits.active.memory_bytes}",
                ) from None
            raise
        if "error" in reply:
            raise (invalid if order["verb"] == "run" else RuntimeError)(reply["error"])
        return reply, results

    def load(self, order: Header, file: LiteRTFile, values: Sequence[Array] = ()) -> Header:
        most = limits.active.prepare_seconds
        late = partial(
            OverLimit,
            ErrorStatus.MISSED_DEADLINE_PERSISTENT,
            f"LiteRT takes longer to load it than the limit prepare_seconds={most}",
        )
        order = order | {"traits": vars(file.traits)}
        if isinstance(file.content, SealedBytes):
            order["descriptor"] = file.content.descriptor
        else:
            values = [*values, np.frombuffer(file.content, np.uint8)]
        return self.call(order, values, most, late)[0]


def _end(owner: int, peer: socket.socket, lifeline: int) -> None:
    if owner == os.getpid():
        with suppress(BrokenPipeError):
            os.write(lifeline, b"e")  # A fork of this process may hold the pipe open.
    os.close(lifeline)
    peer.close()


def _layouts(tensors: Sequence[Tensor]) -> list[object]:
    return [(each.dtype.str, each.shape) for each in tensors]


def try_in_sandbox(
    file: LiteRTFile,
    inputs: Sequence[Tensor],
    values: Sequence[Array] | None = None,
    xnnpack: bool = True,
) -> None:
    """Loads the file in a new sandbox, and runs it on any values. A refusal is a RuntimeError."""
    order = {"verb": "try", "inputs": _layouts(inputs), "outputs": [], "xnnpack": xnnpack}
    process = _Process()
    try:
        process.load(order | {"runs": values is not None}, file, values or ())
    finally:
        process.end()


_numbers = count()
_pools: weakref.WeakValueDictionary[tuple[budget.Account, int], Pool[_Process]] = (
    weakref.WeakValueDictionary()
)


class SandboxedFile(Workload):
    """A file that runs in sandboxes, which it shares with the other files of its prepared model."""

    def __init__(
        self, file: LiteRTFile, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self._file, self._loops, self._number = file, file.traits.loops, next(_numbers)
        self._account = budget.current_account() or budget.Account()
        at_once = most_sessions(file.traits.weight_bytes)
        self._processes = _pools.setdefault((self._account, at_once), Pool(at_once))
        self._holders: weakref.WeakSet[_Process] = weakref.WeakSet()
        weakref.finalize(self, _drop, self._holders, self._number).atexit = False
        self._loading = {
            "verb": "load",
            "number": self._number,
            "inputs": _layouts(inputs),
            "outputs": _layouts(outputs),
            "threads": asked_threads(),
            "may_try": not self._loops,  # Blank inputs could keep a loop going for ever.
        }
        self._processes.use(partial(self._use, run=RunLimits()), None)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.run_within(inputs, RunLimits())

    def run_within(self, inputs: Sequence[Array], limits: RunLimits) -> list[Array]:
        try:
            return self._processes.use(partial(self._use, run=limits), inputs)
        except RuntimeError as error:
            raise invalid(f"LiteRT stopped: {error}") from None

    def _use(
        self, slot: Slot[_Process], inputs: Sequence[Array] | None, run: RunLimits
    ) -> list[Array]:
        """Loads the file where need be, and runs it if there are inputs."""
        process, slot.resource = slot.resource, None
        if process is None or not process.is_usable:
            with budget.charging(self._account):
                process = _Process()
        # After any other exception, such as KeyboardInterrupt, its reply may still be unread.
        try:
            outputs = self._use_process(process, inputs, run)
        except (DriverError, RuntimeError):
            slot.resource = process
            raise
        slot.resource = process
        return outputs

    def _use_process(
        self, process: _Process, inputs: Sequence[Array] | None, run: RunLimits
    ) -> list[Array]:
        if self._number not in process.loaded:
            threads = process.load(self._loading, self._file)["threads"]
            self._loading |= {"threads": threads, "may_try": False}
            process.loaded.add(self._number)
            self._holders.add(process)
        if inputs is None:
            return []
        seconds = run.loop_seconds(extended=True) if self._loops else math.inf
        # LiteRT does not say when each loop starts, so they share the sum of their limits.
        order, most = {"verb": "run", "number": self._number}, seconds * max(self._loops, 1)
        return process.call(order, inputs, most, partial(endless_loop, seconds), run)[1]


def _drop(holders: weakref.WeakSet[_Process], number: int) -> None:
    for process in holders:
        process.dropped.append(number)
