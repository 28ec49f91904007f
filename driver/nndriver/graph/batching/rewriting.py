"""Rewrites a subgraph for a larger batch, one operation at a time, with each step proven."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from nndriver.budget import Charge
from nndriver.errors import DriverError, OverLimit, invalid, located, require
from nndriver.graph.batching.proof import Proof
from nndriver.graph.batching.rules import Rows
from nndriver.graph.batching.shape_values import evaluate
from nndriver.graph.batching.variables import integer_constant
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.lowering import Lowering, tensor_for
from nndriver.graph.passes import drop_idle_movement
from nndriver.graph.validation import ValidSubgraph
from nndriver.model.structure import check_size
from nndriver.model.subgraph import Operand, Operation, Subgraph, bytes_of
from nndriver.model.types import Shape
from nndriver.operators import OPERATORS
from nndriver.operators.binding import Binding, bind

_MAY_ONLY_RESHAPE = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "PACK", "UNPACK", "STRIDED_SLICE")
_EXTENT_PARAMETERS = {
    "SLICE": "size",
    "STRIDED_SLICE": "end",
    "BROADCAST_TO": "shape",
    "TRANSPOSE_CONV_2D": "output_shape",
}
_MAX_RETRIES_PER_OPERATION = 4


class _Side:
    """The batch-1 model or the batched one, as far as it has been lowered."""

    def __init__(self, valid: ValidSubgraph, shapes: Sequence[Shape]) -> None:
        self.valid, self.facts = valid, valid.constants()
        self.facts.shapes.update(zip(valid.subgraph.inputs, shapes, strict=True))
        self._lowering = Lowering(valid, self.facts)

    def tensor(self, index: int) -> Tensor:
        operand, shape = self.valid.subgraph.operands[index], self.facts.shapes[index] or ()
        tensor = tensor_for(operand, shape, self.facts.values.get(index))
        return self._lowering.tensors.setdefault(index, tensor)

    def lower(self, position: int, binding: Binding) -> list[Node]:
        """The operation's nodes. There are none if its results follow from shapes alone."""
        for index in binding.outputs:  # They may be left from an earlier attempt.
            self._lowering.tensors.pop(index, None)
            self.facts.values.pop(index, None)
        unknown = (i for _, i in binding.parameters if i not in self.facts.values)
        require(
            all(self.facts.shapes[index] is None for index in unknown),
            "it has a parameter that is known only at run time",
        )
        resolved = binding.resolve(self.facts.shapes, self.facts.values)
        if resolved.shapes is None:
            raise invalid("its rows cannot be shown to be independent")
        self.facts.shapes.update(zip(binding.outputs, resolved.shapes, strict=True))
        nodes = self._lowering.nodes(position, resolved)
        values, results = evaluate(nodes), [*map(self.tensor, binding.outputs)]
        if not values.keys() >= {*results}:
            return nodes
        for index in binding.outputs:
            self.facts.learn({index: values[self._lowering.tensors.pop(index)]})
        return []


