"""ANeuralNetworksModel."""

import graphlib
import heapq
from collections.abc import Hashable, Sequence
from dataclasses import replace

from nndriver import limits
from nndriver.budget import OBJECT_BYTES
from nndriver.errors import invalid, located, require
from nndriver.graph.validation import check_call
from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.model.structure import check_channels
from nndriver.model.subgraph import ChannelQuantization, Operand, Operation, Subgraph
from nndriver.model.types import Lifetime, is_known
from nndriver.ndk_rules.builder import Builder
from nndriver.ndk_rules.operands import byte_size, declared_operand
from nndriver.operators import OPERATORS
from nndriver.operators.binding import bind

_OPERATION_NAMES = {code: name for name, code in HAL_OPERATION_CODES.items()}
_NUMBER_BYTES = 40
"""What Python takes for one index or scale in a tuple."""


class ModelBuilder(Builder):
    """Checks each call as far as it can be checked alone. The caller validates the whole."""

    def __init__(self, client: Hashable = None) -> None:
        super().__init__("model", client)
        self.operands: list[Operand] = []
        """Inputs and outputs have the lifetime of temporaries here."""
        self.operations: list[Operation] = []
        """In the order that they were added, and after `sort` in the order of running."""
        self.run_positions: list[int] = []
        """For each operation in the order that it was added, its place in the order of running."""
        self.inputs: tuple[int, ...] = ()
        self.outputs: tuple[int, ...] = ()
        self.is_relaxed = False
        self.callees: dict[int, ModelBuilder] = {}
        """By operand."""
        self._nesting = 0

    def add_operand(self, code: int, dimensions: Sequence[int], scale: float, zero: int) -> int:
        self.check_open()
        index = len(self.operands)
        limits.check("operands", index + 1, "the model's operands")
        with located(f"operand {index}"):
            operand = declared_operand(code, dimensions, scale, zero)
        self._count(OBJECT_BYTES)
        self.operands.append(operand)
        return index

    def open_operand(self, index: int) -> Operand:
        self.check_open()
        count = len(self.operands)
        require(0 <= index < count, f"operand {index} does not exist; there are {count}")
        return self.operands[index]

    def check_value_length(self, index: int, length: int) -> None:
        wanted = byte_size(self.open_operand(index))
        require(wanted is not None, f"operand {index}: a constant needs known dimensions")
        require(length == wanted, f"operand {index}: it takes {wanted} bytes, not {length}")

    def set_value(self, index: int, value: bytes | memoryview | None) -> None:
        """None omits an optional operand."""
        if value is None:
            self._set(index, Lifetime.NO_VALUE)
        else:
            self.check_value_length(index, len(value))
            self._set(index, Lifetime.CONSTANT_COPY, value)

    def set_callee(self, index: int, callee: "ModelBuilder") -> None:
        self.check_open()
        callee.check_finished()
        limits.check("nesting", callee._nesting + 1, "the model's nesting")
        self._set(index, Lifetime.SUBGRAPH)
        self.callees[index], self._nesting = callee, max(self._nesting, callee._nesting + 1)

    def set_channel_scales(self, index: int, scales: Sequence[float], axis: int) -> None:
        operand = self.open_operand(index)
        self._count(len(scales) * _NUMBER_BYTES)
        operand = replace(operand, channels=ChannelQuantization(tuple(scales), axis))
        with located(f"operand {index}"):
            check_channels(operand)
        self.operands[index] = operand

    def add_operation(self, code: int, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Operations may come in any order."""
        self.check_open()
        require(code in _OPERATION_NAMES, f"unknown operation type {code!r}")
        position, name = len(self.operations), _OPERATION_NAMES[code]
        limits.check("operations", position + 1, "the model's operations")
        operation = Operation(name, self._existing(inputs), self._existing(outputs))
        with located(f"operation {position} ({name})"):
            self._check_signature(operation)
        self._count(OBJECT_BYTES + (len(inputs) + len(outputs)) * _NUMBER_BYTES)
        self.operations.append(operation)

    def identify(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.check_open()
        listed = self._existing(inputs), self._existing(outputs)
        self._check_boundary(listed[0] + listed[1])
        self.inputs, self.outputs = listed

    def relax(self, allow: bool) -> None:
        self.check_open()
        self.is_relaxed = allow

    def sort(self) -> None:
        """The first step of finishing: it puts the operations in the order of running."""
        self._check_boundary(self.inputs + self.outputs)
        order = _run_order(self.operations)
        moved = {old: new for new, old in enumerate(order)}
        # An earlier attempt to finish may have sorted some already.
        before = [*self.run_positions, *range(len(self.run_positions), len(order))]
        self.operations = [self.operations[position] for position in order]
        self.run_positions = [moved[position] for position in before]

    @property
    def subgraph(self) -> Subgraph:
        return Subgraph(self.operands, tuple(self.operations), self.inputs, self.outputs)

    def _set(self, index: int, lifetime: Lifetime, data: bytes | memoryview = b"") -> None:
        operand = self.open_operand(index)
        self._count(len(data) - len(operand.data))
        self.operands[index] = replace(operand, lifetime=lifetime, data=data)
        self.callees.pop(index, None)

    def _existing(self, indexes: Sequence[int]) -> tuple[int, ...]:
        limits.check("operands", len(indexes), "the list of operands")
        for index in indexes:
            self.open_operand(index)
        return tuple(indexes)

    def _check_boundary(self, indexes: Sequence[int]) -> None:
        require(len({*indexes}) == len(indexes), "an input or an output is listed twice")
        for index in indexes:
            require(
                self.operands[index].lifetime is Lifetime.TEMPORARY_VARIABLE,
                f"operand {index} has a value, so it cannot be an input or an output",
            )

    def _check_signature(self, operation: Operation) -> None:
        """Counts, types and ranks. Values and channel scales may still be set afterwards."""
        used = {i: _as_declared(self.operands[i]) for i in operation.inputs + operation.outputs}
        graph = Subgraph(used, (), (), ())  # type: ignore[arg-type]
        operator = replace(OPERATORS[operation.type], check_quantization=lambda call: None)
        bind(operator, operation, graph, extended=False)
        callees = [self.callees[index] for index in operation.inputs if index in self.callees]
        if len(callees) == 2 and operation.type in ("IF", "WHILE"):
            check_call(graph, operation, [each.subgraph for each in callees], extended=False)


def _as_declared(operand: Operand) -> Operand:
    """One whose shape is incomplete may yet be omitted, and then its rank does not count."""
    lifetime = Lifetime.TEMPORARY_VARIABLE if operand.lifetime.has_data else operand.lifetime
    shape = operand.shape if is_known(operand.shape) else None
    return Operand(operand.type, shape, lifetime, operand.scale, operand.zero_point)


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
