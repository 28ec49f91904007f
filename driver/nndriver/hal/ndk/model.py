"""ANeuralNetworksModel."""

import graphlib
import heapq
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from nndriver.engine.inputs import as_array
from nndriver.errors import invalid, located, require
from nndriver.graph.validation import ValidSubgraph, validate
from nndriver.hal import types
from nndriver.hal.conversion import driver_model
from nndriver.hal.ndk.devices import Device, check_devices
from nndriver.hal.ndk.results import require_state, with_result_code
from nndriver.hal.ndk.tensors import Region, byte_size, bytes_of, dtype_of
from nndriver.hal.types import DataLocation, Memory, Operand, OperandLifeTime, Operation


class Model:
    def __init__(self) -> None:
        self._graph = types.Subgraph()
        self._values: dict[int, bytes | Region | Model] = {}
        self._relaxed = False
        self._valid: ValidSubgraph | None = None
        self._run_positions: list[int] = []
        """For each operation in the order that it was added, its place in the order of running."""

    @with_result_code()
    def addOperand(
        self, type: int, dimensions: Sequence[int] = (), scale: float = 0.0, zeroPoint: int = 0
    ) -> int:
        """Gives the operand's index."""
        self._check_open()
        require(type in tuple(types.OperandType), f"unknown operand type {type!r}")
        self._graph.operands.append(Operand(type, list(dimensions), scale, zeroPoint))
        return len(self._graph.operands) - 1

    @with_result_code()
    def setOperandValue(self, index: int, buffer: Any) -> None:
        """Copies an array, bytes or a number. None omits an optional operand."""
        operand = self._open_operand(index)
        if buffer is None:
            operand.lifetime = OperandLifeTime.NO_VALUE
            self._values.pop(index, None)
            return
        with located(f"operand {index}"):
            if not isinstance(buffer, bytes | bytearray | memoryview):
                buffer = as_array(buffer, dtype_of(operand)).tobytes()
            value = bytes_of(buffer, operand).tobytes()
            _check_length(operand, len(value))
        operand.lifetime, self._values[index] = OperandLifeTime.CONSTANT_COPY, value

    @with_result_code()
    def setOperandValueFromMemory(
        self, index: int, memory: Memory, offset: int, length: int
    ) -> None:
        operand = self._open_operand(index)
        with located(f"operand {index}"):
            _check_length(operand, length)
            self._values[index] = Region(memory, offset, length)
        operand.lifetime = OperandLifeTime.CONSTANT_POOL

    @with_result_code()
    def setOperandValueFromModel(self, index: int, value: "Model") -> None:
        operand = self._open_operand(index)
        value._finished()
        operand.lifetime, self._values[index] = OperandLifeTime.SUBGRAPH, value

    @with_result_code()
    def setOperandSymmPerChannelQuantParams(
        self, index: int, channelQuant: types.SymmPerChannelQuantParams
    ) -> None:
        self._open_operand(index).extraParams = replace(
            channelQuant, scales=list(channelQuant.scales)
        )

    @with_result_code()
    def addOperation(self, type: int, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Operations may come in any order."""
        self._check_open()
        require(type in tuple(types.OperationType), f"unknown operation type {type!r}")
        for index in (*inputs, *outputs):
            self._open_operand(index)
        self._graph.operations.append(Operation(type, list(inputs), list(outputs)))

    @with_result_code()
    def identifyInputsAndOutputs(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._check_open()
        for index in (*inputs, *outputs):
            self._open_operand(index)
        self._graph.inputIndexes, self._graph.outputIndexes = list(inputs), list(outputs)

    def relaxComputationFloat32toFloat16(self, allow: bool) -> None:
        self._check_open()
        self._relaxed = allow

    @with_result_code()
    def finish(self) -> None:
        """Validates the model, which cannot change afterwards."""
        self._check_open()
        graph = self._graph
        for index in (*graph.inputIndexes, *graph.outputIndexes):
            require(
                graph.operands[index].lifetime == OperandLifeTime.TEMPORARY_VARIABLE,
                f"operand {index} has a value, so it cannot be an input or an output",
            )
        order = _run_order(graph.operations)
        ordered = replace(graph, operations=[graph.operations[added] for added in order])
        self._valid = validate(driver_model(self._hal_model(ordered, range(len(graph.operands)))))
        self._graph, self._run_positions = ordered, sorted(order, key=order.__getitem__)

    @with_result_code()
    def getSupportedOperationsForDevices(self, devices: Sequence[Device]) -> list[bool]:
        """For each operation, in the order that they were added: whether any device takes it."""
        check_devices(devices)
        model = self._whole()
        answers = [device._supported(model) for device in devices]
        return [any(each[position] for each in answers) for position in self._run_positions]

    def _finished(self) -> ValidSubgraph:
        require_state(self._valid, "the model is not finished")
        assert self._valid
        return self._valid

    def _whole(self) -> types.Model:
        self._finished()
        return self._hal_model(self._graph, range(len(self._graph.operands)))

    def _hal_model(self, graph: types.Subgraph, kept: Iterable[int]) -> types.Model:
        """`graph` has some of this model's operations. Operands are numbered as in `kept`."""
        return _Packer().model(self, graph, kept)

    def _check_open(self) -> None:
        require_state(self._valid is None, "the model is finished")

    def _open_operand(self, index: int) -> Operand:
        self._check_open()
        count = len(self._graph.operands)
        require(0 <= index < count, f"operand {index} does not exist; there are {count}")
        return self._graph.operands[index]


def _check_length(operand: Operand, length: int) -> None:
    wanted = byte_size(operand, operand.dimensions)
    require(wanted is not None, "a constant needs known dimensions")
    require(length == wanted, f"it takes {wanted} bytes, not {length}")


def _run_order(operations: Sequence[Operation]) -> list[int]:
    """Writers ahead of readers, and otherwise as they were added."""
    writer = {index: added for added, each in enumerate(operations) for index in each.outputs}
    sources = ([writer[i] for i in each.inputs if i in writer] for each in operations)
    sorter = graphlib.TopologicalSorter(dict(enumerate(sources)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise invalid(f"operations {error.args[1][1:]} form a cycle") from None
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for added in sorter.get_ready():
            heapq.heappush(ready, added)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


class _Packer:
    """Gathers the values and the subgraphs that one of the HAL's models needs."""

    def __init__(self) -> None:
        self._copies = bytearray()
        self._pools: dict[Memory, int] = {}
        self._numbers: dict[Model, int] = {}
        self._referenced: list[types.Subgraph] = []

    def model(self, owner: Model, graph: types.Subgraph, kept: Iterable[int]) -> types.Model:
        main = self._subgraph(owner, graph, kept)
        pools = list(self._pools)
        return types.Model(main, self._referenced, bytes(self._copies), pools, owner._relaxed)

    def _subgraph(self, owner: Model, graph: types.Subgraph, kept: Iterable[int]) -> types.Subgraph:
        numbers = {index: number for number, index in enumerate(kept)}
        lifetimes = dict.fromkeys(graph.inputIndexes, OperandLifeTime.SUBGRAPH_INPUT)
        lifetimes |= dict.fromkeys(graph.outputIndexes, OperandLifeTime.SUBGRAPH_OUTPUT)

        def operand(index: int) -> Operand:
            own, location = graph.operands[index], self._location(owner._values.get(index))
            return replace(own, lifetime=lifetimes.get(index, own.lifetime), location=location)

        def renumbered(indexes: Iterable[int]) -> list[int]:
            return [numbers[index] for index in indexes]

        return types.Subgraph(
            [*map(operand, numbers)],
            [
                Operation(o.type, renumbered(o.inputs), renumbered(o.outputs))
                for o in graph.operations
            ],
            renumbered(graph.inputIndexes),
            renumbered(graph.outputIndexes),
        )

    def _location(self, value: bytes | Region | Model | None) -> DataLocation:
        match value:
            case None:
                return DataLocation()
            case bytes():
                self._copies += value
                return DataLocation(0, len(self._copies) - len(value), len(value))
            case Region():
                pool = self._pools.setdefault(value.memory, len(self._pools))
                return DataLocation(pool, value.offset, value.length)
            case Model():
                if value not in self._numbers:
                    every = range(len(value._graph.operands))
                    self._referenced.append(self._subgraph(value, value._graph, every))
                    self._numbers[value] = len(self._referenced) - 1
                return DataLocation(offset=self._numbers[value])
