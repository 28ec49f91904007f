"""ANeuralNetworksModel."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from nndriver.engine.inputs import as_array
from nndriver.errors import located
from nndriver.formats.model import Model as DriverModel
from nndriver.graph.validation import validate
from nndriver.hal import types
from nndriver.hal.conversion import hal_model, marshalling
from nndriver.hal.ndk.devices import Device, check_devices
from nndriver.hal.ndk.tensors import Region, bytes_of
from nndriver.hal.types import Memory
from nndriver.model.subgraph import Subgraph
from nndriver.ndk_rules.model import ModelBuilder
from nndriver.ndk_rules.packing import operation_list
from nndriver.ndk_rules.results import with_result_code


class Model:
    def __init__(self) -> None:
        self._builder = ModelBuilder()

    @with_result_code()
    @marshalling()
    def addOperand(
        self, type: int, dimensions: Sequence[int] = (), scale: float = 0.0, zeroPoint: int = 0
    ) -> int:
        """Gives the operand's index."""
        return self._builder.add_operand(type, list(dimensions), scale, zeroPoint)

    @with_result_code()
    def setOperandValue(self, index: int, buffer: Any) -> None:
        """Copies an array, bytes or a number. None omits an optional operand."""
        dtype = self._builder.open_operand(index).type.dtype
        with located(f"operand {index}"):
            if not isinstance(buffer, bytes | bytearray | memoryview | None):
                buffer = as_array(buffer, dtype).tobytes()
            value = None if buffer is None else bytes_of(buffer, dtype).tobytes()
        self._builder.set_value(index, value)

    @with_result_code()
    def setOperandValueFromMemory(
        self, index: int, memory: Memory, offset: int, length: int
    ) -> None:
        self._builder.check_value_length(index, length)
        self._builder.set_value(index, Region(memory, offset, length).array.data)

    @with_result_code()
    def setOperandValueFromModel(self, index: int, value: "Model") -> None:
        self._builder.set_callee(index, value._builder)

    @with_result_code()
    @marshalling()
    def setOperandSymmPerChannelQuantParams(
        self, index: int, channelQuant: types.SymmPerChannelQuantParams
    ) -> None:
        self._builder.set_channel_scales(index, list(channelQuant.scales), channelQuant.channelDim)

    @with_result_code()
    def addOperation(self, type: int, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Operations may come in any order."""
        self._builder.add_operation(type, inputs, outputs)

    @with_result_code()
    def identifyInputsAndOutputs(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._builder.identify(inputs, outputs)

    def relaxComputationFloat32toFloat16(self, allow: bool) -> None:
        self._builder.relax(allow)

    @with_result_code()
    def finish(self) -> None:
        """Validates the model, which cannot change afterwards."""
        self._builder.check_open()
        self._builder.sort()
        with marshalling():
            message = operation_list(self._builder)
        self._valid = validate(DriverModel.from_operation_list(message))
        self._builder.finish()

    @with_result_code()
    def getSupportedOperationsForDevices(self, devices: Sequence[Device]) -> list[bool]:
        """For each operation, in the order that they were added: whether any device takes it."""
        check_devices(devices)
        answers = [device._supported(self._whole) for device in devices]
        return [any(each[at] for each in answers) for at in self._builder.run_positions]

    @cached_property
    def _whole(self) -> types.Model:
        self._builder.check_finished()
        return hal_model(operation_list(self._builder))

    def _part(self, graph: Subgraph, kept: Iterable[int]) -> types.Model:
        return hal_model(operation_list(self._builder, graph, kept))
