"""LiteRT's `CompiledModel`, on a device in this process or behind a socket."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from nndriver.backend.contract import DeviceType
from nndriver.errors import require
from nndriver.formats.tflite.reader import reporting_damage
from nndriver.interpreter.device_buffers import buffers_of
from nndriver.interpreter.devices import choose_device
from nndriver.interpreter.engine import Engine, ModelPath
from nndriver.interpreter.errors import DriverRuntimeError, raised_as, runtime_error, value_error
from nndriver.interpreter.signatures import Port, Signature, item_at, item_named, signatures_of
from nndriver.interpreter.tensor_buffer import TensorBuffer, run_on_buffers
from nndriver.interpreter.tensors import Details, Tensors
from nndriver.model.types import Array

_CPU = 1
"""Of LiteRT's `HardwareAccelerator` flags."""
_HOST_MEMORY = 1
"""Of LiteRT's types of buffer."""


class CompiledModel:
    """Behaves as LiteRT's does, and serves one thread at a time.

    `compute` and `server` are as for `Interpreter`, and they alone choose the hardware.
    """

    def __init__(
        self, engine: Engine, hardware_accel: int | None, environment: object, options: Any
    ) -> None:
        """Scripts use `from_file` or `from_buffer`."""
        if options is not None and hardware_accel is not None:
            raise value_error("Pass either options or hardware_accel, not both.")
        self.environment = environment
        self._asked = (hardware_accel if options is None else options.hardware_accelerators) or _CPU
        self._open_engine: Engine | None = engine
        with raised_as(DriverRuntimeError), reporting_damage():
            self._signatures, self._buffers = signatures_of(engine.file), buffers_of(engine.device)
        self._allocated(self._signatures[0])
        # LiteRT would refuse, and scripts take its success as proof of where the model runs.
        if not self._asked & _CPU and self._uses_cpu(self._placement(self._signatures[:1])):
            message = "the script rules out the CPU, but nndriver runs this model there"
            warnings.warn(message, stacklevel=3)

    @classmethod
    def from_file(
        cls,
        model_path: ModelPath,
        hardware_accel: int | None = None,
        environment: object = None,
        options: object = None,
        *,
        compute: str | Sequence[str] | None = None,
        server: str | None = None,
    ) -> Self:
        device = choose_device(compute, server)
        with raised_as(DriverRuntimeError):
            engine = Engine(device, model_path, None)
        return cls(engine, hardware_accel, environment, options)

    @classmethod
    def from_buffer(
        cls,
        model_data: bytes,
        hardware_accel: int | None = None,
        environment: object = None,
        options: object = None,
        *,
        compute: str | Sequence[str] | None = None,
        server: str | None = None,
    ) -> Self:
        device = choose_device(compute, server)
        with raised_as(DriverRuntimeError):
            engine = Engine(device, None, model_data)
        return cls(engine, hardware_accel, environment, options)

    def close(self) -> None:
        self._open_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {each.key: each.names() for each in self._signatures}

    def get_signature_by_index(self, index: int) -> Details:
        return {"key": self._by_index(index).key, **self._by_index(index).names()}

    def get_num_signatures(self) -> int:
        return len(self._signatures)

    def get_signature_index(self, key: str) -> int:
        """An empty key means the first, and an unknown one gives -1."""
        return next((at for at, x in enumerate(self._signatures) if key in ("", x.key)), -1)

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Details]:
        signature = self._by_key(signature_key)
        return {name: self._details(signature, tensor) for name, tensor in signature.inputs}

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Details]:
        signature = self._by_key(signature_key)
        return {name: self._details(signature, tensor) for name, tensor in signature.outputs}

    def get_input_buffer_requirements(self, input_index: int, signature_index: int = 0) -> Details:
        signature = self._by_index(signature_index)
        return self._requirements(signature, item_at(signature.inputs, input_index, "input").tensor)

    def get_output_buffer_requirements(
        self, output_index: int, signature_index: int = 0
    ) -> Details:
        signature = self._by_index(signature_index)
        return self._requirements(
            signature, item_at(signature.outputs, output_index, "output").tensor
        )

    def is_fully_accelerated(self) -> bool:
        """Whether one backend runs it all, and is no CPU if the script asked for a GPU or NPU."""
        used = self._placement(self._signatures)
        return len(used) <= 1 and (self._asked == _CPU or not self._uses_cpu(used))

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        signature = self._by_index(signature_index)
        return [self._new_buffer(signature, each.tensor) for each in signature.inputs]

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        signature = self._by_index(signature_index)
        return [self._new_buffer(signature, each.tensor) for each in signature.outputs]

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        signature = self._by_key(signature_key)
        return self._new_buffer(signature, item_named(dict(signature.inputs), input_name, "input"))

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        signature = self._by_key(signature_key)
        return self._new_buffer(
            signature, item_named(dict(signature.outputs), output_name, "output")
        )

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        signature = self._by_index(signature_index)
        tensor = item_at(signature.inputs, input_index, "input").tensor
        self._engine.tensors[signature.subgraph].resize(tensor, tuple(map(int, dims)), strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        index = self.get_signature_index(signature_key)
        if index < 0 or input_name not in (names := self._signatures[index].names()["inputs"]):
            raise value_error(f"no signature {signature_key!r} has an input {input_name!r}")
        self.resize_input_tensor(names.index(input_name), dims, index, strict)

    def run_by_name(
        self,
        signature_key: str,
        input_map: Mapping[str, TensorBuffer],
        output_map: Mapping[str, TensorBuffer],
    ) -> None:
        signature = self._by_key(signature_key)
        inputs = [item_named(input_map, each.name, "input") for each in signature.inputs]
        outputs = [item_named(output_map, each.name, "output") for each in signature.outputs]
        self._run(signature, inputs, outputs)

    def run_by_index(
        self,
        signature_index: int,
        input_buffers: Sequence[TensorBuffer],
        output_buffers: Sequence[TensorBuffer],
    ) -> None:
        self._run(self._by_index(signature_index), input_buffers, output_buffers)

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise runtime_error("the compiled model has been closed")
        return self._open_engine

    def _by_index(self, index: int) -> Signature:
        return item_at(self._signatures, index, "signature")

    def _by_key(self, key: str) -> Signature:
        by_key = {each.key: each for each in self._signatures}
        return item_named(by_key, key, "signature") if key else self._signatures[0]

    def _allocated(self, signature: Signature) -> Tensors:
        self._engine.allocate(signature.subgraph)
        return self._engine.tensors[signature.subgraph]

    def _placement(self, signatures: Sequence[Signature]) -> set[str]:
        for each in signatures:
            self._allocated(each)
        return {name for x in signatures for name in self._engine.prepared(x.subgraph).placement}

    def _uses_cpu(self, placement: set[str]) -> bool:
        backends = self._engine.device.get_capabilities().backends
        return any(x.device_type is DeviceType.CPU for x in backends if x.name in placement)

    def _layout(self, signature: Signature, tensor: int) -> Array:
        """An array with the tensor's type and present shape."""
        tensors = self._engine.tensors[signature.subgraph]
        if tensor not in tensors.inputs:  # An input's needs no compiling, between two resizes.
            self._allocated(signature)
        return np.broadcast_to(np.zeros((), tensors.dtype(tensor)), tensors.shapes[tensor])

    def _details(self, signature: Signature, tensor: int) -> Details:
        layout = self._layout(signature, tensor)
        name = self._engine.tensors[signature.subgraph].details(tensor)["name"]
        dtype = "string" if layout.dtype.hasobject else layout.dtype.name
        return {"name": name, "index": tensor, "dtype": dtype, "shape": list(layout.shape)}

    def _requirements(self, signature: Signature, tensor: int) -> Details:
        size = self._layout(signature, tensor).nbytes
        return {"buffer_size": size, "supported_types": [_HOST_MEMORY]}

    def _new_buffer(self, signature: Signature, tensor: int) -> TensorBuffer:
        layout = self._layout(signature, tensor)
        if layout.dtype.hasobject:
            raise runtime_error("a TensorBuffer cannot hold strings; use Interpreter")
        return TensorBuffer(layout.dtype, layout.shape, self._engine.device)

    def _run(
        self, signature: Signature, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]
    ) -> None:
        engine, subgraph = self._engine, signature.subgraph
        tensors = engine.tensors[subgraph]
        for buffer in (*inputs, *outputs):
            if not isinstance(buffer, TensorBuffer):
                raise value_error(f"a run takes nndriver's TensorBuffers, not {type(buffer)}")
            buffer.check_usable()
        with raised_as(DriverRuntimeError):
            for port, buffer in _paired(signature.inputs, inputs, tensors, "input"):
                if buffer.shape != (
                    math.prod(tensors.shapes[port.tensor]),
                ):  # Host memory is flat.
                    tensors.resize(port.tensor, buffer.shape, strict=True)
            targets = _paired(signature.outputs, outputs, tensors, "output")
            engine.allocate(subgraph)
            sources = {port.tensor: x for port, x in zip(signature.inputs, inputs, strict=True)}
            require(sources.keys() == {*tensors.inputs}, "the signature leaves out an input")
            stream = engine.begin_run(subgraph)
            if self._buffers.device is not engine.device:  # After a fork.
                self._buffers = buffers_of(engine.device)
            run_on_buffers(
                engine.prepared(subgraph),
                stream,
                None if engine.has_variables(subgraph) else self._buffers,
                [sources[each] for each in tensors.inputs],
                [(tensors.outputs.index(port.tensor), buffer) for port, buffer in targets],
            )


def _paired(
    ports: Sequence[Port], buffers: Sequence[TensorBuffer], tensors: Tensors, side: str
) -> list[tuple[Port, TensorBuffer]]:
    require(len(buffers) == len(ports), f"it takes {len(ports)} {side}(s), not {len(buffers)}")
    pairs = [*zip(ports, buffers, strict=True)]
    for (name, tensor), buffer in pairs:
        if buffer.dtype != (dtype := tensors.dtype(tensor)):
            raise runtime_error(f"{side} {name!r} is {dtype}, but its buffer is {buffer.dtype}")
    return pairs
