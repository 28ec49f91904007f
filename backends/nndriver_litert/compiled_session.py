"""Runs a file with large weights, or with several signatures, through LiteRT's C API.

LiteRT's Python interpreter holds the GIL while XNNPACK packs weights, which would stall every other
model in the process. It packs them anew for each session, and for every signature in the file. The
C API does none of this, but costs more for each call and takes only fixed shapes.
"""

import re
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import ai_edge_litert
import numpy as np

from nndriver.errors import DriverError, ErrorStatus
from nndriver.graph.ir import Tensor
from nndriver.model.types import Array, Shape
from nndriver_litert import c_api
from nndriver_litert.session import Session
from nndriver_litert.traits import LiteRTFile

_KNOWN_VERSIONS = ("2.4.",)  # Releases have changed its signatures, and a wrong one would crash.
_PLAIN_KEY = re.compile(r"[\w./:-]+", re.ASCII)  # A key goes into TOML, and LiteRT has no escapes.
_ELEMENT_TYPES = {
    **{1: "float32", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16", 9: "int8"},
    **{10: "float16", 16: "uint32", 17: "uint16"},
}
_ALIGNMENT = 64
_UNWRITTEN = 0xA5


class Declined(DriverError):
    """The C API cannot run this file, though the Python interpreter may."""

    def __init__(self, reason: object) -> None:
        super().__init__(ErrorStatus.GENERAL_FAILURE, f"LiteRT's C API declines it: {reason}")


class Cache(Protocol):
    """A file of packed weights, which must outlive the sessions that map it."""

    path: str


@cache
def library_path() -> str | None:
    """Opens the library. None unless this is a release whose C API is known."""
    path = Path(ai_edge_litert.__file__).with_name("libLiteRt.so")
    if not version("ai-edge-litert").startswith(_KNOWN_VERSIONS) or not path.exists():
        return None
    c_api.open_library(str(path))
    return str(path)


def check_is_taken(file: LiteRTFile) -> None:
    """Raises Declined unless the API can load the file's subgraph, and leave the others alone."""
    traits = file.traits
    if library_path() is None or traits.signature is None:
        raise Declined("this release is unknown, or the subgraph has no signature")
    if traits.has_other_subgraphs and not _PLAIN_KEY.fullmatch(traits.signature_key or ""):
        raise Declined("its signature cannot be selected")


def compile_model(
    owner: ExitStack, file: LiteRTFile, threads: int = 1, xnnpack: bool = True, cache_path: str = ""
) -> tuple[c_void_p, c_void_p]:
    """The model and the compiled model, which live until `owner` closes."""
    check_is_taken(file)
    content = np.frombuffer(file.content, np.uint8)
    owner.callback(len, content)  # LiteRT reads it in place, so it must live as long.
    key = file.traits.signature_key if file.traits.has_other_subgraphs else None
    return c_api.compile_model(
        owner, content.ctypes.data, content.size, threads, xnnpack, cache_path, key or ""
    )


class CompiledSession(Session):
    """A compiled model, with a buffer for each input and output."""

    def __init__(
        self,
        file: LiteRTFile,
        inputs: Sequence[Tensor],
        threads: int = 1,
        xnnpack: bool = True,
        cache: Cache | None = None,
    ) -> None:
        self._cache, owner = cache, ExitStack()
        weakref.finalize(self, owner.close).atexit = False
        try:
            cache_path = cache.path if cache else ""
            model, self._model = compile_model(owner, file, threads, xnnpack, cache_path)
        except RuntimeError as error:
            owner.close()
            raise Declined(error) from None
        try:
            self._signature = c_size_t(file.traits.signature or 0)
            self._bind(owner, model, [each.shape for each in inputs], len(file.traits.outputs))
        except RuntimeError as error:
            reason = c_api.error_messages(self._model)
            owner.close()
            if "xnnpack" in reason.lower() and not cache:  # The interpreter would do no better.
                raise RuntimeError(reason) from None
            raise Declined(error) from None
        self.output_dtypes = [each.dtype for each in self._outputs]
        self._is_proven = False

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The first one may raise Declined."""
        self._write(inputs)
        if self._is_proven:
            self._invoke()
        else:
            self._invoke_first(inputs)
        return [each.copy() for each in self._outputs]

    def _write(self, inputs: Sequence[Array | int]) -> None:
        for buffer, array in zip(self._inputs, inputs, strict=True):
            buffer[...] = array

    def _invoke_first(self, inputs: Sequence[Array]) -> None:
        """A run on zeros tells whether a failure is the API's fault or that of the inputs."""
        with suppress(RuntimeError):
            return self._invoke_and_prove()
        self._write([0] * len(inputs))
        try:
            self._invoke_and_prove()
        except RuntimeError as error:
            raise Declined(error) from None
        self._write(inputs)
        self._invoke()

    def _invoke(self) -> None:
        if self._run_model(*self._arguments):
            raise RuntimeError(c_api.error_messages(self._model))

    def _bind(self, owner: ExitStack, model: c_void_p, shapes: list[Shape], outputs: int) -> None:
        signature = c_api.get("GetModelSignature", model, self._signature)
        for position, shape in enumerate(shapes):
            if _stated_type(signature, "Input", position).layout.shape != shape:
                place = self._model, self._signature, c_size_t(position)
                extents = (c_int * len(shape))(*shape), c_size_t(len(shape))
                c_api.call("CompiledModelResizeInputTensorNonStrict", *place, *extents)
        self._shapes = c_api.output_shapes(self._model, self._signature, outputs)
        self._inputs, sources = _buffers(owner, signature, "Input", shapes)
        self._outputs, targets = _buffers(owner, signature, "Output", self._shapes)
        self._run_model = c_api.function("RunCompiledModel")
        self._arguments = (
            *(self._model, self._signature),
            *(c_size_t(len(sources)), sources, c_size_t(len(targets)), targets),
        )

    def _invoke_and_prove(self) -> None:
        """LiteRT ignores the buffer of an output that it sizes during the run, and says nothing."""
        views = [each.reshape(-1).view(np.uint8) for each in self._outputs]
        for view in views:
            view.fill(_UNWRITTEN)
        self._invoke()
        shapes = c_api.output_shapes(self._model, self._signature, len(views))
        if shapes != self._shapes or any((view == _UNWRITTEN).all() for view in views):
            raise RuntimeError("it sizes an output during the run")
        self._is_proven = True


def _stated_type(signature: c_void_p, side: str, position: int) -> c_api.TensorType:
    tensor = c_api.get(f"GetSignature{side}TensorByIndex", signature, c_size_t(position))
    c_api.call("GetRankedTensorType", tensor, byref(stated := c_api.TensorType()))
    return stated


def _buffers(
    owner: ExitStack, signature: c_void_p, side: str, shapes: list[Shape]
) -> tuple[list[Array], Any]:
    """Arrays of zeros, and a C array of LiteRT's handles for them."""
    arrays, handles = [], []
    for position, shape in enumerate(shapes):
        kind = _stated_type(signature, side, position)
        if kind.element_type not in _ELEMENT_TYPES or len(shape) > c_api.MAX_RANK:
            raise RuntimeError("it has an unusual type or rank")
        kind.layout = c_api.Layout(len(shape), 0, shape)
        dtype = np.dtype(_ELEMENT_TYPES[kind.element_type])
        # The room at the end is for XNNPACK, which reads a little past a tensor.
        memory = np.zeros(Tensor(dtype, shape).nbytes + 2 * _ALIGNMENT, np.uint8)
        arrays.append(array := np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT))
        place = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        handles.append(
            c_api.create(owner, "TensorBuffer", byref(kind), *place, None, source="FromHostMemory")
        )
    return arrays, (c_void_p * len(handles))(*handles)
