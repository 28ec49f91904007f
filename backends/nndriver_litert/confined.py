"""The code that runs inside a sandbox process.

Run as a module with a socket's descriptor, it forks a new sandbox for each request on that socket.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nndriver.backend.messages import Header
from nndriver.graph.ir import Tensor
from nndriver.model.content import Content, map_content
from nndriver.model.types import Array
from nndriver_litert.channel import Channel
from nndriver_litert.session import InterpreterSession, one_line
from nndriver_litert.traits import LiteRTFile, Traits
from nndriver_litert.workload import LiteRTWorkload

_SPARE_BYTES = 2**28  # Threads' stacks count as data, and are hardly touched.


class _ClearedSession(InterpreterSession):
    """Gives zeros wherever a kernel leaves part of its output unwritten.

    Memory that is newly allocated in a sandbox is zero, so only reuse has to be undone: by an
    earlier run, which may be another client's, and by another tensor of the same run.
    """

    def _open(self, file: LiteRTFile, **options: Any) -> Any:
        self._rewritten, self._has_run = file.traits.rewritten, False
        # Custom kernels are known to skip elements, so their tensors must not share memory.
        is_unshared = file.traits.has_custom_operators
        return super()._open(file, experimental_preserve_all_tensors=is_unshared, **options)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if self._has_run:
            self._clear()
        outputs = super().run(inputs)
        if not self._has_run:
            # Tensors inside XNNPACK never have a view. An empty one may have one after a later run.
            self._rewritten = [
                i for i in self._rewritten if self._view(i) is not None or self.is_empty(i)
            ]
            self._has_run = True
        return outputs

    def _clear(self) -> None:
        for view in map(self._view, self._rewritten):
            if view is not None:
                view.fill(0)

    def _view(self, index: int) -> Array | None:
        try:
            view: Array = self._native.tensor(self._native, index, self._subgraph)
        except ValueError:
            return None
        return view


def _has_window_past_image(file: LiteRTFile, inputs: Sequence[Tensor]) -> bool:
    """LiteRT's own kernels then give an empty image, and XNNPACK a row that should not exist."""
    if not file.traits.windowed:
        return False
    try:
        plain = InterpreterSession(file, inputs, xnnpack=False)
    except (RuntimeError, ValueError):  # Some layers have a kernel only in XNNPACK.
        return False
    return any(map(plain.is_empty, file.traits.windowed))


class _Files:
    def __init__(self) -> None:
        self._loaded: dict[int, LiteRTWorkload] = {}

    def obey(self, order: Header, arrays: list[Array]) -> tuple[Header, list[Array]]:
        for number in order["dropped"]:
            self._loaded.pop(number, None)
        if order["verb"] == "run":
            return {}, self._loaded[order["number"]].run(arrays)
        if (descriptor := order.get("descriptor")) is None:
            content: Content = arrays.pop().tobytes()
        else:
            with os.fdopen(descriptor, "rb"):  # The content keeps a duplicate.
                content = map_content(descriptor)
        file = LiteRTFile(content, Traits.from_json(order["traits"]))
        inputs, outputs = (
            [Tensor(np.dtype(dtype), tuple(shape)) for dtype, shape in order[side]]
            for side in ("inputs", "outputs")
        )
        if _has_window_past_image(file, inputs):
            file = replace(file, traits=replace(file.traits, allows_xnnpack=False))
        if order["verb"] == "try":
            session = InterpreterSession(file, inputs, xnnpack=order["xnnpack"])
            if order["runs"]:
                session.run(arrays)
            return {}, []
        workload = self._loaded[order["number"]] = LiteRTWorkload(
            file,
            inputs,
            outputs,
            order["threads"],
            may_try=order["may_try"],
            open_session=_ClearedSession,
            weight_bytes=file.traits.weight_bytes,
        )
        return {"threads": workload.threads}, []


def _keep_waiting() -> None:
    """A sandbox never gives up on the driver."""


def _serve(peer: socket.socket, lifeline: int) -> None:
    # SIGIO ends the process, whatever it is doing, when the pipe is written or closed.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        return  # The pipe was written or closed before the signal was set up.
    statistics = os.open("/proc/self/statm", os.O_RDONLY)

    def data_bytes() -> int:
        return int(os.pread(statistics, 200, 0).split()[5]) * mmap.PAGESIZE

    locate_errno = ctypes.CDLL(None)["__errno_location"]
    locate_errno.restype = ctypes.c_void_p
    last_error = ctypes.c_int.from_address(locate_errno())
    channel, files, start = Channel(peer, is_driver=False), _Files(), data_bytes()
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    while True:
        order, arrays = channel.receive(_keep_waiting)
        most = start + order["most_bytes"] + _SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (most if hard < 0 else min(most, hard), hard))
        last_error.value = 0
        try:
            reply, arrays = files.obey(order, arrays)
        except Exception as error:
            # LiteRT says only that a node has failed.
            is_short = isinstance(error, MemoryError) or last_error.value == errno.ENOMEM
            reply, arrays = {"error": one_line(error), "is_out_of_memory": is_short}, []
        resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
        channel.send(reply | {"bytes": max(data_bytes() - start, 0)}, arrays, _keep_waiting)


def main(orders: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Ended sandboxes leave no zombies.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while descriptors := socket.recv_fds(orders, 1, 2)[1]:
        if not os.fork():
            try:
                orders.close()
                with suppress(OSError):  # If the machine runs short, the kernel kills these first.
                    Path("/proc/self/oom_score_adj").write_text("1000")
                _serve(socket.socket(fileno=descriptors[0]), descriptors[1])
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
