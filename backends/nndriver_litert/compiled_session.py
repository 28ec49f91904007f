"""Runs a file with large weights through LiteRT's C API.

LiteRT's Python interpreter holds the GIL while XNNPACK packs weights, which would stall every other
model in the process, and it packs them anew for each session. The C API does neither, but costs
more for each call and takes only fixed shapes.
"""

import fcntl
import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from nndriver.budget import Charge
from nndriver.errors import DriverError, ErrorStatus
from nndriver.graph.ir import Tensor
from nndriver.model.content import SEALS
from nndriver.model.types import Array, Shape
from nndriver_litert import c_api
from nndriver_litert.session import Session
from nndriver_litert.traits import LiteRTFile

_ELEMENT_TYPES = {
    **{1: "float32", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16", 9: "int8"},
    **{10: "float16", 16: "uint32", 17: "uint16"},
}
_ALIGNMENT = 64
_UNWRITTEN = 0xA5
_COLLECT_ERRORS = "error_reporter_mode = 2\n"


class Declined(DriverError):
    """The C API cannot run this file, though the Python interpreter may."""

    def __init__(self, reason: object) -> None:
        super().__init__(ErrorStatus.GENERAL_FAILURE, f"LiteRT's C API declines it: {reason}")


def compile_model(
    owner: ExitStack, file: LiteRTFile, threads: int = 1, xnnpack: bool = True, cache_path: str = ""
) -> tuple[c_void_p, c_void_p]:
    """The model and the compiled model, which live until `owner` closes."""
    if c_api.library() is None or file.traits.signature is None:
        raise Declined("this release is unknown, or the first subgraph has no signature")
    content = np.frombuffer(file.content, np.uint8)
    owner.callback(len, content)  # LiteRT reads it in place, so it must live as long.
    environment = c_api.create_environment(owner)
    place = c_void_p(content.ctypes.data), c_size_t(content.size)
    model = c_api.create(owner, "Model", environment, *place, source="FromBuffer")
    options = c_api.create(owner, "Options")
    c_api.call("SetOptionsHardwareAccelerators", options, c_api.CPU)
    settings = [f"num_threads = {threads}"]
    settings += [] if xnnpack else ['kernel_mode = "builtin"']
    settings += [f'weight_cache_file_path = "{cache_path}"'] if cache_path else []
    c_api.add_options(options, "cpu_options", "\n".join(settings))
    c_api.add_options(options, "runtime_options_string", _COLLECT_ERRORS)
    return model, c_api.create(owner, "CompiledModel", environment, model, options)


class WeightCache:
    """A file's packed weights in sealed memory, which its sessions map whatever their shapes."""

    def __init__(self, file: LiteRTFile) -> None:
        self._content = file.content  # The registry's key is its id.
        packing, subject = file.traits.packing, "the packed weights"
        # XNNPACK packs each layer in a buffer of its own, and then appends that to the cache.
        self._charge = Charge(packing.packed_bytes + packing.largest_bytes, subject)
        try:
            descriptor = os.memfd_create("weights", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            weakref.finalize(self, os.close, descriptor).atexit = False
            self.path = f"/proc/self/fd/{descriptor}"
            with ExitStack() as owner:
                compile_model(owner, file, cache_path=self.path)
            if not (size := os.fstat(descriptor).st_size):
                raise RuntimeError("it has ignored the weight cache")
            # XNNPACK truncates a cache that it finds stale, though other sessions have it mapped.
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, SEALS)
        except (OSError, RuntimeError) as error:
            self._charge.release()
            raise Declined(error) from None
        self._charge.resize(size, subject)


_caches: weakref.WeakValueDictionary[int, WeightCache] = weakref.WeakValueDictionary()


def weight_cache(file: LiteRTFile) -> WeightCache:
    """The one for the file's content. It is freed with its last user."""
    key = id(file.content)
    return _caches.get(key) or _caches.setdefault(key, WeightCache(file))


class CompiledSession(Session):
    """A compiled model, with a buffer for each input and output."""

    def __init__(
        self,
        file: LiteRTFile,
        inputs: Sequence[Tensor],
        threads: int = 1,
        xnnpack: bool = True,
        cache: WeightCache | None = None,
    ) -> None:
        self._cache, owner = cache, ExitStack()
        weakref.finalize(self, owner.close).atexit = False
        try:
            cache_path = cache.path if cache else ""
            model, self._model = compile_model(owner, file, threads, xnnpack, cache_path)
            self._signature = c_size_t(file.traits.signature or 0)
            self._bind(owner, model, [each.shape for each in inputs], file.traits.output_count)
            self._check_outputs_are_written()
        except RuntimeError as error:
            owner.close()
            raise Declined(error) from None
        self.output_dtypes = [each.dtype for each in self._outputs]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for buffer, array in zip(self._inputs, inputs, strict=True):
            buffer[...] = array
        self._invoke()
        return [each.copy() for each in self._outputs]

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

    def _check_outputs_are_written(self) -> None:
        """LiteRT ignores the buffer of an output that it sizes during the run, and says nothing."""
        views = [each.reshape(-1).view(np.uint8) for each in self._outputs]
        for view in views:
            view.fill(_UNWRITTEN)
        self._invoke()
        shapes = c_api.output_shapes(self._model, self._signature, len(views))
        if shapes != self._shapes or any((view == _UNWRITTEN).all() for view in views):
            raise RuntimeError("it sizes an output during the run")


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
