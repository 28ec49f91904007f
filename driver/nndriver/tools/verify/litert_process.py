"""Runs a .tflite file on LiteRT alone, in a child process, since LiteRT may crash or hang on it.

The file's bytes reach LiteRT as they are. Nothing here uses the importer or a backend.
"""

import multiprocessing
import os
import resource
import signal
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

import numpy as np

from nndriver import limits
from nndriver.backend import messages
from nndriver.backend.zeroing import ZEROING_MALLOC
from nndriver.model.content import Content, SealedBytes
from nndriver.model.types import Array

KERNEL_SETS = {
    "reference": "BUILTIN_REF",
    "built-in": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "XNNPACK": "AUTO",
}
"""LiteRT's resolver for each set of kernels, the plainest first."""


class NoAnswer(Exception):
    """LiteRT refused the file, crashed on it or took too long."""


class LiteRTProcess:
    """A child that runs one file after another. One that dies is replaced at the next run."""

    def __init__(self, most_bytes: int | None = None) -> None:
        """LiteRT may take `most_bytes` of memory, by default the limit `memory_bytes`."""
        self._most_bytes = most_bytes or limits.active.memory_bytes
        self._child: tuple[BaseProcess, socket.socket] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def run(self, content: Content, inputs: Sequence[Array], kernels: str) -> list[Array]:
        """The outputs of the first subgraph."""
        return list(self._call(content, None, dict(enumerate(inputs)), kernels).values())

    def run_signature(
        self, content: Content, signature: str, inputs: Mapping[str, Array], kernels: str
    ) -> dict[str, Array]:
        return self._call(content, signature, inputs, kernels)

    def stop(self) -> None:
        if self._child is not None:
            (process, connection), self._child = self._child, None
            process.kill()
            process.join()
            connection.close()

    def _call(
        self, content: Content, signature: str | None, inputs: Mapping[Any, Array], kernels: str
    ) -> dict[Any, Array]:
        _, connection = self._child = self._child or _start(self._most_bytes)
        order: messages.Header = {
            "signature": signature,
            "keys": [*inputs],
            "kernels": kernels,
            "path": None,
        }
        arrays, seconds = [*inputs.values()], limits.active.run_seconds
        if isinstance(content, SealedBytes):  # The child maps a large file, and needs no copy.
            order["path"] = f"/proc/{os.getpid()}/fd/{content.descriptor}"
        else:
            arrays.append(np.frombuffer(content, np.uint8))

        def give_up() -> None:
            self.stop()
            raise NoAnswer(f"it takes longer than the limit run_seconds={seconds}")

        try:
            connection.settimeout(seconds)
            messages.send(connection, order, arrays, give_up)
            reply, outputs = messages.receive(connection, give_up, checked=False)
        except (EOFError, ConnectionError):
            self.stop()
            raise NoAnswer("it crashes") from None
        if "error" in reply:
            raise NoAnswer(reply["error"])
        return dict(zip(reply["keys"], outputs, strict=True))


def _start(most_bytes: int) -> tuple[BaseProcess, socket.socket]:
    # A fork of a process that has imported LiteRT starts in milliseconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "ai_edge_litert.interpreter"])
    ours, theirs = socket.socketpair()
    with theirs:
        process = context.Process(target=_serve, args=(theirs, most_bytes), daemon=True)
        with _zeroing_malloc():
            process.start()
    return process, ours


@contextmanager
def _zeroing_malloc() -> Iterator[None]:
    """In a process that starts meanwhile, what a kernel leaves unwritten is zeros in every run."""
    name = "GLIBC_TUNABLES"
    before = os.environ.get(name)
    os.environ[name] = ZEROING_MALLOC
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _serve(connection: socket.socket, most_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most_bytes += int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    with suppress(ValueError):  # A lower limit is already in force.
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    while True:
        order, arrays = messages.receive(connection, lambda: None, checked=False)
        reply: messages.Header
        try:
            file = order["path"] or arrays.pop().tobytes()
            inputs = dict(zip(order["keys"], arrays, strict=True))
            outputs = _run(file, order["signature"], inputs, order["kernels"])
            reply = {"keys": [*outputs]}
        except Exception as error:
            reply, outputs = {"error": " ".join(str(error).split()) or type(error).__name__}, {}
        messages.send(connection, reply, [*outputs.values()], lambda: None)


def _run(
    file: bytes | str, signature: str | None, inputs: Mapping[Any, Array], kernels: str
) -> dict[Any, Array]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        **{"model_path" if isinstance(file, str) else "model_content": file},
        experimental_op_resolver_type=OpResolverType[KERNEL_SETS[kernels]],
    )
    # The public methods reach neither an empty output of a signature nor its shape.
    native, subgraph = interpreter._interpreter, 0
    sides = [dict(enumerate(each)) for each in (native.InputIndices(), native.OutputIndices())]
    if signature is not None:
        subgraph = native.GetSubgraphIndexFromSignature(signature)
        sides = [native.GetSignatureDefs()[signature][side] for side in ("inputs", "outputs")]
    given = [(int(index), inputs[key]) for key, index in sides[0].items()]
    for index, array in given:
        if tuple(native.TensorSize(index, subgraph)) != array.shape:
            native.ResizeInputTensor(index, np.array(array.shape, np.int32), False, subgraph)
    native.AllocateTensors(subgraph)
    for index, array in given:
        native.SetTensor(index, _as_litert_takes(array), subgraph)
    native.Invoke(subgraph)
    return {key: _output(native, int(index), subgraph) for key, index in sides[1].items()}


def _as_litert_takes(array: Array) -> Array:
    if not array.dtype.hasobject:  # Of NumPy's two equal 64-bit integer types, LiteRT knows one.
        return array.view(array.dtype.str)
    # It copies a scalar's raw bytes, which for a Python object would be its address.
    return array if array.ndim else np.ndarray((), f"S{len(array.item())}", array.item())


def _output(native: Any, index: int, subgraph: int) -> Array:
    shape = tuple(native.TensorSize(index, subgraph))
    if 0 in shape:
        dtype = np.dtype(native.TensorType(index, subgraph))
        return np.zeros(shape, object if dtype.kind == "S" else dtype)
    return np.asarray(native.GetTensor(index, subgraph))
