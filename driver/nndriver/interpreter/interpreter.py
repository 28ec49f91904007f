"""`Interpreter` and its signature runners, on a device in this process or behind a socket."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nndriver.client.device import connect
from nndriver.engine.device import open_device
from nndriver.errors import DriverError, ErrorStatus, detached
from nndriver.formats.files import read_model_file
from nndriver.formats.model import Model
from nndriver.formats.tflite.reader import TfliteFile, reporting_damage
from nndriver.interface import Device, PreparedModel, Stream
from nndriver.interpreter.errors import (
    DriverRuntimeError,
    DriverValueError,
    raised_as,
    runtime_error,
    value_error,
)
from nndriver.interpreter.tensors import Tensors
from nndriver.model.content import Content
from nndriver.model.types import Array, Shape, is_known

Details = dict[str, Any]

_PREPARED_MODELS = 8


@cache
def _shared_device(compute: str | None, server: str | None) -> Device:
    return connect(server) if server else open_device(compute)


class _Engine:
    """Runs the subgraphs of one file, which share their variables."""

    def __init__(self, content: Content, device: Device) -> None:
        with reporting_damage():
            self.file = TfliteFile(content, shared=True)
            self.tensors = [Tensors(self.file, i) for i in range(len(self.file.root.subgraphs))]
        names = {each.subgraph: name for name, each in self.file.signatures.items()}
        stated = [each.input_shapes() for each in self.tensors]
        self._streams: dict[int, Stream] = {}
        self._refusals: dict[int, DriverError] = {}
        """For subgraphs that cannot run at the shapes that the file states: why not."""

        @lru_cache(_PREPARED_MODELS)
        def prepare(subgraph: int, shapes: tuple[Shape, ...]) -> PreparedModel | DriverError:
            """Gives the error if the file's own shapes may be at fault, and raises any other."""
            signature = names[subgraph] if subgraph else None
            model = Model.from_tflite(content, signature=signature, input_shapes=shapes)
            try:
                return device.prepare(model)
            except DriverError as error:
                if error.status is ErrorStatus.INVALID_ARGUMENT and shapes == stated[subgraph]:
                    return detached(error)
                raise

        self._prepare = prepare

    def allocate(self, subgraph: int) -> None:
        tensors = self.tensors[subgraph]
        if tensors.buffers:
            return
        self._refusals.pop(subgraph, None)
        with raised_as(DriverRuntimeError):
            prepared = self._prepare(subgraph, tensors.input_shapes())
            # Scripts allocate before they resize, and LiteRT lets placeholder shapes pass.
            if isinstance(prepared, DriverError):
                self._refusals[subgraph] = prepared
                return tensors.allocate()
            was_allocated = subgraph in self._streams
            self._streams[subgraph] = prepared.stream(next(iter(self._streams.values()), None))
            if was_allocated:
                self.reset()
        for index, info in zip(tensors.outputs, prepared.outputs, strict=True):
            if is_known(info.shape):
                tensors.shapes[index] = info.shape
        tensors.allocate()

    def invoke(self, subgraph: int) -> None:
        tensors = self.tensors[subgraph]
        if not tensors.buffers:
            raise runtime_error("Invoke called on model that is not ready; call allocate_tensors()")
        with raised_as(DriverRuntimeError):
            if refusal := self._refusals.get(subgraph):
                raise refusal
            tensors.keep(
                self._streams[subgraph].execute([tensors.buffers[i] for i in tensors.inputs])
            )

    def reset(self) -> None:
        """Resets variable tensors. Like LiteRT, it leaves resource variables as they are."""
        if stream := next(iter(self._streams.values()), None):
            stream.reset(keep_resources=True)


