"""Turns a model's operations into graph nodes."""

from dataclasses import replace

import numpy as np

from nndriver.budget import OBJECT_BYTES, Charge, check_room
from nndriver.errors import located
from nndriver.graph.builder import NodeBuilder
from nndriver.graph.decompositions import decompose
from nndriver.graph.ir import OMITTED, Node, Quantization, Tensor
from nndriver.graph.validation import Facts, ValidSubgraph
from nndriver.model.content import content_behind
from nndriver.model.subgraph import Operand, Subgraph
from nndriver.model.types import UNKNOWN, Array, Lifetime, Shape
from nndriver.operators.attributes import Opaque
from nndriver.operators.binding import TO_NCHW, TO_NHWC, Binding, Resolved, permuted
from nndriver.operators.elementwise import FUSED_ACTIVATIONS

_NODES_PER_CHARGE = 32  # Charging one takes as long as making it.


def tensor_for(operand: Operand, shape: Shape, data: Array | None = None) -> Tensor:
    quantization = None
    if operand.channels is not None:
        quantization = Quantization(operand.channels.scales, axis=operand.channels.axis)
    elif operand.type.is_quantized:
        quantization = Quantization((operand.scale,), operand.zero_point)
    return Tensor(operand.type.dtype, shape, quantization, data)


def dequantized(binding: Binding, subgraph: Subgraph) -> Array | None:
    """The result of a DEQUANTIZE that is only a way of storing weights, and so needs no kernel."""
    if binding.operator.name != "DEQUANTIZE":
        return None
    stored, result = subgraph.operands[binding.data[0][1]], subgraph.operands[binding.outputs[0]]
    if not stored.lifetime.is_constant or binding.outputs[0] in subgraph.output_positions:
        return None
    check_room(20 * stored.value().size, "its dequantized weights")  # Twice as float64.
    real = stored.value().astype(np.float64) - stored.zero_point
    if stored.channels is not None:
        trailing = (1,) * (real.ndim - 1 - stored.channels.axis)
        real *= np.reshape(stored.channels.scales, (-1, *trailing))
    elif stored.type.is_quantized:
        real *= stored.scale
    with np.errstate(over="ignore"):
        return np.asarray(real, result.type.dtype)


class Lowering:
    """Lowers operations one by one, with one tensor for each operand that they touch."""

    def __init__(self, valid: ValidSubgraph, facts: Facts) -> None:
        self._valid = valid
        self._facts = facts
        self.tensors: dict[int, Tensor] = {}
        self._charge, self._uncharged = Charge(), 0

    def nodes(self, position: int, resolved: Resolved | None) -> list[Node]:
        """The operation's nodes. Without `resolved` they are `late`, for a support query only."""
        binding = self._valid.bindings[position]
        assert binding is not None
        nodes = (
            self._late_nodes(binding, position)
            if resolved is None
            else self._resolved_nodes(binding, position, resolved)
        )
        if self._valid.vouch:
            (node,) = nodes
            working_bytes = self._valid.vouch(tuple(each.shape for each in node.inputs))
            file = replace(node.attributes_as(Opaque), working_bytes=working_bytes)
            return [replace(node, attributes=file)]
        with located(f"operation {position} ({binding.operator.name})"):
            parts = [part for node in nodes for part in decompose(node)]
            self._uncharged += len(parts)
            if self._uncharged >= _NODES_PER_CHARGE:
                self._charge.add(self._uncharged * OBJECT_BYTES, "its nodes")
                self._uncharged = 0
        return parts

    def _resolved_nodes(self, binding: Binding, position: int, resolved: Resolved) -> list[Node]:
        inputs = [self._input(index) for _, index in binding.data]
        if resolved.shapes is None:
            operands = self._valid.subgraph.operands
            unknown = (index for index in binding.outputs if index not in self._facts.shapes)
            self.tensors.update((i, tensor_for(operands[i], (UNKNOWN,))) for i in unknown)
        outputs = tuple(self._tensor(index) for index in binding.outputs)
        op = binding.operator.node_name
        if not resolved.nchw and not resolved.activation:
            return [Node(op, tuple(inputs), outputs, resolved.attributes, position)]

        build, result = NodeBuilder(position), outputs[0]
        if resolved.nchw:
            inputs[0] = build.transpose(inputs[0], TO_NHWC)
        shape = permuted(result.shape, TO_NHWC) if resolved.nchw else result.shape
        value = build.add(op, inputs, result, shape, resolved.attributes)
        if resolved.activation:
            value = build.apply("CLAMP", value, attributes=FUSED_ACTIVATIONS[resolved.activation])
        if resolved.nchw:
            build.transpose(value, TO_NCHW)
        return [*build.nodes[:-1], replace(build.nodes[-1], outputs=outputs)]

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
        op = binding.operator.node_name
        file = None
        if op == "OPAQUE":
            content, *subgraph = (values[index] for _, index in binding.parameters)
            file = Opaque(content_behind(content), subgraph=int(subgraph[0]) if subgraph else 0)
        nodes = [Node(op, inputs, outputs, file, position, late=True)]
        for parameter, index in binding.parameters:
            implied = {"activation": "CLAMP", "nchw": "TRANSPOSE"}.get(parameter.name)
            if implied and np.any(values.get(index, True)):
                nodes.append(Node(implied, outputs, outputs, None, position, late=True))
        return nodes
