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
from pathlib import Path
from typing import Any, Protocol

import ai_edge_litert
import numpy as np

from nndriver.errors import DriverError, ErrorStatus
from nndriver.graph.ir import Tensor
from nndriver.model.types import Array, Shape
from nndriver_litert import c_api
from nndriver_litert.buffers import Port
from nndriver_litert.session import Session
from nndriver_litert.traits import LiteRTFile

_KNOWN_VERSIONS = ("2.4.",)  # Releases have changed its signatures, and a wrong one would crash.
_PLAIN_KEY = re.compile(r"[\w./:-]+", re.ASCII)  # A key goes into TOML, and LiteRT has no escapes.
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
    if not ai_edge_litert.__version__.startswith(_KNOWN_VERSIONS) or not path.exists():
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
    """A compiled model, with a port for each input and output."""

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
        self._run_model, self._is_proven = c_api.function("RunCompiledModel"), False

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The first one may raise Declined."""
        if not self._is_proven:
            with suppress(RuntimeError):
                return self._run(inputs)
            try:  # Zeros tell whether the failure is the API's fault, or that of the inputs.
                self._run([0] * len(inputs))
            except RuntimeError as error:
                raise Declined(error) from None
        return self._run(inputs)

    def _run(self, inputs: Sequence[Array | int]) -> list[Array]:
        with ExitStack() as run:
            sources = [port.source(x, run) for port, x in zip(self._inputs, inputs, strict=True)]
            arrays, targets = zip(*[port.buffer(run) for port in self._outputs], strict=True)
            if not self._is_proven:
                for array in arrays:
                    _bytes_of(array).fill(_UNWRITTEN)
            if self._run_model(
                self._model, self._signature, *_counted(sources), *_counted(targets)
            ):
                raise RuntimeError(c_api.error_messages(self._model))
        if not self._is_proven:
            self._prove(arrays)
        return [
            x.copy() if port.is_copied else x for port, x in zip(self._outputs, arrays, strict=True)
        ]

    def _prove(self, outputs: Sequence[Array]) -> None:
        """LiteRT ignores the buffer of an output that it sizes during the run, and says nothing."""
        shapes = c_api.output_shapes(self._model, self._signature, len(outputs))
        is_unwritten = any((_bytes_of(each) == _UNWRITTEN).all() for each in outputs)
        if is_unwritten or shapes != [each.shape for each in outputs]:
            raise RuntimeError("it sizes an output during the run")
        self._is_proven = True

    def _bind(self, owner: ExitStack, model: c_void_p, shapes: list[Shape], outputs: int) -> None:
        signature = c_api.get("GetModelSignature", model, self._signature)
        for position, shape in enumerate(shapes):
            if _stated_type(signature, "Input", position).layout.shape != shape:
                place = self._model, self._signature, c_size_t(position)
                extents = (c_int * len(shape))(*shape), c_size_t(len(shape))
                c_api.call("CompiledModelResizeInputTensorNonStrict", *place, *extents)
        results = c_api.output_shapes(self._model, self._signature, outputs)
        self._inputs, self._outputs = (
            [Port(owner, _stated_type(signature, side, at), x) for at, x in enumerate(each)]
            for side, each in (("Input", shapes), ("Output", results))
        )


def _stated_type(signature: c_void_p, side: str, position: int) -> c_api.TensorType:
    tensor = c_api.get(f"GetSignature{side}TensorByIndex", signature, c_size_t(position))
    c_api.call("GetRankedTensorType", tensor, byref(stated := c_api.TensorType()))
    return stated


def _counted(handles: Sequence[c_void_p]) -> tuple[c_size_t, Any]:
    return c_size_t(len(handles)), (c_void_p * len(handles))(*handles)


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