class SignatureRunner:
    """Runs one signature, with inputs and outputs by name."""

    def __init__(self, engine: _Engine, name: str) -> None:
        self._engine = engine
        self._signature = engine.file.signatures[name]
        self._tensors = engine.tensors[self._signature.subgraph]

    def __call__(self, **inputs: ArrayLike) -> dict[str, Array]:
        signature = self._signature
        if inputs.keys() != signature.inputs.keys():
            raise value_error(f"the signature takes {list(signature.inputs)}, not {sorted(inputs)}")
        tensors = self._tensors
        values = {signature.inputs[name]: value for name, value in inputs.items()}
        if not (are_usual := tensors.fit(values)):
            for index, value in values.items():
                tensors.resize(index, np.shape(value), strict=False)
            self._engine.allocate(signature.subgraph)
        put = tensors.store if are_usual else tensors.write
        for index, value in values.items():
            put(index, value, may_borrow=True)
        self._engine.invoke(signature.subgraph)
        return {name: tensors.hand_out(index) for name, index in signature.outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._tensors.details(i) for name, i in self._signature.inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._tensors.details(i) for name, i in self._signature.outputs.items()}


class Interpreter:
    """Behaves as LiteRT's does. Like it, one interpreter serves one thread at a time.

    `compute` and `server` default to NNDRIVER_COMPUTE and NNDRIVER_SERVER. LiteRT's options for
    threads, delegates and kernels are accepted, and have no effect.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        *,
        compute: str | Sequence[str] | None = None,
        server: str | None = None,
        **experimental: object,
    ) -> None:
        for name in experimental:
            if not name.startswith("experimental_"):
                raise TypeError(f"Interpreter() got an unexpected keyword argument {name!r}")
        if experimental_delegates:
            warnings.warn("nndriver chooses its own backends, and ignores delegates", stacklevel=2)
        if bool(model_path) == bool(model_content):
            raise value_error("give exactly one of model_path and model_content")
        if compute is None and server is None:
            compute, server = (
                os.environ.get(f"NNDRIVER_{n}") or None for n in ("COMPUTE", "SERVER")
            )
        elif compute is not None and server is not None:
            raise value_error("compute cannot go with server: the service chooses its backends")
        with raised_as(DriverRuntimeError):
            device = _shared_device(
                compute if compute is None or isinstance(compute, str) else ",".join(compute),
                server,
            )
        with raised_as(DriverValueError):
            self._engine = _Engine(
                read_model_file(model_path) if model_path else bytes(model_content or b""),
                device,
            )
        self._tensors = self._engine.tensors[0]

    def allocate_tensors(self) -> None:
        self._engine.allocate(0)

    def invoke(self) -> None:
        self._engine.invoke(0)

    def get_input_details(self) -> list[Details]:
        return [self._tensors.details(index) for index in self._tensors.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._tensors.details(index) for index in self._tensors.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        tensors = self._tensors_of(subgraph_index)
        return [tensors.details(index) for index in range(len(tensors.shapes))]

    def num_subgraphs(self) -> int:
        return len(self._engine.tensors)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        self._tensors.write(int(tensor_index), value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        return self._tensors_of(subgraph_index).view(int(tensor_index)).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor's own buffer, which is good until the next run."""
        return lambda: self._tensors.own_view(int(tensor_index))

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        self._tensors.resize(int(input_index), tuple(map(int, tensor_size)), strict)

    def reset_all_variables(self) -> None:
        self._engine.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            name: {"inputs": list(each.inputs), "outputs": list(each.outputs)}
            for name, each in self._engine.file.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        names = list(self._engine.file.signatures)
        if signature_key is None and len(names) == 1:
            signature_key = names[0]
        if signature_key is None or signature_key not in names:
            raise value_error(f"signature_key must be one of {names}, not {signature_key!r}")
        return SignatureRunner(self._engine, signature_key)

    def _tensors_of(self, subgraph: int) -> Tensors:
        if not 0 <= subgraph < self.num_subgraphs():
            raise value_error(f"subgraph_index is out of range: {subgraph}")
        return self._engine.tensors[subgraph]
