"""Turns a model's operations into graph nodes."""

from dataclasses import replace

import numpy as np

from nndriver.graph.ir import OMITTED, Node, Quantization, Tensor
from nndriver.graph.validation import Facts, ValidSubgraph
from nndriver.model.subgraph import Operand
from nndriver.model.types import Array, Lifetime, Shape
from nndriver.operators.attributes import Transpose
from nndriver.operators.binding import TO_NCHW, TO_NHWC, Binding, Resolved, permuted
from nndriver.operators.elementwise import FUSED_ACTIVATIONS


def tensor_for(operand: Operand, shape: Shape, data: Array | None = None) -> Tensor:
    quantization = None
    if operand.channels is not None:
        quantization = Quantization(operand.channels.scales, axis=operand.channels.axis)
    elif operand.type.is_quantized:
        quantization = Quantization((operand.scale,), operand.zero_point)
    return Tensor(operand.type.dtype, shape, quantization, data)


class Lowering:
    """Lowers operations one by one, with one tensor for each operand that they touch."""

    def __init__(self, valid: ValidSubgraph, facts: Facts) -> None:
        self._valid = valid
        self._facts = facts
        self.tensors: dict[int, Tensor] = {}

    def nodes(self, position: int, resolved: Resolved | None) -> list[Node]:
        """The operation's nodes. Unresolved, they are `late`, and fit only for a support query."""
        binding = self._valid.bindings[position]
        assert binding is not None
        if resolved is None:
            return self._late_nodes(binding, position)

        inputs = [self._input(index) for _, index in binding.data]
        outputs = tuple(self._tensor(index) for index in binding.outputs)
        nodes: list[Node] = []

        def add(op: str, sources: list[Tensor], result: Tensor, attributes: object) -> Tensor:
            nodes.append(Node(op, tuple(sources), (result,), attributes, position))
            return result

        if not resolved.nchw and not resolved.activation:
            op = binding.operator.node_name
            return [Node(op, tuple(inputs), outputs, resolved.attributes, position)]

        result = outputs[0]
        if resolved.nchw:
            inputs[0] = add("TRANSPOSE", inputs[:1], _as_nhwc(inputs[0]), Transpose(TO_NHWC))
            result = _as_nhwc(result)
        raw = replace(result) if resolved.activation else result
        add(binding.operator.node_name, inputs, raw, resolved.attributes)
        if resolved.activation:
            add("CLAMP", [raw], result, FUSED_ACTIVATIONS[resolved.activation])
        if resolved.nchw:
            add("TRANSPOSE", [result], outputs[0], Transpose(TO_NCHW))
        return nodes

    def _tensor(self, index: int) -> Tensor:
        if index not in self.tensors:
            operand, shape = self._valid.subgraph.operands[index], self._facts.shapes[index]
            assert shape is not None
            self.tensors[index] = tensor_for(operand, shape, self._facts.values.get(index))
        return self.tensors[index]

    def _input(self, index: int) -> Tensor:
        return OMITTED if self._facts.shapes[index] is None else self._tensor(index)

    def _late_nodes(self, binding: Binding, position: int) -> list[Node]:
        operands, values = self._valid.subgraph.operands, self._facts.values
        inputs = tuple(
            OMITTED
            if operands[index].lifetime is Lifetime.NO_VALUE
            else tensor_for(operands[index], self._facts.shapes.get(index) or (), values.get(index))
            for _, index in binding.data
        )
        outputs = tuple(tensor_for(operands[index], ()) for index in binding.outputs)
        nodes = [Node(binding.operator.node_name, inputs, outputs, None, position, late=True)]
        for parameter, index in binding.parameters:
            op = {"activation": "CLAMP", "nchw": "TRANSPOSE"}.get(parameter.name)
            if op and np.any(values.get(index, True)):
                nodes.append(Node(op, outputs, outputs, None, position, late=True))
        return nodes


def _as_nhwc(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=permuted(tensor.shape, TO_NHWC), data=None)