class Rewriter:
    """Makes the batched subgraph, and has each of its operations checked by a `Proof`."""

    def __init__(
        self, valid: ValidSubgraph, shapes: Sequence[Shape], batch: int, charge: Charge
    ) -> None:
        """`shapes` are the shapes of the inputs for one row."""
        self._source, self._batch, self._charge = valid.subgraph, batch, charge
        self._operations = list(self._source.operations)
        self._bindings = list(valid.bindings)
        self._operands = [
            replace(each, shape=None, default_shape=None)
            if each.lifetime.is_computed and each.type.is_tensor and not each.channels
            else each
            for each in self._source.operands
        ]
        grown = [(shape[0] * batch, *shape[1:]) for shape in shapes]
        for index, shape in zip(self._source.inputs, grown, strict=True):
            check_size(shape, self._operands[index].type.dtype.itemsize)
            self._operands[index] = replace(self._operands[index], shape=shape, default_shape=shape)
        growing = Subgraph(self._operands, (), self._source.inputs, self._source.outputs)
        bindings = cast(tuple[Binding | None, ...], self._bindings)
        self._one = _Side(valid, shapes)
        self._many = _Side(ValidSubgraph(growing, bindings, valid.extended, {}), grown)
        self._proof = Proof(batch)
        for index in self._source.inputs:
            self._proof.assume_rows(self._one.tensor(index), self._many.tensor(index))
        self._untried_axes: dict[int, list[int]] = {}
        """For each reshape, by position: other axes that could hold the rows, if this one fails."""

    def subgraph(self, describe: Callable[[int], str]) -> Subgraph:
        """`describe` names the operation at a position, for a refusal."""
        self._rewrite_all(describe)
        for position, index in enumerate(self._source.outputs):
            with located(f"output {position}"):
                require(self._rows(index) == Rows(0, 1), "its first axis would not be the batch")
        source = self._source
        return Subgraph(
            tuple(self._operands), tuple(self._operations), source.inputs, source.outputs
        )

    def row_shape(self, index: int) -> Shape:
        return self._one.tensor(index).shape

    def _rewrite_all(self, describe: Callable[[int], str]) -> None:
        operations = self._source.operations
        writers = {index: p for p, each in enumerate(operations) for index in each.outputs}
        position, retries = 0, _MAX_RETRIES_PER_OPERATION * len(operations)
        furthest: tuple[int, DriverError] | None = None
        while position < len(operations):
            try:
                with located(describe(position)):
                    self._rewrite(position)
                position += 1
            except DriverError as error:
                furthest = furthest if furthest and furthest[0] >= position else (position, error)
                feeders = (writers.get(index, -1) for index in operations[position].inputs)
                again = max((p for p in feeders if self._untried_axes.get(p, [])[1:]), default=None)
                if again is None or retries < 0:
                    raise furthest[1] from None
                del self._untried_axes[again][0]
                self._untried_axes = {p: v for p, v in self._untried_axes.items() if p <= again}
                position, retries = again, retries - (position - again)

    def _rewrite(self, position: int) -> None:
        binding = self._one.valid.bindings[position]
        if binding is None:
            raise invalid("nndriver does not implement this operator")
        ones = self._one.lower(position, binding)
        reshapes = self._as_reshapes(binding, ones)
        operation = self._operations[position] = self._grown(position, binding, bool(reshapes))
        ones = reshapes if reshapes and operation.type == "RESHAPE" else ones
        try:
            subgraph = self._many.valid.subgraph
            grown = bind(OPERATORS[operation.type], operation, subgraph, binding.extended)
            self._bindings[position] = grown
            manys = self._many.lower(position, grown)
        except OverLimit:
            raise
        except DriverError as error:
            raise invalid(f"it does not fit the batch: {error}") from None
        self._proof.follow(ones, manys)

    def _as_reshapes(self, binding: Binding, nodes: list[Node]) -> list[Node]:
        """Taking the only element of an axis is a reshape, even where that axis is the batch."""
        if binding.operator.name not in _MAY_ONLY_RESHAPE or len(binding.outputs) > 1:
            return []
        plain = [drop_idle_movement(node, {}) or node for node in nodes]
        return plain if all(node.op == "RESHAPE" for node in plain) else []

    def _grown(self, position: int, binding: Binding, only_reshapes: bool) -> Operation:
        operation = self._source.operations[position]
        data = [index for _, index in binding.data if index not in self._one.facts.values]
        present = (index for index in data if self._one.facts.shapes[index] is not None)
        index, rows = next(((i, r) for i in present if (r := self._rows(i))), (0, None))
        if rows is None:
            return operation
        result = list(self.row_shape(operation.outputs[0]))
        if only_reshapes:
            outer = rows.outer(self.row_shape(index))
            result[self._axis_after_reshape(position, tuple(result), outer)] *= self._batch
            inputs = index, self._add(integer_constant(result))
            return Operation("RESHAPE", inputs, operation.outputs)
        changes = {}
        if operation.type == "CONCATENATION":
            stored = (i for _, i in binding.data if self._operands[i].lifetime.is_constant)
            changes = {each: self._repeated(each, rows.axis) for each in stored}
        inputs_now = [changes.get(each, each) for each in operation.inputs]
        for parameter, each in binding.parameters:
            extents = self._one.facts.values.get(each)
            if parameter.name == _EXTENT_PARAMETERS.get(operation.type) and extents is not None:
                added = len(result) - len(self.row_shape(index))
                axis = rows.axis + (added if operation.type == "BROADCAST_TO" else 0)
                # One constant may serve as two parameters, so it is replaced by its place.
                place = len(binding.data) + binding.parameters.index((parameter, each))
                inputs_now[place] = self._add(self._stretched(extents.tolist(), axis))
        return replace(operation, inputs=tuple(inputs_now))

    def _axis_after_reshape(self, position: int, shape: Shape, outer: int) -> int:
        if position not in self._untried_axes:
            fitting = (Rows.on_axis(shape, axis, outer) for axis in range(len(shape)))
            by_groups = sorted(filter(None, fitting), key=lambda rows: rows.groups)
            self._untried_axes[position] = [rows.axis for rows in by_groups]
        require(self._untried_axes[position], "its result has no axis for the batch")
        return self._untried_axes[position][0]

    def _stretched(self, extents: list[int], axis: int) -> Operand:
        limit = 2**31 - 1
        grown = (n * self._batch if a == axis and n > 0 else n for a, n in enumerate(extents))
        return integer_constant([max(-limit, min(extent, limit)) for extent in grown])

    def _repeated(self, index: int, axis: int) -> int:
        operand = self._operands[index]
        value = operand.value()
        shape = tuple(n * self._batch if a == axis else n for a, n in enumerate(value.shape))
        check_size(shape, value.itemsize)
        self._charge.add(value.nbytes * self._batch, "a constant for each row")
        rows = value.reshape(*value.shape[:axis], 1, *value.shape[axis:])
        data = bytes_of(rows.repeat(self._batch, axis))
        return self._add(replace(operand, shape=shape, default_shape=None, data=data))

    def _add(self, constant: Operand) -> int:
        self._operands.append(constant)
        self._many.facts.learn({len(self._operands) - 1: constant.value()})
        return len(self._operands) - 1

    def _rows(self, index: int) -> Rows | None:
        return self._proof.rows(self._one.tensor(index), self._many.tensor(index))
